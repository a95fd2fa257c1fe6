"""`launcher logs`."""

import sys
from dataclasses import replace

from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import Parser, runs_parser
from launcher.cli.display import text
from launcher.cli.display.views import LogStream
from launcher.control import query
from launcher.control.follow import follow
from launcher.runs.states import State


def make_parser() -> Parser:
    parser = runs_parser("logs", one=True)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")
    which.add_argument("--attempt", type=int, metavar="N", help="that attempt's log (default: the last)")
    which.add_argument("--all", action="store_true", help="every attempt's log, in order")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    run = query.select_one(flags.run, flags.results_dir)
    if run.state == State.UNKNOWN and not run.launch:
        raise OSError(run.detail)
    if flags.attempt is not None:
        if not 1 <= flags.attempt <= run.attempt_count:
            raise Refused(Problem("--attempt", f"{run.id} has had {text.count(run.attempt_count, 'attempt')}."))
        run = replace(run, attempt_count=flags.attempt)
    if not run.attempt_count:
        print(f"{run.id} is {run.state}, and has no log{' yet' if flags.follow else ''}.", file=sys.stderr)
    stream = LogStream(1 if flags.all else run.attempt_count, sys.stdout)
    stream.copy(run)
    if flags.follow:
        runs = [run]
        for _ in follow(runs):
            stream.copy(runs[0])
    return 0
