"""Ordinary tables that must not go wrong, and what a policy may give away."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.torch
import torch

from safari_torch import Safari, SafariError, Trajectories, evaluate, load_policy, load_trajectories
from safari_torch.deployment.export import export
from safari_torch.envs import Linear
from safari_torch.policies.saving import save_policy

from commands import command
from exam import tables
from exam.ours import Notes
from toys import quitting_log, random_log, seeded, sign_log


def ongoing_log(task, seed):
    log = task.collect("medium", 1, seed)
    log.ongoing = True
    return log


def share_of_gain(task, policy):
    """Of the way from the log's own policy to the best one."""
    actors = (
        lambda view, _: policy.act(view.observations, present=view.present),
        task.logging_policy(""),
        task.reference(),
    )
    ours, logged, best = (
        task.sampled_returns(task.rollout(actor, 10, 99)).mean() for actor in actors
    )
    return float((ours - logged) / (best - logged))


@pytest.mark.parametrize(
    "task",
    [
        *(tables.Shops(7, given) for given in ("arms", "rollout", "weekends")),
        tables.Machines(7),
        tables.Subscribers(7, 1.0, (3.0, 3.0)),
    ],
    ids=["fixed arms", "roll-out", "weekends", "rare failures", "customers who leave"],
)
def test_most_of_the_possible_gain_is_had(task):
    monitor = Notes()
    # Fixed arms show how the effect varies with demand, and hardly its mean.
    unlearnable = getattr(task, "given", "") == "arms"
    least = 0.6 if unlearnable else 0.85
    assert share_of_gain(task, Safari().fit(ongoing_log(task, 7), monitor)) > least
    notes = [note for note in monitor.notes if "algo.budget" not in note]
    assert ["cannot be learned" in note for note in notes] == [True] * unlearnable


def test_wild_cells_cost_little_and_are_named(tmp_path):
    task, monitor = tables.Shops(8, "coins"), Notes()
    log = ongoing_log(task, 8)
    steps, agents = np.indices(log.actions.shape[1:]).reshape(2, -1)
    table = pd.DataFrame(
        log.observations[0, :-1].flatten(0, 1).numpy(), columns=["demand", "size", "luck"]
    )
    table = table.assign(
        step=steps,
        agent=agents,
        action=log.actions.flatten().numpy(),
        reward=log.rewards.flatten().numpy(),
    )
    table.loc[1007, "demand"], table.loc[2000, "reward"] = 999_999, -10_000
    table.to_csv(tmp_path / "log.csv", index=False)
    policy = Safari().fit(load_trajectories(tmp_path / "log.csv"), monitor)
    assert share_of_gain(task, policy) > 0.9 * share_of_gain(task, Safari().fit(log))
    assert "'demand' is 999999 at row 1009" in monitor.notes[0]
    assert "reward is -10000 at row 2002" in monitor.notes[1]


def test_a_rare_action_is_taken_if_well_measured_and_not_if_lucky():
    generator = seeded()
    actions = (torch.rand(1, 100, 100, generator=generator) < 0.03).long()
    rewards = 0.5 * actions + torch.randn(actions.shape, generator=generator)
    actions[0, [10, 60], 0], rewards[0, [10, 60], 0] = 2, 1.2
    log = Trajectories(torch.zeros(1, 101, 100, 1), actions, rewards, ongoing=True)
    assert Safari().fit(log).act(torch.zeros(100, 1)).unique().tolist() == [1]


@pytest.mark.parametrize("seed", range(4))
def test_forty_rows_give_values_that_the_rewards_allow(seed):
    log = sign_log(1, 10, 4, seed, own_rewards=True)
    log.ongoing = True
    assert Safari().fit(log).q_values(log.observations[0]).abs().max() < 20


def test_a_policy_acts_past_the_longest_episode_that_ended_by_itself():
    log = quitting_log(1.0, agents=1, steps=40)
    policy, state = Safari().fit(log), torch.zeros(1, 1)
    assert [policy.act(state, step).item() for step in (0, log.longest_episode, 10**6)] == [0, 0, 0]
    with pytest.raises(SafariError, match="outside the horizon"):
        Safari(horizon=5).fit(log).act(state, 5)


