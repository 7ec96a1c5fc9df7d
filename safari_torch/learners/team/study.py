"""The first look at a log, which the default learner and the baselines share."""

from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.kernels import Kernel

from safari_torch.data.trajectories import Trajectories
from safari_torch.embeddings.finite import FiniteMeanEmbedding
from safari_torch.embeddings.kernels import resolve_kernel, with_lengthscale
from safari_torch.embeddings.scaling import Scaling, sample_states
from safari_torch.learners.monitor import Monitor
from safari_torch.learners.policy import log_fields
from safari_torch.learners.settings import resolve_device, resolve_horizon
from safari_torch.learners.team.budget import affordable
from safari_torch.learners.team.experience import Experience
from safari_torch.learners.team.layout import lay_out
from safari_torch.learners.team.surroundings import Surroundings
from safari_torch.learners.team.survey import Findings, survey
from safari_torch.seeding import stream

SAMPLE = 1024
# The lengthscale is halved while the landmarks still miss at most this much of the variance.
LARGEST_MISS, MOST_HALVINGS = 0.05, 4


@dataclass(frozen=True)
class Study:
    log: Trajectories  # The part that is used, on the device
    scaling: Scaling
    of_log: dict[str, Any]  # `log_fields`
    kernel: Kernel
    experience: Experience
    findings: Findings
    generator: torch.Generator  # On the device, for whatever training follows.

    def policy_fields(self) -> dict[str, Any]:
        """What every policy that is built on this study holds."""
        return {
            **self.of_log,
            "scaling": self.scaling,
            "encoder": self.findings.surroundings.encoder,
        }


def study_log(
    log: Trajectories,
    monitor: Monitor,
    *,
    horizon: int | None,
    effort: float,
    seed: int,
    device: str | torch.device,
    kernel: str | Kernel = "rbf",
    lengthscale: float | None = None,
    landmarks: int = 32,
    standardize: bool = True,
    mean_field: bool = True,
) -> Study:
    """Scale the log, lay it out, and find out what matters in it."""
    horizon = resolve_horizon(log, horizon)
    whole, log = log, affordable(log, horizon, effort, seed, resolve_device(device))
    if log.actions.shape != whole.actions.shape:
        monitor.chose({"share_of_log": int(log.heads.sum()) / int(whole.heads.sum())})
    of_log = log_fields(whole, horizon, log.device)
    scaling = Scaling.fit(log, standardize)
    sample = scaling(sample_states(log, SAMPLE, stream(seed, "sample")))
    resolved = resolve_kernel(kernel, lengthscale, sample)
    if isinstance(kernel, str) and lengthscale is None and resolved.is_stationary:
        resolved = _sharpened(resolved, sample, landmarks)
    experience = lay_out(log, horizon, scaling, stream(seed, "held out"))
    surroundings = Surroundings.fit(experience, resolved, stream(seed, "crowd", log.device))
    generator = stream(seed, "training", log.device)
    findings = survey(experience, surroundings, mean_field, effort, generator, monitor)
    return Study(log, scaling, of_log, resolved, experience, findings, generator)


def _sharpened(kernel: Kernel, sample: torch.Tensor, landmarks: int) -> Kernel:
    """The finest lengthscale at which `landmarks` from half of the sample cover the other half."""
    chosen, checked = sample.chunk(2)
    for _ in range(MOST_HALVINGS):
        finer = with_lengthscale(kernel, float(kernel.lengthscale) / 2)
        missed = FiniteMeanEmbedding.fit(finer, chosen, landmarks // 2).residual(checked)
        if missed.mean() > LARGEST_MISS:
            break
        kernel = finer
    return kernel
