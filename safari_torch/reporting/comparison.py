"""How a policy's actions differ from its log's, as totals that hold no logged row."""

from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.consulted import Consulted
from safari_torch.policies.rules import Rule
from safari_torch.reporting.overview import bins, reading

FORMAT_VERSION = 1
FEATURES = 6
CLEARLY, NEAR = 0.1, 0.25  # Of an amount's deviation in the log


def compare(sample: Consulted, log: Trajectories) -> dict[str, Any]:
    """The contents of `comparison.json`."""
    names, frames, states = log.labels.features, sample.places[:, 1], sample.states
    logged, chances, doubt = _codes(sample), sample.chosen, sample.uncertainty[:, None]
    if log.has_amounts:  # `chances` are then the policy's amounts.
        units = logged.std(0, correction=0).clamp_min(1e-30)
        summary: dict[str, Any] = {"amounts": _shifts(logged, chances, units)}
    else:
        units = logged.new_ones(())
        summary = {"changes": (logged.T @ chances / len(logged)).tolist()}

    def profile(name: str, values: Tensor) -> dict[str, Any]:
        found, centres = bins(values)
        counts = found.bincount(minlength=len(centres))
        old, new, mean_doubt = (
            (
                part.new_zeros(len(counts), part.shape[1]).index_add(0, found, part)
                / counts[:, None]
            )[counts > 0]
            for part in (logged, chances, doubt)
        )
        change = (new - old - (chances - logged).mean(0)) / units
        return {
            "name": name,
            "centres": [float(f"{centre:.6g}") for centre in centres[counts > 0]],
            "moves": counts[counts > 0].tolist(),
            "logged": old.tolist(),
            "policy": new.tolist(),
            "uncertainty": mean_doubt[:, 0].tolist(),
            "contrast": float(change.abs().sum(1) @ counts[counts > 0].double()) / len(values),
        }

    features = map(profile, names, states.T[: len(names)], strict=True)
    return {
        "format_version": FORMAT_VERSION,
        "reading": reading(log),
        "sampled": len(logged) / int(log.heads.sum()),
        "actions": log.labels.actions,
        **summary,
        "unfamiliar": float(sample.unfamiliar.double().mean()),
        "by_step": profile("step", frames),
        "by_feature": sorted(features, key=lambda found: -found["contrast"])[:FEATURES],
    }


def changes(sample: Consulted, log: Trajectories) -> dict[str, Any]:
    """Each action's share or mean under today's rule and under the policy, in today's states."""
    logged, chosen = _codes(sample)[sample.is_usual], sample.chosen[sample.is_usual]
    found = {
        "actions": log.labels.actions,
        "now": logged.mean(0).tolist(),
        "then": chosen.mean(0).tolist(),
    }
    return (
        found
        if log.has_amounts
        else found | {"differs": 1 - float((logged * chosen).sum(1).mean())}
    )


def imitation(rule: Rule, sample: Consulted, own: Consulted) -> dict[str, Any]:
    """A rule's lines, and how its `own` choices compare with the policy's in the same moves."""
    logged, names, has_amounts = _codes(sample), rule.labels.actions, sample.actions.ndim == 2
    units = logged.std(0, correction=0).clamp_min(1e-30) if has_amounts else 1.0
    states, steps = sample.states.double(), sample.places[:, 1:2]
    firsts = rule.lines.first(states.to(rule.device), steps.to(rule.device)).cpu()
    lines = []
    for at, (condition, action) in enumerate(rule.words()):
        rows = (firsts == at) & sample.is_usual
        now, then = (x[rows].mean(0).nan_to_num(0) for x in (logged, sample.chosen))
        change = ((then - now) / units).abs() if has_amounts else then - now
        main = int(change.argmax())
        lines.append(
            {
                "condition": condition,
                "action": action,
                "share": float(rows.sum() / sample.is_usual.sum()),
                "main": names[main],
                "change": float(change[main]),
                "before": float(now[main]),
                "after": float(then[main]),
            }
        )
    agrees = own.chosen.minimum(sample.chosen).sum(1)
    if has_amounts:
        agrees = ((own.chosen - sample.chosen).abs() <= NEAR * units).all(1).double()
    return {
        "lines": lines,
        "agreement": float(agrees.mean()),
        "has_amounts": has_amounts,
        "has_budget": rule.budget is not None,
    }


def _codes(sample: Consulted) -> Tensor:
    actions = sample.actions
    return (actions if actions.ndim == 2 else one_hot(actions, sample.chosen.shape[1])).double()


def _shifts(logged: Tensor, chosen: Tensor, spreads: Tensor) -> dict[str, list[float]]:
    """For each amount: its two means, and how often the policy's is clearly above or below."""
    change = (chosen - logged) / spreads
    figures = {"log": logged, "policy": chosen, "more": change > CLEARLY, "less": change < -CLEARLY}
    return {name: values.double().mean(0).tolist() for name, values in figures.items()}
