"""Budgets: sharing them out, planning with them, and judging and using the policy."""

import itertools
import json
import math
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from safari_torch import Safari, SafariError, Trajectories, cross_fit, evaluate, load_policy
from safari_torch.data.labels import Labels
from safari_torch.deployment.export import export
from safari_torch.envs import Outreach
from safari_torch.envs.arms import DISCOUNT, Arms, Model, whittle
from safari_torch.policies.budgets import read_budget
from safari_torch.policies.rationing import ration
from safari_torch.runtime.monitor import Monitor

from commands import command
from toys import seeded

THREE = Labels({}, ["call", "none", "visit"])


def rationed(scores, budget, seed=0, present=None):
    luck = torch.rand(scores.shape[:2], generator=seeded(seed))
    return ration(scores, luck >= 0 if present is None else present, budget, luck)


def best_total(scores, budget):
    """By trying every assignment of one team; -inf if none is allowed."""
    count, actions = scores.shape
    every = torch.tensor(list(itertools.product(range(actions), repeat=count)))
    fits = (budget.room(torch.tensor(count)) >= budget.uses(scores)[:, every].sum(2).T).all(1)
    return scores[torch.arange(count), every].sum(1).where(fits, -torch.inf).max()


@given(
    st.integers(0, 999), st.integers(0, 6), st.integers(0, 6), st.integers(0, 14), st.integers(0, 4)
)
def test_rationing_keeps_every_limit_and_finds_a_way_where_there_is_one(seed, a, b, spend, kind):
    caps = [{0: a}, {0: a, 2: b}, None, {0: a / 7}, {2: b}][kind]
    purse = ({0: 2, 2: 5}, spend) if kind in (2, 4) else (None, None)
    budget, generator = read_budget(THREE, caps, *purse), seeded(seed)
    scores = torch.randn(6, 3, generator=generator, dtype=torch.float64)
    barred = torch.rand(6, 3, generator=generator) < 0.25
    scores = scores.where(~barred | barred.all(1, True), -torch.inf)
    (actions,), best = rationed(scores[None], budget, seed), best_total(scores, budget)
    used = budget.uses(scores)[:, actions[actions >= 0]].sum(1)
    assert (used <= budget.room(torch.tensor(6))).all()
    assert bool((actions >= 0).all()) == bool(best > -torch.inf)
    if best > -torch.inf and kind in (0, 3):
        assert scores[torch.arange(6), actions].sum() > best - 1e-3


@pytest.mark.parametrize(
    "limits",
    [
        ({0: 40, 2: 15},),
        (None, {0: 2, 2: 5}, 171),
        ({2: 0.02}, {0: 2, 2: 5}, 171),
        ({0: 0.3, 1: 0.4, 2: 0.3},),
    ],
)
@pytest.mark.parametrize("kinds", [3, 400])
def test_rationing_is_as_good_as_the_linear_programme(limits, kinds):
    budget = read_budget(THREE, *limits)
    scores = torch.randn(kinds, 3, generator=seeded(), dtype=torch.float64) + torch.tensor(
        [1, 0, 2]
    )
    scores = scores[torch.arange(400) % kinds]
    uses, room = np.tile(budget.uses(scores).numpy(), 400), budget.room(torch.tensor(400))
    best = -linprog(
        -scores.numpy().ravel(), uses, room.numpy(), np.repeat(np.eye(400), 3, 1), np.ones(400)
    ).fun
    (actions,), idle = rationed(scores[None], budget), scores[:, 1].sum()
    assert (actions >= 0).all()
    assert scores[torch.arange(400), actions].sum() - idle > 0.99 * (best - idle)


def test_a_purse_is_spent_to_the_end_and_absent_agents_take_none_of_it():
    scores = torch.tensor([1.0, 0.0, 5.0]).expand(1, 9, 3)
    present = torch.arange(9)[None] > 2
    actions = rationed(scores, read_budget(THREE, None, {0: 2, 2: 5}, 14), present=present)
    assert actions[0, :3].tolist() == [-1] * 3
    assert actions[present].bincount().tolist() == [2, 2, 2]
    tenths = read_budget(THREE, None, {0: 0.1, 2: 1}, 0.3)
    assert (rationed(scores, tenths) == 0).sum() == 3


