"""The default learner without a task's senses, and with senses that a task has no use for."""

import time
from dataclasses import replace

import torch

from safari_torch import Safari, Trajectories
from safari_torch.envs.actors import follow
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream

from exam import ours

COLUMNS = ("without", "by type", "10,000 agents", "idle memory", "idle links", "idle types")


def result(sitting, column):
    def compute():
        if column.startswith("idle"):
            return idle(sitting, column.removeprefix("idle "))
        return {"without": without, "by type": by_type, "10,000 agents": larger}[column](sitting)

    return sitting.kept(f"{column} {ours.name('default')}", compute)


def without(sitting):
    """No memory and no links, and one policy for all types, on padded states with their masks."""
    log = sitting.log.but(links=None, types=None, labels=replace(sitting.log.labels, types=None))
    return {"return": sitting.return_of(Safari(seed=sitting.seed).fit(log, Monitor()))}


def by_type(sitting):
    """One fit for each type, on its own agents, columns and actions."""
    log, parts = sitting.log, []
    for at, lacks in enumerate(log.labels.lacking(log.labels.features)):
        agents, columns = log.types[0] == at, ~torch.tensor(lacks)
        actions = log.legal[:, :-1, agents].any((0, 1, 2))
        own = log.observations[:, :, agents][..., columns], log.actions[..., agents]
        own = Trajectories(*own, log.rewards[..., agents], n_actions=int(actions.sum()))
        parts.append((agents, columns, Safari(seed=sitting.seed).fit(own, Monitor())))

    def act(view, generator):
        chosen = torch.zeros_like(view.present, dtype=torch.long)
        for agents, columns, policy in parts:
            states = view.observations[:, agents][..., columns]
            chosen[:, agents] = policy.act(states, view.step, generator=generator)
        return chosen

    return {"return": sitting.play(act)}


def larger(sitting):
    """The default policy among 10,000 agents, as the return that would have the same score."""
    task, sticks = type(sitting.task)(10_000, sitting.task.horizon), sitting.yardsticks
    actors = follow(ours.policy(sitting, "default")), task.logging_policy("random")
    actors += (sitting.task.reference(),)
    own, zero, best = (float(task.rollout(x, 2, sitting.seed).returns().mean()) for x in actors)
    share = (own - zero) / (best - zero)
    return {"return": sticks["random"] + share * (sticks["reference"] - sticks["random"])}


def idle(sitting, sense):
    """With memory on, four random links for each agent, or three random types."""
    log, generator, given = sitting.log, stream(sitting.seed, "idle"), {}
    if sense != "memory":
        shape, count = ((4,), log.n_agents) if sense == "links" else ((), 3)
        given[sense] = torch.randint(count, (1, log.n_agents, *shape), generator=generator)

    def spread(episodes):
        return {name: x.expand(episodes, *x.shape[1:]) for name, x in given.items()}

    log, learner = log.but(**spread(len(log))), ours.made(sitting, "default", memory=not given)
    began = time.perf_counter()
    actor = follow(learner.fit(log, Monitor()))
    seconds, usual = time.perf_counter() - began, ours.result(sitting, "default")
    found = sitting.play(lambda view, luck: actor(view._replace(**spread(len(view.present))), luck))
    # On the same episodes, as the default's own return may be exact.
    found += usual["return"] - sitting.play(follow(ours.policy(sitting, "default")))
    return {"return": found, "times": seconds / usual["seconds"]}
