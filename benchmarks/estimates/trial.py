"""One run: its truth, our estimate and the rivals'. Each is kept until its source changes."""

import hashlib
import sys
import time

from safari_torch import cross_fit

from estimates import rivals
from estimates.kinds import KINDS, true_gain
from exam import ours
from exam.sitting import Sitting

JUDGE = hashlib.sha256(ours.source("evaluation")).hexdigest()[:12]


def trial(kind, pair, seed, rivalled):
    kind = KINDS[kind]
    sitting = Sitting(kind.pairs[pair], seed)
    fit, policy = ours.result(sitting, kind.learner), ours.policy(sitting, kind.learner)

    def judge():
        log, began = sitting.log, time.perf_counter()
        found = cross_fit(ours.made(sitting, kind.learner), log, policy)
        return found.metrics() | {"seconds": time.perf_counter() - began}

    def kept(name, compute):
        return sitting.kept(f"{ours.name(kind.learner)} {name}", compute)

    run = kept(f"estimate {JUDGE}", judge) | {"fit": fit["seconds"]}
    run["truth"] = kept("truth", lambda: true_gain(sitting, policy, fit["return"]))
    if kind.plain:
        run["two-way"] = kept("two-way", lambda: rivals.two_way(sitting.log, policy))
    if rivalled and not (sitting.log.has_amounts or policy.budget or policy.senses):
        run["FQE"] = kept("FQE", lambda: rivals.fitted_q(sitting, policy))
        run["IS"] = kept("IS", lambda: rivals.importance_sampling(sitting, policy))
    figures = (run.get(key) for key in ("truth", "gain_low", "gain", "gain_high", "FQE", "IS"))
    print(sitting.pair.name, seed, *(x and f"{x:.3g}" for x in figures), file=sys.stderr)
    return run | {"pair": sitting.pair.name}
