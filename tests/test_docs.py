"""Every example on the docs' how-to pages runs, in order, from an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from commands import command

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The results page's commands take hours, and blocks marked `sh` need hours or a cluster.
PAGES = [
    p for p in sorted(DOCS.glob("*.md")) if BLOCK.search(p.read_text()) and p.stem != "results"
]
OWN_COMMAND = re.compile(r"^(safari-(?!train -m)[^$|<>;&\n]*)$", re.MULTILINE)
MODULES = {"safari-eval": "evaluate"}
SHOWN = {
    "agents": [r"verdict +better than the log", r"wrote 40 actions", r"\[40, 3\]"],
    "amounts": [r"verdict +better than the log", r'"b",11\.[3-7]'],
    "budgets": [
        r"verdict +better than the log",
        r"each one more changes the total reward by \+",
        r"108 90",
    ],
    "clusters": [r"algo\.beta"],
    "deploy": [r"observations +float32 \[batch, agents, 3\]", r"\n(Otherwise|Always): \d"],
    "estimate": [r"changes the return by \+0\.\d", r"\nbetter\n"],
    "logs": [r"episodes"],
    "python": [r"'score': (9\d|100)\."],
    "tasks": [r"score|return"],
    "training": [r"sub-optimality +0\.0"],
    "tutorial": [
        r"verdict +better than the log",
        r"verdict +better than today's rule",
        "rows that have no propensity",
    ],
}


def run_shell(code):
    """Plain calls of our commands run in this process, which saves loading torch for each."""
    for at, part in enumerate(OWN_COMMAND.split(code.replace("\\\n", " "))):
        if at % 2:
            name, *words = shlex.split(part, comments=True)
            command(MODULES.get(name, name.removeprefix("safari-")), *words)
        elif part.strip():
            done = subprocess.run(
                ["bash", "-ec", part], capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stderr
            print(done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_show_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        else:
            run_shell(code)
    shown = capsys.readouterr().out
    for pattern in SHOWN[page.stem]:
        assert re.search(pattern, shown), shown
