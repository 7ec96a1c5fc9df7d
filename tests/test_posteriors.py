import math

import pytest
import torch

from safari_torch.policies.head import Belief, PessimisticHead
from safari_torch.posteriors import GramPosterior


def test_one_point_worked_on_paper():
    one = torch.ones(1, 1, dtype=torch.float64)
    posterior = GramPosterior.fit(one, 6 * one[0], ridge=2.0)
    assert posterior.mean(one).item() == pytest.approx(2)
    assert posterior.width(one, one[0]).item() == pytest.approx(math.sqrt((1 - 1 / 3) / 2))
    assert posterior.effective_dimension() == pytest.approx(math.log(1.5))


def test_ties_from_clipping_go_to_the_best_legal_unclipped_value():
    mean = torch.tensor([[5.0, 9.0, 7.0], [-3.0, -1.0, -2.0]])
    legal = torch.tensor([[True, False, True], [True, True, True]])
    head = PessimisticHead(beta=2.0, prior_weight=0.0)
    decision = head(Belief(mean, torch.full((2, 3), 0.5), legal, bounds=(0.0, 2.0)))
    assert decision.action.tolist() == [2, 1]
    assert decision.value.tolist() == [2, 0]


def test_only_the_teams_mean_is_clipped():
    mean = torch.tensor([[-3.0], [4.0], [1.0], [5.0]])
    bounds, teams = (torch.zeros(2), torch.ones(2)), torch.tensor([0, 0, 1, 1])
    belief = Belief(mean, 0 * mean, bounds=bounds, shares=torch.full((4,), 0.5), teams=teams)
    assert PessimisticHead(beta=1.0, prior_weight=0.0)(belief).value.tolist() == [-3, 4, -1, 3]
