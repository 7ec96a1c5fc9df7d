"""`safari-act`: from a table of current states to a table of actions."""

import argparse
import sys
from pathlib import Path

from safari_torch.cli import words
from safari_torch.cli.runs import check_not_worse, open_policy
from safari_torch.runtime.runs import run_folder

TABLES = (".csv", ".tsv", ".parquet")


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
    parser.add_argument(
        "--seed", type=int, help="for ties, and for a policy that splits like agents"
    )
    parser.add_argument(
        "--allocate", action="store_true", help="round each split across agents; do not sample"
    )
    parser.add_argument(
        "--number-agents", action="store_true", help="from 0, if STATES has no agent column"
    )
    parser.add_argument(
        "--allow-worse", action="store_true", help="even if judged worse than its log, or not yet"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    arguments, settings = words.parse(parser)
    options = words.reader_options(settings)
    options |= {"links": arguments.links} if arguments.links else {}
    words.check_exists(arguments.run, arguments.states)
    inputs = arguments.states, run_folder(arguments.run), *words.named_files(options)
    words.check_free(arguments.out, arguments.overwrite, *inputs, products=TABLES)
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
        **options,
    )
    write_table(table, arguments.out)
    print(f"wrote {len(table)} actions to {arguments.out}")
    if unfamiliar := table["unfamiliar"].to_numpy().sum():
        print(f"{unfamiliar} agents are in states far from the log; check them", file=sys.stderr)
