"""The exam's pairs. Nothing of ours runs on a sealed one until the defaults are frozen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safari_torch import envs

from exam import amounts, crowds, endings, episodic, outside, tables


@dataclass(frozen=True)
class Pair:
    """`make` gives the simulator. A table's takes the seed, and is logged as one ongoing record."""

    name: str
    make: Callable
    log: str = "medium"
    episodes: int = 1
    played: int = 100
    sealed: bool = False
    quick: bool = False
    is_table: bool = False
    spoil: Callable | None = None


def table(name, make, *arguments, sealed=False, quick=False, spoil=None, **options):
    def seeded(seed):
        return make(seed, *arguments, **options)

    return Pair(name, seeded, played=20, sealed=sealed, quick=quick, is_table=True, spoil=spoil)


PAIRS = {
    pair.name: pair
    for pair in (
        table("shops in fixed arms", tables.Shops, "arms", quick=True),
        table("shops in a roll-out", tables.Shops, "rollout", quick=True),
        table("shops at weekends", tables.Shops, "weekends", quick=True),
        table("shops with wild cells", tables.Shops, "coins", quick=True, spoil=tables.spoil),
        table("shops by season", tables.Shops, "season", n_agents=30),
        table("rare offers", tables.Offers, quick=True),
        table("failing machines", tables.Machines, quick=True),
        table("subscribers", tables.Subscribers, 1.0, (3.0, 3.0), quick=True),
        table("retention offers", tables.Subscribers, -2.0, (1.0, 0.3)),
        Pair("navigation, random", envs.Navigation, "random", 500),
        Pair("navigation, medium", envs.Navigation, "medium", 500),
        Pair("navigation, expert", envs.Navigation, "expert", 500),
        Pair("epidemic", envs.Epidemic, "medium", 500, quick=True),
        Pair("fleet", envs.Fleet, "medium", 500, quick=True),
        Pair("linear, 10 expert episodes", envs.Linear, "expert", 10, quick=True),
        Pair("orchard", episodic.Orchard, "medium", 60),
        Pair("charging", episodic.Charging, "medium", 200),
        Pair("late orders", episodic.Orders, "random", 100, quick=True),
        Pair("deadlines", crowds.Deadlines, "habits", 200),
        Pair("market stalls", crowds.Stalls, "habits", 300, quick=True),
        Pair("1,000 fair coins", crowds.Coins, "random", 100, quick=True),
        Pair("battle, noisy rule", outside.battle, "noisy", 60, 30),
        Pair("simple_spread, noisy rule", outside.spread, "noisy", 500, 50),
        Pair("pursuit, mediocre rule", outside.pursuit, "mediocre", 100, 20),
        Pair("foraging, noisy rule", outside.foraging, "noisy", 1000),
        Pair("amounts: regulator, 30 agents", envs.Regulator, "medium", 500, quick=True),
        Pair("amounts: regulator, 1,000 agents", partial(envs.Regulator, 1000), "medium", 100, 20),
        table("amounts: competing prices", amounts.Prices, quick=True),
        table("amounts: fertiliser", amounts.Fertiliser, quick=True),
        Pair("amounts: spread, random", amounts.Spread, "random", 8000, 400),
        table("shops by habit, heavy tails", tables.Shops, "habit", True, sealed=True),
        table("shops on holidays", tables.Shops, "holidays", sealed=True),
        table("shops by whole days", tables.Shops, "days", sealed=True),
        table("clogging filters", tables.Filters, sealed=True),
        table("tiring reminders", tables.Reminders, sealed=True),
        Pair("couriers", endings.Couriers, "medium", 200, sealed=True),
        Pair("balancers", endings.Balancers, "medium", 200, sealed=True),
        Pair("ordered doses", episodic.Doses, "random", 40, sealed=True),
        Pair("noisy gauge", episodic.Gauge, "medium", 100, sealed=True),
        Pair("heaters on a feeder", crowds.Heaters, "habits", 200, sealed=True),
        Pair("battle, mediocre rule", outside.battle, "mediocre", 60, 30, sealed=True),
        Pair("formation, mediocre rule", outside.formation, "mediocre", 300, 50, sealed=True),
        Pair("signals, fixed cycle", outside.signals, "mediocre", 15, 2, sealed=True),
        table("amounts: adverts", amounts.Adverts, sealed=True),
        Pair("amounts: pumps on a well", amounts.Pumps, "habits", 300, sealed=True),
        Pair("amounts: bakeries", amounts.Bakeries, "random", 150, sealed=True),
    )
}
