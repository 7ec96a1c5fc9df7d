"""Where a log is too thin, and the checks behind its verdict, in sentences."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from safari_torch.runtime.numbers import between, counted, percent, plain

FEWEST, MOST_LISTED = 20, 6  # Logged decisions that are enough; places that are listed
PASSED = {
    "late columns": "No column looks as if it was filled in after the decision.",
    "model": "The estimate holds up under a simpler model, and on rows that it has not seen.",
    "earlier rewards": "Actions do not seem to change what happened before them.",
    "hidden causes": "Nothing suggests that today's rule relies on what the log leaves out.",
    "support": "The log shows the policy's choices often enough.",
}


class Check(NamedTuple):
    passed: bool
    sentence: str


def checks(found: dict[str, Any] | None) -> list[Check]:
    """Those that failed come first."""
    if found and found["value"] is None:
        return [Check(False, found["reason"])]
    listed = [
        Check(False, f"{finding[0].upper()}{finding[1:]}, so the range was widened.")
        if finding
        else Check(True, PASSED[name])
        for name, finding in (found or {}).get("checks", {}).items()
    ]
    return sorted(listed, key=lambda check: check.passed)


def thin_places(comparison: dict[str, Any]) -> list[str]:
    """Ranges of a column in which the log has few examples of what the policy mostly does there."""
    found, actions = [], comparison["actions"]
    for profile in comparison["by_feature"]:
        moves = np.array(profile["moves"]) / comparison.get("sampled", 1)
        shown, wanted = moves, np.full(len(moves), -1)
        if "changes" in comparison:
            wanted = np.argmax(profile["policy"], 1)
            shown = (
                moves * np.take_along_axis(np.array(profile["logged"]), wanted[:, None], 1)[:, 0]
            )
        kinds = [x if count < FEWEST else None for x, count in zip(wanted, shown, strict=True)]
        for action, group in groupby(range(len(moves)), kinds.__getitem__):
            places = list(group)
            share, count = moves[places].sum() / moves.sum(), shown[places].sum()
            if action is None or count >= 2 * FEWEST:
                continue
            ends = [profile["centres"][places[at]] for at in (0, -1)]
            where = f"Where {profile['name']} is about "
            where += between(*ends) if places[1:] else plain(ends[0])
            seen = f"the log has {counted(count, 'decision')}"
            if action >= 0:
                seen = f"the policy chooses “{actions[action]}”, "
                seen += f"which the log shows {counted(count, 'time')}"
            found.append((share, f"{where} ({percent(share)} of decisions), {seen}."))
    return [text for _, text in sorted(found, reverse=True)[:MOST_LISTED]]
