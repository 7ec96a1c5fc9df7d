"""Learning the deep kernel's features, the logging policy and each agent's credit.

One network is trained on all of them at once, and on each move's value. Cloning teaches it what
the logging policy looked at, which the scarce team rewards could not. The values only shape the
features: the policy's values are solved for afterwards, in closed form.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from safari_torch.learners.monitor import Monitor
from safari_torch.learners.team.batches import TeamBatch, TeamBatches
from safari_torch.learners.team.credit import Credit, CreditModel
from safari_torch.learners.team.experience import GONE, Experience, Kept, Moves
from safari_torch.learners.team.survey import Findings
from safari_torch.memory import by_blocks
from safari_torch.networks.layers import Network, StepReadout
from safari_torch.networks.training import Schedule, train

UPDATES, FEWEST_UPDATES, MOST_PASSES, MOST_DRAWN = 4500, 300, 25, 20_000_000
# A training that a low effort cuts short changes the network faster, and what trails it must keep
# up. Small narrow logs gain nothing from that, and may fail more often.
UNHURRIED, HURRIED_EFFORT = 1500, 0.25
TEAMS_PER_BATCH, FEWEST_AGENTS, MOST_AGENTS = 64, 512, 2400
WIDTHS, RATE = [64, 64, 64], 1.5e-2
# Weight decay forgets an update after this many passes over the log.
MEMORY_IN_PASSES, LARGEST_DECAY = 1.8, 0.4
CLONING_WEIGHT, VALUE_WEIGHT, LEAST_SURPRISE = 11.0, 10.0, 0.1
DISCOUNTS = (0.9, 0.98)
# The values follow only actions that the log makes this likely, relative to its favourite.
SUPPORT = 0.1


def main_batches(experience: Experience, generator: torch.Generator) -> TeamBatches:
    per_team = len(experience.moves) // int(experience.teams.active.sum())
    agents = min(max(TEAMS_PER_BATCH * per_team, FEWEST_AGENTS), MOST_AGENTS)
    return TeamBatches(experience, agents, generator)


def main_schedule(batches: TeamBatches, effort: float) -> Schedule:
    """Smaller logs get fewer updates and more weight decay, and huge teams fewer updates."""
    per_pass = max(1.0, len(batches.fitted) / batches.size)
    most = min(UPDATES, MOST_PASSES * per_pass, MOST_DRAWN / (batches.size * batches.per_team))
    updates = max(FEWEST_UPDATES, round(effort * most))
    decay = min(LARGEST_DECAY, 1 / (RATE * MEMORY_IN_PASSES * per_pass))
    pace = max(1.0, UNHURRIED / max(updates, UNHURRIED / 5)) if effort <= HURRIED_EFFORT else 1.0
    return Schedule("training", updates, RATE, decay, at_least=updates // 3, pace=pace)


class Representation(nn.Module):
    """`clone`'s trunk gives the features, and its output the logging policy's logits."""

    def __init__(self, clone: Network, gains: StepReadout, values: StepReadout, terms: int) -> None:
        super().__init__()
        self.clone, self.gains, self.values = clone, gains, values
        self.refund_weights = nn.Parameter(gains.basis.new_zeros(terms))


class RepresentationFit:
    def __init__(
        self, experience: Experience, findings: Findings, generator: torch.Generator
    ) -> None:
        self.experience, self.findings, self.generator = experience, findings, generator
        self.surroundings = findings.surroundings
        self.batches = main_batches(experience, generator)
        self.credit_model = CreditModel(self.batches, findings)
        self.discounts = experience.teams.reward.new_tensor(DISCOUNTS)
        horizons = (1 / (1 - self.discounts)).clamp_max(experience.horizon or math.inf)
        level, unit = self.credit_model.level, self.credit_model.unit
        self.value_units = (horizons * unit**2 + (horizons * level / 4).square()).sqrt()

    def run(
        self,
        effort: float,
        monitor: Monitor,
        on_check: Callable[[Representation, int, float], None],
    ) -> Representation:
        batches, generator, steps = self.batches, self.generator, self.experience.n_steps
        actions, width = self.experience.n_actions, WIDTHS[-1]
        reward_steps = steps if self.findings.reward_changes_with_step else 1
        model = Representation(
            Network.new(
                self.surroundings(batches.fitted[:0]), WIDTHS, actions, reward_steps, generator
            ),
            StepReadout.new(width, actions + 1, reward_steps, generator),
            StepReadout.new(width, len(DISCOUNTS) * (actions + 1), steps, generator),
            self.credit_model.earlier.shape[1],
        )
        schedule = main_schedule(batches, effort)
        checked = batches.draw_checked(schedule.updates)
        batches.shard(monitor.pool)
        return train(
            model,
            lambda model, target: self._loss(model, target, batches.draw()),
            # Without the values, whose targets move as training goes on.
            lambda model: float(self._loss(model, None, checked)),
            schedule,
            monitor,
            lambda model, update: on_check(model, update, update / schedule.updates),
            generator,
        )

    def credit(self, model: Representation, subset: Experience, kept: Kept) -> Credit:
        """The credit for the moves of `subset`, whose rows in the whole log are `kept`."""

        def outputs(rows: Tensor) -> Sequence[Tensor]:
            moves = self.experience.moves[rows]
            hidden = model.clone.trunk(self.surroundings(moves.source))
            return _taken(model.gains(hidden, self._steps(moves))[:, None], moves.action).unbind(1)

        (found,) = by_blocks(outputs, kept.moves)
        return self.credit_model.credit(found, model.refund_weights, subset, kept)

    def _steps(self, moves: Moves) -> Tensor:
        return self.experience.teams.step[moves.team]

    def _loss(
        self, model: Representation, target: Representation | None, batch: TeamBatch
    ) -> Tensor:
        moves, steps = batch.moves, self._steps(batch.moves)
        hidden, logits, values = self._heads(model, moves.source, steps)
        outputs = _taken(model.gains(hidden, steps)[:, None], moves.action)[:, 0]
        loss = self.credit_model.loss(outputs, model.refund_weights, batch)
        surprise = batch.mean(cross_entropy(logits, moves.action, reduction="none"))
        # The logarithm gives cloning more weight the more predictable the log is, which is when
        # the policy leans on the clone.
        loss = loss + CLONING_WEIGHT * (surprise + LEAST_SURPRISE).log()
        if target is None:
            return loss
        with torch.no_grad():
            future, usable = self._future(target, moves, steps)
            targets = self.credit_model.gains(outputs)[:, None] / self.value_units + future
        errors = (_taken(values, moves.action) - targets).square().sum(1)
        return loss + VALUE_WEIGHT * batch.mean(errors * usable)

    def _heads(self, model: Representation, rows: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
        hidden = model.clone.trunk(self.surroundings(rows))
        logits = model.clone.readout(hidden, steps).where(self.experience.states.legal[rows], -1e4)
        return hidden, logits, model.values(hidden, steps).view(len(rows), len(DISCOUNTS), -1)

    def _future(self, target: Representation, moves: Moves, steps: Tensor) -> tuple[Tensor, Tensor]:
        last = steps == (self.experience.horizon or 0) - 1
        after = (steps + 1).clamp_max(self.experience.n_steps - 1)
        _, logits, values = self._heads(target, moves.target.clamp_min(0), after)
        likely = logits >= logits.amax(-1, keepdim=True) + math.log(SUPPORT)
        best = values[..., 0] + values[..., 1:].where(likely[:, None], -torch.inf).amax(-1) / 2
        return self.discounts * best * ((moves.target != GONE) & ~last)[:, None], moves.known | last


def _taken(outputs: Tensor, actions: Tensor) -> Tensor:
    """`[N, heads, 1 + actions] -> [N, heads]`: a part for the state plus one for the action."""
    return outputs[..., 0] + outputs.take_along_dim(actions[:, None, None] + 1, 2)[..., 0] / 2
