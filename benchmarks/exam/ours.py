"""Our learners on one sitting. Results are kept until the package's source changes."""

import ast
import hashlib
import json
import time
from pathlib import Path

import safari_torch
from safari_torch import Safari
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.runtime.monitor import Monitor

LEARNERS = {"default": Safari, "cloning": Cloning, "CQL": ConservativeQ}
SOURCE = b"".join(
    ast.dump(ast.parse(file.read_bytes())).encode()
    for package in ("baselines", "embeddings", "learners", "policies", "posteriors")
    for file in sorted(Path(safari_torch.__file__).parent.glob(f"{package}/**/*.py"))
)


class Notes(Monitor):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def result(sitting, learner, **settings):
    def fit():
        log, monitor, began = sitting.log, Notes(), time.perf_counter()
        policy = LEARNERS[learner](seed=sitting.seed, **settings).fit(log, monitor)
        seconds = time.perf_counter() - began
        played = sitting.return_of(policy.cpu())
        return {"seconds": seconds, "return": played, "notes": monitor.notes}

    version = hashlib.sha256(SOURCE + json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return sitting.kept(f"{learner} {version[:12]}", fit)
