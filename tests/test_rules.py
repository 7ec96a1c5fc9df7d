"""The short rule, exploring, and logs in which only some rows have propensities."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import Safari, cross_fit, load_policy, load_trajectories, recommend, short_rule
from safari_torch.deployment.export import export
from safari_torch.runtime.numbers import plain

ACTIONS = ["wait", "call", "visit", "sue"]


def customers(seed=0, count=6000):
    """A call pays from an age of 40, and a visit in the north. Suing is always far worse."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"agent": range(count), "Größe": random.normal(size=count)})
    table["age"], table["region"] = (
        random.integers(18, 80, count),
        random.choice(["north", "south", "east"], count),
    )
    return table


def paid(table, actions, seed=0):
    call, visit = np.where(table.age >= 40, 1, -1), np.where(table.region == "north", 3, -1)
    means = np.select([actions == x for x in ("call", "visit", "sue")], [call, visit, -30])
    return table.assign(
        action=actions, reward=means + np.random.default_rng(seed).normal(size=len(table))
    )


@cache
def fitted():
    actions = np.random.default_rng(1).choice(ACTIONS, 6000, p=[0.45, 0.25, 0.28, 0.02])
    table = paid(customers(), actions)
    log = load_trajectories(table.drop(columns="agent"), one_step=True)
    return Safari(effort=0.1).fit(log), log, table


@given(st.floats(-1e11, 1e11).filter(lambda x: abs(x) > 1e-12))
def test_plain_numbers_have_no_exponent_and_three_digits(value):
    number, _, word = plain(value).partition(" ")
    assert "e" not in number
    size = {"": 1, "million": 1e6, "billion": 1e9}[word]
    assert float(number.replace(",", "")) * size == pytest.approx(value, rel=5.1e-3)


def test_the_rule_does_just_what_its_words_say(tmp_path):
    policy, log, _ = fitted()
    short_rule(policy, log).save(tmp_path / "rule")
    rule, today = load_policy(tmp_path / "rule"), customers(2, 500)
    words = rule.words()
    assert len(words) <= 4
    assert "Größe" not in str(rule)
    tests = []
    for condition, _ in words[:-1]:
        for old, new in (
            (" but under ", " and age < "),
            (" is at least ", " >= "),
            (" is under ", " < "),
            (" is not north", " != 'north'"),
            (" is north", " == 'north'"),
        ):
            condition = condition.replace(old, new)
        tests.append(today.eval(condition))
    expected = np.select(tests, [line.action for line in words[:-1]], words[-1].action)
    found = recommend(rule, today)["action"].to_numpy()
    assert (found == expected).all()
    best = np.where(today.region == "north", "visit", np.where(today.age >= 40, "call", "wait"))
    assert (found == best).mean() > 0.93
    export(rule, tmp_path / "a.onnx", tmp_path / "a.pt2")


def test_a_rule_keeps_to_masks_and_budgets():
    policy, log, _ = fitted()
    states, limited = log.observations[:400, 0, 0], policy.within({"visit": 0.1})
    visit, legal = log.labels.actions.index("visit"), torch.ones(4, dtype=torch.bool)
    served = short_rule(limited, log).act(states) == visit
    assert served.sum() == 40
    assert states[served, log.labels.features.index("region=north")].all()
    legal[visit] = False
    assert {*short_rule(policy, log).act(states, legal=legal).tolist()} == {0, 3}


@pytest.mark.parametrize("budget", [None, {"visit": 30, "call": 50}])
def test_exploring_spends_its_share_and_gives_true_propensities(budget):
    policy, today = fitted()[0].within(budget), customers(3, 200)
    usual = recommend(policy, today, seed=0)["action"].to_numpy()
    runs = [recommend(policy, today, seed=seed, explore=0.2).to_pandas() for seed in range(12)]
    actions, chances = (np.stack([run[name] for run in runs]) for name in ("action", "propensity"))
    assert (actions != usual).mean() == pytest.approx(0.2, abs=0.04)
    assert "sue" not in actions
    # Weighted by its inverse, an action that is possible counts once for each decision.
    assert ((actions == usual) / chances).mean() == pytest.approx(1, abs=0.03)
    assert all((actions == name).sum(1).max() <= most for name, most in (budget or {}).items())


def test_exploring_draws_anew_at_each_call():
    first, second = (recommend(fitted()[0], customers(3, 200), explore=0.2) for _ in range(2))
    assert first["action"] != second["action"]


def test_a_longer_log_is_judged_against_the_rows_without_a_propensity():
    policy, log, old = fitted()
    new = recommend(policy, customers(4), explore=0.1, seed=0).to_pandas()
    new = paid(customers(4), new.action.to_numpy(), 5).assign(propensity=new.propensity)
    longer = load_trajectories(pd.concat([old, new]).drop(columns="agent"), one_step=True)
    learner = Safari(effort=0.1)
    found, before = cross_fit(learner, longer, learner.fit(longer)), cross_fit(learner, log, policy)
    assert "against the rows that have no propensity" in found.reason
    assert (found.gain, found.value) == pytest.approx((before.gain, before.value), abs=0.15)
