"""Each sense keeps the columns that held-out moves show a use for, which may be none."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from safari_torch.data.checks import frame_blocks
from safari_torch.data.labels import Labels
from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.deep import products
from safari_torch.embeddings.encoder import Projection
from safari_torch.embeddings.scaling import sample_states
from safari_torch.embeddings.senses.links import Links
from safari_torch.embeddings.senses.memory import Coding, Memory
from safari_torch.embeddings.senses.senses import Senses
from safari_torch.embeddings.senses.sketch import Sketch
from safari_torch.embeddings.senses.types import Types
from safari_torch.learners.constants import CONSTANTS
from safari_torch.learners.safari.cleaning import scale_states
from safari_torch.learners.safari.sensing.evidence import Evidence
from safari_torch.learners.safari.sensing.sampling import MOST_ROWS, whole_histories, whole_teams
from safari_torch.runtime.monitor import Monitor
from safari_torch.runtime.seeding import stream

SAMPLE, CODES, MOST_COPIES = 4096, 8, 2048
UNUSED = "Held-out moves show no use for {}, so the policy adds none of that to a state."
FORGETS = (
    "Held-out moves show that agents' own histories would clearly improve the choices. "
    "Set algo.memory=true, or memory=True in Python."
)


def fit_senses(
    log: Trajectories, horizon: int | None, remembers: bool, seed: int, monitor: Monitor
) -> Senses | None:
    """For a log's types and links, and for its agents' histories if it `remembers`."""
    if log.is_widened or not (remembers or log.links is not None or log.types is not None):
        return None
    senses = Senses()
    if log.types is not None:
        senses = Senses(types=_types(log, whole_histories(log, horizon, seed, MOST_ROWS), seed))
    if remembers:
        part = senses.widen(whole_histories(log, horizon, seed, MOST_ROWS))
        senses = senses.but(memory=_memory(part, seed, log.labels))
    if log.links is not None:
        senses = senses.but(links=_links(senses.widen(whole_teams(log, horizon, seed)), seed))
    parts = {"types": senses.types, "memory": senses.memory, "neighbours": senses.links}
    for name, sense in parts.items():
        if sense is not None and not sense.count:
            monitor.note(UNUSED.format(name))
    monitor.chose({f"columns_for_{name}": x.count for name, x in parts.items() if x is not None})
    return senses


def note_forgetting(log: Trajectories, horizon: int | None, seed: int, monitor: Monitor) -> None:
    """Say so if a policy without memory would clearly gain by it."""
    if (horizon or log.n_steps) < 3 or (log.rewards.ndim == 2 and log.n_agents > 1):
        return
    log = whole_histories(log, horizon, seed, MOST_ROWS // 2)
    _, evidence, bank = _bank(log, seed, log.labels)
    if evidence.hinges_on(bank, evidence.earnings) and evidence.improves_choices(
        bank @ evidence.axes(bank)
    ):
        monitor.note(FORGETS)


def _sketch(log: Trajectories, seed: int) -> Sketch:
    generator = stream(seed, "sketch")
    sample = sample_states(log, SAMPLE, generator)
    scaling, limits = scale_states(log, sample, True, Monitor())
    own, axes = scaling(sample).float().clamp(*limits), torch.eye(log.n_features, device=log.device)
    if log.n_features > (most := CONSTANTS.width // 2):
        axes = Projection.fit(own, most).axes * most**0.5
    waves = torch.randn(axes.shape[1] + 1, CONSTANTS.landmarks, generator=generator, device="cpu")
    waves[:-1] *= torch.linspace(0.5, 2, waves.shape[1], device="cpu") / axes.shape[1] ** 0.5
    waves[-1] *= math.tau
    return Sketch(scaling=scaling, limits=limits, axes=axes, waves=waves.to(log.device))


def _coding(log: Trajectories) -> Coding:
    taken = log.actions[log.acted]
    if log.has_amounts:
        spread, mean = torch.std_mean(taken.double(), 0, correction=0)
        return Coding(labels=None, moments=torch.stack([mean, spread.where(spread > 0, 1)]))
    return Coding(
        labels=taken.bincount().argsort(descending=True, stable=True)[:CODES], moments=None
    )


def _evidence(log: Trajectories, seed: int) -> tuple[Sketch, Evidence]:
    sketch = _sketch(log, seed)
    return sketch, Evidence(log, sketch, _coding(log), stream(seed, "evidence"))


def _bank(log: Trajectories, seed: int, labels: Labels) -> tuple[Memory, Evidence, Tensor]:
    """A memory of everything, and what it holds before each of the evidence's moves."""
    sketch, evidence = _evidence(log, seed)
    pay = torch.zeros(2, dtype=torch.float64, device=log.device)
    if log.rewards.ndim == 3 or log.n_agents == 1:
        paid = log.rewards.view(log.acted.shape)[log.acted].double()
        pay = torch.stack([paid.mean(), (1 / paid.std(correction=0)).nan_to_num(0, 0)])
    spans = [span for span in CONSTANTS.spans if span == 1 or span <= log.longest_episode]
    coding = _coding(log)
    if coding.moments is not None and labels.types:  # A lacking amount is only a stand-in.
        coding.moments[1, log.acted.new_tensor(labels.lacking(labels.actions)).any(0)] = math.inf
    again = [] if log.has_amounts else spans[1:]
    memory = Memory(
        sketch=sketch,
        coding=coding,
        pay=pay,
        decays=1 - 1 / sketch.axes.new_tensor(spans + again),
        resets=sketch.axes.new_tensor([0] * len(spans) + [1] * len(again)),
        axes=None,
        count=0,
    )
    bank = memory.through(log.observations, log.present, log.actions, log.rewards)
    return memory, evidence, memory(bank[evidence.rows])


