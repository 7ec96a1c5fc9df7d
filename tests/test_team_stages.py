"""The default learner's fast paths, against slow float64 versions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import Trajectories
from safari_torch.embeddings import make_kernel
from safari_torch.embeddings.scaling import Scaling
from safari_torch.learners.team import layout
from safari_torch.learners.team.experience import GONE
from safari_torch.learners.team.ladder import Ladder
from safari_torch.learners.team.surroundings import Surroundings
from safari_torch.networks.optimiser import Soap

from toys import random_log, seeded


def laid_out(log):
    return layout.lay_out(log, log.longest_episode, Scaling.fit(log, False), seeded())


def patchy_log(seed, discrete):
    log, generator = random_log(12, 4, 9, 1 if discrete else 3, 2, seed), seeded(seed)
    present = torch.rand(log.present.shape, generator=generator) < 0.85
    states = log.observations.sign() if discrete else log.observations
    rewards = torch.rand(log.actions.shape, generator=generator)
    return Trajectories(states, log.actions, rewards, present)


@given(st.integers(0, 1000), st.booleans())
def test_the_tables_hold_every_logged_move_once(seed, discrete):
    log = patchy_log(seed, discrete)
    experience = laid_out(log)
    moves, own = experience.moves, experience.states.own[:, 0]
    assert experience.merged == discrete
    steps, after = experience.teams.step[moves.team], own[moves.target] * (moves.target != GONE)
    rows = torch.stack([steps, own[moves.source], moves.action, after], 1)
    states = log.observations[..., 0].float()
    expected = [
        [
            step,
            states[e, step, i],
            log.actions[e, step, i],
            states[e, step + 1, i] * log.present[e, step + 1, i],
        ]
        for e, step, i in log.acted.nonzero()
    ]
    found = rows.repeat_interleave(moves.count.long(), 0)
    assert sorted(found.tolist()) == sorted(torch.tensor(expected).tolist())
    torch.testing.assert_close(experience.team_sums(moves.reward), experience.teams.reward)


def test_a_subset_keeps_its_moves_whole():
    whole = laid_out(random_log(40))
    part, kept = whole.subset(150, 150)
    assert 100 < len(part.moves) <= 150
    assert part.moves.held_out.any()
    for end in ("source", "target"):
        original = whole.states.own[getattr(whole.moves, end)[kept.moves]]
        assert torch.equal(part.states.own[getattr(part.moves, end)], original)


@pytest.mark.parametrize("shape", [(30, 3, 4), (1, 60, 4), (2, 2, 30)])
def test_something_is_held_out_however_the_log_is_shaped(shape):
    share = laid_out(random_log(*shape)).moves.held_out.float().mean()
    assert 0.05 < share < 0.2


@pytest.mark.parametrize("discrete", [False, True])
def test_the_log_is_seen_as_the_policy_will_see_it(discrete, monkeypatch):
    monkeypatch.setattr(layout, "VALUES_PER_BLOCK", 100)
    log = patchy_log(0, discrete)
    experience = laid_out(log)
    seen = Surroundings.fit(experience, make_kernel("rbf"), seeded())
    seen = seen if discrete else seen.with_neighbours(torch.tensor([1.0, 0, 0.5]))
    present = log.present[:1, 0]
    live, _ = seen.encoder(log.observations[:1, 0], present)
    stored = seen((experience.states.team == 0).nonzero()[:, 0])
    places = torch.cdist(live.own[present[0]], stored.own).argmin(1)
    for left, right in zip(live, stored, strict=True):
        torch.testing.assert_close(left[present[0]], right[places], atol=1e-4, rtol=1e-4)


def test_the_ladders_upper_layers_equal_plain_ridge_regressions():
    experience = laid_out(patchy_log(1, discrete=True))
    moves, teams, generator = experience.moves, experience.teams, seeded()
    features = torch.randn(len(experience.states), 4, generator=generator)
    features[:, 0] = 1
    targets, extra = (torch.randn(len(table), generator=generator) for table in (moves, teams))
    ladder = Ladder(experience, features, moves.known, ridge=2.0)
    ladder.tuning, ladder.steps.ridge, ladder.team.ridge = False, 3.0, 0.5
    fit = ladder.fit(targets, extra)

    def ridge(design, y, weights, penalty):
        gram = design.T @ (design * weights[:, None]) + penalty * torch.eye(design.shape[1])
        return torch.linalg.solve(gram, design.T @ (weights * y)), gram.inverse()

    def spread(design, groups, count):
        return (torch.eye(count)[groups][:, :, None] * design[:, None]).flatten(1)

    counts, own = (moves.count * moves.known).double(), features[moves.source].double()
    centre = targets.double() @ counts / counts.sum()
    by_action, left = spread(own, moves.action, 2), targets - centre
    moments, squares = (counts * left) @ by_action, moves.action.bincount(counts * left**2)
    pooled = ladder.trend.weights(moments.view(2, 4), squares, 2.0)
    left = left - by_action @ pooled.flatten()
    actions, covariance = ridge(by_action, left, counts, 2.0)
    by_step, left = spread(by_action, teams.step[moves.team], 4), left - by_action @ actions
    steps, _ = ridge(by_step, left, counts, 3.0)
    mean = torch.eye(len(teams)).double()[moves.team].T * counts / experience.head_count
    left = mean @ (left - by_step @ steps) + extra
    team, team_covariance = ridge(mean @ by_action, left, (mean.sum(1) > 0).double(), 0.5)

    expected = pooled + (actions + team).view(2, 4) + centre * torch.eye(4)[0]
    torch.testing.assert_close(fit.weights, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(fit.by_step, steps.view(4, 2, 4), atol=1e-5, rtol=0)
    both = 4 * covariance + 9 * team_covariance
    torch.testing.assert_close(ladder.covariance(2, 3)[1], both[4:, 4:], atol=1e-5, rtol=0)


def test_soap_solves_a_badly_scaled_regression_far_better_than_adam():
    generator = seeded()
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q
    inputs = (torch.randn(200, 8, generator=generator) * torch.logspace(0, -2, 8)) @ rotation
    truth = torch.randn(8, 8, generator=generator)
    weights = [torch.zeros(8, 8, requires_grad=True) for _ in range(2)]
    soap, adam = Soap(weights[:1], weight_decay=0), torch.optim.Adam(weights[1:])
    for update in range(400):
        sum((inputs @ (weight - truth).T).square().mean() for weight in weights).backward()
        adam.param_groups[0]["lr"] = rate = 0.1 * (1 - update / 400)
        soap.step(rate)
        adam.step()
        adam.zero_grad()
    ours, theirs = ((weight - truth).abs().max() for weight in weights)
    assert 100 * ours < theirs
