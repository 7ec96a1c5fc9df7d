"""What an agent's state is worth to those who are linked to it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.data.links import pairs, passed_back
from safari_torch.embeddings.deep import products
from safari_torch.embeddings.encoder import Projection
from safari_torch.embeddings.senses.links import linked_sums
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.study import SAMPLE, Study, some
from safari_torch.posteriors.ridge import least_squares
from safari_torch.runtime.memory import by_blocks
from safari_torch.runtime.seeding import stream


class Pulls(NamedTuple):
    """A value has slopes g by its link columns, which sum a term from each neighbour.

    What a neighbour's move adds to its term, beyond what its state foretold, is worth g times that,
    and is credited to the neighbour. The team's value stays the same, and comparing neighbours
    then shows what an action does further along the links. Tables are by move, `[S · E · n, ·]`.
    """

    own: Tensor  # What the slopes g are linear in; 0 for those who are gone
    terms: Tensor  # [..., 2, R], the surprise in each agent's part of the sums and the means
    columns: Tensor  # Their effect on the link columns
    degrees: Tensor
    sample: Tensor  # Some of those agents
    lift: Tensor  # [own · R, sample], the least-squares fit of g
    links: tuple[Tensor, int]

    @classmethod
    def of(cls, study: Study, features: Tensor) -> Pulls | None:
        """Where the policy has link columns. `features` are the states', `[S + 1, E, W, D]`."""
        log, experience, senses = study.log, study.experience, study.fields.get("senses")
        if senses is None or senses.links is None or not senses.links.count:
            return None
        assert log.links is not None
        steps, episodes, agents = experience.acted.shape
        width, count = experience.counts.shape[-1], senses.links.count
        there = (experience.acted & (experience.targets < width)).view(-1, 1)
        sample = some(there.nonzero()[:, 0], 4 * SAMPLE, stream(0, "pulls", log.device))
        if len(sample) < CONSTANTS.block * features.shape[-1]:
            return None
        frames = torch.arange(1, steps + 1, device=log.device).clamp_max(log.present.shape[1] - 1)
        states = log.observations[:, frames, :, :-count].transpose(0, 1).nan_to_num().flatten(0, 2)
        links = log.links if log.links.ndim == 3 else log.links[:, frames].transpose(0, 1)
        (terms,) = by_blocks(lambda some: [senses.links.terms(some)], states)
        own = study.encoder.own(pad(states, (0, count)))[:, :-count]
        own = pad(Projection.fit(own[sample], CONSTANTS.components)(own), (1, 0), value=1.0)
        slots = experience.cells // experience.n_actions
        slots += width * torch.arange(steps * episodes, device=log.device).view(steps, episodes, 1)
        before = features.flatten(0, 2)[slots.flatten()[sample]].double()
        foretold = features.flatten(0, 2) @ least_squares(before, terms[sample].double()).float()
        terms = pad(terms - foretold[slots.flatten()], (0, 1), value=1.0).where(there, 0)
        every = links.expand(steps, episodes, agents, -1).flatten(0, 1)
        tables = terms.view(-1, agents, terms.shape[1]), every
        (sums,) = by_blocks(lambda *some: [linked_sums(*some)], *tables, width=agents)
        total, mean, heads = sums.flatten(0, 1).tensor_split([count, 2 * count], 1)
        columns, degrees = total + mean / heads.clamp_min(1), heads.clamp_min(1)
        rows = torch.cat([products(own[sample], columns[sample]), own[sample], before], 1)
        lift = torch.linalg.solve(
            rows.T @ rows + torch.eye(rows.shape[1], device=log.device), rows.T
        )
        return cls(
            own * there,
            terms[:, :-1].unflatten(1, (2, count)),
            columns,
            degrees,
            sample,
            lift[: own.shape[1] * count].float(),
            (pairs(links), links.shape[:-1].numel()),
        )

    def moved(self, values: Tensor) -> Tensor:
        """`[S, E, n]`: the next `values`, with each neighbour's part where it comes from."""
        slopes = self.own @ (self.lift @ values.flatten()[self.sample]).view(self.own.shape[1], -1)
        both = torch.stack([slopes.T, (slopes / self.degrees).T])
        given = (passed_back(both, *self.links) * self.terms.movedim(0, -1)).sum((0, 1))
        return values + (given - (slopes * self.columns).sum(1)).view_as(values)
