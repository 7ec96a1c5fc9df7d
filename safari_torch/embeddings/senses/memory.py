"""A summary of an agent's own earlier states, actions and rewards."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safari_torch.embeddings.senses.sketch import FARTHEST, Sketch
from safari_torch.runtime.parts import Part

LONGEST = 200  # Steps in an agent's mean reward


class Coding(Part, tag="coding"):
    """An action as c numbers: flags for the commonest labels, or the standardised amounts."""

    labels: Tensor | None  # [c], the commonest first
    moments: Tensor | None  # [2, c], the amounts' mean and deviation

    def acted(self, actions: Tensor) -> Tensor:
        """`[...]`: false for -1 or NaN."""
        return actions >= 0 if self.labels is not None else ~actions.isnan().all(-1)

    def forward(self, actions: Tensor) -> Tensor:
        """`[..., c]`, which is 0 where no one acted."""
        if self.labels is not None:
            return (actions[..., None] == self.labels).float()
        assert self.moments is not None
        scaled = ((actions - self.moments[0]) / self.moments[1]).float()
        return scaled.where(~scaled.isnan(), 0).clamp(-FARTHEST, FARTHEST)


class Memory(Part, tag="memory"):
    """A bank of J running sums, `m_j ← keep_j · (decay_j · m_j + x @ axes_j)`. It shows `Σ_j m_j`.

    x holds a step's state, 1, its action, and its reward alone and times that action. A reward
    counts from the agent's own mean so far, or its lasting level would pose as a state. Some sums
    start again after any label but the commonest. An absent agent's sums only fade, and a new
    one's are 0. Without `axes`, the sums are of x itself.
    """

    sketch: Sketch
    coding: Coding
    pay: Tensor  # [2], the rewards' mean and 1 over their deviation; 0 if they are the team's
    decays: Tensor  # [J]
    resets: Tensor  # [J]
    axes: Tensor | None  # [x, J, R]
    count: int  # Of the R columns that are used

    @property
    def size(self) -> int:
        """How many numbers an agent keeps: the sums, and then its mean reward and their count."""
        states, codes = self.sketch.axes.shape[1], self.coding.labels
        codes = self.coding.moments if codes is None else codes
        assert codes is not None
        each = states + 2 * (1 + codes.shape[-1]) if self.axes is None else self.axes.shape[2]
        return len(self.decays) * each + 2

    def after_state(self, memory: Tensor, states: Tensor, present: Tensor) -> Tensor:
        """`memory` `[..., size]`, with the first half of a step: its `states` `[..., d]`."""
        seen = self.sketch.linear(states).where(present[..., None], 0)
        if self.axes is None:
            added = pad(seen, (0, self._sums(memory).shape[-1] - seen.shape[-1]))[..., None, :]
        else:
            added = self._projected(seen, self.axes[: seen.shape[-1]])
        sums = self.decays[:, None] * self._sums(memory) + added
        return torch.cat([sums.flatten(-2), memory[..., -2:]], -1)

    def after_action(self, memory: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """With the other half: the `actions` `[...]` or `[..., k]`, and their `rewards` `[...]`."""
        acted, start = self.coding.acted(actions), self.sketch.axes.shape[1]
        codes = torch.cat([acted[..., None].float(), self.coding(actions)], -1)
        mean, count = memory[..., -2], memory[..., -1] + acted
        paid = ((rewards - self.pay[0]) * self.pay[1]).float().clamp(-FARTHEST, FARTHEST)
        mean = mean + (paid - mean).where(acted, 0) / count.clamp(1, LONGEST)
        done = torch.cat([codes, codes * (paid - mean).where(acted, 0)[..., None]], -1)
        if self.axes is None:
            added = pad(done, (start, 0))[..., None, :]
        else:
            added = self._projected(done, self.axes[start:])
        is_unusual = (codes[..., :1] - codes[..., 1:2])[..., None]
        sums = (self._sums(memory) + added) * (1 - is_unusual * self.resets[:, None])
        return torch.cat([sums.flatten(-2), torch.stack([mean, count.clamp_max(LONGEST)], -1)], -1)

    def forward(self, memory: Tensor) -> Tensor:
        """`[..., size] -> [..., count]`."""
        if self.axes is None:
            return memory[..., :-2]
        return self._sums(memory).sum(-2)[..., : self.count].clamp(-FARTHEST, FARTHEST)

    def through(self, states: Tensor, present: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """`[E, frames, n, size]`: the memory before each frame of a log's arrays."""
        found = states.new_zeros(*present.shape, self.size, dtype=torch.float32)
        rewards = rewards if rewards.ndim == 3 else rewards[..., None]
        for step in range(present.shape[1] - 1):
            half = self.after_state(found[:, step], states[:, step], present[:, step])
            found[:, step + 1] = self.after_action(half, actions[:, step], rewards[:, step])
        return found

    def _sums(self, memory: Tensor) -> Tensor:
        return memory[..., :-2].unflatten(-1, (len(self.decays), -1))

    def _projected(self, values: Tensor, axes: Tensor) -> Tensor:
        return (values @ axes.flatten(1)).unflatten(-1, axes.shape[1:])
