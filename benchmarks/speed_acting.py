"""One step of one population, through each way of running a policy."""

from functools import partial

import numpy as np
import onnxruntime
import pyarrow as pa
import torch

from safari_torch import Safari, load_policy
from safari_torch.data.table.writing import write_table
from safari_torch.envs import Navigation, Outreach
from safari_torch.runtime.seeding import stream

from meter import command, seconds

SIZES, MOST_EXPORTED, STEP = (15, 1000, 10_000, 100_000), 10_000, 3


def _population(agents):
    """Navigation's states, in copies of one arena laid side by side."""
    task = Navigation(min(agents, 1000))
    copies = agents // task.n_agents
    states = task.observe(task.reset(copies, stream(agents, "population")))
    places = torch.arange(copies)
    states[..., 2:4] += 2 * task.half_width * torch.stack([places // 10, places % 10], 1)[:, None]
    return states.flatten(0, 1)


def acting(scratch):
    run = scratch / "policy"
    policy = Safari(effort=0.1, device="cpu").fit(Navigation().collect("medium", 500, 11))
    assert policy.encoder.neighbourhood is not None, "the costly kind of policy is the one to time"
    policy.save(run)
    command("export", run)
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    program = torch.export.load(run / "policy.pt2").module()
    on_gpu = [load_policy(run, device="cuda")] if torch.cuda.is_available() else []
    yield (
        "Agents",
        "Python, ms",
        "ONNX, ms",
        "torch.export, ms",
        "safari-act, s",
        *["GPU, ms"] * len(on_gpu),
    )
    for agents in SIZES:
        states = _population(agents)
        inputs = {
            "observations": states[None],
            "step": torch.tensor(STEP),
            "present": torch.ones(1, agents, dtype=torch.bool),
            "legal": torch.ones(1, agents, policy.n_actions, dtype=torch.bool),
        }
        arrays, exports = {name: value.numpy() for name, value in inputs.items()}, ("", "")
        if agents <= MOST_EXPORTED:
            calls = partial(session.run, None, arrays), partial(program, *inputs.values())
            exports = [1000 * seconds(function) for function in calls]
        columns = dict(zip(policy.labels.features, states.numpy().T, strict=True))
        table = scratch / f"{agents}.csv"
        write_table(pa.table({"agent": np.arange(agents), **columns}), table)
        usage = command("act", run, table, scratch / f"{agents}-out.csv", "--step", STEP)
        python = [1000 * seconds(partial(p.act, states.numpy(), STEP)) for p in (policy, *on_gpu)]
        yield f"{agents:,}", python[0], *exports, usage.seconds, *python[1:]


def ranking(scratch):
    run = scratch / "policy"
    policy = Safari(budget={1: 0.1}, device="cpu").fit(Outreach().collect("random", 30, 11))
    policy.save(run)
    command("export", run)
    session = onnxruntime.InferenceSession(run / "policy.onnx")
    yield "Agents", "Python's queue, s", "ONNX, s", "safari-act, s"
    for agents in (10_000, 1_000_000):
        task, table = Outreach(agents), scratch / f"{agents}.parquet"
        states = task.observe(task.reset(1, stream(agents, "population"))).numpy()
        inputs = {"observations": states, "step": np.array(STEP)}
        inputs |= {"present": np.ones((1, agents), bool), "legal": np.ones((1, agents, 2), bool)}
        columns = dict(zip(policy.labels.features, states[0].T, strict=True))
        write_table(pa.table({"agent": np.arange(agents), **columns}), table)
        usage = command("act", run, table, scratch / f"{agents}-out.parquet", "--step", STEP)
        calls = partial(policy.queue, states, STEP), partial(session.run, None, inputs)
        yield f"{agents:,}", *map(seconds, calls), usage.seconds
