"""d3rlpy's learners, tuned on the simulator for each pair. One network serves all agents."""

import pickle
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import one_hot, pad

from exam.sitting import Sitting

PYTHON = Path(__file__).resolve().parents[2] / ".venv-d3rlpy" / "bin" / "python"
TUNING_SEED, CHECKPOINTS = 100, 3
# With `crowd` it also sees the population's mean state and the step, and with `team` it is paid
# the team's reward even where its own is logged.
GRID = (
    {"algo": "BC", "crowd": True, "learning_rate": 1e-3},
    {"algo": "CQL", "alpha": 0.01, "gamma": 0.5},
    {"algo": "CQL", "alpha": 0.03, "gamma": 0.98, "crowd": True, "team": True},
    {"algo": "CQL", "alpha": 0.1, "gamma": 0.95},
    {"algo": "CQL", "alpha": 1.0, "gamma": 0.9},
    {"algo": "BCQ", "action_flexibility": 0.3, "gamma": 0.9},
)


AMOUNTS_GRID = (
    {"algo": "TD3PlusBC", "alpha": 2.5, "gamma": 0.5},
    {"algo": "TD3PlusBC", "alpha": 10.0, "gamma": 0.9, "crowd": True},
    {"algo": "TD3PlusBC", "alpha": 100.0, "gamma": 0.9, "crowd": True},
    {"algo": "TD3PlusBC", "alpha": 100.0, "gamma": 0.8, "team": True},
    {"algo": "IQL", "expectile": 0.7, "weight_temp": 10.0, "gamma": 0.5},
    {"algo": "IQL", "expectile": 0.8, "weight_temp": 5.0, "gamma": 0.9, "crowd": True},
    {"algo": "CQL", "conservative_weight": 0.1, "gamma": 0.9, "crowd": True},
)


def install():
    """The peers get an environment of their own, as their pins clash with ours."""
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", PYTHON.parents[1]], check=True)
        subprocess.run([PYTHON, "-m", "pip", "install", "-q", "d3rlpy", "vmas"], check=True)


@cache
def _server():
    install()
    script = Path(__file__).with_name("peer_server.py")
    return subprocess.Popen([PYTHON, "-P", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _ask(*request):
    pickle.dump(request, _server().stdin)
    _server().stdin.flush()
    return pickle.load(_server().stdout)


class Peer:
    """Each agent's run of steps is one d3rlpy episode.

    To judge a policy, `chosen` has its action in each state, and the horizon is a true end.
    """

    def __init__(self, log, seed, crowd=False, team=False, chosen=None, **settings):
        self.crowd, self.clock, self.n_actions = crowd, crowd and not log.ongoing, log.n_actions
        steps = torch.arange(log.present.shape[1])[:, None, None]
        states = self.inputs(log.observations, steps, log.present)
        present = log.present
        if chosen is not None:
            self.states = states = torch.cat([states, chosen[..., None]], -1)
            present = present if log.ongoing else pad(log.acted, (0, 0, 0, 1))
        shared = log.team_rewards[..., None].expand(log.acted.shape)
        rewards = shared if team or log.rewards.ndim == 2 else log.rewards
        arrays = [
            array.transpose(1, 2).flatten(0, 1).numpy()
            for array in (
                pad(states, (0, 0, 0, 0, 0, log.n_steps + 1 - states.shape[1])),
                pad(log.actions, (0, 0) * (log.actions.ndim - 2) + (0, 1)),
                pad(rewards, (0, 0, 0, 1)).float(),
            )
        ]
        episodes, present = [], pad(present, (0, 0, 0, log.n_steps + 1 - present.shape[1]))
        for agent, there in enumerate(present.transpose(1, 2).flatten(0, 1).numpy()):
            if there[:-1].any():
                parts = [array[agent][there] for array in arrays]
                acts = log.has_amounts or parts[1][-1] >= 0
                episodes.append((*parts, bool(acts and not there[-1])))
        _ask("start", episodes, log.n_actions, seed, settings, log.has_amounts)

    def inputs(self, states, step, present):
        states = states.float().where(present[..., None], 0)
        mean = states.sum(-2, True) / present.sum(-1)[..., None, None].clamp_min(1)
        extra = [mean.expand_as(states)] * self.crowd + [0 * states[..., :1] + step] * self.clock
        return torch.cat([states, *extra], -1)

    def train(self, updates):
        began = time.perf_counter()
        _ask("train", updates)
        return time.perf_counter() - began

    def values(self):
        """`[E, frames, n, actions]`, in the log's states."""
        found = _ask("values", self.states.flatten(0, -2).numpy(), self.n_actions)
        return torch.from_numpy(found).unflatten(0, self.states.shape[:-1])

    def act(self, observations, step, present):
        states = self.inputs(observations, step, present).flatten(0, -2).numpy()
        return torch.from_numpy(_ask("predict", states)).unflatten(0, present.shape)

    def probabilities(self, observations, step=None, present=None, legal=None):
        present = torch.ones(observations.shape[:-1], dtype=bool) if present is None else present
        states = self.inputs(observations, step, present).flatten(0, -2).numpy()
        chosen = torch.from_numpy(_ask("predict", states)).view(present.shape)
        if legal is not None:  # d3rlpy has no masks, so a barred move stays put.
            chosen = chosen * legal.gather(-1, chosen[..., None])[..., 0]
        return one_hot(chosen, self.n_actions).float()


def curve(sitting, settings, updates, checkpoints):
    """The seconds spent and the return, at each checkpoint."""
    peer, spent, points = Peer(sitting.log, sitting.seed, **settings), 0.0, []
    for _ in range(checkpoints):
        spent += peer.train(updates // checkpoints)
        points.append({"seconds": spent, "return": sitting.return_of(peer)})
    return points


def tuned(pair):
    """The grid's best settings on a seed of their own, and the number of updates."""
    trial = Sitting(pair, TUNING_SEED)

    def tune():
        updates = 6000 if trial.log.heads.sum() > 50_000 else 1800
        grid = AMOUNTS_GRID if trial.log.has_amounts else GRID
        updates *= 1 + trial.log.has_amounts  # An actor has to follow its critic.
        tried = min(updates // 3, 2000)
        returns = [curve(trial, settings, tried, 1)[0]["return"] for settings in grid]
        return grid[returns.index(max(returns))], updates

    return trial.kept("d3rlpy settings", tune)


def result(sitting):
    """The peer is credited with its best checkpoint on the simulator."""

    def best():
        points = curve(sitting, *tuned(sitting.pair), CHECKPOINTS)
        return max(points, key=lambda point: point["return"]) | {"seconds": points[-1]["seconds"]}

    return sitting.kept("d3rlpy", best)
