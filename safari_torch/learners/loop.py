"""Pessimistic value iteration: the one backward loop."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from safari_torch.policies.head import Belief, Decision, PessimisticHead
from safari_torch.runtime.monitor import Monitor


class Backup(NamedTuple):
    """One step's regression. `unit` turns its values into the log's reward units."""

    belief: Belief
    residual: float | Tensor
    effective_dimension: float | Tensor
    unit: float


class Backups(Protocol):
    def backup(self, step: int, next_values: Tensor | None) -> Backup:
        """Regress reward plus next value, and give the posterior at the logged states.

        `next_values` is the head's value for the previous call's states; `None` at first.
        """
        ...


def backward_induction(
    regression: Backups, head: PessimisticHead, steps: Iterable[int], monitor: Monitor | None
) -> Decision:
    """Run `V̂_h = max_a Q̂_h` over `steps`, last step first, and return the final decision."""
    values, curves = None, []
    for step in steps:
        belief, residual, dimension, unit = regression.backup(step, values)
        decision = head(belief)
        values = decision.value
        if monitor is not None:
            chosen = decision.uncertainty.gather(-1, decision.action[..., None])
            figures = {
                "uncertainty": unit * chosen.mean(),
                "bellman_residual": unit * residual,
                "clipped_share": decision.clipped.float().mean(),
                "effective_dimension": dimension,
            }
            curves.append((step, figures))
    # Read at the end, so that a GPU does not wait for the host at each step.
    for step, figures in curves:
        assert monitor is not None
        monitor.record({f"by_step/{tag}": float(value) for tag, value in figures.items()}, step)
    return decision
