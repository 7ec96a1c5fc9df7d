"""From a gain and its standard error to an interval, by the checks that may widen it."""

import math
from dataclasses import dataclass, field

from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.optimism import Optimism
from safari_torch.evaluation.verdict.placebos import earlier_effect, hidden_odds, use_of_states

BEST_SHARE = 0.01  # Of the log's episodes


@dataclass
class Interval:
    """Of the gain, in the log's reward units.

    Attributes:
        checks: By name, what a check found, or `None` if it passed.
    """

    gain: float
    low: float
    high: float
    checks: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, found: Gain) -> Interval:
        unit = found.panel.experience.unit
        gain, margin = unit * found.value, unit * found.error.margin
        interval = cls(gain, gain - margin, gain + margin)
        interval._check_model(found, margin)
        interval._check_capacity(found, margin)
        interval._check_lifetimes(found)
        interval._check_later_steps(found)
        interval._check_causes(found)
        interval._check_support(found)
        interval._hear_policy(found)
        return interval

    def needs_refit(self, found: Gain) -> bool:
        """Whether the policy's optimism could matter.

        With k weights to choose by, it is at most √k errors (Scheffé), and about k / z of them
        for a gain of z errors (Stein).
        """
        error = found.error.standard * found.panel.experience.unit
        widening = found.value * found.panel.experience.unit - 2 * error - self.low
        is_clear = found.value > found.choices * found.error.standard
        return not is_clear and widening < error * found.choices**0.5

    def discount(self, found: Gain, optimism: Optimism, moves: int) -> None:
        """Allow for a policy that was chosen on this very log.

        Its optimism shrinks with the log's `moves`: as 1/n for a real effect, and as 1/√n for
        noise. At the least, the policy may be the luckiest of the actions or, for amounts, of
        as many policies as the full model has weights to choose by.
        """
        experience, error = found.panel.experience, found.error
        weights = int((~found.sieve.of_state).sum())
        rivals = weights if found.panel.log.has_amounts else experience.n_actions
        luck = experience.unit * (error.reach(rivals) - error.margin)
        share = optimism.moves / moves
        self.low -= max(luck, optimism.size * share**0.5)
        if optimism.is_sure:
            self.gain -= optimism.size * share**0.5
            self.high -= optimism.size * share

    def _check_model(self, found: Gain, margin: float) -> None:
        coarse = found.without(~found.sieve.is_coarse)
        change = found.panel.experience.unit * (coarse - found.modelled)
        self.low, self.high = self.low + min(change, 0), self.high + max(change, 0)
        rewards = found.rewards
        fitted = rewards.fit.beyond(rewards.targets).norm().maximum(rewards.targets.norm() / 10)
        overfits = rewards.residuals.norm() > 2**0.5 * fitted
        self.checks["model"] = (
            "the judge's model predicts held-out rewards badly"
            if overfits
            else "a simpler model gives another gain"
            if abs(change) > margin / 2
            else None
        )

    def _check_capacity(self, found: Gain, margin: float) -> None:
        """Two ways to follow a policy with a budget err differently, so both count."""
        if (by_weights := found.by_weights) is None:
            return
        change = found.panel.experience.unit * (by_weights - found.modelled)
        self.low, self.high = self.low + min(change, 0), self.high + max(change, 0)
        self.gain += change / 2
        if abs(change) > margin / 2:
            self.checks["model"] = self.checks["model"] or "weighting the rows gives another gain"

    def _hear_policy(self, found: Gain) -> None:
        """The policy's own model may raise a gain's upper end, and has no other say."""
        expected = found.opinions.expected
        if expected is None or self.gain <= 0 or found.weighted or not found.used.all():
            return
        if expected > self.high:
            self.high = expected
            self.checks["model"] = self.checks["model"] or "the policy's own model expects more"

    def _check_lifetimes(self, found: Gain) -> None:
        """An agent that stays may go on paying long after the log could show it."""
        if found.panel.is_episodic or not found.panel.experience.agents_end:
            return
        longer, sign = found.prolonged(), math.copysign(1, self.gain)
        far = found.panel.experience.unit * (longer.value + sign * longer.error.margin)
        self.low, self.high = min(self.low, far), max(self.high, far)

    def _check_later_steps(self, found: Gain) -> None:
        """A faint effect on the states fails their test, and may still add up over the steps."""
        if found.looks_ahead or not found.panel.known.any():
            return
        longer, unit = found.far_sighted(), found.panel.experience.unit
        more = math.copysign(1, self.gain) * (longer.value - found.value)
        if more > longer.error.standard:
            far = unit * (longer.value + math.copysign(longer.error.standard, self.gain))
            self.low, self.high = min(self.low, far), max(self.high, far)

    def _check_causes(self, found: Gain) -> None:
        self.checks |= dict.fromkeys(("earlier rewards", "hidden causes"))
        if found.panel.is_randomised:
            return
        unit = found.panel.experience.unit
        if not found.rewards.carries and (effect := unit * earlier_effect(found)):
            effect *= 2 if found.rewards.likeness else 1  # A lasting cause may halve in a step.
            self.low, self.high = self.low - max(effect, 0), self.high - min(effect, 0)
            self.checks["earlier rewards"] = "actions seem to change the rewards before them"
        if not ((odds := hidden_odds(found)) or found.rewards.carries):
            return
        # Equal selection (Altonji, Elder and Taber): the log may gain as much by what it does not
        # show as by what it does, and the policy would lose that.
        lost = unit * max(0.0, use_of_states(found))
        if found.looks_ahead and found.rewards.likeness:
            # The gain may come through what is hidden. At worst it is the log's, not the policy's.
            lost += 2 * min(odds, 1) * max(0.0, self.gain)
        if lost > (self.high - self.low) / 10:
            self.checks["hidden causes"] = (
                "the log's decisions may rely on something lasting that the states do not show"
            )
        self.low, self.gain = self.low - lost, self.gain - lost / 2

    def _check_support(self, found: Gain) -> None:
        is_thin = 2 * found.unsupported > found.error.standard
        thin = "the log hardly ever shows some of the policy's choices"
        self.checks["support"] = thin if is_thin else None
        if not (found.is_coupled or found.spreads):
            return
        panel = found.panel
        log, horizon = panel.log, panel.experience.horizon
        returns = log.returns(horizon)[log.active.any(1)]
        if not panel.by_episode:
            returns = log.team_rewards[log.active] * (horizon or 1)
        sign = math.copysign(1, self.gain)
        shown = float((sign * (returns - returns.mean())).quantile(1 - BEST_SHARE))
        if not 0 < shown < abs(self.gain):
            return
        # No logged team went so far, and agents may get in each other's way. So the near end
        # claims what the log has shown, and the estimate is the geometric mean of the two.
        near, far = sorted(sign * end for end in (self.low, self.high))
        near = min(near, near * shown / abs(self.gain))
        self.low, self.high = sorted((sign * near, sign * far))
        self.gain = sign * math.sqrt(shown * abs(self.gain))
        self.checks["support"] = "the policy takes the population beyond all that the log shows"
