"""From a population's raw states to what each of its agents sees."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.neighbours import nearest_others, take
from safari_torch.embeddings.scaling import Scaling
from safari_torch.runtime.parts import Part

FAR_AWAY, LARGEST_OFFSET = 1e9, 6.0
# States are standardised, and kernel features at most 1, so less than this is rounding noise.
NOISE = 1e-4


class Inputs(NamedTuple):
    """What the agents of some populations see."""

    own: Tensor  # [..., n, d]
    crowd: Tensor  # [..., summary]
    offsets: Tensor  # [..., n, neighbours, columns], from the agent's state to each neighbour's

    def at(self, index: Tensor | slice) -> Inputs:
        return Inputs(*(part[index] for part in self))


class Projection(Part, tag="projection"):
    """The leading principal components, with a total variance of 1."""

    centre: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, sample: Tensor, most: int) -> Projection:
        """From `[rows, d]`. Directions that do not vary are dropped, but for one that gives 0."""
        centred = sample.double() - sample.double().mean(0)
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(sample))
        variances, axes = variances.flip(0)[:most], axes.flip(1)[:, :most]
        kept = variances > NOISE**2 * variances[0].clamp_min(1) * 100
        axes = axes[:, kept] / variances[kept].sum().sqrt() if kept.any() else 0 * axes[:, :1]
        return cls(centre=sample.mean(0), axes=axes.to(sample).contiguous())

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) @ self.axes


class Crowd(Part, tag="crowd"):
    """A short summary of a mean embedding: its principal components, and their ranks in the log.

    Ranks resolve what the log holds often, such as "hardly anyone is infected".
    """

    projection: Projection
    knots: Tensor  # [components, quantiles]

    @classmethod
    def fit(cls, embeddings: Tensor, components: int) -> Crowd:
        """From the logged populations' embeddings `[populations, features]`."""
        projection = Projection.fit(embeddings, components)
        places = torch.linspace(0, len(embeddings) - 1, 17, device=embeddings.device).long()
        knots = projection(embeddings).sort(0).values[places].T.contiguous()
        return cls(projection=projection, knots=knots)

    def forward(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The summary, held within the logged range, and its squared distance outside `[...]`."""
        found = self.projection(embeddings)
        held = found.clamp(self.knots[:, 0], self.knots[:, -1])
        starts, gaps = self.knots[:, :-1] + NOISE, self.knots.diff(dim=1) + NOISE
        ranks = ((held[..., None] - starts) / gaps).clamp(0, 1).mean(-1)
        spans = (self.knots[:, -1] - self.knots[:, 0]) / (
            self.knots.max() - self.knots.min() + NOISE
        )
        summary = torch.stack([held, (4 * ranks - 2) * spans], -1).flatten(-2)
        return summary.float(), (found - held).square().sum(-1).float()


class Neighbourhood(Part, tag="neighbourhood"):
    """Each agent's nearest others, by distance in some weighted columns."""

    count: int
    places: Tensor  # The columns that say who is near
    weights: Tensor
    shown: Tensor  # The columns that an agent sees of its neighbours
    spread: Tensor  # Of their offsets
    extent: Tensor  # The largest deviation of the places in a logged population

    def forward(self, own: Tensor, present: Tensor) -> Tensor:
        """`[batch, n, d] -> [batch, n, count, shown]`. An agent stands in for any that it lacks."""
        size = own.shape[1]
        places = (own[..., self.places] * self.weights).where(present[..., None], FAR_AWAY)
        # An export cannot ask how many agents there are, so it always makes up the number.
        extra = self.count + 1 if torch.compiler.is_exporting() else max(0, self.count + 1 - size)
        places, present = pad(places, (0, 0, 0, extra), value=FAR_AWAY), pad(present, (0, extra))
        found = nearest_others(places, self.count)[:, :size]
        itself = torch.arange(size, device=own.device)[:, None]
        found, shown = (
            found.where(take(present[..., None], found)[..., 0], itself),
            own[..., self.shown],
        )
        offsets = (take(shown, found) - shown[:, :, None]) / self.spread
        return offsets.clamp_(-LARGEST_OFFSET, LARGEST_OFFSET)

    def shrunk(self, own: Tensor, counts: Tensor, head_count: float) -> Tensor:
        """States whose places are drawn in, where more agents than were logged fill more room.

        Held within the log's limits instead, most of them would seem to stand at its edge.
        """
        growth = (counts.sum(-1)[:, None, None] / head_count).clamp_min(1)
        ratios = (extents(own[..., self.places], counts) / self.extent).clamp_min(1).minimum(growth)
        is_place = self.places[:, None] == torch.arange(own.shape[-1], device=own.device)
        return own / (1 + (ratios - 1) @ is_place.float())


def extents(places: Tensor, counts: Tensor) -> Tensor:
    """`[batch, n, k] -> [batch, 1, k]`: each population's deviation."""
    shares = (counts / counts.sum(-1, keepdim=True).clamp_min(1)).float()[:, None]
    return (shares @ (places - shares @ places).square()).sqrt()


class Encoder(Part, tag="encoder"):
    """Gives each agent its own state, its population's mean embedding and its neighbours.

    Nothing in it comes from a single record: scales and limits are rounded, and the kernel's
    landmarks are random.
    """

    scaling: Scaling
    limits: Tensor  # [2, d], in standardised units. Guesses beyond them would mean nothing.
    embedding: FiniteMeanEmbedding
    head_count: float
    crowd: Crowd | None
    neighbourhood: Neighbourhood | None

    def forward(self, observations: Tensor, counts: Tensor) -> tuple[Inputs, Tensor]:
        """Encode populations `[batch, n, d]`, whose rows stand for `counts` `[batch, n]` agents.

        Also gives each agent's squared distance outside the logged range, `[batch, n]`.
        """
        scaled = self.scaling(observations).clamp(-1e6, 1e6).where(counts[..., None] > 0, 0).float()
        crowd, offsets = 0 * scaled[:, 0, :1], scaled[:, :, None][:, :, :0]
        if self.neighbourhood is not None:
            offsets = self.neighbourhood(scaled, counts > 0)
            scaled = self.neighbourhood.shrunk(scaled, counts, self.head_count)
        own = scaled.clamp(*self.limits)
        excess = (scaled - own).square().sum(-1)
        if self.crowd is not None:
            crowd, outside = self.crowd(self.embed(own, counts))
            excess = excess + outside[:, None]
        return Inputs(own, crowd, offsets), excess

    def own(self, observations: Tensor) -> Tensor:
        """`[..., d]`: states, standardised and held within the limits."""
        return self.scaling(observations).float().clamp(*self.limits)

    def embed(self, own: Tensor, counts: Tensor) -> Tensor:
        """`μ = mean_i (s_i, φ(s_i))`, and the log of the head count against the log's."""
        heads = counts.double().sum(-1, keepdim=True).clamp_min(1)
        own, weights = own.double(), counts.double() / heads
        means = (weights[:, None] @ own)[:, 0] / own.shape[-1] ** 0.5
        return torch.cat(
            [means, self.embedding.mean(own, weights), (heads / self.head_count).log()], -1
        )

    def terms(self, own: Tensor) -> Tensor:
        """`(s, φ(s))` for each agent, in float64."""
        own = own.double()
        return torch.cat([own / own.shape[-1] ** 0.5, self.embedding.features(own)], -1)
