import pytest
import torch
from mpe2 import simple_adversary_v3, simple_spread_v4

from safari_torch import PaperSafari, Safari, SafariError, evaluate
from safari_torch.envs.from_pettingzoo import PettingZoo

from zoo import Miners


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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: simple_spread_v4.parallel_env(continuous_actions=True), "must be discrete"),
        (simple_adversary_v3.parallel_env, "agents must be alike"),
        (simple_spread_v4.env, "ParallelEnv"),
    ],
)
def test_unsuitable_tasks_are_refused(make, message):
    with pytest.raises(SafariError, match=message):
        PettingZoo(make())
