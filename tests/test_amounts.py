"""Actions that are amounts: logs, the kernel and the climb against oracles, and whole fits."""

import json
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import parallel_api_test
from torch.nn.functional import one_hot

from safari_torch import (
    PaperSafari,
    Safari,
    SafariError,
    Trajectories,
    cross_fit,
    estimate,
    evaluate,
    load_policy,
    load_trajectories,
    recommend,
)
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.td3bc import TD3BC
from safari_torch.deployment.export import export
from safari_torch.embeddings.amounts import AmountKernel, as_mixture
from safari_torch.envs import Regulator
from safari_torch.envs.from_pettingzoo import PettingZoo
from safari_torch.envs.to_pettingzoo import TaskEnv
from safari_torch.learners.safari.design import Design, Smooth
from safari_torch.learners.safari.regression import Regression
from safari_torch.learners.safari.study import study_log
from safari_torch.policies.climbing import Landscape
from safari_torch.runtime.monitor import Monitor

from commands import command
from toys import seeded


def target_log(episodes=60, steps=3, agents=8, seed=0):
    """The first amount should equal the state, and the second be 7. The log draws them blindly."""
    generator = seeded(seed)
    states = 2 * torch.rand(episodes, steps + 1, agents, 1, generator=generator) - 1
    luck = torch.rand(episodes, steps, agents, 3, generator=generator)
    amounts = torch.stack([4 * luck[..., 0] - 2, (10 * luck[..., 1]).floor()], -1)
    misses = (amounts[..., 0] - states[:, :-1, :, 0]) ** 2 + (amounts[..., 1] - 7) ** 2 / 10
    return Trajectories(states, amounts, 0.2 * luck[..., 2] - misses)


@cache
def fitted(learner=Safari):
    return learner().fit(target_log())


STATES = torch.linspace(-0.8, 0.8, 8)[:, None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": torch.ones(60, 3, 8, 2).long()}, "amounts must be floats"),
        ({"actions": torch.rand(60, 3, 8, 33)}, "limit is 32"),
        ({"actions": torch.full((60, 3, 8, 2), torch.inf)}, "amount 0: inf is not a finite"),
        ({"actions": one_hot(torch.arange(8) % 2).float().expand(60, 3, 8, 2)}, "index of its 1"),
        ({"actions": torch.full((60, 3, 8), 0.5)}, "amounts need a last axis"),
        ({"legal": torch.zeros(60, 4, 8, 2).bool()}, "give bounds"),
        ({"propensities": torch.ones(60, 3, 8)}, "chances of labels"),
        ({"bounds": [20, 30]}, "hold none of its logged range"),
        ({"bounds": [1, 2, 3]}, r"must be \[low, high\]"),
        ({"bounds": {"price": [1, 2]}}, "names 'price'"),
    ],
    ids=range(10),
)
def test_bad_amounts_are_refused(change, message):
    log = target_log()
    given = {"observations": log.observations, "actions": log.actions, "rewards": log.rewards}
    with pytest.raises(SafariError, match=message):
        Trajectories(**given | change)


@given(st.integers(0, 999))
def test_a_shuffled_table_with_gaps_is_read_and_stored_whole(tmp_path_factory, seed):
    log, generator = target_log(3, 4, 3, seed), seeded(seed)
    log = log.only(
        (torch.rand(3, 4, 3, generator=generator) < 0.7)
        | torch.eye(4, 3).bool()
        | (torch.arange(4) == 3)[:, None]
    )
    at = log.present.nonzero()
    actions, rewards = (
        torch.cat([x, x[:, :1] * torch.nan], 1)
        for x in (log.actions, log.rewards.where(log.acted, torch.nan))
    )
    cells = [at, *(x[log.present].view(len(at), -1) for x in (log.observations, actions, rewards))]
    names = ["episode", "step", "agent", "x", "Dose", "n", "reward"]
    frame = pd.DataFrame(torch.cat(cells, 1).double(), columns=names)
    read = load_trajectories(
        frame.sample(frac=1, random_state=seed), columns={"amounts": ["dose", "n"]}
    )
    read.save(file := tmp_path_factory.mktemp("log") / "log.npz")
    again = load_trajectories(file)
    assert (again.labels.actions, again.labels.bounds) == (["Dose", "n"], read.labels.bounds)
    assert torch.equal(again.acted, log.acted)
    torch.testing.assert_close(again.actions.float(), log.actions, equal_nan=True)


