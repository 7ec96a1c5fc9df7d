"""Fit one of this package's learners and print its results as JSON, for `compare.py`."""

import json
import sys
import time

import torch

from safari_torch import PaperSafari, Safari, Trajectories, evaluate
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.evaluation.simulate import Evaluator
from safari_torch.learners.monitor import Monitor
from safari_torch.seeding import stream

from cases import Case

LEARNERS = {"safari": Safari, "paper": PaperSafari, "bc": Cloning, "cql": ConservativeQ}


class Chosen(Monitor):
    def __init__(self):
        self.settings = {}

    def chose(self, settings):
        self.settings.update(settings)


class Disguise:
    """Shuffles and rescales the columns, adds a constant one, and renumbers the actions."""

    def __init__(self, log, seed):
        generator, size = stream(seed, "disguise"), log.n_features
        self.order = torch.randperm(size, generator=generator)
        self.labels = torch.randperm(log.n_actions, generator=generator)
        self.scale, self.shift = torch.randn(2, size, generator=generator).double()
        self.log = Trajectories(
            self.states(log.observations), self.labels[log.actions], 1000 * log.rewards + 50
        )

    def states(self, observations):
        changed = observations[..., self.order] * (3 * self.scale).exp() + 1000 * self.shift
        return torch.nn.functional.pad(changed, (1, 0), value=3.0)

    def probabilities(self, observations, step=None, **masks):
        return self.policy.probabilities(self.states(observations), step)[..., self.labels]


def run(case):
    settings, log, monitor = dict(case.settings), case.log(), Chosen()
    disguise = Disguise(log, case.seed) if settings.pop("disguised", False) else None
    learner = LEARNERS[case.learner](**settings, seed=case.seed, device="cpu")
    began = time.perf_counter()
    policy = learner.fit(disguise.log if disguise else log, monitor)
    outcome = {"fit_seconds": time.perf_counter() - began, "chosen": monitor.settings}
    if disguise:
        disguise.policy, policy = policy, disguise
    evaluator = Evaluator(case.simulator(), seed=case.seed)
    outcome |= evaluator(policy).metrics()
    outcome["log_score"] = evaluator.score(float(log.returns().mean()))
    if case == Case("safari", seed=case.seed):
        outcome["score_with_100"] = evaluate(policy, case.simulator(100), 30, case.seed).score
    return outcome


if __name__ == "__main__":
    print(json.dumps(run(Case(**json.loads(sys.argv[1])))))
