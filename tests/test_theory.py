"""The theory's instruments."""

import math
from functools import cache

import pytest
import torch

from safari_torch import PaperSafari, evaluate
from safari_torch.embeddings import make_kernel
from safari_torch.envs import Linear
from safari_torch.evaluation.theory import spectra
from safari_torch.evaluation.theory.lemmas import decompose
from safari_torch.learners.schedules import theorem_beta

from toys import seeded

TASK = Linear(horizon=3)
LITERAL = {"kernel": "linear", "lengthscale": 1.0, "standardize": False, "reward_range": (0, 1)}


@cache
def fitted(beta, episodes=60, quality="random"):
    return PaperSafari(beta=beta, **LITERAL).fit(TASK.collect(quality, episodes))


@pytest.mark.parametrize("beta", [0, 0.1, 5])
def test_lemma_1s_terms_sum_to_the_suboptimality(beta):
    found = decompose(fitted(beta), TASK, seeded(), paths=100, draws=1)
    assert sum(found[1:4]) == pytest.approx(found.suboptimality, abs=1e-12)
    assert found.optimisation <= 0
    assert found.suboptimality == pytest.approx(evaluate(fitted(beta), TASK).suboptimality, rel=0.2)


def test_a_large_beta_makes_the_sandwich_and_the_bound_hold_and_none_does_not():
    wide, none = (decompose(fitted(beta), TASK, seeded()) for beta in (1.5, 0))
    assert (wide.sandwich, none.sandwich) == (1, 0)
    assert wide.spurious < 0
    result = evaluate(fitted(1.5), TASK)
    assert result.suboptimality < wide.intrinsic < result.bound
    assert evaluate(fitted(3), TASK).bound == pytest.approx(2 * result.bound)


def test_the_schedules_by_the_formulas():
    sizes, log = {"episodes": 100, "horizon": 5, "features": 2, "actions": 3}, math.log(1e4)
    assert theorem_beta("finite", 2, **sizes) == pytest.approx(270 * math.log(27e4) ** 0.5)
    assert theorem_beta("exponential", 2, **sizes, decay=2) == pytest.approx(10 * 5**0.5 * log)
    assert theorem_beta("polynomial", 2, **sizes) == pytest.approx(10 * 100**0.6 * (5 * log) ** 0.5)
    policy = PaperSafari(beta=2, schedule="finite").fit(TASK.collect("random", 5))
    assert policy.head.beta == theorem_beta("finite", 2, 5, 3, 6, 3)


def test_the_spectrum_is_finite_and_only_a_broad_log_covers_it():
    policy = fitted(1, 500)
    values = spectra.spectrum(policy.steps[0])
    assert int((values > 1e-12).sum()) == 108
    logdets = [(500 * spectra.spectrum(step)).log1p().sum().item() for step in policy.steps]
    assert spectra.effective_dimension(policy) == pytest.approx(max(logdets))
    narrow = spectra.coverage_constant(fitted(1, 500, "expert"), 108)
    assert narrow < 1e-12 < 1e-6 < spectra.coverage_constant(policy, 108) <= values[107]


def test_the_embeddings_error_of_two_far_points_is_a_binomials():
    crowd = torch.tensor([[0.0], [100]], dtype=torch.float64)
    errors = spectra.embedding_errors(make_kernel("rbf"), crowd, (4, 400), seeded(), draws=2000)
    assert errors.square().mean(1).tolist() == pytest.approx([1 / 8, 1 / 800], rel=0.1)
    assert errors[1].quantile(0.95) < spectra.embedding_bound(400)
