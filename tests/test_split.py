"""Populations that must split."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import Safari, SafariError, Trajectories, cross_fit, evaluate
from safari_torch.envs import Fleet, Linear
from safari_torch.runtime.seeding import allocate, derive_seed

from exam.crowds import Stalls
from toys import crossroads_cost, crossroads_log, seeded

CROWD = torch.zeros(1000, 1)


def test_two_thirds_go_left_and_the_estimate_knows_its_cost():
    log, learner = crossroads_log(varied=True), Safari(effort=0.3)
    policy = learner.fit(log)
    assert policy.probabilities(CROWD, 0)[0, 0].item() == pytest.approx(2 / 3, abs=0.02)
    drawn, again = (policy.act(CROWD, 0, generator=seeded()) for _ in range(2))
    assert torch.equal(drawn, again)
    assert drawn.float().mean().item() == pytest.approx(1 / 3, abs=0.06)
    found = cross_fit(learner, log, policy)
    assert (found.verdict, found.value) == ("better", pytest.approx(-2 / 3, abs=0.02))


@pytest.mark.parametrize("noise", [0, 0.02])
def test_shares_that_the_log_never_shows_are_avoided(noise):
    log = crossroads_log(varied=False)
    log = log.but(rewards=log.rewards + noise * torch.randn(500, 1, generator=seeded()))
    left = Safari(effort=0.3).fit(log).probabilities(CROWD, 0)[0, 0].item()
    assert crossroads_cost(left) <= crossroads_cost(0.5)


def test_a_fleet_is_spread_out_and_the_policy_serves_a_larger_one():
    policy = Safari(effort=0.15).fit(Fleet(horizon=6).collect("medium", 300))
    for vehicles in (100, 1000):
        result = evaluate(policy, Fleet(vehicles, horizon=6), episodes=20)
        assert result.score > 80
        assert result.mean_return < result.upper_bound


@pytest.mark.parametrize("layout", ["line", "ring", "grid"])
def test_a_huge_fleet_comes_close_to_the_linear_programme(layout):
    task = Fleet(20_000, 5, layout, barred=[[0, 1]])
    log = task.rollout(task.reference(), 2, 0)
    assert 0.96 * task.upper_bound() < log.returns().mean() < 1.003 * task.upper_bound()
    assert not log.legal[log.observations[..., 0] == 1][:, 2].any()


def test_a_fleets_step_worked_out_on_paper():
    task = Fleet(4, zones=3, move_cost=0.1)
    task.demand[0] = torch.tensor([0.0, 0.4, 0.3])
    zones, reward = task.step(
        torch.tensor([[0, 0, 1, 2]]), torch.tensor([[0, 2, 0, 0]]), 0, seeded()
    )
    assert (zones[0, 0], reward.item()) == (0, pytest.approx(0.4 + 0.25 - 0.1 / 4))
    with pytest.raises(SafariError, match="no edge"):
        Fleet(barred=[[0, 2]])


@given(st.integers(0, 1000), st.integers(1, 60))
def test_an_allocation_rounds_each_groups_split(seed, agents):
    generator = seeded(seed)
    kinds = torch.rand(2, 3, generator=generator, dtype=torch.float64).softmax(1)
    groups = torch.randint(2, (4, agents), generator=generator)
    actions = torch.nn.functional.one_hot(allocate(kinds[groups], generator), 3)
    for group in range(2):
        inside = (groups == group)[..., None]
        assert ((actions * inside).sum(1) - inside.sum(1) * kinds[group]).abs().max() < 2
        assert ((actions * inside).sum(1) - inside.sum(1) * kinds[group]).cumsum(1).abs().max() < 1


@pytest.mark.parametrize("own_rewards", [False, True])
def test_noise_is_no_reason_to_split(own_rewards):
    generator = seeded()
    states = torch.randint(3, (200, 5, 50), generator=generator)
    actions = torch.randint(3, states.shape, generator=generator)
    rewards = (states == actions) + torch.randn(states.shape, generator=generator)
    log = Trajectories(states[..., None], actions, rewards if own_rewards else rewards.mean(-1))
    chances = Safari(effort=0.1).fit(log).probabilities(torch.arange(3.0)[:, None], 0)
    assert torch.equal(chances, torch.eye(3).double())


@pytest.mark.parametrize("episodes", [10, 15])
def test_a_tiny_narrow_log_is_no_reason_to_split(episodes):
    log = Linear().collect("expert", episodes, derive_seed(2, "log"))
    assert (
        Safari(seed=2, effort=0.1).fit(log).probabilities(log.observations[:, 0], 0).amax(-1).mean()
        > 0.95
    )


def test_agents_with_continuous_states_are_split():
    task = Stalls(horizon=4)
    assert evaluate(Safari(effort=0.1).fit(task.collect("habits", 300)), task, 20).score > 85