@given(st.integers(0, 999), st.sampled_from([0.0, 2.0]))
def test_the_regression_on_amounts_equals_dense_columns(seed, lasting):
    log = target_log(4, 3, 6, seed)
    log = log.but(observations=log.observations.round(), actions=log.actions.round() // 2)
    study = study_log(log, Monitor(), horizon=None, effort=1, seed=0, device="cpu")
    scale, kernel = study.amounts
    experience = study.experience.coded(kernel(study.experience.amounts)[..., :3])
    features = torch.nn.functional.pad(experience.states(log)[:-1], (1, 0), value=1.0)
    smooth = Smooth.of(torch.eye(4)[1:], kernel.orders[:3], [torch.arange(2)] * 2)
    design = Design(torch.arange(2), torch.arange(0), 4, smooth)
    regression = Regression(experience, features, design, experience.acted, ridge=0.5)
    regression.within.lasting = lasting
    found = regression.fit_within(experience.rewards.float(), passes=1)

    own = torch.nn.functional.pad(log.observations[:, :-1], (1, 0), value=1.0)
    terms = kernel(scale(log.actions))[..., :3, None] * own[..., None, :]
    teams, agents = torch.arange(12).view(4, 3, 1), torch.arange(24).view(4, 1, 6)
    levels = [one_hot(ids.expand(4, 3, 6)) for ids in (teams, agents)]
    dense = torch.cat([own, terms.flatten(-2), *levels], -1).flatten(0, 2).double()
    penalties = torch.tensor([0.5] * 8 + [1e-9] * 12 + [1 / (lasting or 1e-12)] * 24).double()
    moment = experience.rewards.transpose(0, 1).flatten() @ dense
    expected = torch.linalg.solve(dense.T @ dense + penalties.diag(), moment)[:8]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


def test_the_kernels_means_under_noise_equal_sampled_ones():
    generator = seeded()
    kernel = AmountKernel.fit(2 * torch.rand(500, 2, generator=generator) - 1)
    mean, spread = torch.tensor([[0.3], [-0.5]]), torch.tensor([[0.1], [0.3]])
    sampled = kernel.plain(mean + spread * torch.randn(2, 200_000, generator=generator)).mean(1)
    torch.testing.assert_close(kernel.plain(mean, spread**2)[:, 0], sampled, atol=0.01, rtol=0)


def test_the_climb_is_as_good_as_a_fine_grid_in_float64():
    policy = fitted()
    climber, (step, weights, (_, _, noise)) = policy.climber, policy.row(2)
    inputs, _ = policy.representation.encoder(STATES[None].double(), torch.ones(1, 8))
    features, cloned = (x[0] for x in policy.representation.outputs(inputs, step))
    landscape = Landscape(
        climber, features, cloned, climber.slopes(weights, policy.draws[0]), noise
    )
    usual = (landscape.usual[:, 0].T - climber.kernel.centre) @ climber.kernel.mix

    def pessimistic(amounts):
        codes = (as_mixture(climber.kernel(amounts)) - as_mixture(usual)).double()
        errors = torch.einsum("np,pda,gna->gnd", features.double(), policy.draws[0].double(), codes)
        value = ((features.double() @ weights.T) * codes).sum(-1) - errors.square().mean(-1).sqrt()
        remoteness = landscape.modes.judge(amounts.permute(2, 0, 1))[1]
        return value.where(remoteness <= landscape.reach * (1 + 1e-4), -9)

    grid = torch.cartesian_prod(torch.linspace(-1, 1, 401), torch.linspace(-1, 1, 10))
    best = pessimistic(grid[:, None].expand(-1, 8, -1)).amax(0)
    found = pessimistic(landscape.climb(policy.head.but(prior_weight=0.0))[None])[0]
    torch.testing.assert_close(found, best, atol=1e-3, rtol=0)


def test_the_policy_finds_the_best_amounts_and_doubts_others(tmp_path):
    fitted().save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    amounts = policy.act(STATES.numpy(), 0)
    np.testing.assert_allclose(amounts[:, 0], STATES[:, 0], atol=0.1)
    assert amounts[:, 1].tolist() == [7] * 8
    far = [policy.uncertainty(STATES, 0, actions=[x, 7.0]).mean() for x in (1.0, 3.0, 6.0)]
    assert 5 * far[0] < far[1] < far[2]
    q = [policy.q_values(STATES, 2, actions=amounts + np.array([x, 0])) for x in (0, 1)]
    torch.testing.assert_close(q[0] - q[1], torch.ones(8).double(), atol=0.25, rtol=0)
    order, present = torch.randperm(8, generator=seeded()), torch.arange(9) < 8
    padded = policy.act(torch.cat([STATES[order], STATES[:1] * torch.nan]), 0, present=present)
    np.testing.assert_allclose(padded[:8], amounts[order], atol=5e-3)
    assert padded[8].isnan().all()
    with pytest.raises(SafariError, match="keeps its bounds"):
        recommend(policy, pd.DataFrame({"agent": [0], "state_0": [0.0]}), 0, bounds=[0, 1])
    with pytest.raises(SafariError, match="no probabilities"):
        policy.probabilities(STATES, 0)
    with pytest.raises(SafariError, match=r"need \[8, 2\]"):
        policy.q_values(STATES, 0, actions=np.zeros(8))


def test_the_estimate_holds_the_true_gain():
    # Blind amounts miss by 4/3 + 1/3, and by 1.45, at each of three steps.
    found = estimate(fitted(), target_log(seed=1))
    assert found.verdict == "better"
    assert found.gain == pytest.approx(3 * (5 / 3 + 1.45), rel=0.06)
    slopes = {row["action"]: row["difference"] for row in found.comparison["actions"]}
    assert slopes["amount_1"] == pytest.approx(0.5, abs=0.06)


def test_amounts_stay_within_the_bounds_and_out_of_a_gap_in_the_log():
    log = target_log()
    dose = log.actions[..., :1] / 4 + 1.5 * log.actions[..., :1].sign()
    paid = -((dose[..., 0] - 0.3) ** 2)
    log = Trajectories(log.observations, dose, paid)
    chosen = Safari().fit(log).act(STATES, 0)
    assert ((chosen > 1.4) & (chosen < 1.7)).all()
    assert (Safari().fit(log.but(bounds=[1.8, 9])).act(STATES, 0) - 1.8).abs().max() < 1e-6


def test_amounts_stay_within_their_own_states_band_in_rare_states_too():
    generator = seeded()
    states = torch.randn(40, 4, 20, 1, generator=generator)
    shifts = 2 * torch.rand(40, 3, 20, 1, generator=generator) - 1
    policy = Safari().fit(Trajectories(states, states[:, :-1] + shifts, shifts[..., 0]))
    asked = torch.linspace(-2.5, 2.5, 21)[:, None]
    chosen = policy.act(asked, 0) - asked
    assert chosen.max() < 1
    assert chosen[5:-5].min() > 0.6


def test_amounts_that_follow_the_state_are_not_credited_with_its_worth():
    log = target_log(100)
    states, noise = log.observations[:, :-1], log.actions[..., :1] / 10
    worth = (5 * states).sin()
    log = Trajectories(log.observations, worth + noise, (3 * worth - noise)[..., 0])
    assert ((Safari().fit(log).act(STATES, 0) - (5 * STATES).sin()) < 0).all()


def test_ordered_labels_share_strength_and_names_do_not():
    generator = seeded()
    cases = torch.randint(40, (20, 1, 20), generator=generator)
    paid = torch.randn(cases.shape, generator=generator) - ((cases - 25) / 10) ** 2
    log = Trajectories(torch.zeros(20, 1, 20, 1), cases, paid)
    named = log.but(labels=log.labels.__class__(log.labels.state, [f"x{at}" for at in range(40)]))
    truth = -(((torch.arange(40) - 25) / 10) ** 2)
    errors = [
        (Safari(beta=0).fit(x).q_values(STATES * 0, 0)[0] - truth).std() for x in (log, named)
    ]
    assert errors[0] < errors[1] / 2


def test_agents_that_share_a_bill_hold_back_together(tmp_path):
    generator = seeded()
    states = torch.rand(300, 2, 10, 1, generator=generator)
    moods, luck = (torch.rand(300, 1, n, 1, generator=generator) for n in (1, 10))
    amounts = moods + luck
    paid = (2 * amounts).mean((2, 3)) - amounts.mean((2, 3)) ** 2
    policy = Safari().fit(Trajectories(states, amounts, paid))
    assert policy.crowding is not None
    assert (policy.act(states[:20, 0], 0).mean(1) - 1).abs().max() < 0.1
    export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
    inputs = {
        "observations": states[:2, 0].numpy(),
        "step": np.array(0),
        "present": np.ones((2, 10), bool),
    }
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["actions"], inputs)
    np.testing.assert_allclose(found.mean(1), 1, atol=0.1)


