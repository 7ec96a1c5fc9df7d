"""`safari-act`: from a table of current states to a table of actions."""

import argparse
import sys
from pathlib import Path

from safari_torch.cli import words
from safari_torch.cli.runs import check_not_worse, open_policy
from safari_torch.runtime.numbers import counted
from safari_torch.runtime.runs import run_folder

SHIFTED = (
    "every agent is marked unfamiliar, so the population as a whole is unlike any in the log. "
    "A policy in use can bring that about; fit again on the newer rows"
)


@words.command
def main() -> None:
    parser = argparse.ArgumentParser(
        "safari-act", description="Recommend an action for each agent.", epilog=words.TABLE_HELP
    )
    words.add_policy_arguments(parser)
    words.add_budget_arguments(parser)
    parser.add_argument("states", type=Path, help="a table with a row for every agent")
    parser.add_argument("out", type=Path, help="a .csv, .tsv or .parquet file to write")
    parser.add_argument("--step", type=int, help="counted from 0; by default the step column")
    parser.add_argument("--links", metavar="EDGES", help="a table with the columns from and to")
    parser.add_argument("--seed", type=int, help="for ties, exploring, and a policy that splits")
    parser.add_argument(
        "--allocate", action="store_true", help="round each split across agents; do not sample"
    )
    parser.add_argument(
        "--number-agents", action="store_true", help="from 0, if STATES has no agent column"
    )
    parser.add_argument(
        "--allow-worse", action="store_true", help="even if judged worse than its log, or not yet"
    )
    parser.add_argument(
        "--explore",
        type=words.share,
        default=0.0,
        metavar="SHARE",
        help="of the decisions, such as 0.1",
    )
    parser.add_argument("--groups", type=Path, help="from safari-trial assign")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    arguments, settings = words.parse(parser)
    options = words.reader_options(settings)
    options |= {"links": arguments.links} if arguments.links else {}
    words.check_exists(arguments.run, arguments.states)
    inputs = arguments.states, run_folder(arguments.run), *words.named_files(options)
    inputs += (arguments.groups,) * bool(arguments.groups)
    words.check_free(arguments.out, arguments.overwrite, *inputs, products=words.TABLES)
    check_not_worse(arguments)

    from safari_torch.data.table.writing import write_table  # These load torch.
    from safari_torch.deployment.recommend import recommend

    table = recommend(
        open_policy(arguments),
        arguments.states,
        arguments.step,
        seed=arguments.seed,
        allocate=arguments.allocate,
        number_agents=arguments.number_agents,
        explore=arguments.explore,
        groups=arguments.groups,
        **options,
    )
    write_table(table, arguments.out)
    left = table["probability"].null_count
    print(
        f"wrote {len(table) - left} actions to {arguments.out}"
        + f", and left {counted(left, 'agent')} to today's rule" * bool(left)
    )
    unfamiliar = table["unfamiliar"].combine_chunks().true_count
    if 1 < unfamiliar == len(table) - left:
        print(SHIFTED, file=sys.stderr)
    elif unfamiliar:
        print(f"check {counted(unfamiliar, 'agent')} far from the log's states", file=sys.stderr)
