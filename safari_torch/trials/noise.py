"""What a log says about a trial to come: its noise, and what each unit is expected to earn."""

import math
from typing import Any

import numpy as np
import torch

from safari_torch.data.names import Names
from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.estimate import Judgement
from safari_torch.evaluation.verdict.panel import FEWEST_UNITS
from safari_torch.learners.safari.cleaning import tame_rewards
from safari_torch.policies.policy import Policy
from safari_torch.runtime.monitor import Monitor
from safari_torch.trials.ledger import Ledger, names_of
from safari_torch.trials.outcomes import Outcomes, by_blocks, over_time, whole

FORMAT_VERSION = 1
MOST_MOVES, WINDOWS, UNITS_PER_WEIGHT = 4_000_000, 6, 10


def is_timed(log: Trajectories) -> bool:
    """Whether a trial follows the same units through time, and does not gather new ones."""
    return log.ongoing and not log.is_one_step


def survey(log: Trajectories, policy: Policy, judgement: Judgement | None = None) -> dict[str, Any]:
    """The contents of a run's `noise.json`, from a part of a large log."""
    names = names_of(log) if is_timed(log) else None
    log = tame_rewards(log, Monitor()) if log.acted.numel() <= MOST_MOVES else log
    has_own = log.rewards.ndim == 3 or log.n_agents == 1
    units = ["agents"] * has_own + ["episodes"] * (len(log) >= FEWEST_UNITS and log.n_agents > 1)
    found = {
        x: _over_time(log, x, names) if names else _whole(log, x, policy.deadline) for x in units
    }
    if is_timed(log):
        found["periods"] = _by_blocks(log)
    model = judgement and judgement.model
    path = torch.zeros(1, device="cpu")
    if model and is_timed(log):
        model = model.prolonged() if model.panel.experience.agents_end else model
        path = model.path * model.panel.experience.unit
    lasting = path[len(path) // 2 :].mean()
    return {
        "format_version": FORMAT_VERSION,
        "is_timed": is_timed(log),
        "is_one_step": log.is_one_step,
        "steps": log.longest_episode,
        "coupling": _coupling(log, policy, judgement),
        "gain": float(lasting),
        "delays": (path - lasting).tolist(),
        "units": {unit: figures for unit, figures in found.items() if figures},
    }


def _coupling(log: Trajectories, policy: Policy, judgement: Judgement | None) -> str | None:
    """Why agents of one team cannot be compared, if they cannot."""
    model, links = judgement and judgement.model, policy.senses and policy.senses.links
    reasons = {
        "only the team's reward is logged": log.rewards.ndim == 2,
        "actions reach along the links": bool(links and links.spills),
        "agents get in each other's way": policy.splits,
        "agents affect each other": bool(model and model.is_coupled and not policy.budget),
    }
    return next((reason for reason, holds in reasons.items() if holds and log.n_agents > 1), None)


def _lengths(most: int) -> list[int]:
    return sorted({math.ceil(most / 2**x) for x in range(most.bit_length() + 1)} - {0})


def _starts(last: int) -> list[int]:
    return np.unique(np.linspace(0, last, WINDOWS).astype(int)).tolist()


def _recent(log: Trajectories, unit: str) -> Ledger:
    steps = max(16, MOST_MOVES // (len(log) * (log.n_agents if unit == "agents" else 1)))
    return Ledger.of(log, unit, slice(max(0, log.longest_episode - steps), log.longest_episode))


def _over_time(log: Trajectories, unit: str, names: Names) -> dict[str, Any] | None:
    """Windows of the log stand for trials, and the rest of it for the log before them.

    A mean over k steps, less β times one over T others, varies by `spread · (1 / k + β / T)`.
    """
    ledger, curve = _recent(log, unit), []
    leads, steps = ledger.leads, ledger.paid.shape[1]
    sums, counts = leads.sum(1), ledger.there.sum(1)
    for length in _lengths(steps // 2):
        found = []
        for at in (slice(start, start + length) for start in _starts(steps - length)):
            window = ledger.at(slice(None), at)
            if window.there.any():
                near = slice(max(0, at.start - length // 4), at.stop + length // 4)
                others = counts - ledger.there[:, near].sum(1)
                levels = (sums - leads[:, near].sum(1)) / others.clip(1)
                outcomes = over_time(window, 0, levels)
                variance, slope = outcomes.noise()
                found.append((variance * len(outcomes.values) / window.there.sum(0).mean(), slope))
        variance, slope = np.mean(found or [(math.nan, 0)], 0).tolist()
        slope = min(max(slope, 0), 1)
        curve += [
            [length, variance / (1 / length + slope / (steps - 1.25 * length)), slope / steps]
        ]
    if not (curve := [point for point in curve if math.isfinite(point[1])]):
        return None
    levels = (float(f"{x:.5g}") for x in (sums / counts.clip(1)).tolist())
    known = dict(zip(ledger.keys(names), levels, strict=True))
    return {
        "count": float(ledger.there.sum(0)[ledger.there.any(0)].mean()),
        "curve": curve,
        "levels": known,
    }


def _by_blocks(log: Trajectories) -> dict[str, Any] | None:
    ledger, curve = _recent(log, "periods"), []
    for length in _lengths(ledger.paid.shape[1] // FEWEST_UNITS):
        starts = _starts(2 * length - 1)
        found = [by_blocks(ledger.at(slice(None), slice(x, None)), 0, length) for x in starts]
        variances = [x.noise()[0] for x in found if len(x.values) > 2]
        curve += [[length, length * float(np.mean(variances or [math.nan])), 0.0]]
    curve = [point for point in curve if math.isfinite(point[1])]
    return {"count": 1, "curve": curve} if curve else None


def _whole(log: Trajectories, unit: str, deadline: int | None) -> dict[str, Any] | None:
    each = log.n_agents * max(log.n_steps, log.n_features)
    log = log[: max(FEWEST_UNITS, MOST_MOVES // each)] if len(log) * each > MOST_MOVES else log
    ledger, states, outcomes = returns(log, unit, deadline, None)
    weights, used = np.zeros(log.n_features), 0
    if len(states) > UNITS_PER_WEIGHT * log.n_features:
        centred, used = states - states.mean(0), log.n_features
        spreads = centred.std(0).clip(1e-30)
        weights = np.linalg.lstsq(centred / spreads, outcomes.values, 1e-6)[0] / spreads
    variance = outcomes._replace(known=(states @ weights)[:, None]).noise()[0]
    variance *= (len(states) + used) / (len(states) - used)
    if not math.isfinite(variance):
        return None
    count = len(states) / len(np.unique(ledger.places[:, 0]))
    variance *= count / (count - 1) if count > 1 else 1  # Lots do not halve an episode exactly.
    return {"count": count, "variance": variance, "weights": weights.tolist()}


def returns(
    log: Trajectories, unit: str, deadline: int | None, weights: list[float] | None
) -> tuple[Ledger, np.ndarray, Outcomes]:
    """Of each unit, with its first state `[U, d]`, from which `weights` predict it."""
    ledger = Ledger.of(log, unit, slice(deadline))
    ledger = ledger.at(ledger.there.any(1))
    episodes, seats = torch.from_numpy(ledger.places).to(log.device).T
    first = ledger.there.argmax(1)
    if unit == "agents":
        states = log.observations[episodes, first, seats]
    else:
        there = log.acted[episodes, first][..., None]
        states = log.observations[episodes, first].where(there, 0).sum(1) / there.sum(1)
    seen = states.double().cpu().numpy()
    ended = (log.active | (log.terminated.cumsum(1) > 0))[:, :deadline].cpu().numpy()
    outcomes = whole(ledger, ended, seen @ (weights or np.zeros(log.n_features)))
    scale = len(seats) / len(episodes.unique()) / log.head_count if unit == "agents" else 1
    return ledger, seen, outcomes._replace(values=scale * outcomes.values)
