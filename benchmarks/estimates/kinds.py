"""The logs that the estimate is tried on, and the true gain of a policy on each."""

from typing import NamedTuple

import torch

from safari_torch.embeddings.senses.links import linked_sums
from safari_torch.envs import Outreach
from safari_torch.envs.actors import follow
from safari_torch.runtime.seeding import derive_seed

from exam import amounts, senses, tables
from exam.pairs import PAIRS, Pair, table

PLAYED_MOVES, LIFETIME = 300_000, 400


class Kind(NamedTuple):
    """`plain` marks where a two-way regression on the next reward finds the true gain."""

    name: str
    pairs: list[Pair]
    runs: int
    learner: str = "default"
    plain: bool = False


class Faint(tables.Shops):
    """The promotion's effect is scaled by `strength`, and costs `fee` more."""

    def __init__(self, seed, given, strength, fee=0.0, **options):
        super().__init__(seed, given, **options)
        self.strength, self.fee = strength, fee

    def effect(self, states):
        return self.strength * super().effect(states) - self.fee


class Mailing(tables.Table):
    """One letter or none for each customer. Keen ones get it more often, and gain more from it."""

    n_actions, n_features = 2, 3

    def __init__(self, seed, strength, n_agents=8000):
        super().__init__(seed, n_agents, 1)
        self.strength = strength

    def start(self, shape):
        return self.normal(*shape, 3)

    def lift(self, states):
        return self.strength * (states[..., 0].tanh() + self.dials[0] - 0.5)

    def move(self, states, actions, step):
        usual = (states[..., 0] * states[..., 1]).abs() + states[..., 2] + self.level
        return states, usual + actions * self.lift(states), True

    def best(self, states):
        return (self.lift(states) > 0).long()

    def habit(self, states, step):
        return 0.1 + 0.8 * torch.sigmoid(2 * (states[..., 0] * states[..., 1]).abs() - 2)


class FaintPrices(amounts.Prices):
    """Demand sets both the price and the takings. The price's own effect is scaled by `strength`.

    With `habit`, stronger shops also charge more.
    """

    def __init__(self, seed, strength, habit=0.0):
        super().__init__(seed, horizon=100)
        self.strength, self.lift = strength, habit

    def usual(self, states):
        return super().usual(states) + self.lift * self.level.tanh()

    def move(self, states, actions, step):
        after, paid, _ = super().move(states, actions, step)
        takings = 20 * states[..., 0].tanh() + 10 * self.level + 7 * self.normal(*paid.shape)
        return after, takings + self.strength * paid, True


class Unheard(Outreach):
    """A year of outreach in which a call's effect is scaled by `strength`."""

    def __init__(self, seed, strength):
        super().__init__(200, 52)
        self.strength = strength

    def model(self, traits):
        model = super().model(traits)
        return model._replace(moves=model.moves[..., :1, :].lerp(model.moves, self.strength))


class Spilling(senses.Feeders):
    """Acting earns about `worth`, and pays `spill` to each of four neighbours."""

    def __init__(self, seed, spill, worth=1.0):
        super().__init__(100, 60)
        self.spill, self.worth = spill, worth

    def step(self, state, actions, step, generator):
        theirs = linked_sums(actions[..., None].float(), state.links)[..., 0]
        paid = self.worth * actions * (0.5 + state.own[..., 0]) + self.spill * theirs
        after = state._replace(own=self.uniform(generator, *state.own.shape))
        return after, paid + self.normal(generator, *actions.shape)


def with_propensities(log, seed):
    chances = Mailing(seed, 0).habit(log.observations[:, :-1], 0)
    return log.but(propensities=chances.where(log.actions == 1, 1 - chances)).one_by_one()


def _exam(name, runs, plain=False):
    return Kind(name, [PAIRS[name]], runs, plain=plain)


def _own(name, runs, make, *arguments, learner="default", plain=True, **options):
    return Kind(name, [table(name, make, *arguments, **options)], runs, learner, plain)


def _episodic(name, modules, sealed):
    pairs = [pair for pair in PAIRS.values() if not pair.is_table and pair.sealed == sealed]
    pairs = [pair for pair in pairs if not pair.name.startswith(("amounts", "budgets", "senses"))]
    return Kind(
        name, [pair for pair in pairs if any(m in pair.make.__module__ for m in modules)], 3
    )


