"""`launcher status`."""

import sys

from launcher.cli import stores
from launcher.cli.arguments import Parser, add_json
from launcher.cli.display import text
from launcher.cli.outcome import print_json
from launcher.runs.status import as_json


def make_parser() -> Parser:
    parser = stores.parser_for("status")
    add_json(parser)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    here, stored = stores.select(flags.runs, flags.results_dir, flags.endpoint_url)
    runs = [*here, *(one.run for one in stored)]
    if flags.json:
        print_json([*map(as_json, here), *map(stores.stored_json, stored)])
    elif runs:
        print("\n".join(text.run_table(runs, sys.stdout)))
        spending = text.spending(runs)
        if packed := [run for run in here if run.packs]:
            from launcher.cli.display.allocations import idle_spending, print_allocations

            print_allocations(packed, sys.stdout)
            spending += idle_spending(packed)
        print(f"\n{text.count(len(runs), 'run')}: {text.tally(runs)}.{spending}")
    else:
        print(text.no_runs(flags.results_dir))
    stores.mention_code(stored)
    return 0
