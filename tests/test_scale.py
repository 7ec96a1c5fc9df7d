"""Logs that are too large to use whole, and jobs that are too large to run."""

import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import (
    PaperSafari,
    Safari,
    Trajectories,
    cross_fit,
    evaluate,
    load_trajectories,
)
from safari_torch.data import checks, native
from safari_torch.data.excerpt import excerpt
from safari_torch.data.fingerprints import fingerprints
from safari_torch.envs import Epidemic, Linear, task
from safari_torch.evaluation.verdict import panel
from safari_torch.learners import paper
from safari_torch.learners.safari import affording
from safari_torch.runtime import memory
from safari_torch.runtime.errors import LogError, SettingError

from commands import command
from toys import random_log, seeded

CPU = torch.device("cpu")


def stamped(episodes, steps, final, ongoing, seed):
    """A patchy log whose states say where they are."""
    shape, generator = (episodes, steps + final, 3), seeded(seed)
    places = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"), -1).float()
    present = torch.rand(shape, generator=generator) < 0.8
    present[0] = True
    actions = torch.randint(4, (episodes, steps, 3), generator=generator)
    rewards = torch.rand(actions.shape, generator=generator)
    return Trajectories(places, actions, rewards, present, n_actions=4, ongoing=ongoing)


@given(st.integers(1, 30), st.integers(1, 90), st.booleans(), st.booleans(), st.integers(1, 900))
def test_an_excerpt_holds_the_logs_own_moves_once(episodes, steps, final, ongoing, slots):
    log = stamped(episodes, steps, final, ongoing, slots)
    part = excerpt(log, slots, None if ongoing else steps, seed=0)
    at = tuple(part.observations[:, : part.n_steps][part.acted].long().T)
    assert log.acted[at].all()
    assert torch.equal(log.actions[at], part.actions[part.acted])
    assert torch.equal(log.rewards[at], part.rewards[part.acted])
    assert len(torch.stack(at, 1).unique(dim=0)) == len(at[0])
    assert (part.observations[:, :, 0, 1].diff() == 1).all()
    assert part.actions.numel() <= max(slots, 2 * 3 * (20 if ongoing else steps))
    assert ongoing or part.longest_episode == steps


def test_an_excerpt_keeps_an_episode_that_reaches_the_horizon():
    log = random_log(50, 4)
    present = log.present.clone()
    present[:-1, 2:] = False
    assert excerpt(log.but(present=present), 30, 4, seed=0).longest_episode == 4


@pytest.mark.parametrize("ongoing", [False, True])
def test_a_log_past_the_budget_is_learned_and_judged_from_an_excerpt(ongoing, monkeypatch):
    monkeypatch.setattr(affording, "BUDGET", 3e7)
    monkeypatch.setattr(panel, "MOST_COPIED", 5e5)
    simulator, learner = Linear(), Safari(effort=0.02, discount=0.8)
    log = (Linear(horizon=4000) if ongoing else simulator).collect("random", 1 if ongoing else 600)
    log.ongoing = ongoing
    solution = learner.solve(log)
    assert solution.study.log.actions.numel() < log.actions.numel() / 2
    assert torch.equal(solution.policy.fitted_on, fingerprints(log))
    assert evaluate(solution.policy, simulator).score > 60
    if not ongoing:
        assert cross_fit(learner, log, solution.policy).verdict == "better"


def test_agents_that_share_rows_count_once_against_the_budget(monkeypatch):
    monkeypatch.setattr(affording, "BUDGET", 1e7)
    alike, unlike = Epidemic(500, 5).collect("random", 20), random_log(20, 5, 500, 2)
    assert affording.affordable(alike, 5, 1, 0, CPU) is alike
    assert len(affording.affordable(unlike, 5, 1, 0, CPU)) < 5
    assert affording.affordable(unlike, 5, 100, 0, CPU) is unlike


