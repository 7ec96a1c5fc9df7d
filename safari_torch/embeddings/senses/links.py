"""The mean embedding of an agent's linked neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from safari_torch.embeddings.neighbours import take
from safari_torch.embeddings.senses.sketch import FARTHEST, Sketch
from safari_torch.runtime.parts import Part


def linked_sums(values: Tensor, links: Tensor) -> Tensor:
    """`[batch, n, c]`: each agent's sum of `values` over its `links` `[batch, n, k]`."""
    batch, agents, width = values.shape
    is_link = (links >= 0) & (links != torch.arange(agents, device=links.device)[:, None])
    if torch.compiler.is_exporting():
        return (take(values, links.clamp_min(0)) * is_link[..., None]).sum(2)
    starts = torch.arange(batch, device=links.device)[:, None, None] * agents
    sizes, named = is_link.sum(-1).flatten(), (links + starts)[is_link]
    sums = embedding_bag(named, values.reshape(-1, width), sizes.cumsum(0) - sizes, mode="sum")
    return sums.view(batch, agents, width)


class Links(Part, tag="links"):
    """Some directions in the sum and the mean of `(φ(s_j), 1)` over an agent's present neighbours.

    Without `axes` it gives those themselves.
    """

    sketch: Sketch
    axes: Tensor | None  # [φ + 1, 2 · R], for the sum and then the mean
    centres: Tensor | None  # [R]
    count: int  # Of the R columns that are used
    spills: bool  # Whether the log shows that actions reach along the links

    def terms(self, states: Tensor) -> Tensor:
        """`[..., d] -> [..., 2 · R]`: an agent's part in its neighbours' sums and means."""
        terms = pad(self.sketch(states), (0, 1), value=1.0)
        return torch.cat([terms, terms], -1) if self.axes is None else terms @ self.axes

    def forward(self, states: Tensor, present: Tensor, links: Tensor) -> Tensor:
        """`[batch, n, d] -> [batch, n, count]`."""
        terms = pad(self.terms(states), (0, 1), value=1.0)
        sums = linked_sums(terms.where(present[..., None], 0), links)
        total, mean = sums[..., :-1].chunk(2, -1)
        mean = mean / sums[..., -1:].clamp_min(1)
        if self.centres is None:
            return torch.cat([total, mean], -1)
        return (total + mean - self.centres)[..., : self.count].clamp(-FARTHEST, FARTHEST)