def test_the_regulators_optimum_is_what_its_rule_earns_and_no_other_does():
    task = Regulator(3, 4)
    best = task.reference()

    def earned(actor):
        return float(task.rollout(actor, 40_000, 0).returns().mean())

    assert earned(best) == pytest.approx(task.optimal_return(), rel=0.015)
    for own, shared in ((0.1, 0), (-0.1, 0), (0, 0.1), (0, -0.1)):

        def nudged(view, generator, own=own, shared=shared):
            force = best(view, generator)
            return force * (1 + own) + (shared - own) * force.mean(1, True)

        assert earned(nudged) < earned(best)
    log = task.collect("medium", 40_000)
    assert task.sampled_returns(log).mean() == pytest.approx(log.returns().mean().item(), rel=0.015)
    parallel_api_test(task.parallel_env())


def test_a_large_crowd_steers_its_mean_for_the_teams_sake():
    task = Regulator(200, 4)
    policy = Safari(effort=0.05).fit(task.collect("medium", 100))
    played = task.collect("random", 50, seed=1).observations[:, 0]
    best, found = (x.mean((1, 2)) for x in (task._best(played, 0), policy.act(played, 0)))
    # Agents that each minded their own cost would push a third less.
    assert float(found @ best / (best @ best)) == pytest.approx(1, abs=0.17)


