"""Memory, links and types: the encoders, their files, and each way of acting."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safari_torch import (
    Safari,
    SafariError,
    Trajectories,
    cross_fit,
    evaluate,
    load_policy,
    load_trajectories,
    recommend,
    short_rule,
)
from safari_torch.data.excerpt import excerpt
from safari_torch.data.links import pairs, passed_back
from safari_torch.deployment.assigning import assign
from safari_torch.deployment.export import export
from safari_torch.embeddings.senses.links import linked_sums
from safari_torch.envs.actors import follow
from safari_torch.envs.from_pettingzoo import PettingZoo
from safari_torch.learners.safari.sensing.fitting import FORGETS, fit_senses, note_forgetting
from safari_torch.runtime.monitor import Monitor
from safari_torch.trials.noise import survey
from safari_torch.trials.plan import plan_trial

from estimates.kinds import Spilling
from exam.ours import Notes
from exam.senses import Isolation, Riders, Wear, WearYears

AGENTS, STEPS = 40, 50
NAMES = np.array([f"unit {at:02}" for at in range(AGENTS)])
COLUMNS = {"type": "kind"}


def ring():
    return pd.DataFrame({"from": NAMES, "to": np.roll(NAMES, 1)})


def fleet(amounts=False):
    """A need builds up unseen, and spreads from busy neighbours. Only vans have a load."""
    rng, is_van, need, rows = np.random.default_rng(0), np.arange(AGENTS) % 2 > 0, 0, []
    for step in range(STEPS):
        busy, load, noise, luck, dose = rng.normal(size=(5, AGENTS))
        need = 0.9 * need + rng.normal(size=AGENTS)
        worth = need + np.roll(busy, 1) + np.roll(busy, -1) + load * is_van
        pick = rng.integers(2 + is_van)
        row = {"step": step, "agent": NAMES, "kind": np.where(is_van, "van", "bike")}
        row |= {"gauge": need + 3 * noise, "busy": busy, "load": np.where(is_van, load, np.nan)}
        if amounts:
            row |= {"dose": dose, "extra": np.where(is_van, luck, np.nan)}
            row["reward"] = need + dose * worth - dose**2 / 2
        else:
            row |= {"action": np.array(["rest", "work", "haul"])[pick]}
            row["reward"] = need + (pick > 0) * worth + 0.3 * luck
        rows.append(pd.DataFrame(row))
    return pd.concat(rows, ignore_index=True)


@pytest.fixture(scope="module", params=["budget", "amounts"])
def fitted(request):
    has_amounts = request.param == "amounts"
    columns = COLUMNS | ({"amounts": ["dose", "extra"]} if has_amounts else {})
    table = fleet(has_amounts)
    log = load_trajectories(table, columns=columns, links=ring())
    budget = None if has_amounts else {"haul": 3}
    return table, log, Safari(memory=True, budget=budget, effort=0.01).fit(log, Monitor())


def replay(policy, log, steps):
    """The actor after the log's first steps, and its answer at the next."""
    actor = policy.start()
    for step in range(steps + 1):
        seen = {"present": log.present[0, step], "links": log.links[0], "types": log.types[0]}
        if step:
            seen |= {"rewards": log.rewards[0, step - 1], "actions": log.actions[0, step - 1]}
        chosen = actor.act(log.observations[0, step], **seen)
    return actor, chosen


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_sums_over_links_match_a_dense_matrix(agents, most, seed):
    rng = np.random.default_rng(seed)
    links, values = rng.integers(-1, agents, (2, agents, most)), rng.normal(size=(2, agents, 3))
    matrix = (links[..., None] == np.arange(agents)).sum(2) * (1 - np.eye(agents))
    links, values = torch.from_numpy(links), torch.from_numpy(values)
    assert np.allclose(linked_sums(values, links), matrix @ values.numpy())
    back = passed_back(values.movedim(-1, 0), pairs(links), 2 * agents).movedim(0, -1)
    assert np.allclose(back, matrix.mT @ values.numpy())


