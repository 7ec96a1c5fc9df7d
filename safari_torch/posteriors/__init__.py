"""Ridge regression with its uncertainty, over a Gram matrix or over features.

Both forms give a mean and a width, `λ^(-1/2) · (posterior variance)^(1/2)`, so that Γ is β times
the width. Both factorise in float64 themselves: GPyTorch's `ExactGP` switches to conjugate
gradients above 800 points, and its variance is then inexact.
"""

from safari_torch.posteriors.gram import GramPosterior

__all__ = ["GramPosterior"]
