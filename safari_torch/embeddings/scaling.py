"""Putting state columns on one scale."""

import torch
from torch import Tensor

from safari_torch.data.checks import VALUES_PER_BLOCK, by_frames, frame_blocks
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.parts import Part


class Scaling(Part, tag="scaling"):
    """`x -> (x - centre) / spread` by column, in float64."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def fit(cls, log: Trajectories, standardize: bool = True) -> Scaling:
        """Mean 0 and variance 1 over the logged states; the identity without `standardize`."""
        total = torch.zeros(log.n_features, dtype=torch.float64, device=log.device)
        if not standardize:
            return cls(centre=total, spread=total + 1)
        # Measured from a logged state, a constant column is exactly 0 and offsets cost no digits.
        origin = sample_states(log, 1, torch.Generator().manual_seed(0))[0].double()
        squares, count = total.clone(), int(log.present.count_nonzero())
        for at in frame_blocks(log.observations):
            offsets = (
                (log.observations[at] - origin)
                .masked_fill_(~log.present[at][..., None], 0)
                .flatten(0, 2)
            )
            total += offsets.sum(0)
            squares += offsets.square_().sum(0)
        spread = (squares / count - (total / count).square()).clamp_min(0).sqrt()
        return cls(centre=origin + total / count, spread=spread.where(spread > 0, 1))

    def forward(self, states: Tensor) -> Tensor:
        return (states.double() - self.centre) / self.spread


def sample_states(log: Trajectories, count: int, generator: torch.Generator) -> Tensor:
    """`[count, d]`: logged states, drawn with replacement from a CPU `generator`."""
    heads = by_frames(lambda there: there.sum(-1), log.present).flatten()
    ends = heads.cumsum(0)
    ranks = torch.randint(int(ends[-1]), (count,), generator=generator, device="cpu").to(log.device)
    frames = torch.searchsorted(ends, ranks, right=True)
    episodes, steps = frames // log.present.shape[1], frames % log.present.shape[1]
    within = ranks - (ends - heads)[frames]
    size = max(1, VALUES_PER_BLOCK // log.n_agents)
    agents = [
        (log.present[episode, step].cumsum(-1) <= rank[:, None]).sum(-1)
        for episode, step, rank in zip(
            *(x.split(size) for x in (episodes, steps, within)), strict=True
        )
    ]
    return log.observations[episodes, steps, torch.cat(agents)]
