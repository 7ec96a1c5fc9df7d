"""From the tree of format 1, which named parts by class, to today's."""

from typing import Any

from safari_torch.policies.format_1 import policies  # noqa: F401, for its tags

UNCHANGED = {
    "Dense": "dense",
    "ExactPolicy": "exact policy",
    "ExactStep": "exact step",
    "FiniteMeanEmbedding": "nystrom",
    "GramPosterior": "gram posterior",
    "Perceptron": "perceptron",
    "PessimisticHead": "head",
    "ReactivePolicy": "reactive policy",
    "Scaling": "scaling",
    "StepReadout": "readout",
}


def migrate(tree: dict[str, Any]) -> dict[str, Any]:
    """The same policy. Its horizon was always a deadline."""
    tree = _tagged(tree)
    return tree | {"fields": tree["fields"] | {"open_ended": {"value": False}}}


def _tagged(node: dict[str, Any]) -> dict[str, Any]:
    if "list" in node:
        return {"list": [_tagged(item) for item in node["list"]]}
    if "part" not in node:
        return node
    fields = {name: _tagged(field) for name, field in dict(node["fields"]).items()}
    return {"part": UNCHANGED.get(node["part"], f"1/{node['part']}"), "fields": fields}
