"""All that a policy takes in beside the states, as further columns of them."""

from dataclasses import replace

import torch
from torch import Tensor

from safari_torch.data.labels import Labels
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.senses.links import Links
from safari_torch.embeddings.senses.memory import Memory
from safari_torch.embeddings.senses.types import Types
from safari_torch.runtime.errors import LogError
from safari_torch.runtime.memory import blocks
from safari_torch.runtime.parts import Part


class Senses(Part, tag="senses"):
    """Each reads the columns before its own, so neighbours show their types and their memories.

    Whatever follows sees only a wider state.
    """

    types: Types | None = None
    memory: Memory | None = None
    links: Links | None = None

    @property
    def needs(self) -> list[str]:
        """What a policy must be told of each population, beside any memory."""
        return [name for name in ("links", "types") if getattr(self, name) is not None]

    @property
    def columns(self) -> list[str]:
        """The names of those that it adds."""
        parts = {"by type": self.types, "memory": self.memory, "links": self.links}
        return [f"({name} {at + 1})" for name, x in parts.items() if x for at in range(x.count)]

    def forward(
        self,
        states: Tensor,
        present: Tensor,
        legal: Tensor,
        links: Tensor | None = None,
        types: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The wider states and the legal actions of populations `[batch, n, ...]`."""
        if self.types is not None:
            states, legal = self.types(states, types), legal & self.types.allowed[types]
        if self.memory is not None and self.memory.count:
            states = torch.cat([states, self.memory(memory).to(states)], -1)
        if self.links is not None and self.links.count:
            states = torch.cat([states, self.links(states, present, links).to(states)], -1)
        return states.where(present[..., None], 0), legal

    def wider(self, labels: Labels) -> Labels:
        """Types stay named only if they differ."""
        added, differ = dict.fromkeys(self.columns), self.types and self.types.count
        types = {name: list[str]() for name in labels.types or ()} if differ else None
        stand_in = {} if labels.state else {"(none)": None}  # A log without a state has one 0.
        return replace(labels, state=labels.state | stand_in | added, types=types)

    def widen(self, log: Trajectories) -> Trajectories:
        """The log with wider states, and with what its types rule out."""
        for name in self.needs:
            if getattr(log, name) is None:
                key = "data.links" if name == "links" else "data.columns.type"
                raise LogError(f"the policy needs {name}, and this log has none; set {key}")
        states, legal = log.observations, log.legal
        if self.types is not None:
            assert log.types is not None
            states = self.types(states, log.types[:, None])
            if not self.types.allowed[self.types.seen].all():
                legal = legal & self.types.allowed[log.types][:, None]
                # Another log may show an action that the policy's did not.
                legal[:, : log.n_steps] |= log.actions[..., None] == torch.arange(
                    log.n_actions, device=log.device
                )
        if self.memory is not None and self.memory.count:
            memory = self.memory.through(states, log.present, log.actions, log.rewards)
            states = torch.cat([states, self.memory(memory).to(states)], -1)
        if self.links is not None and self.links.count:
            teams = blocks(torch.ones_like(log.present[..., 0]).nonzero(), log.n_agents)
            places = (some.unbind(1) for some in teams)
            found = [self.links(states[at], log.present[at], log.links_at(*at)) for at in places]
            states = torch.cat(
                [states, torch.cat(found).view(*log.present.shape, -1).to(states)], -1
            )
        labels = self.wider(log.labels)
        return log.but(
            observations=states,
            legal=None if log.has_amounts or legal.all() else legal,
            types=log.types if labels.types else None,
            labels=labels,
            is_widened=True,
        )