KINDS = (
    _exam("shops in fixed arms", 8),
    _exam("shops in a roll-out", 8, True),
    _exam("shops with wild cells", 8),
    _exam("shops by season", 8, True),
    _exam("rare offers", 6, True),
    _exam("failing machines", 10),
    _exam("subscribers", 10),
    _exam("retention offers", 8),
    _own("no effect, fixed arms", 14, Faint, "arms", 0, plain=False),
    _own("no effect, roll-out", 14, Faint, "rollout", 0),
    _own("a loss at weekends, by CQL", 10, Faint, "weekends", 0, 0.15, learner="CQL"),
    _own("no effect, by CQL", 10, Faint, "coins", 0, learner="CQL"),
    _own("a faint effect at weekends", 20, Faint, "weekends", 0.12),
    _own("a mailing", 8, Mailing, 0.3, plain=False, spoil=with_propensities),
    _own("a mailing with no effect", 10, Mailing, 0, plain=False, spoil=with_propensities),
    _episodic("the built-in tasks", ["safari_torch"], False),
    _episodic("other episodic tasks", ["episodic", "crowds"], False),
    _episodic("outside simulators", ["outside"], False),
    _exam("shops by habit, heavy tails", 10, True),
    _exam("shops on holidays", 10, True),
    _exam("shops by whole days", 10),
    _exam("clogging filters", 10),
    _exam("tiring reminders", 10),
    _own("no effect, habit", 10, Faint, "habit", 0, tails=True, sealed=True),
    _own("no effect, holidays", 10, Faint, "holidays", 0, sealed=True),
    _own("a faint effect, habit", 10, Faint, "habit", 0.15, tails=True, sealed=True),
    _episodic("sealed episodic tasks", ["episodic", "crowds", "endings"], True),
    _episodic("sealed outside simulators", ["outside"], True),
    _exam("amounts: competing prices", 10),
    _exam("amounts: fertiliser", 10),
    _own("amounts: no effect", 14, FaintPrices, 0, plain=False),
    _own("amounts: no effect, by TD3+BC", 8, FaintPrices, 0, learner="TD3+BC", plain=False),
    _own("amounts: a faint effect", 14, FaintPrices, 0.05, plain=False),
    _exam("amounts: regulator, 30 agents", 5),
    _exam("amounts: regulator, 1,000 agents", 2),
    _exam("amounts: spread, random", 2),
    _exam("amounts: adverts", 8),
    _own("amounts: no effect, habit", 10, FaintPrices, 0, 1.5, plain=False, sealed=True),
    _exam("amounts: pumps on a well", 3),
    _exam("amounts: bakeries", 3),
    _exam("budgets: outreach, 200 people", 3),
    _exam("budgets: a year of 200", 10),
    _own("budgets: no effect", 14, Unheard, 0.0, plain=False, log="random"),
    _own("budgets: a faint effect", 10, Unheard, 0.25, plain=False, log="random"),
    _exam("budgets: coaching", 3),
    _exam("budgets: mechanics", 3),
    _exam("budgets: clinic", 3),
    _exam("budgets: crews", 3),
    _exam("budgets: donors", 5),
    _exam("budgets: one clinic year", 5),
    _exam("senses: hidden wear", 3),
    _exam("senses: hidden wear, ongoing", 5),
    _exam("senses: contagion", 5),
    _exam("senses: isolation", 5),
    _exam("senses: isolation, ongoing", 5),
    _exam("senses: vans and bikes", 5),
    _own("senses: harm to neighbours", 10, Spilling, -0.5, plain=False, log="random"),
    _own("senses: harm that cancels", 10, Spilling, -0.25, plain=False, log="random"),
    _exam("senses: bearings", 3),
    _exam("senses: mingling", 3),
    _exam("senses: feeders", 5),
)


def true_gain(sitting, policy, played):
    """In the estimate's units. `played` is the policy's return in the exam."""
    pair, log = sitting.pair, sitting.log
    if not pair.is_table:
        # The exam divides by all the agents that a task has, and a log by its mean head count.
        return (played - sitting.yardsticks["log"]) * log.n_agents / log.head_count
    task = pair.make(sitting.seed)
    habit, logged = task.logging_policy(pair.log), task.horizon
    if logged > 1:  # For the long run, a cohort is followed to its end.
        task.horizon = LIFETIME // logged * logged
        task.joins = lambda shape: torch.zeros(shape, dtype=torch.long)
    episodes = max(2, PLAYED_MOVES // (task.horizon * task.n_agents))
    totals = []
    for actor in (follow(policy), lambda view, g: habit(view._replace(step=view.step % logged), g)):
        run = task.rollout(actor, episodes, derive_seed(sitting.seed, "evaluation"))
        totals.append(float(run.rewards[run.acted].double().sum()))
    return (totals[0] - totals[1]) / int(run.heads.sum())
