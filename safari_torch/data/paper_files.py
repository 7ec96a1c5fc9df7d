"""The three text files of the paper's sample code: one episode a line, as a JSON list."""

import json
import math
from pathlib import Path

import numpy as np

from safari_torch.data.checks import check_size
from safari_torch.data.trajectories import Trajectories
from safari_torch.runtime.errors import LogError

FILES = ("obs.txt", "actions.txt", "rewards.txt")


def read_paper_files(folder: Path) -> Trajectories:
    """Every agent is given the step's one shared action."""
    states, actions, rewards = (_episodes(folder / name) for name in FILES)
    if not len(states) == len(actions) == len(rewards):
        counts = len(states), len(actions), len(rewards)
        raise LogError("{}, {} and {} hold {}, {} and {} episodes".format(*FILES, *counts))
    for at, (seen, done, paid) in enumerate(zip(states, actions, rewards, strict=True)):
        if seen.ndim != 3 or seen.shape[1:] != states[0].shape[1:]:
            raise LogError(
                f"obs.txt, episode {at}: {list(seen.shape)} is not [steps, agents, features] "
                "like the first"
            )
        if done.size != paid.size or len(seen) - done.size not in (0, 1):
            raise LogError(
                f"episode {at} has {len(seen)} observations, {done.size} actions and "
                f"{paid.size} rewards, but needs one of each a step"
            )
    frames, agents = max(map(len, states)), states[0].shape[1]
    steps = max(done.size for done in actions)
    check_size(
        8 * len(states) * frames * (math.prod(states[0].shape[1:]) + 2 * agents),
        "its padded episodes",
    )

    def padded(episodes: list[np.ndarray], length: int, fill: float) -> np.ndarray:
        result = np.full((len(episodes), length, *episodes[0].shape[1:]), fill, np.float64)
        for row, episode in zip(result, episodes, strict=True):
            row[: len(episode)] = episode
        return result

    present = np.arange(frames) < np.array([len(seen) for seen in states])[:, None]
    return Trajectories(
        padded(states, frames, 0),
        padded([done.reshape(-1, 1) for done in actions], steps, -1).repeat(agents, -1),
        padded([paid.ravel() for paid in rewards], steps, 0),
        present[..., None].repeat(agents, -1),
    )


def _episodes(file: Path) -> list[np.ndarray]:
    if not file.exists():
        raise LogError(f"it has no {file.name}")
    episodes = []
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            episodes += [np.array(json.loads(line), np.float64)] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise LogError(
                f"{file.name}, line {number}: not a list of numbers ({error})"
            ) from error
    if not episodes:
        raise LogError(f"{file.name} is empty")
    return episodes
