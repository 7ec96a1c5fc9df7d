"""One benchmark run: a learner, a task, a log and a seed. Results are kept, one file a case."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "runs" / "benchmarks"
PEER_PYTHON = ROOT / ".venv-d3rlpy" / "bin" / "python"


@dataclass(frozen=True)
class Case:
    learner: str
    task: str = "navigation"
    agents: int = 15
    quality: str = "medium"
    episodes: int = 500
    seed: int = 0
    settings: dict = field(default_factory=dict)

    def simulator(self, agents=None):
        from safari_torch import envs

        name, *layout = self.task.split()
        if layout:
            return envs.Fleet(self.agents, layout=layout[0], zones=int(layout[1]))
        if hasattr(envs, name.title()):
            return getattr(envs, self.task.title())(agents or self.agents)
        from exam import episodic

        return getattr(episodic, self.task.title())(agents or self.agents)

    def log(self):
        from safari_torch.seeding import derive_seed

        return self.simulator().collect(self.quality, self.episodes, derive_seed(self.seed, "log"))

    @property
    def path(self):
        text = json.dumps(asdict(self), sort_keys=True)
        return RESULTS / f"{self.learner}-{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"

    def result(self):
        """The stored result, after running the case on one thread if there is none."""
        if not self.path.exists():
            is_peer = self.learner.startswith("d3rlpy")
            script = Path(__file__).with_name("peer_d3rlpy.py" if is_peer else "fit_ours.py")
            done = subprocess.run(
                [PEER_PYTHON if is_peer else sys.executable, script, json.dumps(asdict(self))],
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
                capture_output=True,
                text=True,
                check=False,
            )
            if done.returncode:
                raise RuntimeError(f"{self} failed:\n{done.stderr[-2000:]}")
            RESULTS.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps({"case": asdict(self), **json.loads(done.stdout)}))
        return json.loads(self.path.read_text())


def install_peer():
    """The peers get an environment of their own, as their pins clash with ours."""
    if not PEER_PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_PYTHON.parents[1]], check=True)
        packages = ["torch==2.13.0", "d3rlpy==2.8.1", "vmas==1.5.2", "scipy"]
        subprocess.run([PEER_PYTHON, "-m", "pip", "install", "-q", *packages], check=True)
