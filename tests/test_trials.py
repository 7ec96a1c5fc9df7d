"""Planning, drawing and reading a trial."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import Trajectories, load_policy, recommend
from safari_torch.example import Vans
from safari_torch.trials.groups import POLICY, Groups, balanced, schedule
from safari_torch.trials.ledger import key
from safari_torch.trials.noise import survey
from safari_torch.trials.outcomes import Outcomes
from safari_torch.trials.plan import boundary, plan_trial
from safari_torch.trials.reading import Trial

from commands import command


class Unsensing:
    deadline = senses = None
    splits = False


def logged(rewards, ongoing=True, states=None):
    states = np.zeros((*rewards.shape, 1)) if states is None else states
    return Trajectories(states, np.zeros(rewards.shape, int), rewards, ongoing=ongoing)


def test_the_contrast_is_least_squares_with_a_level_for_each_stratum():
    random = np.random.default_rng(0)
    known, treated, strata = random.normal(size=(60, 2)), np.arange(60) % 2, np.arange(60) // 12
    values = known[:, 0] + strata + (1 + 3 * treated) * random.normal(size=60)
    inputs = np.column_stack([treated, known, np.eye(5)[strata]])
    inverse = np.linalg.pinv(inputs)
    left = values - inputs @ inverse @ values
    robust = inverse[0] ** 2 @ (left**2 / (1 - np.diag(inputs @ inverse)))
    error = max(robust, left @ left / 52 * inverse[0] @ inverse[0]) ** 0.5
    found = Outcomes(values, known, strata, strata).contrast(treated)
    assert found == pytest.approx((inverse[0] @ values, error, 52))


def test_reading_at_every_step_keeps_false_wins_under_one_in_twenty():
    sums = np.random.default_rng(0).normal(size=(20_000, 100)).cumsum(1)
    steps = np.arange(1, 101)
    bars = np.array([boundary(step / 100, 1e6) for step in steps])
    assert 0.035 < (sums / steps**0.5 > bars).any(1).mean() < 0.05
    assert (sums / steps**0.5 > 1.645).any(1).mean() > 0.2


@given(st.integers(4, 30), st.integers(0, 20), st.integers(0, 99))
def test_groups_are_equal_and_alike(half, spare, seed):
    traits = np.random.default_rng(seed).normal(size=(2 * half + spare, 1))
    groups = balanced(traits, 2 * half, np.random.default_rng(seed))
    ours, theirs = (traits[groups == name] for name in ("policy", "control"))
    assert len(ours) == len(theirs) == half
    assert abs(ours.mean() - theirs.mean()) < 0.5 / half**0.5
    assert (groups == balanced(traits, 2 * half, np.random.default_rng(seed))).all()


def test_joiners_draw_lots_that_do_not_depend_on_who_else_asks():
    groups = Groups(("agent",), {"a": "policy", "b": "control", "c": "outside", "d": "outside"})
    lots = groups.of(map(str, range(4000)))
    assert [(lots == x).mean() for x in ("policy", "control")] == pytest.approx(
        [0.25] * 2, abs=0.03
    )
    assert groups.of(["a", "17"]).tolist() == ["policy", lots[17]]


def ongoing_trial(unit, random, gain):
    """Lasting levels that the earlier log shows, and a shock to all agents in each step."""
    levels = 3 * random.normal(size=100)

    def rewards(steps):
        return levels + random.normal(size=(1, steps, 100)) + random.normal(size=(1, steps, 1)) / 4

    noise = survey(logged(rewards(80)), Unsensing)
    plan = plan_trial(noise, 0.2, unit)
    if unit == "periods":
        drawn = schedule(plan.size, plan.steps // plan.size, random)
    else:
        drawn = balanced(np.zeros((100, 1)), plan.size, random)
    groups = Groups(
        ("step" if unit == "periods" else "agent",), {str(at): x for at, x in enumerate(drawn)}
    )
    treated = (drawn == POLICY)[:, None] if unit == "periods" else drawn == POLICY
    return Trial(plan, groups, noise).read(logged(rewards(plan.steps) + gain * treated))


def episodic_trial(unit, random, gain):
    """The first state predicts much of a return."""

    def log(episodes, effects=0.0):
        states = random.normal(size=(episodes, 1, 6, 1)).repeat(3, 1)
        rewards = 2 * states[..., 0] + random.normal(size=(episodes, 3, 6)) + effects / 3
        return logged(rewards, False, states)

    noise = survey(log(150), Unsensing)
    plan, seats = plan_trial(noise, 0.5, unit), [*map(str, range(6))]
    count = plan.size if unit == "episodes" else 2 * plan.size // 6
    units = [[str(x), *[seat] * (unit == "agents")] for x in range(count) for seat in seats]
    groups = Groups((), {key(*units[0]): "policy", str(random.random()): "control"})
    treated = groups.of(key(*ids) for ids in units).reshape(count, 1, 6) == POLICY
    return Trial(plan, groups, noise).read(log(count, 2.5 * gain * treated))


@pytest.mark.parametrize(
    ("trial", "unit"),
    [
        (ongoing_trial, "agents"),
        (ongoing_trial, "periods"),
        (episodic_trial, "agents"),
        (episodic_trial, "episodes"),
    ],
)
def test_a_planned_trial_has_its_power_and_finds_the_gain(trial, unit):
    random, truth = np.random.default_rng(0), 0.2 if trial is ongoing_trial else 0.5
    results = [trial(unit, random, 0.2) for _ in range(60)]
    assert all(result.is_over for result in results)
    assert 0.68 < np.mean([result.verdict == "better" for result in results]) < 0.94
    assert np.mean([result.gain for result in results]) == pytest.approx(truth, rel=0.12)


def test_an_agent_that_leaves_counts_as_earning_nothing():
    """The policy earns 10% more from each customer, and loses half of them."""
    random = np.random.default_rng(0)
    noise = survey(logged(10 + random.normal(size=(1, 40, 80))), Unsensing)
    groups = Groups(("agent",), {str(at): ("policy", "control")[at % 2] for at in range(80)})
    log = logged(10 + random.normal(size=(1, 20, 80)) + (np.arange(80) % 2 == 0))
    log = log.but(present=(np.arange(20)[:, None] < 2) | (np.arange(80) % 4 > 0)[None, None])
    result = Trial(plan_trial(noise, 1, size=80, steps=20), groups, noise).read(log)
    assert (result.verdict, result.gain) == ("worse", pytest.approx(-3.95, abs=0.2))


def test_a_plan_waits_for_a_policy_that_costs_before_it_pays():
    noise = survey(logged(np.random.default_rng(0).normal(size=(1, 40, 80))), Unsensing)
    assert plan_trial(noise, 0.5).settle == 0
    slow = plan_trial(noise | {"gain": 0.5, "delays": [-2.0] * 10 + [0.0] * 30}, 0.5)
    assert slow.settle == 10
    assert slow.steps >= 20


def test_coupled_agents_take_turns_by_period():
    rewards = np.random.default_rng(0).normal(size=(1, 200, 30))
    noise = survey(logged(rewards).but(rewards=rewards[..., 0]), Unsensing)
    assert (plan_trial(noise, 0.5).unit, noise["coupling"]) == (
        "periods",
        "only the team's reward is logged",
    )


@pytest.fixture(scope="module")
def depot(tmp_path_factory):
    """A run, its groups, and the log of the weeks before and during the trial."""
    folder, vans, weeks = tmp_path_factory.mktemp("trial"), Vans(40), []

    def week(decisions):
        table = vans.today().to_pandas().replace({"V000": "=V0"})
        weeks.append(table.assign(decision=decisions, cost=vans.week(np.array(decisions))))

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for _ in range(60):
            week(vans.habit())
        pd.concat(weeks).to_csv("vans.csv", index=False)
        Path("columns.yaml").write_text("step: week\nagent: van\naction: decision\ncost: cost")
        words = "env=none data.path=vans.csv data.columns=columns.yaml hydra.run.dir=run"
        command("train", *words.split())
        for step in range(40):
            vans.today().to_pandas().replace({"V000": "=V0"}).to_csv("today.csv", index=False)
            if not step:
                command(
                    "trial", "assign", "run", "today.csv", "groups.csv", "--steps", 40, "--size", 36
                )
            command("act", "run", "today.csv", "a.parquet", "--groups", "groups.csv", "--overwrite")
            week(pd.read_parquet("a.parquet").action.fillna(pd.Series(vans.habit())))
        pd.concat(weeks).to_csv("all.csv", index=False)
    return folder


def read(capsys, *words):
    capsys.readouterr()
    command("trial", "read", "run", *words, "--json")
    return json.loads(capsys.readouterr().out)


def test_a_trial_goes_through_the_commands(depot, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(depot)
    actions, groups = pd.read_parquet("a.parquet"), pd.read_csv("groups.csv")
    assert groups.group.value_counts().to_dict() == {"policy": 18, "control": 18, "outside": 4}
    assert (actions.group == groups.group).all()
    assert (actions.action.notna() == (groups.group == "policy")).all()
    found = read(capsys, "all.csv")
    assert (found["verdict"], found["done"], found["is_over"]) == ("better", 40, True)
    assert found["gain_low"] < 30 < found["gain_high"]
    assert found["followed"]["policy"] > 0.98 > 0.7 > found["followed"]["control"]

    rows, other = pd.read_csv("all.csv")[60 * 40 :], tmp_path / "other.csv"
    dates = pd.to_datetime(rows.week).dt.strftime("%d.%m.%Y")
    rows.assign(week=dates, van=rows.van.str.lower())[::-1].to_csv(other, sep=";", index=False)
    assert read(capsys, other, "--groups", "groups.csv")["gain"] == pytest.approx(found["gain"])
    rows[:80].to_csv(other, index=False)
    assert read(capsys, other) | {"followed": None} == dict.fromkeys(found) | {
        "verdict": "unknown",
        "done": 2,
        "is_over": False,
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trial assign run today.csv new.csv", "groups of an earlier draw"),
        ("trial assign run today.csv today.csv --overwrite", "is an input"),
        ("trial assign run today.csv new.csv --overwrite --size 42", "the table has 40"),
        ("trial read run vans.csv", "no step from after the trial's start"),
        ("trial read run", "give safari-trial read RUN LOG"),
        ("trial plan run --steps 2", "too few"),
        ("trial plan run --gain much", "--gain is a number"),
        ("trial plan run --unit episodes", "on agents or periods"),
        ("act run today.csv new.csv --groups vans.csv", "no column 'group'"),
        ("act run today.csv groups.csv --groups groups.csv --overwrite", "is an input"),
        ("act run/rule today.csv new.csv --explore 10%", "only a policy of algo=safari"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(depot, monkeypatch, words, message):
    monkeypatch.chdir(depot)
    record = Path("run/trial.json").read_bytes()
    with pytest.raises(SystemExit, match=message):
        command(*words.split())
    assert record == Path("run/trial.json").read_bytes()
    assert not Path("new.csv").exists()


def test_the_report_leads_with_the_decision_in_plain_words(depot, monkeypatch):
    monkeypatch.chdir(depot)
    command("report", "run")
    page = Path("run/report.html").read_text()
    first = page[page.index("<h1>") : page.index("Technical detail")]
    for text in (
        "Adopt after a trial",
        "for all 40 agents",
        "If <bdi>",
        "km_since_service is",
        "Passed.",
    ):
        assert text in first
    assert not any(word in first for word in ("Γ", "e+0", "e-0", "return"))
    shares = json.loads(Path("run/metrics.json").read_text())["estimate"]["comparison"]["shares"]
    rows = pd.read_csv("all.csv")[70 * 40 :]
    ours = rows[np.tile(pd.read_csv("groups.csv").group == "policy", 30)]
    assert shares[1] == pytest.approx((ours.decision == "service").mean(), abs=0.02)


def test_exploring_goes_on_once_the_policy_has_changed_the_population(depot):
    policy, vans = load_policy(depot / "run"), Vans(400)
    vans.km = np.linspace(0, 8000, 400)
    found = recommend(policy, vans.today(), explore=0.1, seed=0).to_pandas()
    usual = recommend(policy, vans.today())["action"].to_numpy()
    assert found.unfamiliar.all()
    assert (found.action != usual).mean() == pytest.approx(0.1, abs=0.03)
    assert (found.action[vans.km < 500] == "drive").all()
