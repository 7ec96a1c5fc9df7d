"""How much of a policy's gain over the log its short rule keeps, on the simulator."""

import sys

import numpy as np

from safari_torch import short_rule

from exam import ours, pairs
from exam.sitting import Sitting

SEEDS = (1, 2, 3)
FEW_COLUMNS = ("orchard", "charging", "late orders", "market stalls", "ordered doses", "couriers")
FEW_COLUMNS += ("budgets: mechanics", "senses: vans and bikes")
PAIRS = [
    name
    for name, pair in pairs.PAIRS.items()
    if name in FEW_COLUMNS
    or (pair.is_table and not name.startswith("senses") and "10,000" not in name)
]


def run(name, seed):
    sitting = Sitting(pairs.PAIRS[name], seed)
    rule, zero = short_rule(ours.policy(sitting, "default"), sitting.log), sitting.yardsticks["log"]
    kept = (
        100 * (sitting.return_of(rule) - zero) / (ours.result(sitting, "default")["return"] - zero)
    )
    print(name, seed, f"{kept:.1f}", file=sys.stderr)
    return kept, len(rule.words())


def table(runs):
    rows, means = [["Pair", "Gain kept, %", "Lines"]], []
    for name, found in runs.items():
        kept, lines = np.transpose(found)
        rows.append(
            [name, f"{kept.mean():.1f} ± {kept.std(ddof=len(kept) > 1):.1f}", f"{lines.mean():.1f}"]
        )
        means.append(kept.mean())
    return [
        *rows,
        ["**Mean, counting none above 100**", f"**{np.clip(means, None, 100).mean():.1f}**", ""],
    ]