@pytest.mark.parametrize("space", [Box(-2, 2, (1, 1)), MultiDiscrete([5], start=[-2])], ids=str)
def test_pettingzoo_tasks_get_amounts_in_their_own_space(space):
    class Spaced(TaskEnv):
        def action_space(self, agent):
            return space

        def step(self, actions):
            assert all(map(space.contains, actions.values()))
            return super().step({agent: x.reshape(1) for agent, x in actions.items()})

    task = Regulator(6, 3)
    log = PettingZoo(Spaced(task)).collect("random", 60)
    assert log.labels.bounds == [[-2, 2]]
    gained = evaluate(Safari().fit(log), Spaced(task), 30)["return"] - log.returns().mean()
    assert gained > 0.6 * (task.optimal_return() - log.returns().mean())


def test_the_baselines_learn_amounts(tmp_path):
    log = target_log()
    copied = log.but(actions=log.observations[:, :-1] + log.actions[..., :1] / 20, labels=None)
    for at, policy in enumerate((Cloning().fit(copied), fitted(TD3BC))):
        policy.save(tmp_path / str(at))
        chosen = load_policy(tmp_path / str(at)).act(STATES, 2)[:, :1]
        assert (chosen - STATES).abs().mean() < 0.25
    export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")  # It checks them too.
    with pytest.raises(SafariError, match="use algo=td3bc"):
        ConservativeQ().fit(log)


