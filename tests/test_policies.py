"""One contract for the policy of every learner."""

import json
from functools import cache, partial
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from safari_torch import (
    PaperSafari,
    Safari,
    SafariError,
    Trajectories,
    load_policy,
    load_trajectories,
)
from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import Online
from safari_torch.envs import Epidemic, Fleet, Navigation
from safari_torch.learners.protocol import Learner

from toys import random_log
from zoo import Cauchy

QUICK = {"effort": 0.01}
LEARNERS = {
    "paper": (PaperSafari(), Navigation),
    "neighbours": (Safari(**QUICK), Navigation),
    "crowd": (Safari(reward_range=(-1.5, 0), **QUICK), Epidemic),
    "fixed": (Safari("laplace", **QUICK), Epidemic),
    "split": (Safari(**QUICK), partial(Fleet, zones=3)),
    "bc": (Cloning(**QUICK), Navigation),
    "online": (Online("iac", rounds=1), Navigation),
    "cql": (ConservativeQ(**QUICK), Epidemic),
}
every_learner = pytest.mark.parametrize("name", LEARNERS)


@cache
def fitted(name, device="cpu"):
    learner, task = LEARNERS[name]
    task = task(7, horizon=12, device=device)
    log = task.collect("expert" if name == "neighbours" else "medium", 200)
    return learner.fit(task if isinstance(learner, Online) else log), log


def test_the_cases_cover_both_kinds_of_mean_field():
    assert sorted(fitted("neighbours")[0].representation.encoder.neighbourhood.places) == [2, 3]
    assert fitted("crowd")[0].representation.encoder.crowd is not None
    assert fitted("split")[0].crowding is not None


def test_a_larger_world_is_drawn_in_but_its_offsets_are_not():
    policy, log = fitted("neighbours")
    encoder, team = policy.representation.encoder, log.observations[:1, 0]
    shifts = torch.zeros(4, 1, 1, 14)
    shifts[:, 0, 0, 2] = torch.tensor([-30.0, -10, 10, 30])
    world = torch.cat([*(team + shifts)], 1)
    (alone, _), (among, _) = (encoder(x, torch.ones(x.shape[:2])) for x in (team, world))
    torch.testing.assert_close(among.offsets[:, :7], alone.offsets, atol=1e-4, rtol=0)
    # Four times the agents may fill four times the room, and no more.
    expected = (encoder.scaling(world)[..., 2].float() / 4).clamp(*encoder.limits[:, 2])
    torch.testing.assert_close(among.own[..., 2], expected)
    torch.testing.assert_close(alone.own, encoder.own(team))


@every_learner
def test_shapes_and_types_follow_the_input(name):
    policy, log = fitted(name)
    states = log.observations[:6, 1].unflatten(0, (2, 3))
    actions, chances = policy.act(states.numpy(), step=1), policy.probabilities(states, step=1)
    assert isinstance(LEARNERS[name][0], Learner)
    assert isinstance(policy, torch.nn.Module)
    assert isinstance(actions, np.ndarray)
    assert chances.shape == (2, 3, 7, log.n_actions)
    assert np.take_along_axis(chances.numpy(), actions[..., None], -1).all()
    np.testing.assert_allclose(chances.sum(-1), 1)
    for agents in (0, 1, 2, 300):
        crowd = log.observations[:, 0].flatten(0, 1)[:agents]
        assert policy.q_values(crowd, 0).isfinite().sum() == agents * log.n_actions


@every_learner
@given(order=st.permutations(range(7)), ghosts=st.integers(0, 3), kept=st.integers(1, 7))
def test_order_absent_agents_and_other_populations_make_no_difference(name, order, ghosts, kept):
    policy, log = fitted(name)
    order, states = [agent for agent in order if agent < kept], log.observations[:2, 2, :kept]
    padded = torch.cat([torch.full((2, ghosts, log.n_features), torch.nan), states[:, order]], 1)
    present = ~padded[..., 0].isnan()
    for method in (policy.q_values, policy.uncertainty, policy.probabilities):
        answer = method(padded, 2, present=present)[1, ghosts:]
        torch.testing.assert_close(answer, method(states[1], 2)[order], atol=1e-3, rtol=1e-3)
    assert (policy.act(padded, 2, present=present)[:, :ghosts] == -1).all()


@every_learner
def test_illegal_actions_are_never_taken(name):
    policy, log = fitted(name)
    states = log.observations[:20, 0]
    chances = policy.probabilities(states, 0)
    legal = chances < chances.amax(-1, keepdim=True)
    assert legal.gather(-1, policy.act(states, 0, legal=legal)[..., None]).all()
    assert policy.q_values(states, 0, legal=legal)[~legal].isneginf().all()


