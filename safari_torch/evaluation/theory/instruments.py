"""All of the theory's figures for one policy."""

from typing import Any

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.kernels import UnitLinearKernel
from safari_torch.embeddings.scaling import sample_states
from safari_torch.envs import Linear, Simulator
from safari_torch.evaluation.theory import spectra
from safari_torch.evaluation.theory.lemmas import decompose
from safari_torch.policies.exact import ExactPlan
from safari_torch.policies.policy import Policy
from safari_torch.runtime.seeding import stream

AGENTS, CROWD, EIGENVALUES = (3, 10, 30, 100, 300, 1000), 1000, 300


def measure(
    policy: Policy, log: Trajectories, simulator: Simulator | None, seed: int
) -> dict[str, Any]:
    """The `theory` of `metrics.json`: whatever this policy and task allow."""
    found: dict[str, Any] = {}
    if isinstance(simulator, Linear):
        terms = decompose(policy, simulator, stream(seed, "lemmas", simulator.device))._asdict()
        found |= {
            "sandwich": terms.pop("sandwich"),
            **{f"lemma_1_{k}": v for k, v in terms.items()},
        }
    if isinstance(policy, ExactPlan):
        crowd = policy.scaling(sample_states(log, CROWD, stream(seed, "crowd")).to(policy.device))
        errors = spectra.embedding_errors(
            policy.kernel, crowd, AGENTS, stream(seed, "lemma 3", policy.device)
        )
        found |= {
            "effective_dimension": spectra.effective_dimension(policy),
            "spectrum": spectra.spectrum(policy.steps[0])[:EIGENVALUES].tolist(),
            "embedding_agents": AGENTS,
            "embedding_error": errors.quantile(0.95, dim=1).tolist(),
            "embedding_bound": [spectra.embedding_bound(count) for count in AGENTS],
        }
        if (
            isinstance(simulator, Linear)
            and not simulator.traits
            and type(policy.kernel) is UnitLinearKernel
        ):
            span = simulator.n_features**2 * simulator.n_actions
            found["coverage"] = spectra.coverage_constant(policy, span)
    return found
