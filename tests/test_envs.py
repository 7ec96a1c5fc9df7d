import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.test import parallel_api_test, parallel_seed_test

from safari_torch import evaluate
from safari_torch.embeddings.kernels import make_kernel, pairwise
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation
from safari_torch.envs.actors import follow
from safari_torch.envs.navigation import World

from toys import seeded

every_task = pytest.mark.parametrize("task", [Navigation, Epidemic, Linear, Fleet])


class Distancing:
    """The susceptible keep their distance with one chance, and the infected with another."""

    def __init__(self, healthy, infected):
        self.chances = torch.tensor([healthy, infected])

    def probabilities(self, observations, step=None, **masks):
        chance = self.chances[observations[..., 0].long()]
        return torch.stack([1 - chance, chance], -1)


@every_task
def test_pettingzoos_own_tests_pass(task):
    parallel_api_test(task(5, 7).parallel_env(), num_cycles=20)
    parallel_seed_test(lambda: task(5, 7).parallel_env())


@every_task
def test_logs_are_ordered_by_quality_and_repeat_by_seed(task):
    task = task(horizon=20)
    logs = {name: task.collect(name, 60, seed=1) for name in ("random", "mixed", "expert")}
    random, mixed, expert = (log.returns().mean() for log in logs.values())
    assert random < mixed < expert
    assert torch.equal(logs["random"].observations[:, 0], logs["expert"].observations[:, 0])
    assert torch.equal(task.collect("mixed", 60, seed=1).actions, logs["mixed"].actions)


def test_navigations_physics_match_mpe2():
    env, task = simple_spread_v4.parallel_env(N=8, local_ratio=0.0), Navigation(8)
    env.reset(seed=3)
    world, contacts = env.unwrapped.world, 0

    def read(things, field):
        return torch.tensor(np.array([getattr(thing.state, field) for thing in things]))[None]

    for actions in torch.randint(5, (20, 1, 8), generator=seeded()):
        before = World(
            read(world.agents, "p_pos"), read(world.agents, "p_vel"), read(world.landmarks, "p_pos")
        )
        contacts += int((torch.pdist(before.positions[0]) < 0.3).sum())
        env.step(dict(zip(env.agents, actions[0].tolist(), strict=True)))
        after, reward = task.step(before, actions, 0, seeded())
        torch.testing.assert_close(after.velocities, read(world.agents, "p_vel"), atol=1e-6, rtol=0)
        # mpe2 moves with the old velocity, so compare rewards where our step ends.
        for agent, place in zip(world.agents, after.positions[0], strict=True):
            agent.state.p_pos = place.numpy().copy()
        assert reward.item() == pytest.approx(env.unwrapped.scenario.global_reward(world))
    assert contacts > 5


def test_navigation_worked_on_paper():
    positions = torch.tensor([[[0.0, 0.0], [2.0, 0.0]]])
    landmarks = torch.tensor([[[1.05, 0.0], [2.0, 3.0]]])
    task, moving = Navigation(2), torch.tensor([[[0.0, 0.0], [0.0, 4.0]]])
    after, reward = task.step(
        World(positions, moving, landmarks), torch.tensor([[2, 0]]), 0, seeded()
    )
    assert reward.item() == pytest.approx(-((0.95**2 + 0.3**2) ** 0.5) - 2.7)
    expected = [0.5, 0, 0.05, 0, 1, 0, 1.95, 3, 0, 0, 1.95, 0.3, 0, 0]
    assert task.observe(after)[0, 0].tolist() == pytest.approx(expected, abs=1e-6)


def test_a_pile_of_agents_feels_every_contact_and_stays_finite():
    positions = 0.1 * torch.rand(1, 30, 2, generator=seeded(), dtype=torch.float64)
    positions[0, 1] = positions[0, 0]
    pile, idle = World(positions, 0 * positions, positions), torch.zeros(1, 30, dtype=torch.long)
    after, reward = Navigation(30).step(pile, idle, 0, seeded())
    offsets = positions[0, :, None] - positions[0]
    distances = offsets.norm(dim=-1, keepdim=True)
    forces = (100 * (0.3 - distances) * offsets / distances).nan_to_num(0).sum(1)
    torch.testing.assert_close(after.velocities[0], 0.1 * forces)
    touching = (torch.pdist(after.positions[0]) < 0.3).sum()
    _, fined = Navigation(30, collision_penalty=2).step(pile, idle, 0, seeded())
    assert (reward - fined).item() == pytest.approx(2 * touching.item())


@pytest.mark.parametrize("agents", [1, 2, 3, 15, 300])
def test_navigation_takes_any_number_of_agents(agents):
    task = Navigation(agents, horizon=2)
    assert task.collect("medium", 2).observations.shape == (2, 3, agents, 14)
    assert (torch.pdist(task.reset(1, seeded()).landmarks[0]) > 0.67).all()


