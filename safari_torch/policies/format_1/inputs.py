"""What a policy of format 1 sees of a population."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.neighbours import nearest_others, take
from safari_torch.runtime.parts import Part

RANKED, NOISE = 4, 1e-4
NEIGHBOURS, DISTRICT, LARGEST_OFFSET, FAR_AWAY = 4, 14, 6.0, 1e9


class Inputs(NamedTuple):
    """What N agents see. A part that is not used has size 0 on its second axis."""

    own: Tensor  # [N, d]
    crowd: Tensor  # [N, m]
    offsets: Tensor  # [N, k, d], from the agent's state to each neighbour's


class CrowdSummary(Part, tag="1/CrowdSummary"):
    """The leading principal components of the embedding over the log, and their ranks.

    A rank is piecewise linear between logged quantiles, and resolves what the log holds often.
    Where populations pile up at the end of a range, such as at "none infected", a flag says so.
    """

    centre: Tensor  # [embedding]
    projection: Tensor  # [embedding, components]
    knots: Tensor  # [ranked, KNOTS + 1]
    limits: Tensor  # [2, components], the logged range
    piles: Tensor  # Which ends of the ranked components' ranges get a flag

    def forward(self, embeddings: Tensor) -> Tensor:
        """`[..., embedding] -> [..., summary]`, held within the logged range."""
        components = ((embeddings - self.centre) @ self.projection).clamp(*self.limits)
        starts, gaps = self.knots[:, :-1] + NOISE, self.knots.diff(dim=1) + NOISE
        ranks = ((components[..., :RANKED, None] - starts) / gaps).clamp(0, 1).mean(-1)
        flags = _at_ends(components, self.limits)[..., self.piles]
        return torch.cat([components, 3 * ranks - 1.5, 2 * flags], -1)

    def excess(self, embeddings: Tensor) -> Tensor:
        """`[...]`: the squared distance by which the components leave the logged range."""
        components = (embeddings - self.centre) @ self.projection
        return (components - components.clamp(*self.limits)).square().sum(-1)


def _at_ends(components: Tensor, limits: Tensor) -> Tensor:
    gaps = torch.cat([(components - limit)[..., :RANKED] for limit in limits], -1)
    return (gaps.abs() < NOISE).to(components.dtype)


class Neighbourhood(Part, tag="1/Neighbourhood"):
    """Which agents count as near: those closest in some weighted columns."""

    columns: Tensor
    weights: Tensor
    spread: Tensor  # [NEIGHBOURS + 1, d], of the offsets

    def find(self, states: Tensor, present: Tensor) -> Tensor:
        """`[batch, n, d] -> [batch, n, DISTRICT]`. An agent stands in for any that it lacks."""
        size = states.shape[1]
        places = (states[..., self.columns] * self.weights).where(present[..., None], FAR_AWAY)
        # An export cannot ask how many agents there are, so it always makes up the number.
        extra = DISTRICT + 1 if torch.compiler.is_exporting() else max(0, DISTRICT + 1 - size)
        places, present = pad(places, (0, 0, 0, extra), value=FAR_AWAY), pad(present, (0, extra))
        found = nearest_others(places, DISTRICT)[:, :size]
        itself = torch.arange(size, device=states.device)[:, None]
        return found.where(take(present[..., None], found)[..., 0], itself)

    def around(self, states: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest `[batch, n, NEIGHBOURS]`, and the `DISTRICT` nearest's mean state."""
        found = self.find(states, present)
        return found[..., :NEIGHBOURS], take(states, found).mean(2)

    def offsets(self, own: Tensor, others: Tensor) -> Tensor:
        """`[..., d]` and `[..., k, d]` give scaled offsets `[..., k, d]`."""
        return ((others - own[..., None, :]) / self.spread).clamp_(-LARGEST_OFFSET, LARGEST_OFFSET)


class Encoder(Part, tag="1/Encoder"):
    """Gives each agent its own state, its population's summary and its neighbours' offsets.

    Own states are held within the logged range, as a network's guesses beyond it mean nothing;
    `excess` reports how far outside they were.
    """

    limits: Tensor  # [2, d]
    varies: Tensor  # [d], false for the columns that are constant in the log
    absolute: Tensor  # [d], false for positions that matter only relative to the neighbours'
    embedding: FiniteMeanEmbedding
    crowd: CrowdSummary | None
    neighbourhood: Neighbourhood | None
    head_count: float

    def forward(self, states: Tensor, present: Tensor) -> tuple[Inputs, Tensor]:
        """Standardised `[batch, n, d]` gives inputs for `batch · n` agents, and their excess."""
        own = states.float()
        crowd, offsets = own[..., :0], own[..., None, self.varies][..., :0, :]
        excess = (own - own.clamp(*self.limits)).square().sum(-1)
        if self.crowd is not None:
            heads = present.sum(-1, keepdim=True).clamp_min(1)
            totals = (self.agent_terms(own) * present[..., None]).sum(1)
            embeddings = self.embed(totals, heads)
            crowd = self.crowd(embeddings).float()[:, None].expand(*present.shape, -1)
            excess = excess + self.crowd.excess(embeddings).float()[:, None]
        if self.neighbourhood is not None:
            shown = own[..., self.varies]
            found, district = self.neighbourhood.around(shown, present)
            others = torch.cat([take(shown, found), district[:, :, None]], 2)
            offsets = self.neighbourhood.offsets(shown, others)
        seen = Inputs(self.visible(own)[..., self.varies], crowd, offsets)
        return Inputs(*(part.flatten(0, 1) for part in seen)), excess.flatten()

    def visible(self, own: Tensor) -> Tensor:
        """`[..., d]`: own states as the policy may use them."""
        return own.clamp(*self.limits) * self.absolute

    def agent_terms(self, own: Tensor) -> Tensor:
        """`[..., d] -> [..., d + features]`: what each agent adds to its population's embedding."""
        own = own.clamp(*self.limits).double()
        return torch.cat([own, self.embedding.features(own)], -1)

    def embed(self, totals: Tensor, heads: Tensor) -> Tensor:
        """The mean of the agents' terms, and the log of their number against the log's."""
        return torch.cat([totals / heads, (heads.double() / self.head_count).log()], -1)