def test_a_large_mapped_log_is_neither_copied_nor_writable(tmp_path, monkeypatch):
    log = stamped(6, 5, True, False, 0)
    log.save(tmp_path / "log")
    monkeypatch.setattr(checks, "LARGE", 0)
    monkeypatch.setattr(native, "LARGE", -native.HEADER)
    mapped = {}
    monkeypatch.setattr(
        native, "Trajectories", lambda **given: mapped.update(given) or Trajectories(**given)
    )
    found = load_trajectories(tmp_path / "log")
    for name in ("observations", "actions", "rewards"):
        assert not mapped[name].flags.writeable
        assert getattr(found, name).data_ptr() == mapped[name].ctypes.data


@pytest.mark.parametrize("values", [1, 7, 40, 400])
def test_no_figure_depends_on_the_block_size(values, monkeypatch):
    whole = stamped(5, 6, True, False, 0)
    expected = whole.heads, whole.team_rewards, fingerprints(whole)
    monkeypatch.setattr(checks, "VALUES_PER_BLOCK", values)
    log = stamped(5, 6, True, False, 0)
    torch.testing.assert_close((log.heads, log.team_rewards, fingerprints(log)), expected)
    log.observations[3, 4, 2, 1], log.present[3, 4, 2] = torch.nan, True
    with pytest.raises(LogError, match="episode 3, step 4, agent 2, feature 1"):
        Trajectories(log.observations, log.actions.clamp_min(0), log.rewards, log.present)


def test_acting_does_not_depend_on_the_block_size(monkeypatch):
    log = random_log(12, 3, 40)
    policy = Safari(effort=1e-3).fit(log)
    expected = policy.advise(log.observations[0, 0], 1)
    monkeypatch.setattr(memory, "ROWS_PER_BLOCK", 7)
    torch.testing.assert_close(
        policy.advise(log.observations[0, 0], 1), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("module", "spare", "run"),
    [
        (paper, 1e5, lambda count: PaperSafari().fit(random_log(count))),
        (task, 1e5, lambda count: Linear().collect("random", count)),
        (affording, 1e6, lambda count: affording.affordable(random_log(count), 3, 1, 0, CPU)),
    ],
)
def test_a_refusal_names_a_size_that_works(module, spare, run, monkeypatch):
    monkeypatch.setattr(module, "spare_bytes", lambda device: spare)
    with pytest.raises(SettingError, match=r"episodes=\d+") as refusal:
        run(300)
    assert run(int(re.search(r"episodes=(\d+)", str(refusal.value))[1])) is not None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo=paper data.episodes=100000", "algo=paper takes at most"),
        ("data.episodes=1000000000", "set data.episodes="),
        ("eval.episodes=1000000000", "set eval.episodes="),
        ("env.n_agents=10000000000", "use fewer agents"),
    ],
)
def test_a_job_that_cannot_fit_is_refused_before_it_plays(words, message, tmp_path, monkeypatch):
    monkeypatch.delattr(task.Task, "rollout")
    with pytest.raises(SystemExit, match=message):
        command("train", *words.split(), f"hydra.run.dir={tmp_path}")


def test_a_small_file_that_declares_a_huge_array_is_refused(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**5, 51, 1000, 14)}
    with (
        zipfile.ZipFile(tmp_path / "log.npz", "w") as file,
        file.open("rewards.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(LogError, match="would take 266 GiB"):
        load_trajectories(tmp_path / "log.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits")
def test_a_cap_on_memory_is_noticed():
    code = "from safari_torch.runtime.memory import spare_bytes; print(spare_bytes())"
    shell = ["sh", "-c", 'ulimit -d 2000000; exec "$0" -c "$1"', sys.executable, code]
    assert 1e9 < int(subprocess.check_output(shell)) < 2e9


def test_a_finished_fit_is_kept_when_its_estimate_would_not_fit(monkeypatch):
    log, learner = random_log(60), PaperSafari()
    monkeypatch.setattr(affording, "spare_bytes", lambda device: 0)
    assert "too little memory" in cross_fit(learner, log, learner.fit(log)).reason
