"""The verdict on logs that mislead, and its parts against plain least squares."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from safari_torch import Safari, SafariError, Trajectories, cross_fit, estimate, load_trajectories
from safari_torch.evaluation.verdict.asking import ask
from safari_torch.evaluation.verdict.errors import Term, clustered
from safari_torch.evaluation.verdict.gain import Gain
from safari_torch.evaluation.verdict.panel import FOLDS, Panel
from safari_torch.evaluation.verdict.regressions import Linear
from safari_torch.policies.head import Decision
from safari_torch.policies.policy import Policy, log_fields

from commands import command
from toys import seeded, sign_log, wear_log

CPU = torch.device("cpu")


class Rule(Policy):
    """Takes action 1 where the first column is above `limit`."""

    limit: float

    def decide(self, observations, step, present, legal):
        action = (observations[..., 0] > self.limit).long().flatten()
        q = torch.nn.functional.one_hot(action, 2).double()
        return Decision(
            q=q, uncertainty=0 * q, action=action, value=q[:, 0], clipped=q < 0, novelty=0 * q[:, 0]
        )


def rule(log, limit=-1e9):
    fields = log_fields(log, None if log.ongoing else log.n_steps, False, CPU)
    return Rule(**fields | {"fitted_on": 0 * fields["fitted_on"]}, limit=limit)


def shops(given, effect, seed=0, days=50, agents=50):
    """The rewards have a level for each shop, a trend, and busy weekends."""
    random = np.random.default_rng(seed)
    level, day = random.normal(size=agents), np.arange(days)[:, None]
    chance = {
        "coins": 0.5,
        "arms": np.arange(agents) % 2,
        "habit": 1 / (1 + np.exp(-2 * level)),
        "roll-out": 0.1 + 0.8 * day / days,
        "weekends": 0.15 + 0.7 * (day % 7 > 4),
    }[given]
    actions = random.random((days, agents)) < chance
    states = random.normal(size=(days + 1, agents, 2))
    rewards = 20 + 3 * level + 4 * day / days + 4 * (day % 7 > 4) + states[:-1, :, 1]
    rewards += effect * actions + random.normal(size=actions.shape)
    return Trajectories(states[None], actions[None].astype(int), rewards[None], ongoing=True)


@pytest.mark.parametrize("given", ["arms", "habit", "roll-out", "weekends"])
def test_intervals_hold_a_null_gain_however_the_action_was_given(given):
    logs = [shops(given, 0, seed) for seed in range(30)]
    found = [estimate(rule(log), log) for log in logs]
    assert sum(each.gain_low < 0 < each.gain_high for each in found) >= 23
    assert sum(each.verdict == "better" for each in found) <= 4


def test_a_plain_effect_matches_the_two_way_regression():
    log = shops("roll-out", 0.5)
    found = estimate(rule(log), log)
    columns = (log.actions[0], log.observations[0, :-1, :, 1], log.rewards[0])
    *inputs, rewards = (
        (x - x.mean(0) - x.mean(1)[:, None] + x.mean()).ravel()
        for x in map(torch.Tensor.numpy, columns)
    )
    effect = np.linalg.lstsq(np.stack(inputs, 1), rewards)[0][0]
    (row,), untreated = found.comparison["actions"], float((log.actions == 0).double().mean())
    assert abs(row["difference"]) == pytest.approx(effect, abs=0.03)
    assert (found.verdict, found.gain) == ("better", pytest.approx(effect * untreated, abs=0.02))
    assert found.population_gain == pytest.approx(50 * found.gain)
    assert found.gain_percent == pytest.approx(100 * found.gain / float(log.rewards.mean()))
    assert 0.1 < found.sensitivity["needed"] < 0.3


def test_the_populations_gain_counts_only_those_who_are_there():
    log = shops("coins", 2)
    present = torch.arange(51)[:, None] >= torch.arange(50)
    log = log.but(present=present[None])
    found = estimate(rule(log), log)
    each_day = 2 * int((log.actions == 0).sum()) / 50
    assert found.population_gain == pytest.approx(each_day, rel=0.06)
    assert found.gain == pytest.approx(each_day / 25.5, rel=0.06)


def test_two_way_errors_are_those_of_the_formula():
    panel = Panel(shops("coins", 0, days=64, agents=12), None, 0, CPU)
    scores = torch.randn(3, 64, 12, generator=seeded(), dtype=torch.float64)
    scores = scores[0] + scores[1, :1] + scores[2, :, :1]
    found = clustered(panel, [Term(panel.rows, torch.ones(64 * 12), scores.flatten())])
    cells = scores.view(16, 4, 12).sum(1)  # Stretches of the cube root of the steps
    variance = cells.sum(0).square().sum() + cells.sum(1).square().sum() - cells.square().sum()
    assert found.standard == pytest.approx(float(variance.sqrt()))


def test_held_out_residuals_are_those_of_separate_fits():
    inputs, targets = torch.randn(60, 6, generator=seeded(), dtype=torch.float64).split([4, 2], 1)
    folds, mix = torch.arange(60) % FOLDS, torch.tensor([1.0, -2.0], dtype=torch.float64)
    found = Linear(inputs, targets, folds, inputs.new_zeros(4)).residuals(mix)
    for fold in range(FOLDS):
        weights = np.linalg.lstsq(inputs[folds != fold], (targets @ mix)[folds != fold])[0]
        left = (targets @ mix - inputs @ torch.as_tensor(weights))[folds == fold]
        torch.testing.assert_close(found[folds == fold], left)


def test_the_representer_weights_the_rewards_to_the_gain():
    log = wear_log(60, 30)
    panel = Panel(log, None, 0, CPU)
    gain = Gain(panel, ask(rule(log, 28), panel))
    assert gain.looks_ahead
    assert float(gain.terms[0].weights @ gain.rewards.targets) == pytest.approx(gain.value)


def test_a_delayed_gain_is_told_apart_from_the_plain_comparison():
    log = wear_log()
    found = estimate(rule(log, 28), log)
    assert found.low < -0.285 < found.high
    assert found.comparison["from_mix"] < 0 < found.gain_low < found.comparison["from_later_steps"]


def test_actions_that_follow_a_hidden_lasting_shock_are_no_gain():
    random = np.random.default_rng(0)
    shocks = [random.normal(size=60)]
    for _ in range(59):
        shocks.append(0.8 * shocks[-1] + 0.6 * random.normal(size=60))
    actions = (np.stack(shocks) + random.normal(size=(60, 60)) > 0).astype(int)
    rewards = np.stack(shocks) + random.normal(size=(60, 60))
    states = random.normal(size=(1, 61, 60, 1))
    log = Trajectories(states, actions[None], rewards[None], ongoing=True)
    found = estimate(rule(log), log)
    assert found.checks["earlier rewards"] in found.reason
    assert found.gain_low < found.gain / 4


def sales(late, seed=0):
    """A promotion sells 4 more units and costs 4. Or else high sales lead to promotions."""
    random = np.random.default_rng(seed)
    demand = random.normal(size=2000)
    usual = 10 + 2 * demand + random.normal(size=2000)
    promoted = random.random(2000) < (0.5 if late else 1 / (1 + np.exp(10 - usual)))
    columns = {"step": np.arange(2000) // 40, "agent": np.arange(2000) % 40, "demand": demand}
    columns |= {"units": usual + 4 * promoted * late, "action": promoted.astype(int)}
    return pd.DataFrame(columns | {"reward": usual + random.normal(size=2000)})


@pytest.mark.parametrize("seed", range(3))
def test_a_column_filled_in_after_the_decision_is_named(seed):
    log, fair = (load_trajectories(sales(late, seed)) for late in (True, False))
    found = estimate(rule(log), log)
    assert (found.verdict, found.gain) == ("unknown", None)
    assert "data.columns.ignore=[units]" in found.reason
    assert estimate(rule(log), log, known_before=["units"]).gain is not None
    assert estimate(rule(fair), fair).gain is not None


def mailing(rows=4000):
    """Keen customers, whom no column shows, pay more and get the letter more often."""
    random = np.random.default_rng(0)
    keen, age = random.random(rows) < 0.5, random.normal(size=rows)
    chance = np.where(keen, 0.8, 0.2)
    sent = random.random(rows) < chance
    columns = {"age": age, "action": np.where(sent, "send", "none")}
    columns["reward"] = 2 * keen + sent * np.sign(age) + random.normal(size=rows)
    return pd.DataFrame(columns | {"propensity": np.where(sent, chance, 1 - chance)})


def test_logged_propensities_undo_a_hidden_cause():
    log = load_trajectories(mailing(), one_step=True)
    blind = load_trajectories(mailing().drop(columns="propensity"), one_step=True)
    assert estimate(rule(blind), blind).gain_low > 0.4
    found = estimate(rule(log), log)
    assert found.gain_low < 0 < found.gain_high < 0.25
    assert "propensities are right" in found.reason


@pytest.mark.parametrize("shape", [(4000, 1, 1), (1, 50, 80)])
def test_logged_propensities_correct_the_policy(shape):
    """A letter's effect is the sign of the age, but those who got one pay 1.2 more anyway."""
    table = mailing()
    columns = table["age"], (table["action"] == "send") * 1, table["reward"], table["propensity"]
    states, actions, rewards, chances = (np.reshape(x.to_numpy(), shape) for x in columns)
    log = Trajectories(states[..., None], actions, rewards, propensities=chances, ongoing=True)
    ages = np.linspace(-2, -0.5, 80)[:, None]
    assert Safari(effort=0.1).fit(log).act(ages).mean() < 0.1
    assert Safari(effort=0.1).fit(log.but(propensities=None)).act(ages).mean() > 0.5


