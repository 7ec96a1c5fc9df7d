"""Whole commands: their usual work, their help, their errors and their refusals."""

import re
import zipfile

import numpy as np

from safari_torch.envs import Linear

from meter import command

NAMES = ("train", "data", "eval", "act", "export", "report")


def commands(scratch):
    yield "Command", "s", "Peak, GB"
    run = scratch / "run"
    for words in (
        ("train", "seed=11", f"hydra.run.dir={run}"),
        ("eval", run, "env=navigation"),
        ("report", run),
        ("export", run),
    ):
        yield f"safari-{words[0]}", *command(*words)[:2]


def sweeps(scratch):
    yield "Four jobs", "Serial, s", "joblib, s"
    for name, job in {
        "algo=paper, 20 episodes": "algo=paper data.episodes=20 eval.estimate=false",
        "Default learner, 100 episodes": "data.episodes=100",
    }.items():
        times = []
        for launcher in ("basic", "joblib"):
            folder = scratch / f"{launcher}-{len(job)}"
            places = (
                f"hydra.sweep.dir={folder}",
                f"cache={folder}-cache",
                f"hydra/launcher={launcher}",
            )
            times.append(
                command("train", "-m", "env=linear", "seed=1,2,3,4", *job.split(), *places).seconds
            )
        yield name, *times


def errors(scratch):
    yield "Command", "--help, s", "A mistyped key, s", "A missing file, s"
    gone, there, run = scratch / "gone", scratch, f"hydra.run.dir={scratch / 'run'}"
    mistakes = {
        "train": (("algo.betta=1", run), ("data=file", f"data.path={gone}", run)),
        "data": ((there, "data.colums.step=day"), (gone,)),
        "eval": ((there, "env=linear", "env.n_agnts=3"), (gone, "env=linear")),
        "act": ((there, there, gone, "--stepp", 1), (there, gone, "out.csv")),
        "export": ((there, "--overwirte"), (gone,)),
        "report": ((there, "--overwirte"), (gone,)),
    }
    for name in NAMES:
        failures = (command(name, *words, fails=True).seconds for words in mistakes[name])
        yield f"safari-{name}", command(name, "--help").seconds, *failures


def refusals(scratch):
    """With memory capped at 2 GB."""
    yield "Job", "s", "Peak, GB", "Message", "The size that it names, s"
    many, liar = scratch / "many.npz", scratch / "liar.npz"
    Linear(2, 2).collect("random", 100_000).save(many)
    with zipfile.ZipFile(liar, "w") as archive, archive.open("observations.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**5, 51, 1000, 14)}
        np.lib.format.write_array_header_1_0(member, header)
    for name, words in {
        "An exact kernel, 100,000 episodes to generate": ("algo=paper", "data.episodes=100000"),
        "The same from a file": ("algo=paper", "env=none", "data=file", f"data.path={many}"),
        "A million episodes to generate": ("data.episodes=1000000",),
        "A small file that declares a huge array": ("env=none", "data=file", f"data.path={liar}"),
    }.items():
        usage = command("train", *words, f"hydra.run.dir={scratch / 'run'}", cap=2, fails=True)
        message, followed = usage.output.splitlines()[-1], ""
        if setting := re.search(r"data\.episodes=\d+", message):
            folder = f"hydra.run.dir={scratch / str(len(name))}"
            followed = command("train", *words, setting[0], folder, cap=2).seconds
        yield name, usage.seconds, usage.peak, message, followed
