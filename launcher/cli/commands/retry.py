"""`launcher retry`."""

from launcher.cli.arguments import Parser, add_launch_flags, runs_parser
from launcher.cli.display.launch_view import Interrupted, show
from launcher.cli.outcome import finish, latest, output
from launcher.control import query
from launcher.control.launch import Request, launch
from launcher.control.retry import retry_plan
from launcher.runs import states


def make_parser() -> Parser:
    parser = runs_parser("retry")
    add_launch_flags(parser, rerun=False)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    selected = query.select(flags.runs, flags.results_dir)
    runs = [run for run in selected if run.state in states.RESUMABLE]
    if runs:
        (launched,) = launch(Request(plan=retry_plan(runs), dry_run=flags.dry_run))
        try:
            retried = show(launched, flags)
        except Interrupted as stop:
            finish(latest([*selected, *stop.runs]), flags)
            raise
        return 0 if flags.dry_run else finish(latest([*selected, *retried]), flags)
    print("Nothing to retry: no run has failed, been interrupted or been cancelled.", file=output(flags))
    flags.dry_run = False
    return finish(selected, flags)