def test_propensities_of_another_action_are_noticed():
    table = mailing().assign(propensity=0.2)
    log = load_trajectories(table, one_step=True)
    assert "the propensities do not fit" in estimate(rule(log), log).reason
    with pytest.raises(SafariError, match="row 1: it has a propensity that is not a chance"):
        load_trajectories(table.assign(propensity=1.2), one_step=True)


def test_single_decisions_go_from_a_table_to_actions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = mailing().assign(propensity=0.5, action=["send", "none"] * 2000)
    table["reward"] += 2 * (table["action"] == "send") * np.sign(table["age"])
    table.to_csv("log.csv", index=False)
    with pytest.raises(SystemExit, match=r"data\.one_step=true"):
        command("data", "log.csv")
    command("data", "log.csv", "data.one_step=true", "--out", "log.npz")
    assert load_trajectories("log.npz").propensities.unique().tolist() == [0.5]
    command("train", "env=none", "data.path=log.csv", "data.one_step=true", "hydra.run.dir=run")
    found = json.loads(Path("run/metrics.json").read_text())["estimate"]
    assert (found["verdict"], found["gain"]) == ("better", pytest.approx(1, abs=0.1))
    shown = capsys.readouterr().out
    assert "4000 agents and one step" in shown
    assert "'send' in place of 'none' changes the next reward" in shown
    Path("today.csv").write_text("agent,age\na,1\nb,-1\n")
    command("act", "run", "today.csv", "out.csv")
    assert pd.read_csv("out.csv")["action"].tolist() == ["send", "none"]


