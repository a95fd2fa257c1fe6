"""The second half of every launching command: refuse, show or start, then follow."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from launcher.cli.announce import announce, show_dry_run, show_projection
from launcher.cli.outcome import output
from launcher.cli.summary import print_summary
from launcher.cli.views import view
from launcher.control import decision as actions
from launcher.control import launching, stored
from launcher.control.follow import follow, hurry
from launcher.control.preflight import Checked
from launcher.runs import states
from launcher.runs.problems import Refused
from launcher.runs.status import RunStatus


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the runs have been stopped."""

    def __init__(self, runs: list[RunStatus]) -> None:
        self.runs = runs


def execute(
    checked: Checked,
    flags: argparse.Namespace,
    *,
    total: int,
    halt_after: int | None = None,
    wait: bool = False,
    stream: bool = False,
) -> list[RunStatus]:
    if checked.problems:
        raise Refused(*checked.problems, total_runs=total)
    out = output(flags)
    for note in checked.notes:
        print(f"note: {note}", file=out)
    if flags.dry_run:
        show_dry_run([checked.decisions[index] for index in range(len(checked.runs))], checked.scripts, flags)
        show_projection(checked.projection, out)
        return []
    began = time.monotonic()
    with _counted_interrupts() as interrupts:
        decisions = launching.launch(checked, rerun=getattr(flags, "rerun", False), halt_after=halt_after)
        runs = [decision.status for decision in decisions]
        ours = [index for index, decision in enumerate(decisions) if decision.action in actions.LAUNCHING]
        announce(decisions, out)
        live = [run for run in runs if run.state in states.LIVE and not run.elsewhere]
        queued = all(spec.slurm for spec in checked.runs)
        if not live:
            unconfirmed = "No run is known to be queued. Look with `launcher status`; repeating the command is safe."
            print(unconfirmed if ours else "Nothing to start.", file=out)
        elif (flags.detach or (queued and not flags.wait)) and not (wait or interrupts):
            print("Follow with `launcher status`, `launcher wait` or `launcher logs -f RUN`.", file=out)
        else:
            _follow(runs, ours, interrupts, out, stream or all(run.executor == "local" for run in live))
            print_summary(runs, time.monotonic() - began, out)
    if interrupts:
        raise Interrupted(runs)
    return runs


def _follow(runs: list[RunStatus], ours: list[int], interrupts: list[int], out: TextIO, stream: bool) -> None:
    handled = 0
    with view(runs, out, stream=stream) as update:
        for changed in follow(runs):
            update(changed)
            if len(interrupts) > handled:
                handled = len(interrupts)
                stored.cancel([runs[index] for index in ours], at_once=handled > 1)
                if any(runs[index].state in states.LIVE for index in ours):
                    gently = "Stopping: runs get their grace to save. Ctrl-C again kills them at once."
                    print("\nKilling." if handled > 1 else f"\n{gently}", file=sys.stderr, flush=True)
            # Runs that another command started are not ours to stop.
            if handled > 2 or (handled and not any(runs[index].state in states.LIVE for index in ours)):
                break


@contextlib.contextmanager
def _counted_interrupts() -> Iterator[list[int]]:
    interrupts: list[int] = []

    def count(number: int, _: object) -> None:
        interrupts.append(number)
        hurry()

    before = signal.signal(signal.SIGINT, count)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
