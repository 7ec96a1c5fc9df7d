"""Tables as people save them."""

import gzip
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import SafariError, load_trajectories

CLEAN = """episode,step,agent,wear,depot,action,reward
a,1,007,0.5,north,keep,-1.5
a,1,7,1250.25,south,None,2.0
a,2,007,1.5,north,None,0.25
a,2,7,3.0,south,keep,1.0
a,3,007,2.5,south,,
b,1,NA,4.0,north,keep,3.0
b,3,NA,5.0,north,keep,4.0
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def reader(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return load_trajectories(tmp_path / name, **options)

    return reader


def assert_clean(log):
    assert [name.lower() for name in log.labels.features] == ["wear", "depot=north", "depot=south"]
    assert log.labels.actions == ["keep", "None"]
    assert log.actions.tolist() == [[[0, 1], [1, 0], [-1, -1]], [[0, -1], [-1, -1], [0, -1]]]
    assert log.observations[0, 0].tolist() == [[0.5, 1, 0], [1250.25, 0, 1]]
    assert log.present[0, 2].tolist() == [True, False]
    assert log.rewards[log.acted].tolist() == [-1.5, 2, 0.25, 1, 3, 4]
    assert not log.terminated.any()
    assert not log.ongoing


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "titles": "Fleet export\n\nMade in March, by the depot\n" + CLEAN,
    "empty rows": CLEAN.replace("\nb,1", "\n\n,,,,,,\nb,1") + "\n\n",
    "headers": " Episode ,STEP,Agent, Wear,Depot ,ACTION,Reward\n" + "\n".join(ROWS),
    "index": f",{HEADER}\n" + "\n".join(f"{at},{row}" for at, row in enumerate(ROWS)),
    "empty column": CLEAN.replace("\n", ",\n").replace("reward,", "reward,notes"),
    "labels": CLEAN.replace("north,keep,3", "NORTH , Keep,3"),
    "line break in the header": CLEAN.replace("episode,", '"episode\n",'),
    "stray quote in a title": 'Export of "north\n"Vans\n' + CLEAN,
    "thousands": CLEAN.replace("1250.25", '"1,250.25"'),
    "spaces before quotes": CLEAN.replace("north", ' "north"').replace("keep,3", "keep, 3"),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_log(read, way):
    assert_clean(read(SAVED[way]))


@given(st.permutations(ROWS))
def test_rows_come_in_any_order(rows):
    assert_clean(load_trajectories(frame("\n".join([HEADER, *rows]))))


def frame(text=CLEAN):
    return pd.read_csv(io.StringIO(text), dtype={"agent": str}, keep_default_na=False, na_values="")


def test_frames_parquet_and_workbooks(tmp_path):
    table = pl.from_pandas(frame())
    table.write_parquet(tmp_path / "log.parquet")
    table.write_excel(tmp_path / "log.xlsx", position="B3")
    for source in (table, frame().set_index(["episode", "step"]), *tmp_path.iterdir()):
        assert_clean(load_trajectories(source))


@pytest.mark.parametrize("name", ["log.npz", "folder"])
def test_the_native_log_keeps_everything(read, tmp_path, name):
    read(CLEAN).save(tmp_path / name)
    assert_clean(load_trajectories(tmp_path / name))


def timed(*stamps):
    return "step,agent,action,reward\n" + "".join(f'"{stamp}",x,go,1\n' for stamp in stamps)


@pytest.mark.parametrize(
    ("stamps", "options"),
    [
        (("10", "20", "40"), {}),
        (("0.1", "0.2", "0.4"), {}),
        (("2023-12", "2024-01", "2024-03"), {}),
        (("2024-01-31", "2024-02-29", "2024-04-30"), {}),
        (("Jan 2024", "Feb 2024", "Apr 2024"), {}),
        (("2024Q1", "2024Q2", "2024Q4"), {}),
        (("20240131", "20240201", "20240203"), {}),
        (("30.01.2024", "31.01.2024", "02.02.2024"), {}),
        (("1/30/2024", "1/31/2024", "2/2/2024"), {}),
        (("01/02/2024", "02/02/2024", "04/02/2024"), {"date_format": "%d/%m/%Y"}),
        (("2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00", "2024-03-31T05:00+02:00"), {}),
        (
            ("2024-05-01 08:00:03", "2024-05-01 08:14:58", "2024-05-01 08:45:01"),
            {"period": "15min"},
        ),
    ],
)
def test_a_missing_period_is_a_gap(read, stamps, options):
    log = read(timed(*stamps), **options)
    assert log.acted.flatten().tolist() == [True, True, False, True]
    assert log.ongoing


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("agent", "bus"), "no column 'agent'.*data.columns.agent"),
        (CLEAN.replace("1.5,north", ",north"), "column 'wear', row 4 is empty.*data.missing=gap"),
        (CLEAN.replace("3.0,south", "inf,south"), "column 'wear', row 5 is infinite"),
        (CLEAN.replace("3.0,south", "3 km,south"), "row 5: '3 km' is not a number"),
        (CLEAN + ROWS[1], "two rows for agent '7' at step '1' of episode 'a': row 3 and row 9"),
        (CLEAN + "b,4,NA", "row 9 has 3 values"),
        (CLEAN.replace("None,0.25", ",").replace("south,,", "south,keep,1"), "row 4.*no action"),
        (timed("01/02/2024", "02/02/2024"), "ambiguous.*data.date_format"),
        (timed(0, 10, 20, 27), "'27' is off the regular grid.*data.period"),
        (timed(0, 1, 2, 2_000_000_000), "GiB"),
        ("step;agent;action;reward\n1;x;go;1.250\n", "ambiguous.*data.decimal"),
        (HEADER, "no rows"),
        ("", "empty"),
        (
            "step,agent,action,reward\n" + "".join(f"{at},x,0.{at}1,1\n" for at in range(50)),
            r"data.columns.amounts=\[action\]",
        ),
    ],
    ids=range(14),
)
def test_faults_name_their_place(read, text, message):
    with pytest.raises(SafariError, match=message):
        read(text)


def test_rows_with_gaps_are_dropped_and_counted_if_asked(read):
    log = read(CLEAN.replace("3.0,south", ",south"), missing="gap")
    assert (log.dropped_rows, log.acted[0, 1].tolist()) == (1, [True, False])


MASKED = """day,van,load,move,price,options,can_go,can_wait,done
0,x,1,go,2,go|wait,yes,yes,no
0,y,2,wait,4,wait,no,yes,no
1,x,3,wait,6,go|wait,yes,yes,yes
1,y,4,go,8,go,yes,no,yes
"""
NAMES = {"step": "Day", "agent": "van", "action": "move", "cost": "price", "state": ["load"]}


@pytest.mark.parametrize(
    "legal", ["options", ["can_wait", "can_go"], {"go": "can_go", "wait": "can_wait"}]
)
def test_costs_masks_and_true_ends(read, legal):
    columns = NAMES | {"legal": legal, "terminated": "done"}
    log = read(MASKED, columns=columns, ongoing=False)
    assert log.legal[0, :2].int().tolist() == [[[1, 1], [0, 1]], [[1, 1], [1, 0]]]
    assert (log.returns().item(), log.terminated.tolist()) == (-10, [[False, True]])
    with pytest.raises(SafariError, match=r"row 3: agent 'y'.*rules out"):
        read(MASKED.replace("2,wait", "2,go"), columns=columns)


def test_names_may_come_from_a_file(read, tmp_path):
    (tmp_path / "names.yaml").write_text("".join(f"{k}: {v}\n" for k, v in NAMES.items()))
    assert read(MASKED, columns=tmp_path / "names.yaml").labels.features == ["load"]


def test_a_team_reward_must_agree_within_a_step(read):
    columns = NAMES | {"cost": None, "team_reward": "price"}
    with pytest.raises(SafariError, match="another team reward"):
        read(MASKED, columns=columns)
    text = MASKED.replace("wait,4", "wait,").replace("go,8", "go,6")
    assert read(text, columns=columns).rewards.tolist() == [[2, 6]]


def test_another_table_is_numbered_like_the_policys(read):
    later = "depot,wear,episode,step,agent,action,reward\nsouth,9,c,1,z,none,1\n"
    log = read(later, like=read(CLEAN).labels)
    assert (log.observations.flatten().tolist(), log.actions.item()) == ([9, 0, 1], 1)
    with pytest.raises(SafariError, match="category 'east' is not in the policy's log"):
        read(later.replace("south", "east"), like=log.labels)


@given(st.integers(0, 1000))
def test_any_patchy_log_survives_a_table(seed):
    generator = np.random.default_rng(seed)
    present = generator.random((3, 5, 4)) < 0.7
    present[:, :2] = present[0, -1] = True
    states, actions = (
        generator.normal(size=present.shape),
        generator.integers(12, size=present.shape),
    )
    columns = dict(zip(("episode", "step", "agent"), present.nonzero(), strict=True))
    table = pd.DataFrame(columns | {"x": states[present], "action": actions[present], "reward": 1})
    log = load_trajectories(table.sample(frac=1, random_state=seed))
    assert torch.equal(log.acted, torch.from_numpy(present))
    np.testing.assert_array_equal(log.observations[log.acted][:, 0], states[present])
    labels = np.array(log.labels.actions, int)
    np.testing.assert_array_equal(labels[log.actions[log.acted]], actions[present])
    assert (np.diff(labels) > 0).all()


def test_compressed_text_parts_and_categorical_frames(tmp_path):
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    frame().to_parquet(tmp_path / "parts", partition_cols=["episode"])
    texts = dict.fromkeys(("agent", "action"), pl.Categorical) | {
        "depot": pl.Enum(["north", "south"])
    }
    typed = pl.read_csv(CLEAN.encode(), schema_overrides=texts)
    for source in (tmp_path / "log.csv.gz", tmp_path / "parts", typed):
        assert_clean(load_trajectories(source))
    frame().assign(extra=1).to_parquet(tmp_path / "parts" / "more.parquet")
    with pytest.raises(SafariError, match=r"only one of .* has the column"):
        load_trajectories(tmp_path / "parts")


def small(**columns):
    """Two agents for four steps of one episode."""
    steps, agents = np.indices((4, 2)).reshape(2, -1)
    keys = {"episode": 0, "step": steps, "agent": agents, "action": agents, "reward": 1.0}
    return pd.DataFrame(keys | columns)


def test_what_is_known_only_after_the_action_never_becomes_state():
    ends = [0] * 6 + [1, 1]
    table = small(
        x=0.5, Next_X=1.5, x_next=2, Terminal=ends, done=ends, truncated=0, propensity=0.5
    )
    log = load_trajectories(table)
    assert (log.labels.features, log.terminated.tolist()) == (["x"], [[0, 0, 0, 1]])
    assert load_trajectories(table, like=log.labels).terminated.any()
    for name, advice in (("done", "terminated=done"), ("next_visit", r"ignore=\[next_visit\]")):
        with pytest.raises(SafariError, match=f"only after the action.*{advice}"):
            load_trajectories(small(x=0.5, **{name: ends}))
        asked = load_trajectories(small(x=0.5, **{name: ends}), columns={"state": [name]})
        assert asked.labels.features == [name]


@given(
    st.integers(0, 999), st.integers(1, 30), st.sampled_from(["array", "nested", list, str, repr])
)
def test_a_list_of_numbers_is_that_many_features(seed, size, form):
    values = np.random.default_rng(seed).integers(-99, 99, (8, size)) / 4
    if form == "nested":
        table = pl.from_pandas(small()).with_columns(obs=values[:, None])
    else:
        table = small(obs=[row if form == "array" else form(row) for row in values])
    for columns in ({}, {"state": ["OBS"]}):
        log = load_trajectories(table, columns=columns)
        assert log.observations[0].flatten(0, 1).tolist() == values.tolist()
    assert torch.equal(load_trajectories(table, like=log.labels).observations, log.observations)


def test_lists_of_unlike_lengths_are_named_unless_they_are_ignored():
    table = small(x=1.0, tags=["[1, 2]"] * 7 + ["[3]"])
    with pytest.raises(SafariError, match="'tags', row 8 lists 1 numbers, and others 2"):
        load_trajectories(table)
    assert load_trajectories(table, columns={"ignore": ["tags"]}).labels.features == ["x"]


def test_codes_that_start_with_a_digit_are_categories_and_measurements_are_not():
    assert load_trajectories(small(drive=["4x4", "4x2"] * 4)).n_features == 2
    for cells in ([f"{weight} kg" for weight in range(8)], ["1 May 2024"] * 8):
        with pytest.raises(SafariError, match="is not a number"):
            load_trajectories(small(load=cells))


@pytest.mark.parametrize("form", [str, np.array, lambda mask: str([bool(x) for x in mask])])
def test_a_mask_of_flags_is_told_from_a_list_of_labels(form):
    columns = {"legal": "legal"}
    log = load_trajectories(small(x=1.0, legal=[form([1, 1]), form([0, 1])] * 4), columns=columns)
    assert log.legal[0, 0].tolist() == [[True, True], [False, True]]
    later = small(x=1.0, legal=[form([0, 1])] * 8).assign(action=1)
    assert not load_trajectories(later, like=log.labels).legal[0, :, :, 0].any()


def test_a_column_that_may_be_a_mask_or_labels_is_asked_about():
    table, columns = small(x=1.0, legal=["[1, 0]", "[0, 1]"] * 4), {"legal": "legal"}
    with pytest.raises(SafariError, match=r"data\.legal_as"):
        load_trajectories(table, columns=columns)
    found = [
        load_trajectories(table, columns=columns, legal_as=x).legal for x in ("labels", "mask")
    ]
    assert [legal.float().mean() for legal in found] == [1, 0.5]
