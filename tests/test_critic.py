"""The default learner's stages, each against a slow float64 oracle."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot, softplus

from safari_torch import Trajectories
from safari_torch.learners.safari.batches import Batches
from safari_torch.learners.safari.design import Design, Smooth
from safari_torch.learners.safari.experience import Experience
from safari_torch.learners.safari.regression import Regression
from safari_torch.learners.safari.study import study_log
from safari_torch.learners.training.optimiser import Soap
from safari_torch.policies.selectors import Crowding, Split
from safari_torch.policies.team import contrast_variances
from safari_torch.posteriors.blocks import BlockPosterior
from safari_torch.runtime.monitor import Monitor

from toys import random_log, seeded


def patchy_log(seed):
    """Agents share states, come and go, and some episodes end."""
    generator = seeded(seed)
    states = torch.randint(3, (5, 7, 6, 2), generator=generator).float()
    present = torch.rand(5, 7, 6, generator=generator) < 0.85
    present[..., 0] = True
    terminated = torch.rand(5, 6, generator=generator) < 0.1
    terminated[0] = False
    actions = torch.randint(3, (5, 6, 6), generator=generator)
    rewards = torch.randn(5, 6, 6, generator=generator)
    return Trajectories(states, actions, rewards, present, terminated, n_actions=3)


@given(st.integers(0, 999))
def test_the_layout_keeps_every_move(seed):
    log = patchy_log(seed)
    experience = Experience.of(log, 6, seeded())
    states, width = experience.states(log), experience.counts.shape[-1]
    assert torch.equal(experience.counts.sum(-1).T, log.present.sum(-1).float())
    for episode, step, agent in log.acted.nonzero().tolist():
        at = step, episode, agent
        slot, action = divmod(int(experience.cells[at]), 3)
        assert torch.equal(states[step, episode, slot], log.observations[episode, step, agent])
        assert action == log.actions[episode, step, agent]
        later = log.present[episode, step + 1 :, agent]
        assert experience.known[at] == (later[0] or not later.any())
        if later[0]:
            after = states[step + 1, episode, experience.targets[at]]
            assert torch.equal(after, log.observations[episode, step + 1, agent])
        else:
            assert experience.targets[at] == width


@given(st.integers(0, 999), st.sampled_from([0.0, 2.0]))
def test_levels_that_are_eliminated_equal_dense_columns(seed, lasting):
    """With everyone present, team levels are free columns, and agent levels shrunken ones."""
    log = patchy_log(seed)
    log = Trajectories(log.observations, log.actions.clamp_min(0), log.rewards, n_actions=3)
    experience = Experience.of(log, 6, seeded())
    features = torch.nn.functional.pad(experience.states(log)[:-1] - 1, (1, 0), value=1.0)
    smooth = Smooth.of(torch.tensor([[-1, 0.5, 2]]), torch.tensor([0]), [torch.tensor([0, 2])])
    design = Design(torch.tensor([0, 1, 1]), torch.tensor([0, 1]), 3, smooth)
    regression = Regression(experience, features, design, experience.acted, ridge=0.5)
    regression.within.lasting = lasting
    found = regression.fit_within(experience.rewards.float(), passes=1)

    own = features.take_along_dim(experience.cells[..., None] // 3, 2).double()
    rows = design.expand(one_hot(experience.cells % 3, 3)[..., None] * own[..., None, :])
    teams, agents = torch.arange(30).view(6, 5, 1), torch.arange(30).view(1, 5, 6)
    levels = [one_hot(ids.expand(6, 5, 6)) for ids in (teams, agents)]
    dense = torch.cat([rows, *levels], -1).flatten(0, 2)
    penalties = torch.tensor([0.5] * 11 + [1e-9] * 30 + [1 / (lasting or 1e-12)] * 30).double()
    moment = experience.rewards.flatten() @ dense
    expected = torch.linalg.solve(dense.T @ dense + penalties.diag(), moment)[:11]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@given(st.integers(0, 999))
def test_steps_weights_that_are_eliminated_equal_dense_columns(seed):
    generator, log = seeded(seed), random_log(12, 5, 3, seed=seed)
    experience = Experience.of(log, 5, seeded())
    features = torch.nn.functional.pad(experience.states(log)[:-1, ..., :1], (1, 0), value=1.0)
    none = Smooth.of(torch.zeros(0, log.n_actions), torch.arange(0), [])
    design = Design(torch.tensor([0, 1]), torch.tensor([0, 1]), log.n_actions, none)
    regression = Regression(experience, features.float(), design, experience.acted, ridge=0.5)
    terms, slopes = (torch.randn(5, *shape, generator=generator) for shape in ((12, 2), (2, 1)))
    noise = torch.randn(5, 12, 1, generator=generator)
    targets = 3 * terms @ slopes + noise
    regression.compare_teams(terms[..., :0], torch.tensor([], dtype=torch.long))
    assert not regression.allow_for_steps((noise - terms @ terms.pinverse() @ noise)[..., 0], terms)
    assert regression.allow_for_steps(targets[..., 0], terms)
    found = regression.fit(targets.expand(-1, -1, 3), passes=1).total

    dense, left = torch.block_diag(*terms).double(), targets.flatten().double()
    covariances = [torch.eye(60) + ratio * dense @ dense.T for ratio in torch.logspace(-3, 4, 15)]
    likeliest = min(covariances, key=lambda c: 60 * (left @ c.inverse() @ left).log() + c.logdet())
    rows, precision = regression.sums.double() / 3, likeliest.inverse()
    gram = rows.T @ precision @ rows + 0.5 * torch.eye(design.size)
    expected = torch.linalg.solve(gram, rows.T @ precision @ (left - left.mean()))
    expected[0] += left.mean()
    torch.testing.assert_close(found, design.collapse(expected), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("agents", [40, 1500])
def test_each_move_gets_its_own_next_value_even_in_a_window_of_a_huge_team(agents):
    log = random_log(3, 4, agents)
    present = log.present.clone()
    present[:, 2:, ::7] = False
    log = Trajectories(log.observations, log.actions, log.rewards, present)
    study = study_log(log, Monitor(), horizon=None, effort=1, seed=0, device="cpu")
    batches = Batches(study, 1, Monitor())
    batch = batches.of(torch.arange(12), min(100, agents - batches.width), held=False)
    found, known = batches.next_values(batch, lambda inputs, *_: inputs.own)
    after = study.encoder.own(log.observations).where(present[..., None], 0).transpose(0, 1)[1:]
    counted = batch.acted & known
    assert counted.sum() > 0.8 * 12 * batches.width
    torch.testing.assert_close(found[counted], after.flatten(0, 1)[counted])


def regression_problem(weights):
    generator = seeded()
    rows = torch.randn(400, len(weights), generator=generator, dtype=torch.float64)
    return rows, rows @ weights + 0.5 * torch.randn(400, generator=generator, dtype=torch.float64)


def test_a_posterior_with_a_base_equals_the_direct_solution():
    rows, targets = regression_problem(torch.ones(4).double())
    posterior = BlockPosterior(rows[:6].T @ rows[:6], 6, torch.ones(1, 4), caution=0)
    posterior.base = rows[6:9].T @ rows[6:9] / 10
    posterior.least_noise = posterior.noise + 50  # So that it stays where it starts
    posterior.tune(targets[:6] @ rows[:6], targets[:6] @ targets[:6], passes=3)
    prior = posterior.base + 50 * posterior.variances.diag()
    covariance = (prior.inverse() + rows[:6].T @ rows[:6] / 50).inverse()
    moment = targets[:6] @ rows[:6]
    torch.testing.assert_close(posterior.mean(moment), covariance @ moment / 50)
    base = torch.randn(40_000, 3, generator=seeded(1), dtype=torch.float64) @ rows[6:9] / 10**0.5
    found = posterior.draws(40_000, seeded(2), base).T.cov()
    torch.testing.assert_close(found, covariance, atol=0.03 * float(covariance.max()), rtol=0)


def test_the_evidence_keeps_a_real_block_and_drops_an_idle_one():
    truth = torch.cat([torch.linspace(-2, 2, 10), torch.zeros(10)]).double()
    rows, targets = regression_problem(truth)
    posterior = BlockPosterior(rows.T @ rows, 400, torch.eye(2).repeat_interleave(10, 1), caution=2)
    posterior.tune(targets @ rows, targets @ targets, passes=25)
    found = posterior.mean(targets @ rows)
    torch.testing.assert_close(found[:10], truth[:10], atol=0.1, rtol=0)
    assert found[10:].abs().max() < 1e-3
    assert posterior.noise.sqrt() == pytest.approx(0.5, abs=0.05)
    deviations = posterior.covariance().diagonal().sqrt()[:10]
    assert deviations.tolist() == pytest.approx([0.5 / 400**0.5] * 10, rel=0.2)


def test_doubt_that_all_actions_share_drops_out_of_gamma():
    features, log_prior = torch.ones(1, 1), torch.tensor([[0.75, 0.25]]).log()
    draws = torch.tensor([[[9.0, 11.0], [-5.0, -7.0]]])
    assert contrast_variances(features, log_prior, draws).tolist() == [pytest.approx([0.25, 2.25])]


@given(st.integers(0, 999))
def test_the_split_reaches_the_optimum_that_gradient_ascent_finds(seed):
    generator = seeded(seed)
    features = torch.nn.functional.pad(torch.randn(1, 9, 2, generator=generator), (1, 0), value=1.0)
    preference, directions = (torch.randn(9, n, generator=generator) for n in (3, 4))
    usual = torch.tensor([[0.3] * 3, [0.1] * 3, [0.6] * 3])
    prices = 2 * torch.rand(1, 10, generator=generator)
    crowding = Crowding(
        columns=torch.arange(3),
        directions=directions,
        kinks=torch.zeros(1, 4),
        usual=usual,
        prices=prices,
        turns=48,
    )

    def value(chances):
        embedding = features[0].T.double() @ chances / 9
        shares = embedding[0]
        loads = (
            softplus(embedding.flatten() @ directions.double()),
            (shares - 0.3) ** 2,
            (shares - shares.clamp(0.1, 0.6)) ** 2,
        )
        return (chances * preference).sum() / 9 - torch.cat(loads) @ prices[0].double()

    logits = torch.zeros(9, 3, dtype=torch.float64)
    for _ in range(200):
        logits += 2 * torch.func.grad(value)(logits.softmax(1))
    chances, tolls = Split(crowding, features, torch.full((1, 9), 1 / 9), torch.tensor([0]))(
        preference
    )
    assert value(chances.double()) > value(logits.softmax(1)) - 0.01
    assert (chances * (preference + tolls)).sum() / 9 == pytest.approx(
        float(value(chances.double())), abs=1e-4
    )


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
