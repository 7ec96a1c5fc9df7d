"""All that a run says of its policy from the log alone."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safari_torch.data.trajectories import Trajectories
from safari_torch.evaluation.consulted import consult
from safari_torch.evaluation.estimate import Judgement
from safari_torch.evaluation.imitation.fitting import short_rule
from safari_torch.policies.policy import Policy
from safari_torch.reporting.comparison import changes, compare, imitation
from safari_torch.reporting.summary import log_metrics
from safari_torch.runtime.errors import SettingError
from safari_torch.runtime.files import RULE_SUBFOLDER, write_text
from safari_torch.trials.noise import survey
from safari_torch.trials.plan import plan_trial


def conclude(
    folder: Path, policy: Policy, log: Trajectories, judgement: Judgement | None
) -> dict[str, Any]:
    """Write the comparison, the short rule and a trial's noise, and return their metrics."""
    sample, noise = consult(policy, log), survey(log, policy, judgement)
    for name, contents in (("comparison", compare(sample, log)), ("noise", noise)):
        write_text(folder / f"{name}.json", json.dumps(contents))
    metrics = log_metrics(log, policy.horizon, judgement and judgement.estimate) | {
        "changes": changes(sample, log),
        "rule": None,
        "trial": None,
    }
    if judgement is None:
        return metrics
    with suppress(SettingError):  # There may be no gain to plan for.
        metrics["trial"] = asdict(plan_trial(noise, judgement.estimate.gain or 0))
    rule = short_rule(policy, log, sample)
    own = judgement.of(rule)
    rule.verdict = {"verdict": own.verdict, "reason": own.reason}
    rule.save(folder / RULE_SUBFOLDER, overwrite=True)
    return metrics | {
        "rule": imitation(rule, sample, consult(policy, log, rule)) | {"estimate": own.metrics()}
    }
