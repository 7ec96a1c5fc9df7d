import numpy as np
import pytest
import torch

from safari_torch import PaperSafari, SafariError, Trajectories, evaluate
from safari_torch.envs import Linear

import oracles
from toys import quitting_log, random_log, seeded


def literal(log, kernel="rbf", beta=0.05, ridge=0.5):
    """The learner with nothing rescaled, and the oracle, on the same log."""
    policy = PaperSafari(kernel, 1.7, beta, ridge, standardize=False, reward_range=(0, 1)).fit(log)
    populations = [
        [states[there].numpy() for states, there in zip(*episode, strict=True)]
        for episode in zip(log.observations, log.present, strict=True)
    ]
    leaders = log.acted.byte().argmax(-1, keepdim=True)
    actions = log.actions.gather(-1, leaders)[..., 0].numpy()
    kernel = oracles.KERNELS[kernel](1.7)
    rewards = log.team_rewards.numpy()
    return policy, oracles.Algorithm1(
        populations, actions, rewards, log.n_actions, kernel, beta, ridge
    )


def assert_same(policy, oracle):
    population = random_log(agents=6, seed=9).observations[0, 0].numpy()
    for step in range(oracle.horizon):
        q, gamma = oracle.for_every_agent(population, step)
        np.testing.assert_allclose(policy.q_values(population, step=step), q, atol=1e-6)
        np.testing.assert_allclose(policy.uncertainty(population, step=step), gamma, atol=1e-6)


@pytest.mark.parametrize("kernel", oracles.KERNELS)
def test_matches_the_transcription(kernel):
    policy, oracle = literal(random_log(30), kernel)
    assert_same(policy, oracle)
    assert np.mean((np.array(oracle.unclipped) > 0) & (np.array(oracle.unclipped) < 1)) > 0.8


def test_matches_where_both_clips_bind():
    policy, oracle = literal(random_log(30, scale=4.0), beta=1.0, ridge=0.2)
    assert_same(policy, oracle)
    assert np.mean(np.array(oracle.unclipped) < 0) > 0.03
    assert np.mean(np.array(oracle.unclipped) > 1) > 0.03


def test_matches_with_more_than_800_episodes():
    assert_same(*literal(random_log(810, steps=2, agents=2, actions=2), ridge=0.01))


def test_matches_with_crowds_large_enough_for_float32_pairs():
    assert_same(*literal(random_log(80, steps=8, agents=14)))


def test_matches_with_absent_agents_own_rewards_and_an_unused_action():
    log = random_log(25, agents=5)
    present = torch.rand(log.present.shape, generator=seeded()) < 0.6
    present[..., 3:] = True
    rewards = torch.rand(log.actions.shape, generator=seeded())
    states = log.observations.where(present[..., None], torch.nan)
    assert_same(*literal(Trajectories(states, log.actions, rewards, present, n_actions=4)))


def test_units_change_nothing_by_default():
    log = random_log(40)
    scale, shift = torch.tensor([1e3, 1e-3]), torch.tensor([1e7, -5.0])
    changed = Trajectories(log.observations * scale + shift, log.actions, 50 * log.rewards - 7)
    states = log.observations[:3, 0]
    torch.testing.assert_close(
        PaperSafari().fit(changed).q_values(states * scale + shift, 0),
        50 * PaperSafari().fit(log).q_values(states, 0) - 7 * 3,
    )


@pytest.mark.parametrize(("pay", "best"), [(1.0, 0), (-1.0, 1)])
def test_the_reward_shift_is_no_bonus_for_staying_alive(pay, best):
    policy = PaperSafari().fit(quitting_log(pay, episodes=400, agents=1))
    assert policy.act(torch.zeros(1, 1), step=0).item() == best


def test_a_cut_episode_is_bootstrapped_not_ended():
    present = torch.ones(60, 4, 2, dtype=torch.bool)
    present[:30, 2:] = False
    ones = torch.ones(60, 4, 2, 1)
    log = Trajectories(ones, torch.zeros(60, 3, 2), torch.ones(60, 3), present)
    policy = PaperSafari(beta=0, reward_range=(0, 2)).fit(log)
    assert policy.q_values(ones[0, 0], step=0)[0, 0].item() == pytest.approx(3)


def gaps(quality, episodes, **settings):
    task, learner = Linear(), PaperSafari("linear", **settings)
    policies = [learner.fit(task.collect(quality, episodes, seed)) for seed in range(3)]
    return np.mean([evaluate(policy, task).suboptimality for policy in policies])


def test_suboptimality_falls_as_episodes_grow():
    assert gaps("medium", 1000) < gaps("medium", 30) / 3


def test_pessimism_helps_where_coverage_is_poor():
    assert gaps("expert", 100) < gaps("expert", 100, beta=0) / 2


def test_a_log_too_large_is_refused():
    with pytest.raises(SafariError, match="at most 15000 episodes"):
        PaperSafari().fit(random_log(20_000, steps=1, agents=2))


def test_own_reward_is_the_first_acting_agents():
    log = random_log(15)
    own = torch.rand(log.actions.shape, generator=seeded(), dtype=torch.float64)
    present = log.present.clone()
    present[:5, :, 0] = False
    leaders = torch.cat([own[:5, :, 1], own[5:, :, 0]])
    found = PaperSafari(own_reward=True).fit(log.but(rewards=own, present=present))
    expected = PaperSafari().fit(log.but(rewards=leaders, present=present))
    torch.testing.assert_close(*(p.q_values(log.observations[:, 0], 0) for p in (found, expected)))
    with pytest.raises(SafariError, match="each agent's reward"):
        PaperSafari(own_reward=True).fit(log)
