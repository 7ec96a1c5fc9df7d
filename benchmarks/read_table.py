"""Time the reading of a table of 10 million shuffled rows, and measure its peak memory."""

import resource
import time
from pathlib import Path

from meter import call

EPISODES, STEPS, AGENTS, FEATURES = 1000, 100, 100, 4


def write(folder):
    import numpy as np
    import pyarrow as pa

    from safari_torch.data.table.writing import write_table

    random = np.random.default_rng(0)
    shape = EPISODES, STEPS, AGENTS
    episode, step, agent = np.unravel_index(random.permutation(np.prod(shape)), shape)
    columns = {
        "episode": episode,
        "step": step,
        "agent": pa.array([f"van {number}" for number in range(AGENTS)]).take(agent),
        "action": pa.array(["keep", "replace", "rest"]).take(random.integers(3, size=len(step))),
    }
    for name in ["reward", *(f"x{at}" for at in range(FEATURES))]:
        columns[name] = random.normal(size=len(step)).round(5)
    for name in ("log.csv", "log.parquet"):
        write_table(pa.table(columns), Path(folder, name))


def read(path):
    import safari_torch.data.table.log  # noqa: F401
    from safari_torch import load_trajectories

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before, began = peak(), time.perf_counter()
    log = load_trajectories(path)
    seconds, used = time.perf_counter() - began, peak() - before
    size = sum(array.untyped_storage().nbytes() for array in log.arrays().values())
    return seconds, used / 1e9, size / 1e9


def reading(scratch):
    yield "10 million rows", "s", "GB above the imports", "GB of arrays"
    call(write, str(scratch))
    for name in ("log.csv", "log.parquet"):
        yield name, *call(read, str(scratch / name)).result
