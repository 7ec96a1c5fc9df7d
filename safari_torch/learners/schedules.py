"""Theorem 1's β, for each kind of spectrum."""

import math

from safari_torch.runtime.errors import require

SPECTRA = ("finite", "exponential", "polynomial")


def theorem_beta(
    spectrum: str,
    constant: float,
    episodes: int,
    horizon: int,
    features: int,
    actions: int,
    decay: float | None = None,
    delta: float = 0.05,
) -> float:
    """With `d = 2·features + 1`, the unknown `constant` c, and γ the `decay`:

    - finite: `c·max(d, γ)·H·√log(max(d, γ)·H·N/δ)`; by default γ is the linear kernel's rank;
    - exponential: `c·H·√(d·log(H·N/δ)^(1 + 2/γ))`; by default γ is 1;
    - polynomial: `c·N^((d + 1)/(d + γ))·H·√(d·log(H·N/δ))`; by default γ is d.

    Example:
        >>> round(theorem_beta("exponential", 1, episodes=10, horizon=2, features=1, actions=2), 2)
        50.8
    """
    require(spectrum in SPECTRA, f"schedule must be one of {', '.join(SPECTRA)}, not {spectrum!r}")
    require(decay is None or decay > 0, f"decay must be above 0, not {decay}")
    require(0 < delta < 1, f"delta must be between 0 and 1, not {delta}")
    size, odds = 2 * features + 1, horizon * episodes / delta
    if spectrum == "finite":
        rank = max(size, decay or (features + 1) ** 2 * actions)
        return constant * rank * horizon * math.sqrt(math.log(rank * odds))
    if spectrum == "exponential":
        return constant * horizon * math.sqrt(size * math.log(odds) ** (1 + 2 / (decay or 1)))
    growth = episodes ** ((size + 1) / (size + (decay or size)))
    return constant * growth * horizon * math.sqrt(size * math.log(odds))
