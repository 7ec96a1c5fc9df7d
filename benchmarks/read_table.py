"""Time the reading of a table of 10 million shuffled rows, and measure its peak memory.

python benchmarks/read_table.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    print(
        f"{Path(path).name}: {seconds:.1f} s; {used / 1e6:.0f} MB above the imports' "
        f"{before / 1e6:.0f}, for {size / 1e6:.0f} MB of arrays ({used / size:.2f} times)"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        {"write": write, "read": read}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for step in (("write", ""), ("read", "log.csv"), ("read", "log.parquet")):
                subprocess.run(
                    [sys.executable, __file__, step[0], Path(scratch, step[1])], check=True
                )