@every_learner
def test_a_reloaded_policy_and_a_second_fit_give_the_same_q(name, tmp_path):
    policy, log = fitted(name)
    policy.save(tmp_path / "policy")
    before, states = torch.get_rng_state(), log.observations[:5, 3]
    for twin in (load_policy(tmp_path), fitted.__wrapped__(name)[0]):
        assert torch.equal(twin.q_values(states, 3), policy.q_values(states, 3))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"step": None}, "needs step="),
        ({"step": 12}, "step 12 is outside the horizon"),
        ({"step": -1}, "outside the horizon"),
        ({"step": 1.5}, "whole number"),
        ({"observations": np.zeros((3, 2))}, r"needs \[\.\.\., agents, 14\]"),
        ({"observations": np.full((3, 14), np.nan)}, r"observations at \[0, 0\]"),
        ({"present": np.ones(4)}, "present has shape"),
        ({"legal": np.zeros((3, 5))}, r"legal at \[0\] allows no action"),
    ],
)
def test_bad_queries_are_refused(query, message):
    with pytest.raises(SafariError, match=message):
        fitted("paper")[0].act(**{"observations": np.zeros((3, 14)), "step": 0} | query)


@pytest.mark.parametrize("learner", [PaperSafari, lambda kernel: Safari(kernel, **QUICK)])
def test_a_users_kernel_is_asked_for_and_checked(learner, tmp_path):
    log, kernel = random_log(), Cauchy()
    kernel.lengthscale = 2.5
    policy, states = learner(kernel).fit(log), log.observations[0, 0]
    policy.save(tmp_path)
    assert kernel.raw_lengthscale.dtype == torch.float32
    with pytest.raises(SafariError, match=r"your own Cauchy.*kernel="):
        load_policy(tmp_path)
    with pytest.raises(SafariError, match="differs from the Cauchy"):
        load_policy(tmp_path, kernel=gpytorch.kernels.RBFKernel())
    reloaded = load_policy(tmp_path, kernel=Cauchy)
    assert torch.equal(reloaded.q_values(states, 0), policy.q_values(states, 0))


@pytest.mark.parametrize("name", ["paper", "neighbours", "crowd", "bc", "split"])
def test_files_of_format_1_still_open_whole(name):
    """These files are never regenerated: a change of format must keep reading them."""
    folder = Path(__file__).parent / "format_1" / name
    states = load_trajectories(folder / "log.npz").observations[:, 1]
    for method in ("q_values", "probabilities"):
        found = getattr(load_policy(folder), method)(states, 1)
        np.testing.assert_allclose(found, np.load(folder / f"{method}.npy"), rtol=1e-3, atol=1e-3)


def test_nothing_is_overwritten_unasked(tmp_path):
    first, second = fitted("bc")[0], fitted("cql")[0]
    (tmp_path / "notes.txt").write_text("mine")
    first.save(tmp_path / "policy")
    with pytest.raises(SafariError, match="in use"):
        first.save(tmp_path, overwrite=True)
    with pytest.raises(SafariError, match="already holds a policy"):
        second.save(tmp_path / "policy")
    second.save(tmp_path / "policy", overwrite=True)
    assert load_policy(tmp_path).n_features == second.n_features
    assert len(list((tmp_path / "policy").iterdir())) == 2


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted("bc")[0].save(tmp_path / "policy")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"sha256": "0"}, "truncated or damaged"),
        ({"tree": {"part": "os.system", "fields": {}}}, "damaged"),
    ],
)
def test_damaged_policies_are_refused(tmp_path, changes, message):
    fitted("bc")[0].save(tmp_path)
    file = tmp_path / "policy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(SafariError, match=message):
        load_policy(tmp_path)


@pytest.mark.parametrize("learner", [PaperSafari(), Safari(**QUICK), Cloning(**QUICK)])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 3, 12, 2), (2, 1, 3, 1), (12, 2, 1, 2)])
@pytest.mark.parametrize("flat", [False, True])
def test_tiny_and_constant_logs_give_finite_values(learner, shape, flat):
    log = random_log(*shape)
    if flat:
        log = Trajectories(0 * log.observations[:, 1:], 0 * log.actions, 0 * log.rewards)
    assert learner.fit(log).q_values(log.observations[0, 0] + 1, 0).isfinite().all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_learner
def test_a_gpu_policy_acts_the_same_on_the_cpu(name, tmp_path):
    policy, log = fitted(name, "cuda")
    states = log.observations[:5, 0]
    policy.save(tmp_path)
    assert policy.device.type == "cuda"
    reloaded = load_policy(tmp_path).q_values(states, 0)
    torch.testing.assert_close(reloaded, policy.q_values(states, 0), atol=1e-2, rtol=1e-2)


def test_a_stored_policy_is_as_readable_as_any_other_file(tmp_path):
    PaperSafari().fit(random_log()).save(tmp_path / "policy")
    assert len({file.stat().st_mode for file in (tmp_path / "policy").iterdir()}) == 1
