"""One pair at one seed: its log, its yardsticks, and the return of any policy on it."""

import json
import re
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from safari_torch import load_trajectories
from safari_torch.envs import Regulator
from safari_torch.envs.actors import act_randomly, follow
from safari_torch.runtime.files import write_text
from safari_torch.runtime.seeding import derive_seed

KEPT = Path(__file__).resolve().parents[2] / "runs" / "exam"
# A table's policy is meant for the long run, so it is played for longer than it was logged.
TABLE_STEPS = 200


class Sitting:
    def __init__(self, pair, seed):
        self.pair, self.seed = pair, seed
        self.folder = KEPT / re.sub(r"\W+", "-", pair.name) / str(seed)

    def kept(self, name, compute):
        """`compute()`, a JSON value, worked out once."""
        file = self.folder / f"{name}.json"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                write_text(file, json.dumps(compute()))
        return json.loads(file.read_text())

    @cached_property
    def task(self):
        if not self.pair.is_table:
            return self.pair.make()
        task = self.pair.make(self.seed)
        task.horizon = TABLE_STEPS if task.horizon > 1 else 1
        return task

    @cached_property
    def log(self):
        pair, file = self.pair, self.folder / "log.npz"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                task = pair.make(self.seed) if pair.is_table else self.task
                log = task.collect(pair.log, pair.episodes, derive_seed(self.seed, "log"))
                log.ongoing = pair.is_table
                (pair.spoil(log, self.seed) if pair.spoil else log).save(file)
        return load_trajectories(file)

    def play(self, actor):
        played = self.task.rollout(actor, self.pair.played, derive_seed(self.seed, "evaluation"))
        return float(self.task.sampled_returns(played).mean())

    def return_of(self, policy):
        exact = None if getattr(policy, "senses", None) else self.task.exact_return(policy)
        return self.play(follow(policy)) if exact is None else exact

    @cached_property
    def yardsticks(self):
        def play_all():
            task = self.task
            rule = {"rule": self.play(task.mediocre)} if isinstance(task, Regulator) else {}
            return rule | {
                "random": self.play(act_randomly),
                "log": self.play(task.logging_policy(self.pair.log)),
                "reference": task.optimal_return() or self.play(task.reference()),
            }

        return self.kept("yardsticks", play_all)

    def score(self, value):
        """100 is the reference. 0 is random actions or, for a table, the log's own policy.

        Any rule is far ahead of random forces, so the regulator's 0 is the log's without its noise.
        """
        zero = self.yardsticks["log" if self.pair.is_table else "random"]
        zero = self.yardsticks.get("rule", zero)
        return 100 * (value - zero) / (self.yardsticks["reference"] - zero)
