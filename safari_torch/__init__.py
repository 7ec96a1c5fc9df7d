"""Offline learning of one policy for a large population of similar agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from safari_torch.data.load import load_trajectories
    from safari_torch.data.trajectories import Trajectories
    from safari_torch.deployment.recommend import recommend
    from safari_torch.evaluation.estimate import cross_fit, estimate
    from safari_torch.evaluation.imitation.fitting import short_rule
    from safari_torch.evaluation.simulate import evaluate
    from safari_torch.learners.paper import PaperSafari
    from safari_torch.learners.safari.learner import Safari
    from safari_torch.policies.loading import load_policy
    from safari_torch.policies.policy import Policy
    from safari_torch.runtime.errors import SafariError

__all__ = [
    "PaperSafari",
    "Policy",
    "Safari",
    "SafariError",
    "Trajectories",
    "cross_fit",
    "estimate",
    "evaluate",
    "load_policy",
    "load_trajectories",
    "recommend",
    "short_rule",
]

_HOMES = {
    "PaperSafari": "learners.paper",
    "Policy": "policies.policy",
    "Safari": "learners.safari.learner",
    "SafariError": "runtime.errors",
    "Trajectories": "data.trajectories",
    "cross_fit": "evaluation.estimate",
    "estimate": "evaluation.estimate",
    "recommend": "deployment.recommend",
    "evaluate": "evaluation.simulate",
    "short_rule": "evaluation.imitation.fitting",
    "load_policy": "policies.loading",
    "load_trajectories": "data.load",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that the commands can print help and errors without torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
