"""A gain in the log's own terms. A log of costs is shown as costs."""

from typing import Any, NamedTuple

from safari_torch.runtime.numbers import between, counted, plain


class Units(NamedTuple):
    is_cost: bool
    per: str  # Such as "a step"
    step: str  # Such as "week"
    agents: float | None  # The mean head count, where each has its own reward

    @classmethod
    def of(cls, totals: dict[str, Any]) -> Units:
        step, agents = totals.get("period") or "step", totals["agents"]
        per = f"{'an' if step == 'hour' else 'a'} {step}" if totals["per_step"] else "an episode"
        if totals.get("per_decision"):
            return cls(totals["cost"], "a decision", step, None)
        return cls(totals["cost"], per, step, agents if agents != 1 else None)

    @property
    def noun(self) -> str:
        return "cost" if self.is_cost else "reward"

    @property
    def sign(self) -> int:
        return -1 if self.is_cost else 1

    @property
    def each(self) -> str:
        return self.per + " for each agent" * bool(self.agents)

    @property
    def whole(self) -> str:
        return self.per + f" for all {counted(self.agents or 0, 'agent')}" * bool(self.agents)

    def change(self, found: dict[str, Any]) -> str:
        """Such as "cost falls by 5,400 a step for all 120 agents, or 21%"."""
        size, share = self.sign * found["gain"] * (self.agents or 1), found["gain_percent"]
        verb = "fall" if size < 0 else "rise"
        verb = f"may {verb}" if found["verdict"] == "unknown" else f"{verb}s"
        text = f"{self.noun} {verb} by {plain(abs(size))} {self.whole}"
        return text if share is None else f"{text}, or {plain(abs(share), 2)}%"

    def interval(self, found: dict[str, Any]) -> str:
        """Such as "-6,100 to -4,700, or -24% to -18%"."""
        ends = [self.sign * found[end] for end in ("gain_low", "gain_high")]
        text = between(*(end * (self.agents or 1) for end in ends), signed=True)
        if not found["gain_percent"]:
            return text
        shares = (end * found["gain_percent"] / found["gain"] for end in ends)
        return f"{text}, or {between(*shares, signed=True, unit='%', least=2)}"
