"""Fit one of this package's learners and print its results as JSON, for `compare.py`."""

import json
import sys
import time
from dataclasses import replace

import torch
from scipy.stats import spearmanr

from safari_torch import PaperSafari, Safari, Trajectories, cross_fit, evaluate
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.evaluation.estimate import HALF_EFFORT
from safari_torch.evaluation.judge import judge_of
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


def rank(case):
    """Fit eight candidates on one log, and rank them on another, as `safari-eval` would."""
    log, other = case.log(), replace(case, seed=case.seed + 1000).log()
    quick = {"effort": 0.1, "seed": case.seed}
    candidates = [
        Safari(**quick).fit(log),
        Safari(**quick).fit(log[:20]),
        Safari(prior_weight=10.0, **quick).fit(log[:100]),
        Safari(discount=0.0, **quick).fit(log[:100]),
        Cloning(**quick).fit(log),
        ConservativeQ(**quick).fit(log),
        ConservativeQ(team=False, **quick).fit(log[:100]),
        PaperSafari().fit(log[:30]),
    ]
    judge = judge_of(Safari(effort=HALF_EFFORT, seed=case.seed).solve(other))
    evaluator = Evaluator(case.simulator(), 50, case.seed)
    pairs = [(judge(policy).gain, evaluator(policy).mean_return) for policy in candidates]
    return {"pairs": pairs, "spearman": spearmanr(pairs).statistic}


def run(case):
    if case.learner == "ranking":
        return rank(case)
    settings, log, monitor = dict(case.settings), case.log(), Chosen()
    log.ongoing, estimated = settings.pop("ongoing", False), settings.pop("estimate", False)
    disguise = Disguise(log, case.seed) if settings.pop("disguised", False) else None
    learner = LEARNERS[case.learner](**settings, seed=case.seed, device="cpu")
    began = time.perf_counter()
    policy = learner.fit(disguise.log if disguise else log, monitor)
    outcome = {"fit_seconds": time.perf_counter() - began, "chosen": monitor.settings}
    if estimated:
        began = time.perf_counter()
        outcome["estimate"] = cross_fit(learner, log, policy).metrics()
        outcome["estimate_seconds"] = time.perf_counter() - began
    if disguise:
        disguise.policy, policy = policy, disguise
    evaluator = Evaluator(case.simulator(), seed=case.seed)
    outcome |= evaluator(policy).metrics()
    outcome["behaviour_return"] = float(log.returns().mean())
    outcome["log_score"] = evaluator.score(float(log.team_rewards.sum(1).mean()))
    if case == Case("safari", seed=case.seed, settings={"estimate": True}):
        outcome["score_with_100"] = evaluate(policy, case.simulator(100), 30, case.seed).score
    return outcome


if __name__ == "__main__":
    print(json.dumps(run(Case(**json.loads(sys.argv[1])))))
