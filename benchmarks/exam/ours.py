"""Our learners on one sitting. Results are kept until the source of a learner changes."""

import ast
import hashlib
import json
import time
from pathlib import Path

import safari_torch
from safari_torch import Safari, load_policy
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.td3bc import TD3BC
from safari_torch.runtime.monitor import Monitor

from exam import budgets, senses

LEARNERS = {"default": Safari, "cloning": Cloning, "CQL": ConservativeQ, "TD3+BC": TD3BC}


def source(*packages):
    """Their code, without its comments and layout."""
    return b"".join(
        ast.dump(ast.parse(file.read_bytes())).encode()
        for package in packages
        for file in sorted(Path(safari_torch.__file__).parent.glob(f"{package}/**/*.py"))
    )


SOURCE = source("baselines", "embeddings", "learners", "policies", "posteriors")


class Notes(Monitor):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def made(sitting, learner, device="cpu", **settings):
    """The default learner is told the task's budget, and whether to remember."""
    limits = budgets.settings(sitting.task) | senses.settings(sitting.task)
    limits = limits if learner == "default" else {}
    return LEARNERS[learner](seed=sitting.seed, device=device, **limits | settings)


def result(sitting, learner, device="cpu", **settings):
    stored = name(learner, device, **settings)

    def fit():
        log, monitor, began = sitting.log, Notes(), time.perf_counter()
        policy = made(sitting, learner, device, **settings).fit(log, monitor).cpu()
        seconds = time.perf_counter() - began
        policy.save(sitting.folder / stored, overwrite=True)
        return {"seconds": seconds, "return": sitting.return_of(policy), "notes": monitor.notes}

    return sitting.kept(stored, fit)


def policy(sitting, learner, **settings):
    """The policy behind `result`."""
    result(sitting, learner, **settings)
    return load_policy(sitting.folder / name(learner, **settings), device="cpu")


def name(learner, device="cpu", **settings):
    settings["device"] = device
    version = hashlib.sha256(SOURCE + json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{learner} {version[:12]}"
