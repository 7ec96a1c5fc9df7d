"""The default learner, on tasks whose answers are known."""

from dataclasses import replace

import pytest
import torch

from safari_torch import Safari, Trajectories, evaluate
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.envs import Epidemic, Linear, Navigation
from safari_torch.runtime.monitor import Monitor

from exam.episodic import Charging
from toys import (
    investment_log,
    littering_log,
    quitting_log,
    seeded,
    sign_log,
    wear_log,
    weather_log,
)


class Chosen(Monitor):
    def chose(self, settings):
        self.settings = settings


def alike(*states, agents=5):
    """One population of like agents for each state."""
    return torch.tensor(states, dtype=torch.float64).view(len(states), 1, -1).expand(-1, agents, -1)


def choices(policy, *states, step=0):
    return policy.act(alike(*states), step)[:, 0].tolist()


@pytest.mark.parametrize("kernel", ["deep", "rbf", "ntk"])
@pytest.mark.parametrize("own_rewards", [False, True])
def test_credit_reaches_the_right_agent(kernel, own_rewards):
    policy = Safari(kernel).fit(sign_log(own_rewards=own_rewards))
    assert choices(policy, [-1, 0], [-0.5, 1], [0.5, -1], [1, 0]) == [0, 0, 1, 1]


def test_a_pay_off_40_steps_away_is_taken_only_while_there_is_time():
    policy = Safari(beta=0).fit(investment_log())
    assert [choices(policy, 0, 1, step=step) for step in (0, 15, 25)] == [[1, 0], [1, 0], [0, 0]]
    expected = torch.tensor([[0.9, 0.95], [3.0, 1.0]], dtype=torch.float64)
    torch.testing.assert_close(policy.q_values(alike(0, 1), 0)[:, 0], expected, atol=0.02, rtol=0)


def test_own_rewards_are_used_for_the_team_and_not_selfishly():
    policy = Safari().fit(littering_log())
    assert [choices(policy, 0.5, step=step) for step in (0, 3, 4)] == [[0], [0], [1]]


@pytest.mark.parametrize(("pay", "best"), [(1.0, 0), (-1.0, 1)])
def test_leaving_ends_an_agents_rewards(pay, best):
    assert choices(Safari().fit(quitting_log(pay)), 0) == [best]


def test_a_gap_or_a_cut_is_not_an_end():
    actions = torch.randint(2, (200, 6, 4), generator=seeded())
    present = torch.ones(200, 7, 4, dtype=torch.bool)
    present[:, 2] = actions[:, 1] == 0
    present[:80, 5:] = False
    log = Trajectories(torch.ones(200, 7, 4, 1), actions, -1.0 - 0.1 * actions, present)
    q = Safari(beta=0).fit(log).q_values(alike(1), 0)[0, 0]
    assert q.tolist() == pytest.approx([-6, -6.1], abs=0.05)


def test_an_ongoing_log_gives_a_policy_without_steps():
    policy = Safari().fit(wear_log())
    assert choices(policy, 5, 20, 38, 60, step=None) == [0, 0, 1, 1]


def test_records_that_stop_together_are_not_agents_that_end():
    log = wear_log()
    present = log.present.clone()
    present[:, 140:, :50] = False
    log = Trajectories(log.observations, log.actions, log.rewards, present, ongoing=True)
    assert choices(Safari().fit(log), 5, 20, 38, 60, step=None) == [0, 0, 1, 1]


def test_a_first_action_is_credited_with_a_team_reward_60_steps_later():
    """Action 1 always costs 1. Taken at step 0, it also pays 3 at the last step."""
    actions = torch.randint(2, (300, 60, 10), generator=seeded())
    states = actions[:, :1] * (torch.arange(61) > 0)[:, None].float()
    rewards = -actions.float().mean(-1)
    rewards[:, -1] += 3 * states[:, -1].mean(-1)
    policy = Safari(effort=0.3).fit(Trajectories(states[..., None], actions, rewards))
    taken = [policy.act(states[:50, step, :, None], step).float().mean() for step in (0, 1, 30)]
    assert taken == pytest.approx([1, 0, 0], abs=0.02)


@pytest.mark.parametrize("own_rewards", [False, True])
@pytest.mark.parametrize("final_observation", [False, True])
def test_rewards_and_moves_may_change_with_the_step(own_rewards, final_observation):
    """Action 1 pays ±1 by step. Only at step 2 does it also win a token, worth 3 at the end."""
    pays = torch.tensor([1.0, -1, -1, 1, -1, -1])[:, None]
    actions = torch.randint(2, (300, 6, 5), generator=seeded())
    tokens = actions[:, 2:3] * (torch.arange(7) > 2)[:, None].float()
    rewards = pays * actions + 3 * tokens[:, :-1] * (torch.arange(6) == 5)[:, None]
    states = tokens[:, : 6 + final_observation, :, None]
    policy = Safari().fit(
        Trajectories(states, actions, rewards if own_rewards else rewards.mean(-1))
    )
    assert [choices(policy, 0, step=step)[0] for step in range(6)] == [1, 0, 1, 1, 0, 0]


def test_a_drifting_crowd_does_not_pose_as_a_tariff_that_follows_the_clock():
    task = Charging()
    policy = Safari(effort=0.05).fit(task.collect("medium", 200))
    assert evaluate(policy, task, episodes=30).score > 90