def test_arrays_can_be_read_as_single_decisions(tmp_path):
    log = sign_log(30, own_rewards=True)
    log.save(tmp_path / "log.npz")
    single = load_trajectories(tmp_path / "log.npz", one_step=True)
    assert torch.equal(single.rewards.flatten(), log.rewards.flatten())
    learner = Safari(effort=0.01)
    found = cross_fit(learner, single, learner.fit(single))
    assert (found.verdict, found.gain) == ("better", pytest.approx(0.5, abs=0.08))
    with pytest.raises(SafariError, match="a reward for each decision"):
        sign_log().one_by_one()


def test_a_rare_action_that_missed_every_rare_cost_is_no_gain():
    log, places = shops("coins", 0, days=100), torch.arange(5000).view(1, 100, 50)
    log = log.but(actions=(places % 101 == 0).long(), rewards=-10.0 * (places % 101 == 50))
    assert estimate(rule(log), log).verdict == "unknown"


def test_a_hidden_assignment_is_not_credited_to_the_policy():
    """Each agent is led to a goal that no column shows. Always going right loses against that."""
    random = np.random.default_rng(0)
    goals, places, actions = random.normal(size=(300, 4)) * 3 + 2, [np.zeros((300, 4))], []
    for _ in range(12):
        led = (goals > places[-1]).astype(int)
        actions.append(
            np.where(random.random(led.shape) < 0.6, led, random.integers(2, size=led.shape))
        )
        places.append(places[-1] + actions[-1] - 0.5)
    states = np.stack(places, 1)
    log = Trajectories(
        states[..., None], np.stack(actions, 1), -abs(states[:, 1:] - goals[:, None])
    )
    truth = -abs(0.5 * np.arange(1, 13)[:, None, None] - goals).sum(0).mean() - log.returns().mean()
    found = estimate(rule(log), log)
    assert truth < 0
    assert found.verdict != "better"
    assert found.checks["hidden causes"] in found.reason
