"""From a user's table to a deployed policy, through the commands."""

import base64
import csv
import json
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gpytorch import kernels

from safari_torch import Safari, SafariError, load_policy, load_trajectories, recommend
from safari_torch.baselines.cloning import Cloning
from safari_torch.deployment.export import export
from safari_torch.deployment.kernels import PlainKernel
from safari_torch.embeddings.kernels import make_kernel

from commands import command
from test_policies import fitted
from toys import seeded, sign_log

FORMULA, MARKUP = "=1+1", "<script>$x^$"
NAMES = ["data.columns.agent=véhicule (id)", "data.columns.cost=cost [€]"]
INPUTS = ("observations", "step", "present", "legal")


def table(seed):
    """The formula's action saves 1 where the markup's column is above 0, and costs 1 elsewhere."""
    log = sign_log(seed=seed, own_rewards=True)
    episodes, steps, agents = (index.numpy() for index in log.acted.nonzero().T)
    states = log.observations[:, :-1][log.acted].numpy()
    return pd.DataFrame(
        {
            "episode": episodes,
            "step": 10 * steps + 10,
            "véhicule (id)": agents,
            MARKUP: states[:, 0],
            "depot": np.where(states[:, 1] > 0, "north", "south"),
            "action": np.array(["_wait", FORMULA])[log.actions[log.acted]],
            "cost [€]": 2 - log.rewards[log.acted].numpy(),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    table(0).to_csv(folder / "log (1).csv", index=False)
    words = [f"data.path={folder}/log (1).csv", f"hydra.run.dir={folder}/run", "algo.effort=0.1"]
    command("train", "env=none", *words, *NAMES)
    return folder


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("now.csv").write_text(
        f"Depot,{MARKUP},véhicule (id),step\nsouth,1,@b,40\nNorth,-1,007,40\nsouth,60,c,40\n"
    )


def test_the_run_gives_a_verdict_in_rewards_and_shows_costs(here, capsys):
    found = json.loads(Path("run/metrics.json").read_text())["estimate"]
    assert (found["verdict"], found["low"] < -6 < found["high"]) == ("better", True)
    command("evaluate", "run", "log (1).csv")
    printed = capsys.readouterr().out
    assert re.search(r"log's cost +[78]\.\d+ for each agent, or 4\d", printed)
    assert "by cross-fitting" in printed
    assert printed.endswith("better than the log\n")


def test_another_log_judges_the_policy_without_the_fitted_rows(here, capsys):
    later = table(1).assign(episode=lambda rows: rows.episode + 100)
    pd.concat([table(0), later]).iloc[:, ::-1].to_parquet("more.parquet")
    command("evaluate", "run", "data.path=more.parquet", "--json")
    found = json.loads(capsys.readouterr().out)["estimate"]
    assert found["low"] < -6 < found["high"]
    assert "leaves out 400 steps" in found["reason"]


def test_a_policy_is_played_on_another_simulator(tmp_path, capsys):
    fitted("crowd")[0].save(tmp_path)
    command("evaluate", tmp_path, "env=epidemic", "env.n_agents=20", "--json")
    assert json.loads(capsys.readouterr().out)["score"] > 50
    with pytest.raises(SystemExit, match="the policy has 1 features"):
        command("evaluate", tmp_path, "env=linear")


def test_actions_come_back_in_order_under_the_users_labels(here):
    command("act", "run", "now.csv", "out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["agent", "action", "probability", "q", "uncertainty", "unfamiliar"]
    assert [row[:3] for row in rows[:2]] == [["'@b", f"'{FORMULA}", "1"], ["007", "_wait", "1"]]
    assert [float(row[3]) for row in rows[:2]] == pytest.approx([1, 2], abs=0.4)
    assert [row[5] for row in rows] == ["false", "false", "true"]
    Path("now.csv").write_text(Path("now.csv").read_text().replace("véhicule (id)", "Agent"))
    first = recommend(load_policy("run"), "now.csv", step=0)
    assert first["agent"].to_pylist() == ["@b", "007", "c"]
    assert first["q"][1].as_py() == pytest.approx(6.5, abs=0.6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("North", "east", "'east' is not in the policy's log"),
        ("Depot", "garage", "no column 'depot'"),
        (",40", ",50", "run from 10 to 40"),
        (",step", ",when", "--step"),
        ("véhicule (id)", "van", "data.columns.agent, or pass --number-agents"),
        ("007", "c", "agent 'c' appears twice"),
        ("-1", "", "row 3 is empty"),
    ],
)
def test_bad_states_get_one_line_and_no_output(here, old, new, message):
    Path("now.csv").write_text(Path("now.csv").read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        command("act", "run", "now.csv", "out.csv")
    assert not Path("out.csv").exists()


def test_rows_are_numbered_only_if_asked(here):
    Path("now.csv").write_text(Path("now.csv").read_text().replace("véhicule (id)", "van"))
    for word, first in (("--number-agents", 0), ("data.columns.agent=van", "@b")):
        command("act", "run", "now.csv", "out.parquet", word, "--overwrite")
        assert pd.read_parquet("out.parquet").agent[0] == first


@pytest.mark.parametrize("name", ["${oc.env:HOME}", r"a\${b", "it's ${x}\\"])
def test_a_columns_name_and_a_path_with_a_comma_are_text(here, name):
    table(0).rename(columns={"cost [€]": name}).to_csv("sales,north.csv", index=False)
    words = "env=none data.path=sales,north.csv algo=bc algo.effort=0.01 eval.estimate=false"
    command("train", *words.split(), NAMES[0], f"data.columns.cost={name}", "hydra.run.dir=new")
    assert load_policy("new").labels.options["columns"]["cost"] == name


def test_a_worse_policy_is_refused_however_it_is_reached(here):
    assert load_policy("run").verdict["verdict"] == "better"
    file = Path("run/policy/policy.json")
    file.write_text(file.read_text().replace('"better"', '"worse"'))
    shutil.copytree("run/policy", "sent")
    load_policy("run").save("saved")
    shutil.copytree("run", "project/policy")
    Path("project/config.yaml").write_text("name: mine")
    for place in ("run", "run/policy", "sent", "saved", "project/policy", "project/policy/policy"):
        for words in (("act", place, "now.csv", "out.csv"), ("export", place)):
            with pytest.raises(SystemExit, match=r"judged worse than its log\. The policy changes"):
                command(*words)
    command("act", "sent", "now.csv", "out.parquet", "--allow-worse")
    assert pd.read_parquet("out.parquet").action[0] == FORMULA


def test_a_run_that_stops_before_its_verdict_does_not_pass_as_unjudged(here, monkeypatch):
    words = ["env=none", "data.path=log (1).csv", "algo.effort=0.01", *NAMES]
    monkeypatch.setattr("safari_torch.cli.job.judge", lambda *_: sys.exit("killed"))
    with pytest.raises(SystemExit, match="killed"):
        command("train", *words, "hydra.run.dir=killed")
    shutil.copytree("killed/policy", "sent")
    for place in ("killed", "sent"):
        with pytest.raises(SystemExit, match="not judged yet"):
            command("act", place, "now.csv", "out.csv")
    command("train", *words, "hydra.run.dir=unjudged", "eval.estimate=false")
    command("act", "unjudged", "now.csv", "out.csv")
    assert load_policy("unjudged").verdict is None


def test_a_first_format_policy_has_its_runs_verdict(here):
    shutil.rmtree("run/policy")
    shutil.copytree(Path(__file__).parent / "format_1/crowd", "run/policy")
    file = Path("run/metrics.json")
    file.write_text(file.read_text().replace('"better"', '"worse"'))
    assert load_policy("run/policy").verdict["verdict"] == "worse"
    file.unlink()
    with pytest.raises(SystemExit, match="not judged yet"):
        command("export", "run")


def test_no_input_is_ever_replaced(here):
    load_trajectories("log (1).csv", columns={"agent": "véhicule (id)", "cost": "cost [€]"}).save(
        "arrays"
    )
    Path("columns.yaml").write_text("step: step")
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    for words in (
        "act run now.csv now.csv",
        "act run now.csv run/policy/policy.json",
        "act run/policy now.csv run/policy/../metrics.json",
        "act run now.csv columns.yaml data.columns=columns.yaml",
        "report run --out run/metrics.json",
        "report run --out run/policy/policy.safetensors",
        "data arrays --plots arrays/rewards.npy",
        "data now.csv --plots columns.yaml data.columns=columns.yaml",
    ):
        with pytest.raises(SystemExit, match="is an input"):
            command(*words.split(), "--overwrite")
    with pytest.raises(SystemExit, match="--overwrite"):
        command("data", "now.csv", "--plots", "run/config.yaml")
    assert before == {file: file.read_bytes() for file in before}
    for _ in range(2):
        command("act", "run", "now.csv", "run/actions.csv", "--overwrite")


@pytest.mark.parametrize("folder", ["run/policy", "run/checkpoints/next", "sent"])
def test_no_run_starts_in_anothers_outputs(here, folder):
    shutil.copytree("run/policy", "sent")
    with pytest.raises(SystemExit, match=r"inside the run|holds a policy"):
        command("train", "env=linear", f"hydra.run.dir={folder}")
    assert not Path(folder, "config.yaml").exists()


@pytest.mark.parametrize("columns", ["private.yaml", {"file": "private.yaml"}])
def test_a_received_policy_cannot_name_a_file_to_open(here, columns):
    Path("private.yaml").write_text("agent: made-up-secret")
    file = Path("run/policy/policy.json")
    stored = json.loads(file.read_text())
    stored["tree"]["fields"]["labels"]["labels"]["options"]["columns"] = columns
    file.write_text(json.dumps(stored))
    with pytest.raises(SystemExit, match=r"is damaged.*name a file of columns"):
        command("act", "run", "now.csv", "out.csv")


def test_pages_keep_users_text_as_text(here, capsys):
    command("data", "log (1).csv", *NAMES, "--plots", "log.html", "--out", "log.npz")
    assert re.search(r"cost +cost \[€\]", capsys.readouterr().out)
    assert load_trajectories("log.npz").labels.actions == [FORMULA, "_wait"]
    command("report", "run")
    for page in (Path(name).read_text() for name in ("log.html", "run/report.html")):
        assert "<script" not in page
        assert "http" not in page.replace("http-equiv", "")
        pictures = map(base64.b64decode, re.findall(r'base64,([^"]+)"', page))
        texts = {
            text for picture in pictures for text in ElementTree.fromstring(picture).itertext()
        }
        assert {MARKUP, FORMULA, "_wait"} <= texts
    assert "Verdict: better than the log" in page


@pytest.mark.parametrize("name", ["neighbours", "crowd", "split"])
def test_exports_act_the_same_for_any_number_of_agents(name, tmp_path):
    policy, log = fitted(name)
    export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    program, generator = torch.export.load(tmp_path / "policy.pt2").module(), seeded()
    for batch, agents in ((1, 1), (30, 7), (2, 3), (1, 300)):
        states = (
            log.observations[:, 2].flatten(0, 1)[: batch * agents].unflatten(0, (batch, agents))
        )
        present = torch.rand(batch, agents, generator=generator) < 0.9
        legal = torch.rand(batch, agents, log.n_actions, generator=generator) < 0.8
        legal[..., 0] = True
        inputs = states.where(present[..., None], torch.nan), torch.tensor(2), present, legal
        expected = policy.probabilities(states, 2, present=present, legal=legal).float()
        (found,) = session.run(None, dict(zip(INPUTS, map(np.asarray, inputs), strict=True)))
        np.testing.assert_allclose(found, expected, atol=1e-4)
        np.testing.assert_allclose(program(*inputs), expected, atol=1e-4)


def summed():
    scaled = kernels.ScaleKernel(kernels.MaternKernel(1.5, active_dims=[1]))
    return scaled + kernels.RQKernel(ard_num_dims=2) * kernels.RBFKernel(active_dims=[0])


@pytest.mark.parametrize("make", [summed, lambda: make_kernel("ntk")], ids=["summed", "ntk"])
def test_other_kernels_export(make, tmp_path):
    kernel, log = make().double(), sign_log(20, own_rewards=True)
    left, right = 3 * log.observations[0, :, 0], log.observations[1, :, 1]
    torch.testing.assert_close(PlainKernel(kernel)(left, right), kernel(left, right).to_dense())
    torch.testing.assert_close(PlainKernel(kernel)(left, diag=True), kernel(left, diag=True))
    policy = Safari(kernel, effort=0.01).fit(log)
    export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
    assert (tmp_path / "policy.onnx").exists()


def test_an_export_that_acts_otherwise_is_not_written(tmp_path, monkeypatch):
    policy = Cloning(effort=1e-4, seed=1).fit(sign_log(20))
    monkeypatch.setattr(policy.__class__, "probabilities", lambda *_, **__: torch.zeros(2))
    with pytest.raises(SafariError, match="acts otherwise than the policy"):
        export(policy, tmp_path / "policy.onnx", tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())


def test_keys_of_several_columns_are_written_back():
    random = np.random.default_rng(0)
    keys = pd.MultiIndex.from_product([range(40), ["a/b", "a"], ["b/c", "c", '"']])
    table = keys.to_frame(index=False, name=["step", "site", "unit"])
    table["x"], table["price"] = random.normal(size=240), random.choice([5, 10], 240)
    table["channel"] = random.choice(["e/mail", "post"], 240)
    table["reward"] = (table["price"] == 10) * 1.0 + (table["channel"] == "e/mail")
    columns = {"agent": ["site", "unit"], "action": ["price", "channel"]}
    log = load_trajectories(table, columns=columns)
    assert (log.n_agents, log.n_features) == (6, 1)
    assert log.labels.actions == ['5/"e/mail"', "5/post", '10/"e/mail"', "10/post"]
    policy, today = Safari(effort=0.01).fit(log), table[:6][["unit", "x", "site"]]
    found = recommend(policy, today).to_pandas()
    assert list(found)[:5] == ["site", "unit", "price", "channel", "probability"]
    assert (
        found[["site", "unit"]].to_numpy().tolist() == today[["site", "unit"]].to_numpy().tolist()
    )
    assert set(zip(found["price"], found["channel"], strict=True)) == {("10", "e/mail")}
    assert torch.equal(load_trajectories(table, like=policy.labels).actions, log.actions)
    with pytest.raises(SafariError, match="no column 'unit'"):
        recommend(policy, today[["x", "site"]])
    with pytest.raises(SafariError, match="'channel', row 3 is empty"):
        load_trajectories(
            table.assign(channel=table["channel"].mask(table.index == 2)), columns=columns
        )


def test_an_exact_policy_is_not_exported(tmp_path):
    with pytest.raises(SafariError, match="holds every logged state"):
        export(fitted("paper")[0], tmp_path / "a", tmp_path / "b")
