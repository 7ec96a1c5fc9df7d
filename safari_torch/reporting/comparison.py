"""How a policy's actions differ from its log's, as totals that hold no logged row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.excerpt import excerpt
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.verdict.populations import for_log, populations
from safari_torch.policies.exact import ExactPlan
from safari_torch.policies.policy import Policy
from safari_torch.reporting.overview import bins, reading
from safari_torch.runtime.seeding import stream

FORMAT_VERSION = 1
MOVES, EXACT_MOVES, FEATURES = 60_000, 4_000, 6
CLEARLY = 0.1  # Of an amount's deviation in the log


def compare(policy: Policy, log: Trajectories) -> dict[str, Any]:
    """The contents of `comparison.json`, from a sample of the logged populations."""
    read, names = reading(log), log.labels.features
    if policy.senses is not None:
        policy, log = policy.on(excerpt(log, 8 * MOVES, policy.deadline, 0))
    policy, teams = for_log(policy, log), log.active[:, : policy.horizon].nonzero()
    most = (EXACT_MOVES if isinstance(policy, ExactPlan) else MOVES) / log.head_count
    teams = teams[torch.randperm(len(teams), generator=stream(0, "comparison"))[: int(most) + 1]]
    steps, parts = teams[:, 1] * (policy.horizon is not None), []
    for step in steps.unique().tolist():
        at = tuple(teams[steps == step].T)
        acted = log.acted[at]
        states, present, legal = populations(policy, log, at, acted)
        advice = policy.advise(states, step, present=present, legal=legal)
        answers = (part.reshape(*acted.shape, *part.shape[2:]) for part in advice)
        found = (at[1][:, None].expand_as(acted), log.observations[at], log.actions[at], *answers)
        parts.append([values[acted].cpu() for values in found])
    frames, states, actions, chances, _, doubt, unfamiliar = map(
        torch.cat, zip(*parts, strict=True)
    )
    if log.has_amounts:  # `chances` are then the policy's amounts.
        logged, doubt = actions.double(), doubt[:, None]
        units = logged.std(0, correction=0).clamp_min(1e-30)
        summary: dict[str, Any] = {"amounts": _shifts(logged, chances, units)}
    else:
        logged = one_hot(actions, log.n_actions).double()
        doubt, units = (chances * doubt).sum(1, keepdim=True), logged.new_ones(())
        summary = {"changes": (logged.T @ chances / len(actions)).tolist()}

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
        "reading": read,
        "actions": log.labels.actions,
        **summary,
        "unfamiliar": float(unfamiliar.double().mean()),
        "by_step": profile("step", frames),
        "by_feature": sorted(features, key=lambda found: -found["contrast"])[:FEATURES],
    }


def _shifts(logged: Tensor, chosen: Tensor, spreads: Tensor) -> dict[str, list[float]]:
    """For each amount: its two means, and how often the policy's is clearly above or below."""
    change = (chosen - logged) / spreads
    figures = {"log": logged, "policy": chosen, "more": change > CLEARLY, "less": change < -CLEARLY}
    return {name: values.double().mean(0).tolist() for name, values in figures.items()}
