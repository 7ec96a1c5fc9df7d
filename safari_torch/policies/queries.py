"""Checking what a policy is told of some populations."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from safari_torch.data.links import is_outside
from safari_torch.runtime.errors import PolicyError
from safari_torch.runtime.memory import by_blocks

if TYPE_CHECKING:
    from safari_torch.policies.policy import Policy

ADVICE = {
    "links": "this policy was fitted with links, so it needs links=, [..., agents, k]",
    "types": "this policy was fitted with types, so it needs types=, [..., agents]",
    "memory": "this policy remembers, so it acts through actor = policy.start() and actor.act",
}


class Seen(TypedDict, total=False):
    """What goes with observations `[..., agents, features]`."""

    present: Any  # [..., agents]
    legal: Any  # [..., agents, actions]
    links: Any  # [..., agents, k], the indices of other agents, padded with -1
    types: Any  # [..., agents], indices or names
    memory: Any  # An actor's


class Query(NamedTuple):
    """Checked, and as wide as the policy's senses make it."""

    states: Tensor  # [..., agents, ·], float64
    present: Tensor
    legal: Tensor


def read_query(policy: Policy, observations: Any, seen: Seen) -> Query:
    for name in seen.keys() - Seen.__optional_keys__:
        raise TypeError(f"a policy takes no {name}=")
    states = as_tensor(observations).to(policy.device, torch.float64)
    if states.ndim < 2 or states.shape[-1] != policy.n_features:
        raise PolicyError(
            f"observations has shape {list(states.shape)}, "
            f"but the policy needs [..., agents, {policy.n_features}]"
        )
    yes = states.new_ones((), dtype=torch.bool)
    present, legal = (
        yes.expand(shape) if (x := seen.get(name)) is None else shaped(name, x, shape, yes)
        for name, shape in (
            ("present", states.shape[:-1]),
            ("legal", (*states.shape[:-1], policy.n_actions)),
        )
    )
    more, senses, used = _for_senses(policy, seen, present), policy.senses, present[..., None]
    if senses is not None and senses.types is not None:
        used = used & senses.types.has[more["types"]]
    states = states.where(used, 0)
    refuse(~states.isfinite(), "observations at {} is not a finite number")
    if senses is not None and present.numel():

        def sense(*tables: Tensor) -> tuple[Tensor, Tensor]:
            return senses(*tables[:3], **dict(zip(more, tables[3:], strict=True)))

        tables = (
            x[None].flatten(0, present.ndim - 1) for x in (states, present, legal, *more.values())
        )
        found = by_blocks(sense, *tables, width=present.shape[-1])
        states, legal = (x.view(*present.shape, -1) for x in found)
    refuse(
        present & ~legal.any(-1),
        "legal at {} allows no action" + " of its type" * ("types" in more),
    )
    return Query(states, present, legal)


def _for_senses(policy: Policy, seen: Seen, present: Tensor) -> dict[str, Tensor]:
    given: dict[str, Any] = {name: seen.get(name) for name in ADVICE}
    for name, value in given.items():
        is_needed = getattr(policy.senses, name, None) is not None
        if is_needed and value is None:
            raise PolicyError(ADVICE[name])
        if value is not None and not is_needed:
            raise PolicyError(f"this policy was fitted without {name}, so it takes no {name}=")
    found, (*_, agents), whole = {}, present.shape, present.new_zeros((), dtype=torch.long)
    if given["links"] is not None:
        links = as_tensor(given["links"]).to(present.device)
        links = shaped("links", links, (*present.shape, *links.shape[-1:]), links)
        fault = f"links at {{}} is no agent; they run from 0 to {agents - 1}, and -1 pads a list"
        refuse(is_outside(links, -1, agents), fault, links)
        found["links"] = links.long() if links.numel() else whole.new_full((*present.shape, 1), -1)
    if given["types"] is not None:
        found["types"] = _types(policy, given["types"], present)
    if given["memory"] is not None:
        assert policy.senses and policy.senses.memory  # noqa: PT018
        shape = *present.shape, policy.senses.memory.size
        found["memory"] = shaped("memory", given["memory"], shape, whole.float())
        refuse(~found["memory"].isfinite(), "memory at {} is not a finite number")
    return found


def _types(policy: Policy, given: Any, present: Tensor) -> Tensor:
    assert policy.senses and policy.senses.types  # noqa: PT018
    names, seen = list(policy.labels.types or ()), policy.senses.types.seen
    known = ", ".join([x for x, flag in zip(names, seen, strict=True) if flag][:20])
    if not isinstance(given, Tensor) and np.asarray(given).dtype.kind in "UO":
        texts, codes = np.unique(np.asarray(given, str), return_inverse=True)
        for text in set(texts.tolist()) - set(names):
            raise PolicyError(f"the type {text!r} is not in the policy's log, which has {known}")
        given = np.array([*map(names.index, texts)])[codes]
    types = as_tensor(given).to(present.device)
    types = shaped("types", types, present.shape, types).where(present, 0)
    is_new = is_outside(types, 0, len(seen)) | ~seen[types.long().clamp(0, len(seen) - 1)]
    known = known.replace("{", "{{").replace("}", "}}")
    refuse(is_new & present, f"types at {{}} is not in the policy's log, which has {known}", types)
    return types.long()


def shaped(name: str, values: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`values`, broadcast to `shape`, with the type and device of `like`."""
    given = as_tensor(values).to(like)
    try:
        return given.expand(shape)
    except RuntimeError as error:
        raise PolicyError(
            f"{name} has shape {list(given.shape)}, but the observations need {list(shape)}"
        ) from error


def refuse(bad: Tensor, fault: str, values: Tensor | None = None) -> None:
    """Raise at the first `bad` place, which fills the gap in `fault`, with any of its `values`."""
    if bad.any():
        at = bad.nonzero()[0].tolist()
        raise PolicyError(fault.format(at if values is None else f"{at}, {values[*at].item():g},"))


def as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def like(observations: Any, answer: Tensor) -> Any:
    if isinstance(observations, Tensor):
        return answer.to(observations.device)
    return answer.cpu().numpy()
