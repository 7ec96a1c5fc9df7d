"""The online baselines."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import evaluate, load_policy
from safari_torch.baselines.online.credit import (
    counterfactual_advantages,
    counterfactual_values,
    differenced,
    lambda_returns,
)
from safari_torch.baselines.online.learners import Online
from safari_torch.envs import Fleet, Navigation

from toys import seeded

TERMS = torch.tensor([[1.0, 3], [2, 0], [5, 4]])
CHOICES, CHANCES = torch.tensor([1, 0, 0]), torch.tensor([[0.25, 0.75], [0.5, 0.5], [1, 0]])


def test_the_counterfactual_advantage_worked_out_on_paper():
    """Q is 3 + 2 + 5 = 10. The first agent's baseline is 0.25 · 8 + 0.75 · 10 = 9.5."""
    values = counterfactual_values(TERMS, CHOICES, vote=False)
    assert values.tolist() == [[8, 10], [10, 8], [10, 9]]
    taken = counterfactual_advantages(values, CHANCES).gather(1, CHOICES[:, None])
    assert taken.flatten().tolist() == [0.5, 1, 0]


def test_under_the_vote_only_a_pivotal_agent_has_an_advantage():
    """All taking action 0 is worth 8, and action 1 is worth 7. The first agent is outvoted."""
    values = counterfactual_values(TERMS, CHOICES, vote=True)
    assert values.tolist() == [[8, 8], [8, 7], [8, 7]]
    assert counterfactual_advantages(values, CHANCES)[:, 0].tolist() == [0, 0.5, 0]


def test_lambda_returns_worked_out_on_paper():
    found = lambda_returns(torch.tensor([[1.0, 2, 4]]), torch.tensor([[9.0, 6, 8]]), 0.5, 0.5)
    assert found.tolist() == [[3.75, 5, 4]]


@given(st.integers(0, 100), st.floats(0, 0.98), st.floats(0.5, 1))
def test_differencing_keeps_the_discounted_sum(seed, carry, discount):
    rewards = torch.randn(2, 9, generator=seeded(seed), dtype=torch.float64)
    weights = discount ** torch.arange(9).double()
    torch.testing.assert_close(differenced(rewards, carry, discount) @ weights, rewards @ weights)


@pytest.mark.parametrize(("method", "least"), [("coma_o", 40), ("vdn", 40), ("iac", 25)])
def test_they_learn_to_navigate(method, least):
    task = Navigation(3, horizon=12)
    assert evaluate(Online(method, rounds=8).fit(task), task, 50).score > least


def test_a_voting_policy_shares_one_legal_action_and_is_stored(tmp_path):
    task = Fleet(9, horizon=3)
    Online("coma", rounds=2).fit(task).save(tmp_path)
    log, policy = task.collect("random", 20), load_policy(tmp_path)
    states, legal = log.observations[:, 0], log.legal[:, 0]
    assert not policy.act(states, 0).diff().any()
    assert legal.gather(-1, policy.act(states, 0, legal=legal)[..., None]).all()
