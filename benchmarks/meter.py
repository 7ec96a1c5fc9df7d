"""Time and memory of a command or a function, each in a process of its own. Linux only."""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent


class Usage(NamedTuple):
    seconds: float
    peak: float  # GB, without mapped files
    output: str

    @property
    def result(self):
        return json.loads(self.output.splitlines()[-1])


def measure(*words, cap=None, fails=False):
    """Run a command, with at most `cap` GB of memory besides mapped files."""

    def limit():
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 1e9),) * 2)

    env = {**os.environ, "PYTHONPATH": f"{HERE.parent}:{HERE}"}
    with tempfile.TemporaryFile("w+") as out:
        began, peak = time.perf_counter(), 0
        process = subprocess.Popen(words, stdout=out, stderr=out, env=env, preexec_fn=limit)
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.01)
        out.seek(0)
        usage = Usage(time.perf_counter() - began, peak * 1024 / 1e9, out.read())
    if bool(process.returncode) != fails:
        raise RuntimeError(f"{words} ended with {process.returncode}:\n{usage.output[-2000:]}")
    return usage


def command(name, *words, **options):
    return measure(Path(sys.executable).with_name(f"safari-{name}"), *map(str, words), **options)


def call(function, *arguments, python=sys.executable, **options):
    """Run `function`, of a module in this folder. Its arguments and result are JSON."""
    module, name = function.__module__, function.__name__
    code = f"import json, {module}; print(json.dumps({module}.{name}(*{arguments!r})))"
    return measure(python, "-c", code, **options)


def seconds(function, budget=1.0):
    """The median time of a call, after a first one that warms up."""
    function()
    times = []
    while sum(times) < budget:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