def test_navigation_gives_the_known_returns():
    task = Navigation()
    assert task.collect("random", 300).returns().mean() == pytest.approx(-485, rel=0.04)
    assert task.collect(task.reference(), 300).returns().mean() == pytest.approx(-82, rel=0.05)


@pytest.mark.parametrize(("agents", "best", "never"), [(30, 6.134, 30.59), (100, 7.806, 31.19)])
def test_the_epidemic_gives_the_known_costs(agents, best, never):
    result = evaluate(Distancing(0.0, 0.0), Epidemic(agents))
    assert (result.reference, result.return_stderr) == ("optimal", 0)
    assert result["return"] == pytest.approx(-never, abs=5e-3)
    assert result.suboptimality == pytest.approx(never - best, abs=5e-3)


def test_exact_values_match_simulation():
    epidemic, linear, policy = Epidemic(12, 15), Linear(), Distancing(0.7, 0.2)
    for task, actor, exact in (
        (epidemic, follow(policy), epidemic.exact_return(policy)),
        (epidemic, epidemic.reference(), epidemic.optimal_return()),
        (linear, linear.reference(), linear.optimal_return()),
        (linear, "random", linear.sampled_returns(linear.collect("random", 6000)).mean()),
    ):
        returns = task.collect(actor, 6000).returns()
        assert abs(returns.mean() - exact) < 4 * returns.std() / 6000**0.5


def test_the_epidemics_habit_varies_by_episode():
    assert Epidemic().collect("medium", 200).actions.float().mean((1, 2)).std() > 0.25


def test_a_shorter_horizon_has_its_own_optimum():
    task = Epidemic()
    assert (
        task.optimal_return() < task.cut_to(3).optimal_return() == Epidemic(30, 3).optimal_return()
    )


def test_the_linear_task_meets_the_papers_assumptions():
    task, states = Linear(), torch.eye(6, dtype=torch.float64)
    root = torch.linalg.cholesky(pairwise(make_kernel("linear"), states, states))
    log = task.collect("random", 4000)
    features = log.observations.double() @ root
    pairs = features[:, :, 0, :, None] * features[:, :, 1:].mean(2)[:, :, None]
    taken = torch.nn.functional.one_hot(log.actions[:, :, 0], 3)
    embeddings = (taken[..., None, None] * pairs[:, :-1, None]).flatten(2)

    def weights(table):
        """The element of the Hilbert space whose values are `table[site, action, mood met]`."""
        values = table.repeat_interleave(2, 0).repeat(1, 1, 3).transpose(0, 1)
        return (root.inverse() @ values @ root.inverse().T).flatten()

    # Equation 4, for rewards and for moves.
    torch.testing.assert_close(embeddings @ weights(task.pay), log.rewards[:, :, 0])
    moves = torch.stack([weights(table) for table in task.moves.unbind(-1)], 1)
    arrived = log.observations[:, 1:, 0].view(4000, -1, 3, 2).sum(-1)
    surprise = (arrived - embeddings @ moves).flatten(0, 1)
    assert (embeddings.flatten(0, 1).T @ surprise).abs().max() / len(surprise) < 2e-3
    # Assumptions 3 and 4; the spectrum is finite, with 108 dimensions.
    spectra = torch.linalg.eigvalsh(torch.einsum("ehi,ehj->hij", embeddings, embeddings) / 4000)
    assert weights(task.pay).norm() <= 1
    # The effective dimension is a supremum, so at least that of 500 evenly spread pure crowds.
    even = torch.linalg.eigvalsh(torch.kron(root @ root.T, root @ root.T)).repeat(3) * 500 / 108
    assert moves.norm(dim=0).sum() <= even.log1p().sum().sqrt()
    assert spectra.min() > 1e-6


def test_the_linear_tasks_traits_are_uniform_and_change_no_value():
    plain, task = Linear(), Linear(traits=2)
    log = task.collect("medium", 200)
    traits = log.observations[..., 6:].flatten(0, 2)
    assert traits.mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.02)
    assert torch.corrcoef(traits.T)[0, 1].abs() < 0.03
    state, actions = task.reset(50, seeded()), log.actions[:50, 0]
    cells = task.observe(state)[..., :6].argmax(-1)
    assert torch.equal(task.optimal_q(state, 0), plain.optimal_q(cells, 0))
    (after, paid), expected = (
        task.step(state, actions, 0, seeded()),
        plain.step(cells, actions, 0, seeded()),
    )
    assert torch.equal(paid, expected[1])
    assert torch.equal(task.observe(after)[..., :6], plain.observe(expected[0]))


def test_huge_tasks_go_without_what_would_not_finish():
    assert Navigation(5000).reference() is None
    assert Epidemic(5000).optimal_return() is Epidemic(5000).reference() is None
    assert Epidemic(500).exact_return(None) is None