def test_the_memory_is_its_definition_through_gaps_and_joins():
    log = Wear(30, 20).collect("habits", 60)
    present = torch.rand(log.present.shape, generator=torch.Generator().manual_seed(0)) < 0.8
    log = log.but(present=present, observations=log.observations.where(present[..., None], np.nan))
    bank = fit_senses(log, 20, True, 0, Monitor()).memory
    found = bank.through(log.observations, log.present, log.actions, log.rewards)[0, -1]
    sums = np.zeros((30, *bank.axes.shape[1:]))
    for step, agent in np.ndindex(20, 30):
        at, x = (0, step, agent), np.zeros(len(bank.axes))
        if log.acted[at]:
            codes = [1, *(log.actions[at] == bank.coding.labels)]
            earned = ((log.rewards[0, :, agent] - bank.pay[0]) * bank.pay[1]).clamp(-6, 6)
            paid = float(earned[step] - earned[: step + 1][log.acted[0, : step + 1, agent]].mean())
            x[:] = *bank.sketch.linear(log.observations[at]), *codes, *np.multiply(codes, paid)
        sums[agent] = bank.decays.numpy()[:, None] * sums[agent] + np.tensordot(x, bank.axes, 1)
        sums[agent] *= 1 - bank.resets.numpy()[:, None] * int(log.actions[at] == 1)
    assert bank.count
    assert np.allclose(found[:, :-2], sums.reshape(30, -1), atol=1e-4)


def test_memory_comes_near_a_kalman_filter_and_its_lack_is_noted():
    task, notes = WearYears(0), Notes()
    log = task.collect("habits", 1).but(ongoing=True)
    note_forgetting(log, None, 0, notes)
    wise = Safari(effort=0.1, memory=True).fit(log, Monitor())
    actors = follow(wise), lambda view, _: (view.state[..., 2] > 0.9).long()
    found, filtered = (task.rollout(x, 2, 1).returns().mean() / task.horizon for x in actors)
    assert notes.notes == [FORGETS]
    assert (found - log.returns()) / (filtered - log.returns()) > 0.85


def test_senses_that_say_nothing_add_nothing_and_none_is_advised():
    log, notes = Riders(30, 10).collect("random", 20).but(types=None), Notes()
    linked = log.but(links=np.random.default_rng(0).integers(-1, 30, (20, 30, 3)))
    senses = fit_senses(linked, 10, True, 0, notes)
    assert (senses.columns, senses.links.spills) == ([], False)
    note_forgetting(log, 10, 0, notes)
    assert len(notes.notes) == 2


def test_agents_learn_to_protect_those_that_they_are_linked_to():
    log = Isolation(300, 60).collect("random", 1).but(ongoing=True)
    policy, task = Safari(effort=0.1).fit(log, Monitor()), Isolation(1000, 60)
    found = task.rollout(follow(policy), 1, 1).returns()
    ideal = task.rollout(lambda view, _: view.observations[..., 0].long(), 1, 1).returns()
    assert (found - log.returns(60) * 60) / (ideal - log.returns(60) * 60) > 0.85


def test_the_verdict_counts_the_harm_to_neighbours():
    log = Spilling(0, -0.5).collect("random", 1).but(ongoing=True)
    learner = Safari(effort=0.1)
    selfish = learner.fit(log.but(links=None), Monitor())
    assert cross_fit(learner, log.but(links=None), selfish).verdict == "better"
    found = cross_fit(learner, log, selfish)
    assert found.verdict == "worse"
    assert found.gain == pytest.approx(-0.5, abs=0.15)


def test_a_table_gives_types_their_own_columns_and_actions(fitted):
    _, log, policy = fitted
    assert log.labels.types == {"bike": ["load", "extra"][: 1 + log.has_amounts], "van": []}
    assert log.links[0, 0].tolist() == [1, AGENTS - 1]
    assert all(getattr(policy.senses, name).count for name in ("types", "memory", "links"))
    if not log.has_amounts:
        bare, wide = policy.on(log)
        hauls = bare.act(wide.observations[0], legal=wide.legal[0]) == 0
        assert log.labels.actions[0] == "haul"
        assert 0 < hauls.sum(1).max() <= 3
        assert not hauls[:, ::2].any()


