"""Fit one d3rlpy learner and print its learning curve as JSON.

`compare.py` runs this in d3rlpy's own virtual environment. One network serves all agents: each
agent's episode is a d3rlpy episode, paid the team's reward.
"""

import contextlib
import json
import sys
import time
from functools import partial

import d3rlpy
import numpy as np
import torch
from d3rlpy.preprocessing import StandardObservationScaler, StandardRewardScaler

from safari_torch.evaluation.simulate import Evaluator

from cases import Case

CHECKPOINTS = 10
CONFIGS = {
    "d3rlpy-bc": d3rlpy.algos.DiscreteBCConfig,
    "d3rlpy-cql": d3rlpy.algos.DiscreteCQLConfig,
    "d3rlpy-bcq": d3rlpy.algos.DiscreteBCQConfig,
}


def widened(observations, step=None, *, crowd, clock):
    """Append the population's mean state and the step, so that the peer sees them too."""
    steps = torch.arange(observations.shape[1])[:, None, None] if step is None else step
    parts = [observations.mean(-2, True).expand_as(observations)] * crowd
    return torch.cat([observations, *parts, *[0 * observations[..., :1] + steps] * clock], -1)


class Greedy:
    def __init__(self, learner, n_actions, inputs):
        self.learner, self.n_actions, self.inputs = learner, n_actions, inputs

    def probabilities(self, observations, step=None, **masks):
        actions = self.learner.predict(self.inputs(observations, step).flatten(0, -2).numpy())
        chosen = torch.from_numpy(actions).view(observations.shape[:-1])
        if masks.get("legal") is not None:  # d3rlpy has no masks, so a barred move stays put.
            chosen = chosen * masks["legal"].gather(-1, chosen[..., None])[..., 0]
        return torch.nn.functional.one_hot(chosen, self.n_actions).float()


def as_dataset(log, inputs):
    def by_agent(array):
        return array.transpose(1, 2).flatten(0, 1).numpy()

    rewards = log.team_rewards.float()[..., None].expand(log.actions.shape)
    # d3rlpy reads no action or reward from a timed-out episode's last row.
    padded = (torch.nn.functional.pad(array, (0, 0, 0, 1)) for array in (log.actions, rewards))
    episodes = [
        d3rlpy.dataset.Episode(states, actions[:, None], paid[:, None], terminated=False)
        for states, actions, paid in zip(
            by_agent(inputs(log.observations)), *map(by_agent, padded), strict=True
        )
    ]
    return d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(),
        episodes=episodes,
        action_space=d3rlpy.ActionSpace.DISCRETE,
        action_size=log.n_actions,
    )


def run(case):
    settings = {"batch_size": 256, "learning_rate": 5e-4, **case.settings}
    seconds = settings.pop("seconds")
    inputs = partial(widened, **{key: settings.pop(key, False) for key in ("crowd", "clock")})
    log, evaluator = case.log(), Evaluator(case.simulator(), seed=case.seed)
    states = inputs(log.observations).flatten(0, 2)
    settings["observation_scaler"] = StandardObservationScaler(
        states.mean(0).numpy(), states.std(0).numpy()
    )
    if case.learner != "d3rlpy-bc":
        settings.setdefault("gamma", 0.9)
        settings["target_update_interval"] = 200
        settings["reward_scaler"] = StandardRewardScaler(
            float(log.team_rewards.mean()), float(log.team_rewards.std())
        )
    d3rlpy.seed(case.seed)
    dataset = as_dataset(log, inputs)
    learner = CONFIGS[case.learner](**settings).create(device="cpu:0")
    learner.build_with_dataset(dataset)
    curve, spent = [], 0.0
    for checkpoint in range(1, CHECKPOINTS + 1):
        began = time.perf_counter() - spent
        while (spent := time.perf_counter() - began) < seconds * checkpoint / CHECKPOINTS:
            learner.update(dataset.sample_transition_batch(learner.batch_size))
        result = evaluator(Greedy(learner, log.n_actions, inputs))
        curve.append({"seconds": spent, "updates": learner.grad_step, **result.metrics()})
    # The peer is credited with its best checkpoint, picked on the simulator.
    best = curve[np.argmax([point["return"] for point in curve])]
    return {**best, "fit_seconds": spent, "curve": curve}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        outcome = run(Case(**json.loads(sys.argv[1])))
    print(json.dumps(outcome))