def _memory(log: Trajectories, seed: int, labels: Labels) -> Memory:
    memory, evidence, bank = _bank(log, seed, labels)
    if matters := evidence.hinges_on(bank, evidence.effects):
        evidence.sharpen(stream(seed, "misfit", log.device))
        matters = evidence.hinges_on(bank, evidence.effects)
    # A history that only foretells would pose as a state that actions can move.
    axes, count = _at_least_one(evidence.axes(bank) if matters else bank[:0].T)
    axes = axes.unflatten(0, (len(memory.decays), -1)).transpose(0, 1).contiguous()
    return memory.but(axes=axes, count=count)


def _links(log: Trajectories, seed: int) -> Links:
    sketch, evidence = _evidence(log, seed)
    sketch = sketch.but(waves=sketch.waves[:, : CONSTANTS.block].contiguous())
    links, teams = (
        Links(sketch=sketch, axes=None, centres=None, count=0, spills=False),
        evidence.teams,
    )
    bank = links(log.observations[teams], log.present[teams], log.links_at(*teams))[evidence.acted]
    targets = evidence.outcomes, evidence.effects, evidence.spillovers()
    axes, count = _at_least_one(evidence.axes(bank, *targets))
    return links.but(
        axes=torch.cat(axes.chunk(2), 1),
        centres=bank.mean(0) @ axes,
        count=count,
        spills=evidence.spills(),
    )


def _at_least_one(axes: Tensor) -> tuple[Tensor, int]:
    return (axes if axes.shape[1] else axes.new_zeros(len(axes), 1)), axes.shape[1]


def _types(whole: Trajectories, log: Trajectories, seed: int) -> Types:
    """Flags if the types differ at all, and copies of the columns if those act differently."""
    assert whole.types is not None and log.types is not None  # noqa: PT018
    labels, (sketch, evidence) = log.labels, _evidence(log, seed)
    count, width, taken = len(labels.types or ()), log.n_features, _taken(whole)
    has = ~log.acted.new_tensor(labels.lacking(labels.owners or [""]))
    seen, states = taken.any(1), log.observations[evidence.rows]
    types = Types(
        seen=seen,
        has=has,
        usual=sketch.scaling.centre.clone(),
        allowed=taken.expand(-1, log.n_actions).contiguous(),
        copies=None,
        centres=None,
    )
    owners = log.types[evidence.rows[0], evidence.rows[2]]
    flags = one_hot(owners, count).float()
    linear = sketch.linear(states)[:, : max(1, MOST_COPIES // 4 // count)]
    # A team's reward hardly shows what one type's actions earn, so nothing speaks against flags.
    is_open = log.rewards.ndim == 2 or not has[seen].all() or not types.allowed[seen].all()
    are_unlike = is_open or evidence.axes(flags, evidence.plain, evidence.effects).numel()
    evidence.controls = torch.cat(
        [evidence.controls, products(flags, evidence.surprises), flags], 1
    )
    act_unlike = evidence.axes(products(flags, linear), evidence.plain, evidence.effects).numel()
    kept, centres = has.new_zeros(count, width + 1), states.new_zeros(count, width + 1).double()
    kept[:, -1] = seen & bool((are_unlike or act_unlike) and seen.sum() > 1)
    for at in owners.unique().tolist() if act_unlike else ():
        own, step = states[owners == at].double(), sketch.scaling.spread / 4
        kept[at, :-1] = has[at] & (own != own[0]).any(0)
        centres[at, :-1] = (own.median(0).values / step).round() * step
    kept[:, :-1] &= kept.sum() <= MOST_COPIES
    return (
        types.but(copies=kept.nonzero().T.contiguous(), centres=centres[kept])
        if kept.any()
        else types
    )


def _taken(log: Trajectories) -> Tensor:
    """`[types, actions]`: the labels that each type took. For amounts, whether it acted."""
    assert log.types is not None
    taken = log.acted.new_zeros(
        len(log.labels.types or ()), 1 if log.has_amounts else log.n_actions
    )
    for at in frame_blocks(log.actions):
        acted = log.acted[at]
        owners = log.types[at[0], None].expand_as(acted)[acted]
        taken[owners, 0 if log.has_amounts else log.actions[at][acted]] = True
    return taken
