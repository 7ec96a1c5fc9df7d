import json
from pathlib import Path

import pytest
import torch
from mpe2 import simple_adversary_v3, simple_spread_v4

from safari_torch import PaperSafari, Safari, SafariError, evaluate
from safari_torch.envs.actors import stand_still
from safari_torch.envs.from_pettingzoo import PettingZoo

from commands import command
from zoo import Miners, Shifts


@pytest.mark.parametrize("mask_in_info", [False, True])
def test_leaving_agents_and_masks_are_logged(mask_in_info):
    log = PettingZoo(Miners(mask_in_info=mask_in_info)).collect("random", 60)
    tired = log.observations[..., 1] == 1
    assert log.n_features == 2
    assert torch.equal(log.legal[..., 1][log.present], ~tired[log.present])
    assert torch.equal(log.present[:, 1:], log.acted & (log.actions != 2))
    assert torch.equal(log.rewards[log.acted], (log.actions == 1)[log.acted].double())
    assert torch.equal(log.terminated.any(1), ~log.present[:, -1].any(-1))
    assert log.terminated.any()
    assert not log.terminated.any(1).all()


def test_learners_play_a_masked_task_and_the_default_solves_it():
    log = PettingZoo(Miners()).collect("random", 400)
    assert evaluate(PaperSafari().fit(log), Miners(), episodes=5).score is None
    # Each miner digs on every other step: 3 of 6, whether it starts tired or not.
    result = evaluate(Safari(effort=0.1).fit(log), Miners(), episodes=20)
    assert result["return"] == pytest.approx(3 * 4 / log.head_count)


def test_unsuitable_tasks_are_refused():
    with pytest.raises(SafariError, match="ParallelEnv"):
        PettingZoo(simple_spread_v4.env())
    env = simple_adversary_v3.parallel_env()
    with pytest.raises(SafariError, match="of one type, but their spaces differ"):
        PettingZoo(env, types=dict.fromkeys(env.possible_agents, "all"))


def test_one_agents_truncation_is_no_end_and_a_joiners_first_reward_counts():
    log = PettingZoo(Shifts()).rollout(stand_still, 1, seed=0)
    assert log.present[0].T.int().tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert log.actions[0].T.tolist() == [[0, 0, -1, -1], [0, 0, 0, 0], [-1, -1, 0, 0]]
    assert log.rewards[0].T.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 11, 1]]


@pytest.mark.parametrize("data", ["data=file data.path=log.csv", "data.episodes=30"])
def test_actions_keep_the_tasks_own_numbers_and_the_task_is_closed(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Shifts, "closed", 0)
    moves = [(e, h, 1 + (e >> h) % 2) for e in range(32) for h in range(4)]
    rows = (f"{e},{h},x,{h},{action},{int(action == 1)}\n" for e, h, action in moves)
    Path("log.csv").write_text("episode,step,agent,state_0,action,reward\n" + "".join(rows))
    words = "env=pettingzoo env.factory=zoo:Shifts algo.effort=0.01 eval.estimate=false"
    command("train", *words.split(), *data.split(), "eval.episodes=2", "hydra.run.dir=run")
    assert Shifts.closed == 1
    # Eight paid moves and the bonus, shared among the head count that the log leads it to expect
    head_count = 3 if "file" in data else 2
    assert json.loads(Path("run/metrics.json").read_text())["return"] == pytest.approx(
        18 / head_count
    )
    Path("now.csv").write_text("agent,state_0\nb,0\n")
    command("act", "run", "now.csv", "out.csv", "--step", 0)
    assert Path("out.csv").read_text().splitlines()[1].replace('"', "").startswith("b,1,")
