"""`launcher logs`."""

import argparse
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.base.problems import Problem, Refused, some
from launcher.cli import stores
from launcher.cli.arguments import Parser
from launcher.cli.display import text
from launcher.cli.display.views import LogStream
from launcher.control import query
from launcher.control.follow import follow
from launcher.runs.pending import is_pending
from launcher.runs.states import State
from launcher.runs.status import RunStatus

if TYPE_CHECKING:
    from launcher.analysis.results.sources import Found


def make_parser() -> Parser:
    parser = stores.parser_for("logs", one=True)
    parser.add_argument("-f", "--follow", action="store_true", one_of="which", help="keep printing until the run ends")
    parser.add_argument(
        "--attempt", type=int, metavar="N", one_of="which", help="that attempt's log (default: the last)"
    )
    parser.add_argument("--all", action="store_true", one_of="which", help="every attempt's log, in order")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    if stored := stores.select_one(flags):
        stores.mention_code([stored])
        _print_stored(stored, flags)
        return 0
    run = query.select_one(flags.run, query.listed(flags.results_dir, with_pending=True))
    if is_pending(run.id):
        started = _started_by(run, flags.follow)
        if not started:
            return 0
        run = started
    if run.state == State.UNKNOWN and not run.launch:
        raise OSError(run.detail)
    run = _at_attempt(run, flags.attempt)
    if not run.attempt_count:
        print(f"{run.id} is {run.state}, and has no log{' yet' if flags.follow else ''}.", file=sys.stderr)
    stream = LogStream(1 if flags.all else run.attempt_count, sys.stdout)
    stream.copy(run)
    if flags.follow:
        runs = [run]
        for _ in follow(runs):
            stream.copy(runs[0])
    return 0


def _at_attempt(run: RunStatus, attempt: int | None) -> RunStatus:
    if attempt is None:
        return run
    if not 1 <= attempt <= run.attempt_count:
        raise Refused(Problem("--attempt", f"{run.id} has had {text.count(run.attempt_count, 'attempt')}."))
    return replace(run, attempt_count=attempt)


def _print_stored(one: "Found", flags: argparse.Namespace) -> None:
    from launcher.control.stored_history import follow_logs, log_key

    assert one.store
    if not one.record:
        raise OSError(f"{one.place}: {one.run.detail}")
    last, is_live = _at_attempt(one.run, flags.attempt).attempt_count, one.run.state == State.RUNNING
    if is_live and last == one.run.attempt_count:
        print(
            f"{one.run.id} is running. Its log reaches the store with each checkpoint, and at its end.", file=sys.stderr
        )
    if is_live and flags.follow:
        for data in follow_logs(one.store, one.prefix, last):
            _write(data)
        return
    for attempt in range(1 if flags.all else last, last + 1):
        if (log := one.store.read(log_key(one.prefix, attempt))) is None:
            print(f"The store has no log of attempt {attempt} of {one.run.id}.", file=sys.stderr)
        else:
            _write(log)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _started_by(child: RunStatus, waits: bool) -> RunStatus | None:
    """Say what a pending child waits for. With `waits`, return the next run that it starts."""
    earlier = f" It has started {some(child.started_runs)}." if child.started_runs else ""
    print(f"{_without_log(child)}{earlier}", file=sys.stderr)
    runs = [child]
    for _ in follow(runs) if waits else ():
        if new := [run_id for run_id in runs[0].started_runs if run_id not in child.started_runs]:
            print(f"It started {new[0]}.", file=sys.stderr)
            return query.refresh([replace(child, id=new[0])])[0]
    if runs and runs[0].state != child.state:
        print(_without_log(runs[0]), file=sys.stderr)
    return None


def _without_log(child: RunStatus) -> str:
    return text.plain(f"{child.id} has no log. It is {text.state_and_detail(child)}.")
