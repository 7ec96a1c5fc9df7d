import math

import pytest
import torch

from safari_torch.learners.head import Belief, PessimisticHead
from safari_torch.posteriors import GramPosterior
from safari_torch.posteriors.features import FeaturePosterior, held_out_gains
from safari_torch.posteriors.shared import SharedTrend

from toys import seeded


def regression(rows, seed):
    table = torch.randn(rows, 6, generator=seeded(seed), dtype=torch.float64)
    return table[:, :5], table[:, 5] + table[:, 0]


def test_one_point_worked_on_paper():
    one = torch.ones(1, 1, dtype=torch.float64)
    posterior = GramPosterior.fit(one, 6 * one[0], ridge=2.0)
    assert posterior.mean(one).item() == pytest.approx(2)
    assert posterior.width(one, one[0]).item() == pytest.approx(math.sqrt((1 - 1 / 3) / 2))
    assert posterior.effective_dimension() == pytest.approx(math.log(1.5))


def test_the_two_forms_agree():
    (features, targets), (queries, _) = regression(40, 0), regression(7, 1)
    dual = GramPosterior.fit(features @ features.T, targets, 0.3)
    primal, cross = FeaturePosterior(features.T @ features), queries @ features.T
    widths = ((queries @ primal.covariance(0.3)) * queries).sum(1).sqrt()
    torch.testing.assert_close(queries @ primal.weights(targets @ features, 0.3), dual.mean(cross))
    torch.testing.assert_close(widths, dual.width(cross, queries.square().sum(1)))
    assert primal.effective_dimension(0.3) == pytest.approx(dual.effective_dimension())


def test_held_out_gains_equal_the_drop_in_squared_error():
    (x, y), (held_x, held_y) = regression(40, 0), regression(9, 1)
    ridges = torch.tensor([0.1, 10.0], dtype=torch.float64)
    gains = held_out_gains(
        FeaturePosterior(x.T @ x), y @ x, held_x.T @ held_x, held_y @ held_x, ridges
    )
    for ridge, gain in zip(ridges, gains, strict=True):
        left = held_y - held_x @ torch.linalg.solve(x.T @ x + ridge * torch.eye(5), y @ x)
        assert gain.item() == pytest.approx((held_y @ held_y - left @ left).item())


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


def test_a_group_that_ignores_the_shared_trend_gets_none_of_it():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2, 500, 3, generator=generator, dtype=torch.float64)
    rows[..., 0], rows[1, 40:] = 1, 0
    truth = torch.tensor([[1.0, 2, -3], [5, 0, 0]], dtype=torch.float64)
    targets = (rows @ truth[..., None])[..., 0]
    trend = SharedTrend(FeaturePosterior(rows.mT @ rows), 1e-6)
    found = trend.weights((targets[:, None] @ rows)[:, 0], targets.square().sum(1), 1.0)
    torch.testing.assert_close(found, truth, atol=0.15, rtol=0)
