"""Cells of like states. A team is then its shares of agents by cell and action."""

import torch
from torch import Tensor

from safari_torch.learners.team.experience import Experience
from safari_torch.parts import Part

MOST_CELLS, SAMPLE = 64, 1 << 14
CLUSTER_COUNTS, LLOYD_ROUNDS = (2, 3, 4, 6, 8, 12, 16, 24, 32), 10
# Clusters stand for continuous states only if they leave this share of the variance.
TIGHT = 0.03


class Cells(Part):
    """An agent is in the cell with the nearest centre. Shared columns are the team's context."""

    columns: Tensor
    centres: Tensor  # [cells, columns]
    shared: Tensor  # The columns on which a population's agents always agree

    @classmethod
    def fit(cls, experience: Experience, generator: torch.Generator) -> Cells:
        """The combinations of the discrete columns; without any, tight clusters or one cell."""
        states = experience.states
        rows = torch.arange(len(states), device=states.team.device)
        if len(rows) > SAMPLE:
            rows = torch.randint(len(rows), (SAMPLE,), generator=generator, device=rows.device)
        own, beside = states.own[rows], (rows + 1).clamp_max(len(states) - 1)
        together = states.team[beside] == states.team[rows]
        differs = (states.own[beside] != own)[together].any(0)
        shared = ~differs & (own.amin(0) < own.amax(0))
        columns: list[int] = []
        keys = torch.zeros_like(rows)
        codes = {
            at: own[:, at].unique(return_inverse=True)[1] for at in differs.nonzero()[:, 0].tolist()
        }
        for at in sorted(codes, key=lambda at: int(codes[at].max())):
            finer = (keys * len(own) + codes[at]).unique(return_inverse=True)[1]
            if finer.max() < min(MOST_CELLS, len(own) // 8):
                columns, keys = [*columns, at], finer
        used = rows.new_tensor(sorted(columns)) if columns else differs.nonzero()[:, 0]
        centres = own[:, used].unique(dim=0) if columns else _clusters(own[:, used])
        return cls(columns=used, centres=centres, shared=shared.nonzero()[:, 0])

    def forward(self, own: Tensor) -> Tensor:
        """Standardised states `[..., d]` give cells `[...]`."""
        if len(self.centres) == 1:
            return torch.zeros_like(own[..., 0], dtype=torch.long)
        return _nearest(own[..., self.columns], self.centres)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return (centres.square().sum(1) - 2 * points @ centres.T).argmin(-1)


def _clusters(points: Tensor) -> Tensor:
    centres, variance = (
        points.mean(0, keepdim=True),
        points.var(0, correction=0).sum() if points.numel() else 0,
    )
    points = points[:: -(-len(points) // 2048)]
    for count in CLUSTER_COUNTS if variance and len(points) > 8 * CLUSTER_COUNTS[-1] else ():
        while len(centres) < count:
            farthest = (points - centres[_nearest(points, centres)]).norm(dim=1).argmax()
            centres = torch.cat([centres, points[farthest, None]])
        for _ in range(LLOYD_ROUNDS):
            found = _nearest(points, centres)
            totals = torch.zeros_like(centres).index_add_(0, found, points)
            centres = totals / found.bincount(minlength=count).clamp_min(1)[:, None]
        if (points - centres[found]).square().sum(1).mean() < TIGHT * variance:
            return centres
    return points.mean(0, keepdim=True)
