"""The team's reward and next state, as non-linear functions of its state-action embedding."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from safari_torch.learners.monitor import Monitor
from safari_torch.learners.split.census import Census
from safari_torch.networks.layers import step_basis
from safari_torch.networks.training import Schedule, train
from safari_torch.posteriors.tuned import TunedRidge

UPDATES, FEWEST_UPDATES, BATCH, RATE = 1500, 200, 256, 3e-2
KINKS, FREE_UNITS = (-0.8, 0.0, 0.8), 16
# The pace of training: for a unit's direction, for its kink, and for its weights.
TURN, SHIFT, GAIN = 0.005, 4.0, 0.05
SPARSITY, WEIGHT_DECAY = 0.05, 0.01
SMALLEST_SPREAD = 1e-3


class Hinges(nn.Module):
    """`relu(direction · inputs - kink[step]) · gain[step]`, starting on the census's directions."""

    def __init__(
        self, directions: Tensor, outputs: int, steps: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        size, count = directions.shape
        free = torch.randn(size, FREE_UNITS, generator=generator, device=generator.device)
        self.start = torch.cat([directions.repeat(1, len(KINKS)), free / size**0.5], 1)
        self.basis, width = step_basis(steps, generator.device), self.start.shape[1]
        self.count, size = count, size + count
        kinks = pad(directions.new_tensor(KINKS).repeat_interleave(count), (0, FREE_UNITS))
        self.kinks = nn.Parameter(kinks)
        self.drift = nn.Parameter(torch.zeros_like(self.start))
        self.by_step = nn.Parameter(kinks.new_zeros(self.basis.shape[1], 2 * width + size))
        self.readout = nn.Parameter(kinks.new_zeros(size + width + self.basis.shape[1], outputs))

    def forward(self, inputs: Tensor, steps: Tensor) -> Tensor:
        """`[teams, features]`."""
        basis, width = self.basis[steps], len(self.kinks)
        shifts, gains = (basis @ self.by_step).tensor_split([width], 1)
        along = inputs @ (self.start + TURN * self.drift)
        hidden, squares = (
            (along - self.kinks - SHIFT * shifts).relu(),
            along[:, : self.count].square() / 4,
        )
        return torch.cat([torch.cat([inputs, squares, hidden], 1) * (1 + GAIN * gains), basis], 1)

    def penalty(self) -> Tensor:
        """Few units should matter, and few should turn."""
        used = self.readout[:, 0].abs().sum() + self.readout[:, 1:].norm(dim=1).sum()
        return GAIN * used + TURN * self.drift.norm(dim=0).sum()


class TeamModel:
    """Learned features under a closed-form posterior, as for single agents.

    Γ is the posterior's width, plus the squared distance by which any group's share leaves its
    logged range: shares that the log never shows count as uncertain.
    """

    def __init__(
        self, census: Census, effort: float, generator: torch.Generator, monitor: Monitor
    ) -> None:
        self.census, size = census, census.size
        raw = torch.cat([census.shares.flatten(1), census.state[:, size:]], 1)
        pairs, self.centres = census.shares[0].numel(), census.usual(raw)
        raw = raw - self.centres[census.step]
        self.scale = raw.std(0, correction=0).clamp_min(SMALLEST_SPREAD)
        self.scale[:pairs] = self.scale[:pairs].square().mean().sqrt()
        inputs = raw / self.scale
        context = torch.eye(raw.shape[1] - pairs, device=raw.device)
        directions = torch.block_diag(census.directions, context[:, inputs[:, pairs:].std(0) > 0.1])
        directions = directions / (inputs @ directions).std(0, correction=0)
        self.watched = torch.cat([directions, torch.eye(raw.shape[1], device=raw.device)], 1)
        self.limits = census.ranges(inputs @ self.watched)

        targets = torch.cat([census.reward[:, None], census.ends[:, None], census.after], 1)
        known = torch.ones_like(targets)
        known[:, 2:] = census.goes_on[:, None]
        self.means = census.usual(targets * known) / census.usual(known).clamp_min(1e-9)
        targets = (targets - self.means[census.step]) * known
        self.spreads = targets.square().mean(0).sqrt().clamp_min(1e-6)
        self.spreads[2 : 2 + size] = self.spreads[2 : 2 + size].max()
        targets = targets / self.spreads
        hinges = Hinges(directions, targets.shape[1], census.experience.n_steps, generator)
        self.hinges = self._train(hinges, inputs, targets, known, effort, generator, monitor)

        features = self.hinges(inputs, census.step).double()
        (reward, ridge), (after, _) = (
            self._regress(features * known[:, columns][:, :1], targets[:, columns].double())
            for columns in (slice(0, 1), slice(2, None))
        )
        ends = (
            self._regress(features, targets[:, 1:2].double())[0]
            if census.ends.any()
            else 0 * reward
        )
        self.weights = torch.cat([reward, ends, after], 1).float()
        errors = (targets - features.float() @ self.weights) * self.spreads
        checked = census.held_out if census.held_out.any() else ~census.held_out
        self.noise = float(errors[checked, 0].square().mean().sqrt())
        self.root = (ridge.whole.basis / (ridge.whole.eigenvalues + ridge.ridge).sqrt()).float()
        self.surprises = (errors[:, 2:] / self._jitter(census.after - errors[:, 2:]))[
            census.goes_on
        ]

    def __call__(
        self, shares: Tensor, state: Tensor, steps: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The reward, its Γ at β = 1, the chance of going on, and a draw of the next state."""
        size = self.census.size
        inputs = (
            torch.cat([shares.flatten(1), state[:, size:]], 1) - self.centres[steps]
        ) / self.scale
        features, watched = self.hinges(inputs, steps), inputs @ self.watched
        outputs = features @ self.weights * self.spreads + self.means[steps]
        excess = (watched - watched.clamp(*self.limits[:, steps])).square().sum(1)
        doubt = self.noise * (features @ self.root).norm(dim=1) + self.census.reward_spread * excess
        if len(self.surprises):
            picks = torch.randint(
                len(self.surprises), steps.shape, generator=generator, device=steps.device
            )
            state = outputs[:, 2:] + self.surprises[picks] * self._jitter(outputs[:, 2:].detach())
            context = state[:, size:].clamp(*self.census.state[:, size:].aminmax(dim=0))
            state = torch.cat([normalize(state[:, :size].clamp_min(1e-6), p=1), context], 1)
        return outputs[:, 0], doubt, 1 - outputs[:, 1].clamp(0, 1), state

    def _jitter(self, state: Tensor) -> Tensor:
        """Fuller cells vary more, as counts do."""
        size = self.census.size
        counts = state[:, :size].clamp_min(0) + 0.2 / self.census.experience.head_count
        return pad(counts.sqrt(), (0, state.shape[1] - size), value=1.0)

    def _train(
        self,
        hinges: Hinges,
        inputs: Tensor,
        targets: Tensor,
        known: Tensor,
        effort: float,
        generator: torch.Generator,
        monitor: Monitor,
    ) -> Hinges:
        census = self.census
        fitted = (~census.held_out).nonzero()[:, 0]
        checked = census.held_out.nonzero()[:, 0] if census.held_out.any() else fitted

        def loss(model: Hinges, rows: Tensor) -> Tensor:
            found = GAIN * model(inputs[rows], census.step[rows]) @ model.readout
            errors = ((found - targets[rows]) * known[rows]).square().mean(0)
            # Logarithms weigh each part by how well it can be known.
            return (errors[0] + 1e-4).log() + (errors[1:].mean() + 1e-4).log() * census.size**0.5

        def drawn(model: Hinges, _: Hinges) -> Tensor:
            picks = torch.randint(len(fitted), (BATCH,), generator=generator, device=fitted.device)
            return loss(model, fitted[picks]) + SPARSITY * model.penalty()

        updates = max(FEWEST_UPDATES, round(effort * min(UPDATES, len(fitted))))
        schedule = Schedule("team model", updates, RATE, WEIGHT_DECAY, at_least=updates // 2)
        return train(hinges, drawn, lambda model: float(loss(model, checked)), schedule, monitor)

    def _regress(self, features: Tensor, targets: Tensor) -> tuple[Tensor, TunedRidge]:
        sides = one_hot(self.census.held_out.long(), 2).T[..., None] * features
        ridge = TunedRidge(sides.mT @ features, 1e-3, 1e3, optional=False)
        moments = targets.T @ sides
        ridge.tune(moments, 0.0)
        return ridge.weights(moments).T, ridge
