"""The estimate from the log, on tasks whose values are known."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import (
    PaperSafari,
    Safari,
    SafariError,
    Trajectories,
    cross_fit,
    estimate,
    evaluate,
)
from safari_torch.data.fingerprints import fingerprints, seen_steps
from safari_torch.envs import Epidemic
from safari_torch.evaluation.verdict.folds import first_half

from toys import random_log, seeded, sign_log, wear_log, weather_log

QUICK = Safari(effort=0.1)


@cache
def signs():
    """Its best policy earns 0.5 a step for 4 steps, and the log earns 0."""
    log = sign_log(200, own_rewards=True)
    return log, QUICK.fit(log)


def test_a_real_gain_is_found_and_bounded():
    found = cross_fit(QUICK, *signs())
    assert (found.verdict, found.low < 2 < found.high) == ("better", True)
    assert found.high - found.low < 1
    assert "assumes that the log holds" in found.reason


def test_fitting_noise_is_no_gain():
    log = random_log(60, 5, 6)
    learner = PaperSafari(beta=0, ridge=1e-3)
    found = cross_fit(learner, log, learner.fit(log))
    assert (found.verdict, found.low < 2.5 < found.high) == ("unknown", True)
    assert found.high - found.low < 2.5


def test_a_bad_policy_is_judged_worse_on_another_log():
    other = sign_log(200, seed=1, own_rewards=True)
    found = estimate(signs()[1], other.but(rewards=-other.rewards))
    assert (found.verdict, found.low < -2 < found.high) == ("worse", True)


def test_an_ongoing_log_is_judged_per_step():
    log = wear_log(80)
    found = cross_fit(QUICK, log, QUICK.fit(log))
    assert -0.4 < found.low < -0.285 < found.high < -0.2


def test_what_agents_do_to_each_other_counts_in_a_small_log():
    task = Epidemic(horizon=20)
    log = task.collect("medium", 30, seed=1)
    policy = QUICK.fit(log)
    found = cross_fit(QUICK, log, policy)
    assert found.low < evaluate(policy, task).mean_return < found.high


def test_episodes_that_were_cut_do_not_lower_the_estimate():
    present = torch.ones(100, 5, 6, dtype=torch.bool)
    present[:50, 2:] = False
    log = sign_log()
    log = log.but(present=present, rewards=log.rewards * 0 + 1)
    assert cross_fit(QUICK, log, QUICK.fit(log)).value == pytest.approx(4, abs=0.05)


def test_no_interval_without_data_or_coverage():
    small, (log, policy) = random_log(2, 2, 3), signs()
    other = sign_log(seed=1, own_rewards=True)
    idle = other.but(actions=0 * other.actions, rewards=0 * other.rewards)
    for found, reason in (
        (cross_fit(QUICK, small, QUICK.fit(small)), "too small"),
        (estimate(policy, idle), "hardly ever shows"),
    ):
        assert (found.low, found.high, found.verdict) == (None, None, "unknown")
        assert reason in found.reason
    with pytest.raises(SafariError, match="was fitted on all of this log"):
        estimate(policy, log[:100])


def test_lasting_noise_widens_the_interval_and_hides_a_small_gain():
    log = weather_log(100)
    found = estimate(Safari(effort=0.05).fit(log[:50]), log[50:])
    assert (found.verdict, found.gain_low < 10 < found.gain_high) == ("unknown", True)


def test_fitted_steps_are_recognised_in_a_longer_log():
    log = wear_log(30, 10)
    early = Trajectories(log.observations[:, :20], log.actions[:, :20], log.rewards[:, :20])
    assert seen_steps(log, fingerprints(early))[0].tolist() == 20 * [True] + 10 * [False]
    few_states = [Epidemic(3).collect("random", 20, seed) for seed in (0, 1)]
    known = fingerprints(few_states[0])
    assert [seen_steps(log, known).float().mean() for log in few_states] == [1, 0]


@given(st.sampled_from([(9, 3, 2), (1, 40, 3), (3, 20, 3), (2, 3, 20)]), st.integers(0, 99))
def test_the_halves_share_out_every_move_once(shape, seed):
    log = random_log(*shape, seed=seed)
    present = torch.rand(log.present.shape, generator=seeded(seed)) < 0.95
    numbers = torch.arange(log.actions.numel()).view(log.actions.shape)
    log = Trajectories(log.observations, log.actions, numbers, present, ongoing=len(log) == 1)
    halves = map(log.only, (first_half(log, seed), ~first_half(log, seed)))
    first, second = (part.rewards[part.acted].tolist() for part in halves)
    assert sorted(first + second) == numbers[log.acted].tolist()
    assert 0.3 < len(first) / int(log.acted.sum()) < 0.7