def test_an_evaluation_is_not_cut_at_an_open_horizon():
    log = Linear(horizon=4).collect("random", 50)
    ends = torch.nn.functional.one_hot(torch.arange(50) % 4).bool()
    policy = Safari(effort=0.01).fit(log.but(terminated=ends))
    short, long = (evaluate(policy, Linear(horizon=steps), 5).mean_return for steps in (4, 12))
    assert long > 2 * short


@pytest.mark.parametrize("people", [1, 2, 60])
def test_no_record_and_no_extreme_is_stored(people, tmp_path):
    records = torch.tensor([50.0, 9e4, 80]) * (
        0.5 + torch.rand(people, 3, generator=seeded()).double()
    )
    actions = torch.randint(2, (1, 20, people), generator=seeded())
    log = Trajectories(
        records.expand(1, 21, -1, -1), actions, actions * records[:, 0], ongoing=True
    )
    policy = Safari().fit(log)
    policy.save(tmp_path / "policy")
    stored = list(safetensors.torch.load_file(tmp_path / "policy/policy.safetensors").values())
    if people == 60:
        export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
        found = onnx.load(tmp_path / "policy.onnx").graph.initializer
        stored += [torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in found]
    assert len(policy.fitted_on) == 1 or people > 1
    encoder = policy.representation.encoder
    centre, spread = encoder.scaling.centre, encoder.scaling.spread
    lengthscale = encoder.embedding.kernel.lengthscale[0]
    for tensor in stored:
        for rows in (
            t.reshape(-1, 3).double()
            for t in (tensor, tensor.t() if tensor.ndim == 2 else tensor)
            if t.shape[-1:] == (3,)
        ):
            for guess in (rows, centre + spread * rows, centre + spread * lengthscale * rows):
                matches = torch.isclose(guess[:, None], records, rtol=1e-4)
                assert not (matches.sum(-1) > 1).any()
                assert not torch.isclose(
                    guess[:, None], torch.stack(records.aminmax(dim=0)), rtol=1e-6
                ).any()


def test_a_diverged_policy_is_never_saved_loaded_used_or_exported(tmp_path):
    log = random_log()
    policy = Safari(effort=0.01).fit(log)
    policy.weights[0, 0, 0] = torch.nan
    save_policy(policy, tmp_path / "unchecked")
    for use in (
        lambda: policy.save(tmp_path / "policy"),
        lambda: policy.act(log.observations[0, 0], 0),
        lambda: export(policy, tmp_path / "a", tmp_path / "b"),
        lambda: load_policy(tmp_path / "unchecked"),
    ):
        with pytest.raises(SafariError, match="diverged"):
            use()
    assert [path.name for path in tmp_path.iterdir()] == ["unchecked"]


def test_a_first_format_policy_is_stored_again_unless_it_ran_away(tmp_path):
    folder = Path(__file__).parent / "format_1/crowd"
    policy, states = load_policy(folder), load_trajectories(folder / "log.npz").observations[:, 1]
    policy.save(tmp_path / "again")
    assert torch.equal(
        load_policy(tmp_path / "again").q_values(states, 1), policy.q_values(states, 1)
    )
    policy.weights *= 1e12
    with pytest.raises(SafariError, match="far beyond its log's rewards"):
        policy.save(tmp_path / "policy")


@pytest.mark.parametrize("repeated", [False, True])
def test_an_earlier_learners_unfinished_run_starts_again(repeated, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parent / "format_1/unfinished", "run")
    before = {file: file.read_bytes() for file in Path("run/checkpoints").iterdir()}
    with pytest.raises(SystemExit, match="another config"):
        command("train", "seed=5", "hydra.run.dir=run")
    words = "env=linear data.episodes=30 algo.effort=0.01 eval.estimate=false"
    words += " eval.picture=false checkpoint_seconds=0"
    command("train", *words.split() * repeated, "hydra.run.dir=run")
    assert "starts again" in capsys.readouterr().out
    assert json.loads(Path("run/metrics.json").read_text())["score"] > 70
    assert before == {file: file.read_bytes() for file in Path("run/checkpoints").iterdir()}
    assert before
