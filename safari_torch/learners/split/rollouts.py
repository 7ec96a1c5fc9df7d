"""Playing policies in the team model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from safari_torch.embeddings.scaling import Scaling
from safari_torch.envs.actors import Playable
from safari_torch.learners.split.census import EXAMPLES
from safari_torch.learners.split.model import TeamModel

ONGOING_STEPS, MOST_AGENTS = 48, 256
# A team's state and the steps give each cell's chances `[batch, cells, actions]`.
Chooser = Callable[[Tensor, Tensor], Tensor]


class Played(NamedTuple):
    """Means over a batch, summed over the steps."""

    reward: Tensor
    doubt: Tensor
    state: Tensor  # Where each team ended


def starts(model: TeamModel, count: int, generator: torch.Generator) -> Tensor:
    """The states of some logged teams, at the first step if the log is episodic."""
    census = model.census
    states = census.state[census.first] if census.experience.horizon else census.state
    return states[torch.randint(len(states), (count,), generator=generator, device=states.device)]


def play(
    model: TeamModel, choose: Chooser, state: Tensor, span: range, generator: torch.Generator
) -> Played:
    """Differentiably, with the noise that a finite team's draws add to its shares."""
    census = model.census
    reward = doubt = state.new_zeros(())
    alive = state.new_ones(len(state))
    for step in span:
        steps = torch.full_like(alive, step * bool(census.experience.horizon), dtype=torch.long)
        cells = state[:, : census.size, None]
        heads = census.experience.head_count * state[:, -1, None, None].exp()
        chances = choose(state, steps)
        jolts = torch.randn(chances.shape, generator=generator, device=state.device)
        jolts = jolts * ((chances + 1e-3).sqrt() - 1e-3**0.5) / (cells * heads + 1).sqrt()
        drawn = (chances + jolts - chances * jolts.sum(-1, keepdim=True)).clamp_min(0)
        paid, width, goes_on, state = model(
            cells * normalize(drawn, p=1, dim=-1), state, steps, generator
        )
        reward, doubt = reward + (alive * paid).mean(), doubt + (alive * width).mean()
        alive = alive * goes_on
    return Played(reward, doubt, state)


def value(
    model: TeamModel, choose: Chooser, count: int, generator: torch.Generator
) -> tuple[float, float]:
    """The return and its Γ at β = 1, in the experience's units; per step if ongoing."""
    horizon = model.census.experience.horizon
    played = play(
        model,
        choose,
        starts(model, count, generator),
        range(horizon or ONGOING_STEPS // 2),
        generator,
    )
    if horizon:
        return float(played.reward), float(played.doubt)
    played = play(model, choose, played.state, range(ONGOING_STEPS), generator)
    return float(played.reward) / ONGOING_STEPS, float(played.doubt) / ONGOING_STEPS


def asking(model: TeamModel, policy: Playable, scaling: Scaling) -> Chooser:
    """Any policy, asked about a population of logged agents with the team's shares."""
    census, states = model.census, model.census.experience.states
    agents = torch.arange(
        min(MOST_AGENTS, round(census.experience.head_count)), device=census.cell.device
    )

    def choose(state: Tensor, steps: Tensor) -> Tensor:
        ends = state[:, : census.size].cumsum(1)
        cells = (ends[:, None, :-1] < (agents[:, None] + 0.5) / len(agents)).sum(-1)
        rows = census.examples[cells, agents % EXAMPLES]
        own = states.own[rows]
        own[..., census.cells.shared] = state[:, None, census.size : -1]
        legal = census.legal[steps[0]]
        found = policy.probabilities(
            own * scaling.spread + scaling.centre, step=int(steps[0]), legal=legal[cells]
        )
        totals = one_hot(cells, census.size).float().mT @ torch.as_tensor(found).to(own)
        return normalize(totals + 1e-6 * legal, p=1, dim=-1)

    return choose