def test_algorithm_1_on_amounts_equals_its_equations(tmp_path):
    log = target_log(30, 1, 2)
    PaperSafari(lengthscale=1.0, standardize=False, reward_range=[-9, 1], beta=0.1).fit(log).save(
        tmp_path / "policy"
    )
    policy, query, dose = load_policy(tmp_path / "policy"), STATES[[2, 5]], torch.tensor([0.5, 6])
    states, amounts = log.observations[:, 0, :, 0].double(), log.actions[:, 0, 0].double()
    low, high = torch.tensor(log.labels.bounds).T
    points = torch.cat([states, amounts], 1)
    points = torch.cat([points, torch.cat([query[:, 0], dose])[None]])
    points[:, 2:] *= 2 * 2**0.5 / (high - low)
    gram = (-torch.cdist(points, points).square() / 2).exp()
    solved = torch.linalg.solve(gram[:30, :30] + torch.eye(30), gram[30, :30])
    lower = solved @ (log.team_rewards[:, 0] + 9) / 10 - 0.1 * (1 - solved @ gram[30, :30]).sqrt()
    assert policy.q_values(query, 0, actions=dose)[0] == pytest.approx(
        10 * float(lower) - 9, abs=1e-5
    )
    assert policy.act(query, 0)[:, 1].frac().eq(0).all()


def test_a_table_of_prices_goes_through_every_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = target_log(1, 40, 20)
    at = log.acted.nonzero()[:, 1:]
    cells = [x[0, :40].reshape(800, -1) for x in (log.observations, log.actions + 10, log.rewards)]
    names = ["step", "agent", "demand", "<b>price", "stock", "reward"]
    frame = pd.DataFrame(torch.cat([at, *cells], 1), columns=names)
    frame.to_csv("log.csv", index=False, sep=";", decimal=",")
    frame[:20].drop(columns=names[4:]).to_csv("today.csv", index=False)
    (tmp_path / "columns.yaml").write_text("amounts: [<b>price, stock]")
    words = "data.columns=columns.yaml", "data.bounds={stock:[0,15]}"
    command("data", "log.csv", *words, "--plots", "log.html")
    assert "2 amounts" in capsys.readouterr().out
    command("train", "env=none", "data.path=log.csv", *words, "hydra.run.dir=run")
    assert "raising 'stock' by 1" in capsys.readouterr().out
    assert (
        json.loads((tmp_path / "run/metrics.json").read_text())["estimate"]["verdict"] == "better"
    )
    command("act", "run", "today.csv", "out.csv")
    chosen = pd.read_csv("out.csv")
    assert (chosen["stock"] == 15).all()
    # So small a log's support leaves out a sixth of its amounts, and with them some best prices.
    misses = (chosen["<b>price"] - frame["demand"][:20] - 10).abs()
    assert misses.median() < 0.02
    assert misses.max() < 0.5
    command("report", "run")
    for page in ("log.html", "run/report.html"):
        assert "&lt;b&gt;price" in (tmp_path / page).read_text()


def test_a_log_without_an_effect_gets_no_verdict():
    log = target_log()
    log = log.but(rewards=log.rewards.roll(1, 0))
    found = cross_fit(Safari(), log, Safari().fit(log))
    assert found.gain_low < 0 < found.gain_high
