"""`safari-export`: write a policy as ONNX and as a torch.export program."""

import argparse
from pathlib import Path

from safari_torch.cli import words
from safari_torch.cli.runs import check_not_worse, open_policy

FILES = ("policy.onnx", "policy.pt2")


@words.command
def main() -> None:
    parser = argparse.ArgumentParser("safari-export", description=f"Write {' and '.join(FILES)}.")
    words.add_policy_arguments(parser)
    words.add_budget_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="by default the run folder")
    parser.add_argument(
        "--allow-worse", action="store_true", help="even if judged worse than its log, or not yet"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    arguments = parser.parse_args()
    words.check_exists(arguments.run)
    onnx, program = ((arguments.out or arguments.run) / name for name in FILES)
    for file in (onnx, program):
        words.check_free(file, arguments.overwrite)
    check_not_worse(arguments)

    from safari_torch.deployment.export import export  # These load torch.
    from safari_torch.deployment.graph import input_dtype
    from safari_torch.reporting.text import aligned

    policy = open_policy(arguments)
    export(policy, onnx, program)
    dtype, labels = str(input_dtype(policy)).removeprefix("torch."), policy.labels
    lines = [
        ("wrote", f"{onnx} and {program}"),
        ("observations", f"{dtype} [batch, agents, {policy.n_features}]"),
        ("features", ", ".join(labels.features)),
        ("actions" if labels.bounds is None else "amounts", ", ".join(labels.actions)),
    ]
    lines += [("types", ", ".join(labels.types))] if labels.types else []
    if policy.senses and policy.senses.memory:
        lines.append(("memory", f"float32 [batch, agents, {policy.senses.memory.size}]"))
    lines += [("budget", policy.budget.words)] if policy.budget else []
    print(aligned(lines))