def test_the_control_variate_cancels_lasting_noise_and_keeps_the_objective():
    monitor = Chosen()
    policy = Safari(discount=1.0).fit(weather_log(), monitor)
    assert monitor.settings["persistence"] == pytest.approx(0.97, abs=0.05)
    assert [choices(policy, 0, 1, step=step) for step in (17, 19)] == [[1, 1], [0, 0]]


@pytest.mark.parametrize("team_only", [False, True])
def test_the_epidemic_is_solved_without_a_control_variate(team_only):
    task, monitor = Epidemic(), Chosen()
    log = task.collect("medium", 500)
    log = Trajectories(log.observations, log.actions, log.team_rewards) if team_only else log
    assert evaluate(Safari(effort=0.25).fit(log, monitor), task).suboptimality < 0.15
    assert monitor.settings["discount"] > 0.99


def test_a_short_fit_beats_the_navigation_log():
    task = Navigation()
    policy = Safari(effort=0.2).fit(task.collect("medium", 250))
    assert evaluate(policy, task, episodes=30).score > 65


def test_units_order_and_numbering_make_no_difference():
    task = Linear()
    log, order, labels = task.collect("medium", 300), [3, 1, 5, 0, 2, 4], torch.tensor([2, 0, 1])

    def disguise(states):
        changed = states.double()[..., order] * torch.logspace(-4, 4, 6) + 1e5
        return torch.nn.functional.pad(changed, (1, 0), value=7.0)

    disguised = Trajectories(
        disguise(log.observations), labels[log.actions], 1e4 * log.rewards - 3e6
    )
    states, learner = log.observations[:50, 2], Safari(effort=0.3)
    q = learner.fit(disguised).q_values(disguise(states), 2)[..., labels]
    plain, reseeded = (replace(learner, seed=s).fit(log).q_values(states, 2) for s in (0, 1))
    difference = ((q + 6 * 3e6) / 1e4 - plain).abs().mean()
    assert difference < 3 * (reseeded - plain).abs().mean() < 0.1 * plain.mean()


def test_uncertainty_grows_away_from_the_log_and_scales_with_beta():
    log = sign_log(own_rewards=True)
    # The second column never matters, so a network is free to ignore it. Leave a hole in it.
    log.observations[..., 1] = log.observations[..., 1].sign() * 4 + log.observations[..., 1] / 4
    one, two = (Safari(beta=beta, effort=0.1).fit(log) for beta in (1.0, 2.0))
    states = alike([1, 4], [1, 0], [1, 15], [1, 100])
    familiar, hole, far, farther = one.uncertainty(states, 0)[:, 0].mean(-1)
    assert 3 * familiar < hole
    assert 3 * familiar < far < farther
    torch.testing.assert_close(two.uncertainty(states, 3), 2 * one.uncertainty(states, 3))


def test_an_action_that_the_log_never_shows_is_avoided():
    log = sign_log(own_rewards=True)
    log = Trajectories(log.observations, log.actions, log.rewards - 5, n_actions=3)
    policy = Safari(effort=0.1).fit(log)
    assert (policy.act(log.observations[:, 0], 0) != 2).all()


def test_a_declared_range_bounds_the_teams_value_only():
    log = sign_log(own_rewards=True)
    policy = Safari(reward_range=(-0.1, 0.1), beta=0, effort=0.1).fit(log)
    best = policy.q_values(torch.tensor([[1.0, 0], [-1, 0]]), 3).amax(-1)
    assert best.mean().item() == pytest.approx(0.1)
    assert best[0] - best[1] > 0.7


def test_cloning_copies_the_log():
    log = sign_log()
    copied = Trajectories(log.observations, log.observations[:, :-1, :, 1] > 0, log.rewards)
    assert choices(Cloning().fit(copied), [1, -1], [-1, 1]) == [0, 1]


@pytest.mark.parametrize(("team", "litters"), [(True, 0), (False, 1)])
def test_cql_serves_the_team_only_when_summed(team, litters):
    assert choices(ConservativeQ(team, alpha=0.03).fit(littering_log()), 0.5) == [litters]


def test_holidays_that_bring_promotions_and_sales_are_not_their_effect():
    generator = seeded()
    holidays = (torch.rand(1, 70, 1, generator=generator) < 0.3).float()
    actions = (torch.rand(1, 70, 40, generator=generator) < 0.1 + 0.8 * holidays).long()
    states = torch.randn(1, 71, 40, 1, generator=generator)
    rewards = 4 * holidays - 0.5 * actions + torch.randn(1, 70, 40, generator=generator)
    policy = Safari(effort=0.01).fit(Trajectories(states, actions, rewards, ongoing=True))
    assert not policy.act(states[0]).any()


@pytest.mark.parametrize("shape", [(2000, 1, 1), (1, 2000, 1), (200, 10, 1)])
def test_an_agent_alone_gets_each_actions_plain_effect(shape):
    generator, effects = seeded(), torch.tensor([0.0, 0.5, -10.0])
    actions = torch.multinomial(torch.tensor([0.6, 0.35, 0.05]), 2000, True, generator=generator)
    states, noise = torch.randn(2, *shape, generator=generator)
    log = Trajectories(states[..., None], actions.view(shape), effects[actions].view(shape) + noise)
    log = log.one_by_one() if shape[1] == 1 else log.but(ongoing=shape[0] == 1)
    q = Safari(effort=0.01).fit(log).q_values(torch.zeros(1, 1), step=log.n_steps - 1)[0]
    assert (q - q[0]).tolist() == pytest.approx(effects.tolist(), abs=0.4)
