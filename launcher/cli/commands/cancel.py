"""`launcher cancel`."""

from launcher.cli.arguments import Parser, add_json, runs_parser
from launcher.cli.display import text
from launcher.cli.outcome import output, print_json
from launcher.control import query
from launcher.control.follow import wait_for
from launcher.runs import states
from launcher.runs.status import as_json


def make_parser() -> Parser:
    parser = runs_parser("cancel")
    parser.add_argument("--now", action="store_true", help="kill at once, with no time to save")
    parser.add_argument("--detach", action="store_true", help="return without waiting for the runs to stop")
    add_json(parser)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    runs, out = query.select(flags.runs, flags.results_dir, with_stages=True), output(flags)
    runs += query.cancel_with_started(runs, at_once=flags.now)
    live = query.refresh([run for run in runs if run.state in states.MAYBE_LIVE])
    stopping = sum(run.state in states.LIVE for run in live)
    if stopping and not flags.detach:
        if not flags.now:
            print(f"Waiting for {text.count(stopping, 'run')} to save and exit; --now kills.", file=out, flush=True)
        wait_for(live)
    print(f"{text.count(len(live), 'run')}: {text.tally(live)}." if live else "Nothing to cancel.", file=out)
    if flags.json:
        print_json(map(as_json, query.with_started(query.refresh(runs))))
    return 0
