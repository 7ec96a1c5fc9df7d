"""How the default fit grows with the log, and how soon it passes d3rlpy."""

import json
import os
import statistics
import time
from functools import partial

import numpy as np
import torch

from safari_torch import Safari, evaluate, load_trajectories
from safari_torch.envs import Epidemic, Navigation

from exam import ours, peer
from exam.pairs import PAIRS
from exam.sitting import Sitting
from meter import call, command

SEED, PEER_SEEDS = 11, (1, 2, 3)
TASKS = {"navigation": Navigation, "epidemic": Epidemic}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
EFFORTS = (0.05, 0.08, 0.11, 0.15, 0.25)


def fit(path, task, agents, episodes, device):
    """The fit's time, and its score over `episodes`, if any."""
    log, began = load_trajectories(path), time.perf_counter()
    policy = Safari(seed=SEED, device=device).fit(log)
    seconds = time.perf_counter() - began
    return seconds, episodes and evaluate(policy, TASKS[task](agents), episodes, SEED).score


def _growth(scratch, task, quality, sizes, scored):
    for device in DEVICES:
        before = None
        for agents, episodes in sizes:
            path = scratch / f"{task}-{agents}-{episodes}-{device}"
            TASKS[task](agents).collect(quality, episodes, SEED).save(path)
            usage = call(fit, str(path), task, agents, scored, device)
            (seconds, score), peak = usage.result, usage.peak
            ratios = (seconds / before[0], peak / before[1]) if before else ("", "")
            yield task, device, agents, episodes, seconds, peak, *ratios, score or ""
            before = seconds, peak


HEADER = ("Task", "Device", "Agents", "Episodes", "s", "GB", "× time", "× memory", "Score")


def by_agents(scratch):
    yield HEADER
    for task, episodes in (("navigation", 4), ("epidemic", 20)):
        yield from _growth(scratch, task, "random", [(n, episodes) for n in (100, 1000, 10000)], 0)


def by_episodes(scratch):
    yield HEADER
    yield from _growth(scratch, "navigation", "medium", [(12, n) for n in (200, 2000, 20000)], 100)


def _write_large(folder, task, agents, episodes, batch):
    """Navigation's random log or the epidemic's medium one, written a batch at a time."""
    folder.mkdir()
    files = {}
    for start in range(0, episodes, batch):
        log = TASKS[task](agents).collect(
            "random" if task == "navigation" else "medium", batch, SEED + start
        )
        for name in ("observations", "actions", "rewards"):
            part = getattr(log, name).numpy()
            if name not in files:
                shape = (episodes, *part.shape[1:])
                files[name] = np.lib.format.open_memmap(
                    folder / f"{name}.npy", "w+", part.dtype, shape
                )
            files[name][start : start + batch] = part
    return sum(file.nbytes for file in files.values()) / 1e9


def mapped(scratch):
    """100 million agent-steps, with memory capped at 4 GB besides the mapped files."""
    yield "Log", "Files, GB", "What", "s", "Peak, GB", "Share used", "Score"
    for task, agents, episodes, batch in (
        ("navigation", 20, 100_000, 1000),
        ("epidemic", 1000, 2000, 100),
    ):
        log, run = scratch / task, scratch / f"{task}-run"
        about = (
            f"{task}, {episodes:,} × 50 × {agents:,}",
            _write_large(log, task, agents, episodes, batch),
        )
        usage = command("data", log, cap=4)
        yield *about, "safari-data", usage.seconds, usage.peak, "", ""
        settings = f"env={task} env.n_agents={agents} data=file seed={SEED} device=cpu".split()
        usage = command("train", *settings, f"data.path={log}", f"hydra.run.dir={run}", cap=4)
        found = json.loads((run / "metrics.json").read_text())
        what = f"safari-train, with a fit of {found['fit_seconds']:.0f} s"
        share = found["chosen"].get("share_of_log", 1.0)
        yield *about, what, usage.seconds, usage.peak, share, found["score"]


def against_peer(scratch):
    """Each side on one thread. d3rlpy's time is that of its whole budget in the exam."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    yield "Log", "Learner", "Score", "s", "d3rlpy's time over this"

    def means(sittings, result):
        found = [result(sitting) for sitting in sittings]
        scores = [s.score(one["return"]) for s, one in zip(sittings, found, strict=True)]
        shown = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        return statistics.mean(scores), shown, statistics.mean(one["seconds"] for one in found)

    for quality in ("random", "medium", "expert"):
        sittings = [Sitting(PAIRS[f"navigation, {quality}"], seed) for seed in PEER_SEEDS]
        best, shown, theirs = means(sittings, peer.result)
        yield quality, "d3rlpy", shown, theirs, ""
        for effort in EFFORTS:
            result = partial(ours.result, learner="default", effort=effort)
            score, shown, seconds = means(sittings, result)
            yield quality, f"effort {effort}", shown, seconds, theirs / seconds
            if score >= best:
                break
