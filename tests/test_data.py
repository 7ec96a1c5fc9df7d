import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import SafariError, Trajectories, load_trajectories


def arrays(**changes):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(3, 5, 2, 4)),
        "actions": rng.integers(3, size=(3, 4, 2)),
        "rewards": rng.normal(size=(3, 4)),
    } | changes


def spoiled(name, place, value, dtype=None):
    array = arrays()[name].astype(dtype or arrays()[name].dtype)
    array[place] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            spoiled("observations", (1, 2, 0, 3), np.nan),
            "episode 1, step 2, agent 0, feature 3: nan",
        ),
        (spoiled("rewards", (2, 1), np.inf), "rewards at episode 2, step 1: inf"),
        (spoiled("actions", (0, 3, 1), -1), "actions at episode 0, step 3, agent 1: -1 is out of"),
        (spoiled("actions", (0, 3, 1), 10**9), "actions at episode 0, step 3, agent 1: 1000000000"),
        (spoiled("actions", (1, 1, 1), 0.5, float), "step 1, agent 1: 0.5 is not an integer"),
        (spoiled("actions", (1, 1, 1), np.nan, float), "step 1, agent 1: nan is not an integer"),
        ({"legal": np.ones((3, 5, 2, 2), bool)}, "actions at .* run from 0 to 1"),
        ({"legal": np.zeros((3, 5, 2, 3), bool)}, "actions at episode 0.* ruled out by legal"),
        ({"observations": np.zeros((3, 5, 2))}, r"observations has shape \[3, 5, 2\]"),
        ({"actions": np.zeros((3, 2, 2), int)}, r"actions has shape \[3, 2, 2\].*\[3, 4, 2\]"),
        ({"rewards": np.zeros((3, 5))}, r"rewards has shape \[3, 5\]"),
        ({"present": np.ones((3, 4, 2))}, r"present has shape \[3, 4, 2\]"),
        ({"terminated": np.full((3, 4), 2)}, "terminated at episode 0, step 0: 2 is not a bool"),
        ({"present": np.zeros((3, 5, 2))}, "the log is empty: present"),
        ({"observations": np.zeros((0, 5, 2, 4))}, "empty: observations .* no episodes"),
        ({"rewards": np.full((3, 4), "1")}, "rewards must hold real numbers"),
        ({"rewards": [[1.0], [1.0, 2.0]]}, "rewards is ragged"),
    ],
)
def test_errors_name_the_array_and_the_place(changes, message):
    with pytest.raises(SafariError, match=message):
        Trajectories(**arrays(**changes))


def test_the_team_reward_divides_by_the_mean_head_count_and_ignores_the_absent():
    present = np.array([[[True, True], [True, False]]])
    rewards = np.array([[[1.0, 2.0], [6.0, np.nan]]])
    states = np.where(present, 0.0, np.nan)[..., None]
    log = Trajectories(states, np.array([[[0, 1], [0, -7]]]), rewards, present)
    assert log.team_rewards.tolist() == [[2, 4]]
    assert log.n_actions == 2


def test_nothing_follows_a_true_end():
    terminated = np.zeros((3, 4), bool)
    terminated[0, 1] = True
    log = Trajectories(**arrays(**spoiled("rewards", (0, 2), np.nan), terminated=terminated))
    assert log.active[0].tolist() == [True, True, False, False]
    assert log.returns()[0].item() == pytest.approx(arrays()["rewards"][0, :2].sum())


@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.sampled_from(["<f4", ">f8", "i2"]))
def test_files_and_folders_give_back_what_was_saved(tmp_path_factory, seed, final, own, dtype):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("log")
    present = rng.random((3, 4 + final, 2)) < 0.8
    present[0, 0] = True
    log = Trajectories(
        (100 * rng.normal(size=(3, 4 + final, 2, 3))).astype(dtype),
        rng.integers(2, size=(3, 4, 2), dtype=np.uint8),
        rng.normal(size=(3, 4, 2) if own else (3, 4)),
        present,
        rng.random((3, 4)) < 0.2,
        (rng.random((*present.shape, 4)) < 0.5) | [True, True, False, False],
        ongoing=own,
    )
    log.save(folder / "log.npz")
    with zipfile.ZipFile(folder / "log.npz") as archive:
        archive.extractall(folder / "arrays")
    for loaded in map(load_trajectories, (folder / "log.npz", folder / "arrays")):
        assert (loaded.n_actions, loaded.ongoing) == (4, own)
        torch.testing.assert_close(loaded.arrays(), log.arrays(), rtol=0, atol=0)


@given(st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, share):
    path = tmp_path_factory.mktemp("log") / "log.npz"
    np.savez_compressed(path, **arrays())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(SafariError, match=r"log\.npz: .*truncated"):
        load_trajectories(path)


def test_a_truncated_array_is_named(tmp_path):
    for name, array in arrays().items():
        np.save(tmp_path / name, array)
    (tmp_path / "rewards.npy").write_bytes((tmp_path / "rewards.npy").read_bytes()[:-8])
    with pytest.raises(SafariError, match="rewards is truncated"):
        load_trajectories(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (arrays(rewards=np.array([print], object)), "rewards is .* not numbers"),
        ({"obs": np.zeros(3)}, r"no array named observations; it holds \['obs'\]"),
        (arrays(format_version=99), "newer safari-torch"),
        (arrays(terminals=np.zeros((3, 4))), "terminals.*terminated"),
        (arrays(dones=np.zeros((3, 4))), "dones.*terminated"),
    ],
)
def test_unusable_archives_are_refused(tmp_path, contents, message):
    np.savez(tmp_path / "log.npz", **contents)
    with pytest.raises(SafariError, match=message):
        load_trajectories(tmp_path / "log.npz")