@pytest.mark.parametrize(
    ("labels", "limits", "message"),
    [
        (THREE, ({"text": 3},), "names 'text', but the actions are call, none, visit"),
        (THREE, ({"call": -1},), "must be a number from 0"),
        (THREE, ({"call": math.nan},), "must be a number from 0"),
        (THREE, ({"call": 2.5},), "a whole number of agents"),
        (THREE, ({"Call ": 1, 0: 2},), "one action twice"),
        (THREE, (20,), "must map actions to numbers"),
        (THREE, (None, {"call": 2}), "prices needs spend"),
        (THREE, (None, None, 9), "spend needs prices"),
        (Labels({}, ["1", "2", "3"]), ({1: 5},), "one action's label and another's index"),
        (Labels({}, ["price"], bounds=[[0, 1]]), ({0: 5},), "these actions are amounts"),
    ],
)
def test_bad_budgets_are_refused(labels, limits, message):
    with pytest.raises(SafariError, match=message):
        read_budget(labels, *limits)


def test_whittles_index_is_the_price_at_which_value_iteration_is_indifferent():
    model = Outreach().model(torch.rand(5, 4, generator=seeded(), dtype=torch.float64))
    rewards, prices = (model.moves * model.rewards).sum(-1), whittle(model)
    for stage in range(2):
        values = torch.zeros(5, 2, dtype=torch.float64)
        for _ in range(500):
            q = rewards + DISCOUNT * (model.moves * values[:, None, None]).sum(-1)
            q[..., 1] -= prices[:, stage, None]
            values = q.amax(-1)
        torch.testing.assert_close(*q[:, stage].unbind(-1))


class Courses(Arms):
    """A first lesson (stage 0) pays only after a second (1), while a job (3) pays at once."""

    n_actions, n_features, n_stages = 2, 1, 4
    budget = read_budget(Labels.numbered(0, 2), {1: 0.1})

    def model(self, traits):
        moves = torch.eye(4)[torch.tensor([[0, 1], [0, 2], [0, 0], [3, 3]])]
        rewards = torch.tensor([[0, 0], [0, 0], [3, 3], [0, 2]])[..., None]
        shape = (*traits.shape[:-1], 4, 2, 4)
        return Model(*(x.to(traits).expand(shape) for x in (0.8 * moves + 0.05, rewards)))


def test_the_bound_is_that_of_the_linear_programme():
    task = Courses(100, 5)
    moves, rewards = (x.numpy() for x in task.model(torch.zeros(0, dtype=torch.float64)))
    flows = np.kron(np.eye(5), np.repeat(np.eye(4), 2, 1))
    flows -= np.kron(np.eye(5, k=-1), moves.reshape(8, 4).T)
    paid, calls = np.tile(rewards[..., 0].ravel(), 5), np.kron(np.eye(5), [0, 1] * 4)
    best = -linprog(-paid, calls, [0.1] * 5, flows, (np.arange(20) < 4) / 4).fun
    assert best <= task.upper_bound() < 1.002 * best


def test_no_lesson_is_begun_that_the_budget_will_not_finish():
    task = Courses(200, 6)
    task.model = lambda traits: Model(
        (model := Courses.model(task, traits)).moves,
        model.rewards * torch.tensor([1, 1, 1.5, 1])[:, None, None],
    )
    log = task.collect("random", 40)
    planned = evaluate(Safari(budget={1: 0.1}, effort=0.05).fit(log), task, 40)
    assert planned.score > 90
    assert planned.mean_return < planned.upper_bound * 1.02


@cache
def outreach():
    task = Outreach(100, 6)
    log, learner = task.collect("random", 24), Safari(budget={1: 10}, effort=0.05)
    return task, log, learner, learner.fit(log)


