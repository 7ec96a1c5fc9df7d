"""Permutation-invariant embeddings of a population, on GPyTorch kernels."""

from safari_torch.embeddings.exact import MeanEmbedding
from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.kernels import NeuralTangentKernel, UnitLinearKernel, make_kernel

__all__ = [
    "FiniteMeanEmbedding",
    "MeanEmbedding",
    "NeuralTangentKernel",
    "UnitLinearKernel",
    "make_kernel",
]
