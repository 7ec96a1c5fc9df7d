"""The exam's pairs. Nothing of ours runs on a sealed one until the defaults are frozen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from safari_torch import envs

from exam import amounts, budgets, crowds, endings, episodic, outside, senses, tables, unlike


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


def table(
    name,
    make,
    *arguments,
    log="medium",
    played=20,
    sealed=False,
    quick=False,
    spoil=None,
    **options,
):
    def seeded(seed):
        return make(seed, *arguments, **options)

    return Pair(
        name, seeded, log, played=played, sealed=sealed, quick=quick, is_table=True, spoil=spoil
    )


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
        Pair("budgets: outreach, 200 people", envs.Outreach, "random", 30, 200, quick=True),
        Pair("budgets: outreach, 1,000 people", partial(envs.Outreach, 1000), "medium", 30, 40),
        Pair("budgets: outreach, 10,000 people", partial(envs.Outreach, 10_000), "random", 30, 4),
        table(
            "budgets: a year of 200",
            budgets.outreach_year,
            200,
            log="random",
            played=10,
            quick=True,
        ),
        table("budgets: a year of 10,000", budgets.outreach_year, 10_000, log="random", played=1),
        Pair("budgets: coaching", partial(budgets.Coaching, 1000, 16), "random", 30, 20),
        Pair("budgets: mechanics", partial(budgets.Mechanics, 100, 30), "random", 40),
        table("budgets: donors", budgets.Donors, log="random", played=4),
        Pair("senses: hidden wear", partial(senses.Wear, 50, 60), "habits", 60, 200),
        table("senses: hidden wear, ongoing", senses.WearYears, played=10),
        Pair("senses: bearings", partial(senses.Bearings, 40, 80), "habits", 50, 200),
        Pair("senses: contagion", partial(senses.Contagion, 60, 25), "random", 100, 200),
        Pair("senses: isolation", partial(senses.Isolation, 60, 25), "random", 100, 200),
        table("senses: isolation, ongoing", senses.isolation_year, log="random", played=4),
        Pair("senses: vans and bikes", partial(senses.Riders, 30, 10), "random", 30),
        Pair("senses: cologne8", partial(unlike.Town, "cologne8"), "cycle", 60, 10),
        Pair("senses: ingolstadt21", partial(unlike.Town, "ingolstadt21"), "cycle", 30, 4),
        Pair("senses: treasure", unlike.treasure, "noisy", 400, 400),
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
        Pair("budgets: clinic", partial(budgets.Clinic, 300, 20), "random", 30, 60, sealed=True),
        Pair("budgets: crews", partial(budgets.Crews, 400, 24), "medium", 20, 40, sealed=True),
        table("budgets: one clinic year", budgets.clinic_year, log="random", played=5, sealed=True),
        table("senses: boilers", senses.Boilers, played=10, sealed=True),
        Pair("senses: hauliers", partial(senses.Hauliers, 24, 12), "random", 30, sealed=True),
        Pair("senses: mingling", partial(senses.Mingling, 60, 25), "medium", 100, sealed=True),
        Pair("senses: feeders", partial(senses.Feeders, 40, 20), "random", 60, sealed=True),
        Pair("senses: tag", unlike.tag, "noisy", 600, 300, sealed=True),
    )
}