def test_the_actor_the_table_and_the_log_agree(fitted, tmp_path):
    table, log, policy = fitted
    policy.save(tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    recent = table[table.step <= 9].drop(index=[45, 3]).copy()  # A gap, and an agent who joins late
    recent.loc[recent.step == 9, recent.columns[6:]] = np.nan
    log = load_trajectories(recent, like=policy.labels, links=ring())
    actor, chosen = replay(policy, log, 9)
    bare, wide = policy.on(log)
    seen = {"links": log.links[0], "types": log.types[0], "memory": actor.memory}
    q = policy.q_values(log.observations[0, 9], **seen)
    assert torch.allclose(
        q, bare.q_values(wide.observations[0, 9], legal=wide.legal[0, 9]), atol=1e-3
    )
    found = recommend(policy, recent.sample(frac=1, random_state=0), links=ring()).to_pandas()
    found = found.sort_values("agent")
    assert found.agent.tolist() == NAMES.tolist()
    if log.has_amounts:
        assert np.allclose(found.dose, chosen[:, 0], atol=0.02)
        assert found.extra.isna().tolist() == [True, False] * (AGENTS // 2)
    else:
        assert found.action.tolist() == [log.labels.actions[x] for x in chosen]


@pytest.mark.parametrize("fitted", ["budget"], indirect=True)
def test_an_export_takes_and_returns_the_memory(fitted, tmp_path):
    _, log, policy = fitted
    policy = policy.but(budget=None)  # Its own export is tested elsewhere, and is slow.
    export(policy, tmp_path / "a.onnx", tmp_path / "a.pt2")
    session, size = onnxruntime.InferenceSession(tmp_path / "a.onnx"), policy.senses.memory.size
    given = {"links": log.links.long(), "types": log.types, "present": log.present[:, 0]}
    given |= {"step": 0, "legal": log.legal[:, 0]}
    given |= {"memory": torch.zeros(1, AGENTS, size), "last_rewards": torch.zeros(1, AGENTS)}
    given["last_actions"] = torch.full_like(log.actions[:, 0], -1)
    for step in range(4):
        given["observations"] = log.observations[:, step].float()
        answer, given["memory"] = session.run(
            None, {x: torch.as_tensor(y).numpy() for x, y in given.items()}
        )
        given |= {
            "last_actions": log.actions[:, step],
            "last_rewards": log.rewards[:, step].float(),
        }
    assert answer[0].argmax(-1).tolist() == replay(policy, log, 3)[1].tolist()


def test_the_order_of_the_agents_does_not_matter(fitted):
    _, log, policy = fitted
    order, memory = torch.randperm(AGENTS), replay(policy, log, 2)[0].memory
    seen = {"links": log.links[0].long(), "types": log.types[0], "memory": memory}
    q = policy.q_values(log.observations[0, 2], **seen)
    seen = {name: x[order] for name, x in seen.items()}
    seen["links"] = order.argsort()[seen["links"]]
    assert torch.allclose(
        policy.q_values(log.observations[0, 2, order], **seen), q[order], atol=1e-3
    )


def test_bad_queries_are_named(fitted):
    table, log, policy = fitted
    states, seen = log.observations[0, 0], {"links": log.links[0], "types": log.types[0]}
    for change, message in (
        ({"links": None}, "needs links="),
        ({"links": np.full((AGENTS, 1), 77)}, r"\[0, 0\], 77, is no agent"),
        ({"types": np.full(AGENTS, 2)}, "not in the policy's log, which has bike, van"),
        ({"types": ["tram"] * AGENTS}, "the type 'tram'"),
        ({"rewards": np.zeros(AGENTS)}, "first step"),
    ):
        with pytest.raises(SafariError, match=message):
            policy.start().act(states, **seen | change)
    with pytest.raises(SafariError, match=r"policy\.start"):
        policy.act(states, **seen)
    with pytest.raises(SafariError, match="rewards="):
        replay(policy, log, 0)[0].act(states, **seen)
    today = table[table.step == 0]
    for states, links, message in (
        (today, None, "--links"),
        (today, ring(), "is the latest and has an action"),
        (today.drop(columns="reward"), ring(), "recent rows"),
        (today.replace("van", "tram"), ring(), "the type 'tram'"),
        (today.replace("bike", "van"), ring(), "'load', row 1 is empty"),
        (today[1:], ring(), "there is no agent 'unit 00'"),
    ):
        with pytest.raises(SafariError, match=message):
            recommend(policy, states, links=links)


def test_bad_tables_are_named_or_mended():
    table = fleet()[:120]
    holed, changed = table.copy(), table.copy()
    holed.loc[41, "load"], changed.loc[80, ["kind", "load"]] = np.nan, ("van", 1)
    with pytest.raises(SafariError, match="'load', row 42 is empty"):
        load_trajectories(holed, columns=COLUMNS)
    assert load_trajectories(holed, columns=COLUMNS, missing="gap").present.sum() == 119
    with pytest.raises(SafariError, match=r"row 81.*another type"):
        load_trajectories(changed, columns=COLUMNS)
    with pytest.raises(SafariError, match="'to', row 4: there is no agent 'ghost'"):
        load_trajectories(table, columns=COLUMNS, links=ring().replace({"to": {NAMES[2]: "ghost"}}))
    arrays = np.zeros((1, 3, 2, 1)), np.zeros((1, 2, 2), int), np.zeros((1, 2))
    with pytest.raises(SafariError, match=r"agent 1: 5 is no agent"):
        Trajectories(*arrays, links=[[[1], [5]]])


def test_links_may_change_and_survive_files(tmp_path):
    file = tmp_path / "links.csv"
    file.write_text(
        "Roads\nFrom;To;Step\nUNIT 00;unit 05;1\n;;\nunit 05;unit 00;1\nunit 01;unit 02;2\n"
    )
    log = load_trajectories(fleet(), columns=COLUMNS, links=file)
    assert (log.links >= 0).nonzero()[:, 1:3].tolist() == [[1, 0], [1, 5], [2, 1], [2, 2]]
    assert log.links[log.links >= 0].tolist() == [5, 0, 2, 1]
    log.save(tmp_path / "log.npz")
    again = load_trajectories(tmp_path / "log.npz")
    assert again.labels == log.labels
    assert all(torch.equal(x, again.arrays()[name]) for name, x in log.arrays().items())
    part = excerpt(again, 800, None, 0)
    assert (part.links.shape[:3], part.types.shape) == (part.present.shape, (len(part), AGENTS))


def test_a_pettingzoo_task_with_unlike_spaces_needs_no_wrapper():
    from mpe2 import simple_speaker_listener_v4

    env = simple_speaker_listener_v4.parallel_env(max_cycles=5)
    log = PettingZoo(env).collect("random", 12)
    assert {name: len(lacks) for name, lacks in log.labels.types.items()} == {
        "speaker": 8,
        "listener": 0,
    }
    assert log.actions.amax((0, 1)).tolist() == [2, 4]
    assert evaluate(Safari(effort=0.01, memory=True).fit(log, Monitor()), env, 2).mean_return < 0
    env = simple_speaker_listener_v4.parallel_env(max_cycles=5, continuous_actions=True)
    assert PettingZoo(env).collect("random", 2).labels.types["speaker"][-2:] == [
        "amount_3",
        "amount_4",
    ]


def test_links_pass_through_pettingzoo():
    task = Isolation(10, 3)
    played = PettingZoo(task.parallel_env()).collect("random", 1)
    env = task.parallel_env()
    infos = env.reset(seed=0)[1]
    assert played.links.ndim == 3
    assert [len(x["links"]) for x in infos.values()] == (env.world.links[0] >= 0).sum(1).tolist()


def test_a_rule_and_a_draw_leave_out_a_column_that_a_type_lacks():
    table = fleet()
    log = load_trajectories(table, columns=COLUMNS)
    policy = Safari(effort=0.01).fit(log, Monitor())
    assert "load" not in str(short_rule(policy, log))
    noise = survey(log, policy)
    groups, _ = assign(policy, plan_trial(noise, 1, size=20), noise, table[table.step == 0])
    assert groups["group"].to_pylist().count("policy") == 10