def test_the_policy_keeps_its_budget_after_saving_and_takes_another(tmp_path):
    task, log, _, policy = outreach()
    assert evaluate(policy, task).score > 80
    policy.save(tmp_path / "policy")
    policy, states = load_policy(tmp_path / "policy"), log.observations[:3, 0].numpy()
    assert policy.act(states, 0).sum(1).tolist() == [10] * 3
    assert policy.probabilities(states, 0)[..., 1].sum(1) == pytest.approx(10)
    assert policy.act(states, 0, budget={"1": 25}).sum(1).tolist() == [25] * 3
    present = np.arange(100) < 59
    assert (policy.act(states, 0, present=present, budget={1: 0.1}) == 1).sum() == 15
    assert policy.act(states, 0, budget={1: math.inf}).sum(1).min() > 50
    assert policy.act(states[:, :0], 0).shape == (3, 0)
    actions, priority, rank = policy.queue(states[0], 0)
    assert (actions == (rank <= 10)).all()
    assert (np.diff(priority[rank.argsort()]) <= 0).all()
    with pytest.raises(SafariError, match="cannot be met: it leaves 2 of 100 agents"):
        policy.act(states[0], 0, legal=np.stack([np.arange(100) >= 12, [True] * 100], 1))
    with pytest.raises(SafariError, match="cannot be met: it leaves 40 of 100 agents"):
        Safari(budget={0: 50, 1: 10}).fit(log)


def test_ties_fall_at_random_and_are_shared_in_the_probabilities():
    policy, states = outreach()[3], torch.tensor([0, 0.7, 0.2, 0.9, 0.5]).expand(300, 40, 5)
    actions = policy.act(states, 0, generator=seeded())
    assert (actions.sum(1) == 10).all()
    assert (actions.float().mean(0) - 0.25).abs().max() < 0.1
    assert (policy.probabilities(states[0], 0)[:, 1] == 0.25).all()


def test_the_estimate_is_of_the_policy_within_its_budget():
    task, log, learner, policy = outreach()
    found, usual = cross_fit(learner, log, policy), task.collect("random", 300, 1).returns().mean()
    (curve,) = found.budgets
    truths = {}
    for point in curve["points"]:
        world = Outreach(100, 6, point["size"])
        truths[point["size"]] = evaluate(policy.within({1: point["size"]}), world, 300).mean_return
        assert point["low"] < truths[point["size"]] - usual < point["high"]
    assert list(truths) == [0, 5, 10, 15, 20]
    assert curve["points"][2]["gain"] == found.gain
    assert found.verdict == "better"
    assert curve["one_more"]["value"] == pytest.approx((truths[15] - truths[5]) * 10 / 6, rel=0.25)


def test_decisions_that_stand_alone_share_one_budget():
    luck = torch.rand(3, 3000, 1, 1, generator=seeded())
    actions = (luck[1] < 0.5).long()
    log = Trajectories(luck[0, ..., None], actions, actions * luck[0] + luck[2] / 5).one_by_one()
    learner = Safari(budget={1: 600})
    found = cross_fit(learner, log, learner.fit(log))
    assert found.gain == pytest.approx(0.2 * 0.9 - 0.25, abs=0.02)


def test_the_worth_of_fixed_traits_does_not_pile_up_over_the_long_run():
    log = Outreach(200, 52).collect("random", 1)
    log.ongoing = True
    policy, states = Safari().fit(log), log.observations[0, 0]
    gains = policy.q_values(states).diff()[:, 0]
    model = Outreach().model(states[:, 1:])
    truth = whittle(model)[torch.arange(200), states[:, 0].long()]
    assert torch.corrcoef(torch.stack([gains, truth]))[0, 1] > 0.7
    assert policy.q_values(states).std() < 5


def test_a_run_without_a_budget_names_the_key():
    notes, monitor = [], Monitor()
    monitor.note = notes.append
    Safari(effort=0.01).fit(outreach()[1], monitor)
    assert (
        "never gave it to more than 10. If there is a limit, set 'algo.budget={1:10}'" in notes[0]
    )


