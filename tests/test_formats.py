"""Other tools' logs."""

import json
import sys

import h5py
import numpy as np
import pytest
import tensorstore

from safari_torch import SafariError, load_trajectories


def write_vault(folder, length, arrays, batch=1):
    base = {"driver": "ocdbt", "base": f"file://{folder}/"}
    for name, values in {**arrays, "vault_index": np.array([length])}.items():
        endless = name != "vault_index"
        store = tensorstore.open(
            {"driver": "zarr", "kvstore": base | {"path": name + "." * endless}},
            create=True,
            dtype=values.dtype,
            shape=(batch, 10**13, *values.shape[1:]) if endless else (1,),
            chunk_layout=tensorstore.ChunkLayout(
                chunk_shape=(1, 8, *values.shape[1:]) if endless else (1,)
            ),
        ).result()
        if endless:
            store[:, : len(values) // batch] = values.reshape(batch, -1, *values.shape[1:])
        else:
            store[...] = values


def test_a_vault_is_cut_into_episodes(tmp_path):
    states, flags = np.arange(24.0).reshape(6, 2, 2), np.zeros((2, 6, 2))
    states[:, 1, 1], flags[0, 1], flags[1, 3] = -np.inf, 1, 1
    arrays = {"observations": states, "actions": np.ones((6, 2), int), "rewards": states[..., 0]}
    arrays |= {"terminals": flags[0], "truncations": flags[1], "infos.legals": np.ones((6, 2, 3))}
    write_vault(tmp_path / "log.vlt" / "Good", 5, arrays)
    log = load_trajectories(tmp_path / "log.vlt")
    assert log.active.tolist() == [[True, True], [True, True], [True, False]]
    assert log.terminated.tolist() == [[False, True], [False, False], [False, False]]
    assert (log.observations[1, 0].tolist(), log.n_actions) == ([[8, 9], [10, 0]], 3)
    write_vault(tmp_path / "log.vlt" / "Poor", 5, {"observations": states})
    with pytest.raises(SafariError, match=r"several logs.*Good, Poor"):
        load_trajectories(tmp_path / "log.vlt")
    with pytest.raises(SafariError, match="damaged or incomplete"):
        load_trajectories(tmp_path / "log.vlt" / "Poor")


def test_a_vault_and_minari_may_hold_amounts(tmp_path):
    amounts, flags = np.linspace(-1, 1, 24).reshape(6, 2, 2), np.zeros((6, 2))
    arrays = {"observations": amounts, "actions": amounts, "rewards": amounts[..., 0]}
    write_vault(tmp_path / "log.vlt" / "A", 6, arrays | {"terminals": flags, "truncations": flags})
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        for at, steps in enumerate((5, 3)):
            group = file.create_group(f"episode_{at}")
            group["observations"], group["actions"] = amounts[: steps + 1, 0], amounts[:steps, 1]
            group["rewards"] = group["terminations"] = flags[:steps, 0]
    assert np.array_equal(load_trajectories(tmp_path / "log.vlt").actions[0], amounts)
    log = load_trajectories(tmp_path / "log.hdf5")
    assert log.heads.sum(1).tolist() == [5, 3]
    assert np.array_equal(log.actions[1, :3, 0], amounts[:3, 1])


def test_every_record_of_a_vaults_batch_is_read(tmp_path):
    rewards, flags = np.arange(6.0)[:, None], np.zeros((6, 1))
    arrays = {"observations": rewards[..., None], "actions": flags.astype(int), "rewards": rewards}
    write_vault(tmp_path / "log", 3, arrays | {"terminals": flags, "truncations": flags}, batch=2)
    assert load_trajectories(tmp_path / "log").rewards[..., 0].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_pymarls_last_row_is_no_transition(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["obs"], file["actions"] = np.ones((2, 4, 3, 2)), np.zeros((2, 4, 3, 1), int)
        file["filled"] = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])[..., None]
        file["terminated"] = np.array([[0, 0, 0, 0], [1, 0, 0, 0]])[..., None]
        file["reward"], file["avail_actions"] = np.ones((2, 4, 1)), np.ones((2, 4, 3, 5))
    log = load_trajectories(tmp_path / "log.h5")
    assert (log.returns().tolist(), log.n_actions) == ([3, 1], 5)
    assert log.terminated.any(1).tolist() == [False, True]


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "log.h5").touch()
    with pytest.raises(SafariError, match=r'pip install "safari-torch\[hdf5\]"'):
        load_trajectories(tmp_path / "log.h5")


def test_the_papers_files_share_one_action(tmp_path):
    files = {"obs": np.ones((3, 4, 2)).tolist(), "actions": [0, 2, 1], "rewards": [1, 2, 3]}
    for name, episode in files.items():
        (tmp_path / f"{name}.txt").write_text(2 * f"{json.dumps(episode)}\n")
    log = load_trajectories(tmp_path)
    assert (log.actions[1, 1].tolist(), log.returns().tolist()) == ([2, 2, 2, 2], [6, 6])
    (tmp_path / "rewards.txt").write_text("[1, 2, 3]\n[1, 2")
    with pytest.raises(SafariError, match=r"rewards\.txt"):
        load_trajectories(tmp_path)


def test_epymarls_rewards_are_each_agents_own(tmp_path):
    rewards = np.arange(24.0).reshape(2, 4, 3)
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(obs=np.ones((2, 4, 3, 2)), actions=np.ones((2, 4, 3, 1), int), reward=rewards)
        file.update(terminated=np.zeros((2, 4, 1)), filled=np.ones((2, 4, 1)))
    assert load_trajectories(tmp_path / "log.h5").rewards.tolist() == rewards[:, :3].tolist()


def test_minaris_episodes_are_one_agent_each(tmp_path):
    (tmp_path / "data").mkdir()
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "w") as file:
        for number, steps in ((10, 2), (2, 3)):
            episode, last = file.create_group(f"episode_{number}"), np.arange(steps) == steps - 1
            episode["observations/place"] = np.full((steps + 1, 2, 2), number, np.uint8)
            episode["observations/clock"] = np.arange(steps + 1)
            episode.update(actions=np.arange(steps), rewards=np.ones(steps))
            episode.update(terminations=last & (number == 10), truncations=last & (number == 2))
    log = load_trajectories(tmp_path)
    assert log.actions[..., 0].tolist() == [[0, 1, 2], [0, 1, -1]]
    assert log.observations[0, 3, 0].tolist() == [3, 2, 2, 2, 2]
    assert (log.returns().tolist(), log.terminated.any(1).tolist()) == ([3, 2], [False, True])
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        del file["episode_2/rewards"]
    with pytest.raises(SafariError, match="episode_2 has no array named rewards"):
        load_trajectories(tmp_path)
