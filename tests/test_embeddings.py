import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch.embeddings import FiniteMeanEmbedding, MeanEmbedding, exact, make_kernel
from safari_torch.embeddings.kernels import KERNELS, pairwise
from safari_torch.embeddings.neighbours import DENSE_LIMIT, nearest_others

import oracles
from toys import seeded

every_kernel = pytest.mark.parametrize("name", KERNELS)


def crowds(count, agents, seed=0, features=3):
    return torch.randn(count, agents, features, generator=seeded(seed), dtype=torch.float64)


@every_kernel
def test_kernels_follow_their_formula_and_assumption_1(name):
    points, kernel = crowds(1, 30)[0], make_kernel(name, 1.3)
    gram = pairwise(kernel, points, points)
    expected = oracles.KERNELS[name](1.3)(points.numpy()[:, None], points.numpy())
    np.testing.assert_allclose(gram, expected, atol=1e-7)
    np.testing.assert_allclose(kernel(points, diag=True), 1, atol=1e-12)
    assert torch.linalg.eigvalsh(gram).min() > -1e-9


def test_spectra_decay_in_the_papers_order():
    points = crowds(1, 300, features=2)[0]
    tail = {
        name: torch.linalg.eigvalsh(pairwise(make_kernel(name), points, points)).flip(0)[120]
        for name in KERNELS
    }
    assert abs(tail["linear"]) < 1e-12 < tail["rbf"] < tail["matern"] < tail["laplace"]
    assert tail["rbf"] < tail["ntk"]


@every_kernel
@pytest.mark.parametrize("block", [4, 11, 512])
def test_exact_products_match_the_oracle_across_blocks(name, block, monkeypatch):
    monkeypatch.setattr(exact, "PAIRS_PER_BLOCK", block**2)
    left, right = crowds(7, 5) + 50, crowds(6, 3, seed=1) + 50
    present = torch.rand(7, 5, generator=seeded()) < 0.7
    present[:, 2] = True
    left[~present] = torch.nan
    kept = [crowd[there].numpy() for crowd, there in zip(left, present, strict=True)]
    kernel, embedding = oracles.KERNELS[name](0.9), MeanEmbedding(make_kernel(name, 0.9))
    cross = [[oracles.mean_kernel(kernel, x, y) for y in right.numpy()] for x in kept]
    gram = [[oracles.mean_kernel(kernel, x, y) for y in kept] for x in kept]
    np.testing.assert_allclose(embedding(left, right, present), cross, atol=1e-6)
    np.testing.assert_allclose(embedding(left, None, present), gram, atol=1e-6)


def test_float32_is_used_only_within_the_tolerance():
    populations = crowds(6, 20)
    for lengthscale, rounds in ((2.0, True), (0.05, False)):
        kernel = make_kernel("rbf", lengthscale)
        error = MeanEmbedding(kernel, 1e-5)(populations) - MeanEmbedding(kernel)(populations)
        assert error.abs().max() < 1e-6
        assert error.any() == rounds


@pytest.mark.parametrize("active_dims", [None, (0, 2)])
def test_a_users_kernel_plugs_in(active_dims):
    dims = 3 if active_dims is None else 2
    kernel = gpytorch.kernels.RBFKernel(ard_num_dims=dims, active_dims=active_dims).double()
    kernel.lengthscale = torch.linspace(0.5, 2, dims)
    populations = crowds(4, 5)
    for candidate in (kernel, kernel + gpytorch.kernels.RQKernel().double()):
        with torch.no_grad():
            flat = populations.flatten(0, 1)
            expected = candidate(flat).to_dense().view(4, 5, 4, 5).mean((1, 3))
            torch.testing.assert_close(MeanEmbedding(candidate)(populations), expected)


@given(st.sampled_from(list(KERNELS)), st.permutations(range(6)), st.integers(0, 3))
def test_order_and_masked_agents_make_no_difference(name, order, ghosts):
    populations, kernel = crowds(3, 6), make_kernel(name)
    padded = torch.cat([torch.full((3, ghosts, 3), torch.nan), populations[:, order]], 1)
    present = ~padded[..., 0].isnan()
    finite = FiniteMeanEmbedding.fit(kernel, crowds(1, 50, seed=1)[0], 20)
    torch.testing.assert_close(finite(padded, present), finite(populations))
    torch.testing.assert_close(
        MeanEmbedding(kernel)(padded, None, present), MeanEmbedding(kernel)(populations)
    )


@every_kernel
def test_gradients_are_right(name):
    kernel, other = make_kernel(name), crowds(2, 2, seed=1)
    finite = FiniteMeanEmbedding.fit(kernel, crowds(1, 20, seed=2)[0], 5)
    populations = crowds(2, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: MeanEmbedding(kernel)(x, other), populations)
    assert torch.autograd.gradcheck(finite, populations)
    MeanEmbedding(kernel.requires_grad_())(populations).sum().backward()
    assert populations.grad.isfinite().all()
    assert kernel.raw_lengthscale.grad.abs() > 0


@every_kernel
def test_finite_features_approach_the_exact_form(name):
    kernel, populations = make_kernel(name, 2.0), crowds(20, 30)
    truth, errors = MeanEmbedding(kernel)(populations), []
    for count in (3, 256):
        embedded = FiniteMeanEmbedding.fit(kernel, crowds(1, 600, seed=1)[0], count)(populations)
        errors.append((embedded @ embedded.T - truth).abs().max())
    assert errors[1] < min(0.01, errors[0] / 5)


def test_the_residual_restores_the_variance_far_from_the_landmarks():
    finite = FiniteMeanEmbedding.fit(make_kernel("rbf"), crowds(1, 200)[0], 64)
    assert finite.residual(finite.landmarks).max() < 1e-9
    assert finite.residual(finite.landmarks + 30).min() > 0.999


@pytest.mark.parametrize("agents", [9, DENSE_LIMIT + 5])
def test_nearest_neighbours_match_sorting(agents):
    points = crowds(2, agents)
    points[:, :3] = points[:, :1]
    distances = (points[:, :, None] - points[:, None]).norm(dim=-1) + 1e9 * torch.eye(agents)
    found = distances.gather(2, nearest_others(points, 4))
    torch.testing.assert_close(found, distances.sort().values[..., :4])