def test_a_policy_that_splits_keeps_to_the_budget_too():
    generator = seeded()
    states = torch.rand(400, 1, 40, 1, generator=generator)
    chances = torch.rand(400, 1, 1, 3, generator=generator).square().expand(-1, -1, 40, -1)
    actions = torch.multinomial(chances.flatten(0, 2), 1, generator=generator).view(400, 1, 40)
    shares = torch.stack([(actions == action).float().mean(2) for action in (1, 2)], -1)
    log = Trajectories(states, actions, (2 * shares - shares.square() * 4).sum(-1))
    policy = Safari(prices={1: 1, 2: 1}, spend=12, effort=0.05).fit(log)
    assert policy.crowding is not None
    chosen = policy.act(states[:100, 0], 0, generator=generator)
    assert (chosen > 0).sum(1).max() == 12
    for action in (1, 2):
        assert (chosen == action).sum(1).float().mean() == pytest.approx(6, abs=1.2)


def test_an_export_never_passes_the_budget_and_breaks_ties_at_random(tmp_path):
    generator = seeded()
    states = torch.rand(30, 1, 30, 1, generator=generator)
    actions = torch.randint(3, (30, 1, 30), generator=generator)
    learner = Safari(budget={2: 0.1}, prices={1: 2, 2: 5}, spend=14)
    policy = learner.fit(Trajectories(states, actions, actions * states[..., 0]))
    export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
    inputs = {"observations": np.full((200, 25, 1), 0.8, np.float32), "step": np.array(0)}
    inputs |= {"present": np.ones((200, 25), bool), "legal": np.ones((200, 25, 3), bool)}
    program = torch.export.load(tmp_path / "policy.pt2").module()
    for found in (
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0],
        program(*map(torch.from_numpy, inputs.values())).numpy(),
    ):
        assert set(np.unique(found)) == {0, 1}
        assert (found.sum(1) @ [0, 2, 5] <= 14).all()
        assert (found.sum(1)[:, 2] <= 2).all()
        assert (found.sum(1) @ [0, 2, 5] > 12).all()
        assert found[..., 0].mean(0).min() > 0.6


def test_a_table_of_people_who_come_and_go_goes_through_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng, (week, person) = np.random.default_rng(0), np.divmod(np.arange(3000), 60)
    need, called = rng.random(3000), rng.random(3000) < 0.2
    table = pd.DataFrame({"step": week, "agent": person, "need": need})
    table["action"] = np.where(called, "Rückruf: früh", "none")
    table["cost"] = 0.1 - called * need + rng.normal(0, 0.1, 3000)
    table[(week >= person % 10) & (week < 50 - person % 7)].to_csv("log.csv", index=False)
    table[week == 0][["agent", "need"]].to_csv("now.csv", index=False)
    words = "env=none", "data.path=log.csv", "data.columns.cost=cost", "hydra.run.dir=run"
    command("train", *words, "algo.budget={Rückruf: früh:20%}")
    assert "for 20%; each one more changes the total cost by -0." in capsys.readouterr().out
    (curve,) = json.loads((tmp_path / "run/metrics.json").read_text())["estimate"]["budgets"]
    assert curve["one_more"]["value"] == pytest.approx(0.8, abs=0.2)
    command("act", "run", "now.csv", "out.csv", "--budget", "rückruf: früh=5")
    out = pd.read_csv("out.csv")
    assert set(out.agent[out.action != "none"]) == set(out.agent[out["rank"] <= 5])
    assert need[:60][out["rank"] <= 5].min() > np.sort(need[:60])[-8]
    assert np.corrcoef(out.priority, need[:60])[0, 1] > 0.95
    command("report", "run")
    assert "What the budget is worth" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(SystemExit, match="takes ACTION=NUMBER"):
        command("act", "run", "now.csv", "other.csv", "--budget", "25")
