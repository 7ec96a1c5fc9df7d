"""Who follows the policy in a trial, and who today's rule."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from safari_torch.runtime.errors import require

POLICY, CONTROL, OUTSIDE = GROUPS = "policy", "control", "outside"
DRAWS, BALANCED_COLUMNS = 100, 8


@dataclass(frozen=True)
class Groups:
    """The group of each unit's `key`. The keys of periods are steps, counted from 0."""

    roles: tuple[str, ...]  # Of the ids in a key: of episode, agent and step
    members: dict[str, str]

    def of(self, keys: Iterable[str]) -> np.ndarray:
        """A unit that was not drawn, such as an agent that joins, draws a lot by its own key."""
        return np.array([self.members.get(key) or self._lot(key) for key in keys])

    @cached_property
    def _terms(self) -> tuple[bytes, float]:
        """A salt that depends on the whole draw, and the share of the units that take part."""
        salt = hashlib.sha256(repr(sorted(self.members.items())).encode()).digest()
        return salt, np.mean([group != OUTSIDE for group in self.members.values()]).item()

    def _lot(self, key: str) -> str:
        (salt, share), is_over = self._terms, self.roles == ("step",)
        luck = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6, key=salt).digest())
        return OUTSIDE if is_over else GROUPS[min(2, int(2 * luck / 2**48 / share))]


def balanced(traits: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """`[U]`: two equal groups of `size` units in all, and the rest outside.

    Of many draws, it keeps the one whose groups are nearest in the means of `traits` `[U, K]`.
    """
    count = len(traits)
    require(size <= count, f"the trial needs {size} units, and the table has {count}")
    centred = traits - traits.mean(0)
    scaled = centred / centred.std(0).clip(1e-30)
    sizes, axes = np.linalg.eigh(scaled.T @ scaled)
    scaled = (scaled @ (axes / np.sqrt(sizes.clip(1e-6 * count))))[:, -BALANCED_COLUMNS:]
    chosen, best = random.permutation(count)[:size], (np.inf, np.arange(0))
    signs, own = np.resize([1.0, -1.0], size), scaled[chosen]
    for _ in range(DRAWS):
        draw = random.permutation(signs) * random.choice([1, -1])
        best = min(best, (np.linalg.norm(draw @ own), draw), key=lambda x: x[0])
    groups: Any = np.full(count, OUTSIDE, object)
    groups[chosen] = np.where(best[1] > 0, POLICY, CONTROL)
    return groups


def schedule(blocks: int, length: int, random: np.random.Generator) -> np.ndarray:
    """`[steps]`: in each pair of blocks, a coin says which follows the policy."""
    firsts = random.integers(2, size=-(-blocks // 2))
    return np.array(GROUPS, object)[np.stack([firsts, 1 - firsts], 1).flat[:blocks]].repeat(length)
