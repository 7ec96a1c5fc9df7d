"""Opening the policy that a command was given. Only that imports torch."""

from argparse import Namespace
from typing import TYPE_CHECKING

from safari_torch.cli.words import read_pairs
from safari_torch.runtime.errors import PolicyError, import_named
from safari_torch.runtime.runs import stored_verdict

if TYPE_CHECKING:
    from safari_torch.policies.policy import Policy

REFUSED = {
    "worse": "was judged worse than its log.",
    "pending": "is not judged yet; repeat its safari-train command.",
}


def open_policy(arguments: Namespace, device: str = "cpu") -> Policy:
    from safari_torch.policies.loading import load_policy

    kernel = arguments.kernel and import_named("--kernel", arguments.kernel)
    policy = load_policy(arguments.run, kernel=kernel, device=device)
    caps, spend = (getattr(arguments, name, None) for name in ("budget", "spend"))
    if caps is None and spend is None:
        return policy
    return policy.within(caps and read_pairs("--budget", ",".join(caps)), spend=spend)


def check_not_worse(arguments: Namespace) -> None:
    """Refuse a policy that was judged worse than its log, or that may be, for all its run knows."""
    judged = stored_verdict(arguments.run)
    if judged and judged["verdict"] in REFUSED and not arguments.allow_worse:
        raise PolicyError(
            f"this policy {REFUSED[judged['verdict']]} {judged['reason']} "
            "Pass --allow-worse to use it anyway"
        )
