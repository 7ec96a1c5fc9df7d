"""Every number that shapes what the default learner learns. One set serves all logs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    # Reading the log
    tail: float = 0.005  # States are held within one range of the quantiles that leave this out.
    wild: float = 5.0  # A reward is wild if it is so many times further out than any other.
    measured: int = 50  # An action needs so many rows before one of its rewards can be wild.
    cohort: float = 10.0  # Exits so many times the usual number are records that stop.
    held_out: int = 10  # One in so many episodes, periods or agents says when to stop training.

    # What an agent sees
    landmarks: int = 64  # Of the kernel on its state; a fixed kernel gets three times as many.
    components: int = 8  # Of the crowd's mean embedding
    neighbours: int = 4
    slow: float = 0.25  # Columns this slow, against the slowest, say who is near.
    faint: float = 0.2  # The network sees those so faintly, to prefer offsets where they serve.
    senses: int = 4  # The most columns for an agent's history, and for its linked neighbours
    spans: tuple[int, ...] = (1, 2, 5, 20, 100)  # The steps over which running sums forget

    # The network
    width: int = 64  # Half as many hinges are the ways in which agents can crowd each other.
    batch: int = 960  # States in an update
    updates: int = 3000
    passes: int = 25  # Over a smaller log, which more would only memorise
    fewest_updates: int = 150
    rate: float = 1.5e-2
    memory: float = 1.8  # Weight decay forgets an update after so many passes.
    early: float = 3.0  # Step h is drawn as 1 / (h + early), as early choices shape an episode.
    cloning: float = 11.0  # The weight of the clone's loss, which the log measures best
    valuing: float = 10.0  # The weight of the values' loss
    discounts: tuple[float, float] = (0.9, 0.98)  # The network's; the first is the shortest view.
    near_discounts: tuple[float, float] = (0.6, 0.75)  # In their place, for amounts
    support: float = 0.1  # Those follow actions at least this likely, against the favourite.

    # The posterior
    block: int = 24  # Features in a block.
    rows_per_feature: int = 1000  # A learned feature has seen the targets, so it needs so many.
    teams_per_feature: int = 200  # Likewise for each of the network's inputs on the crowd
    reach: float = 6.0  # The kernel on learned features bounds them at so many deviations.
    by_action: int = 700  # Weights that the actions share out among themselves
    calendar: tuple[int, ...] = (7, 12, 24)  # Cycles that an ongoing log's periods may follow
    caution: float = 2.0  # A block must beat chance by so many deviations, or its variance is 0.
    material: float = 0.02  # A smaller share of the noise, or of an advantage, counts as none.
    evidence_passes: int = 10
    draws: int = 32  # From the posterior, whose spread is Γ

    # Planning and choosing
    beta: float = 1.0
    prior_weights: tuple[float, ...] = (0.3, 15.0, 200.0)  # The least, if cramped, and if hidden
    backups: int = 256  # The most for an ongoing log
    curvature: float = 6.0  # In shares, against the actions' plain effects, where the log is silent
    clearly: float = 0.2  # The share of the held-out error, or of the gain, that crowding needs
    ordered: int = 6  # So many numbered labels, or more, share strength through a kernel.
    covered: float = 0.98  # The share of each logged amount that counts as its support
    edge: float = 3.0  # It ends so many of the clone's standard errors further in.
    # A climb's turns, and how its lines narrow. Tolls move the best point, so a split's are slower.
    climbs: tuple[tuple[int, float], ...] = ((10, 0.5), (20, 0.7))  # To act: alone, and in a split
    backup_climbs: tuple[tuple[int, float], ...] = ((2, 1 / 3), (6, 0.6))
    turns: tuple[int, ...] = (8, 48, 256)  # Of a split's ascent: in backups, from and to; to act
    split_work: int = 300_000_000  # Backups take fewer turns past so many choices in all.
    sweeps: tuple[int, int] = (48, 384)  # Towards a budget's prices: episodic, and ongoing
    repricings: int = 2  # Each is followed by a new plan.
    overuse: float = 1.5  # Use so many times beyond the log's most hints at a missing limit.
    habit: float = 0.05  # Surprises that repeat so strongly show that the clone misses something.


CONSTANTS = Constants()
