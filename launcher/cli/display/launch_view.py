"""Show a launch as it goes: what it found and did, and then its runs."""

import argparse
import contextlib
import sys
import time
from typing import TextIO

from launcher.base.process import counted_interrupts
from launcher.cli.display import text
from launcher.cli.display.announce import announce, is_revived, show_dry_run
from launcher.cli.display.summary import print_summary
from launcher.cli.display.views import view
from launcher.cli.outcome import output
from launcher.control import query
from launcher.control.follow import follow, hurry
from launcher.control.launch import Launched
from launcher.executors import registry
from launcher.host.decision import LAUNCHING, Action
from launcher.runs import states
from launcher.runs.pending import is_pending
from launcher.runs.status import RunStatus


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, once the runs have been stopped."""

    def __init__(self, runs: list[RunStatus]) -> None:
        self.runs = runs


def show(launched: Launched, flags: argparse.Namespace, *, stream: bool = False) -> list[RunStatus]:
    """Print the launch, and follow its runs if the flags or their executor call for that.

    Returns the runs, or none for a dry run.
    """
    runs, out, began = launched.runs, output(flags), time.monotonic()
    text.print_notes(launched.checked.notes, out)
    if flags.dry_run:
        show_dry_run(launched, flags)
        return []
    with counted_interrupts(hurry) as interrupts:
        interrupts += [0] * launched.interrupts
        ours = [
            index
            for index, decision in enumerate(launched.decisions)
            if decision.action in (*LAUNCHING, Action.WAIT) or is_revived(decision)
        ]
        announce(launched.decisions, out)
        live = [run for run in runs if run.state in states.LIVE and not run.elsewhere]
        traits = [registry.executor(name).traits for name in {run.executor or registry.DEFAULT for run in live}]
        detach = flags.detach or (all(each.is_scheduler for each in traits) and not flags.wait)
        if not live and any(is_pending(run.id) for run in runs):  # their parents have ruled them out
            print_summary(runs, 0.0, out)
        elif not live:
            unconfirmed = "No run is known to be queued. Look with `launcher status`; repeating the command is safe."
            print(unconfirmed if ours else "Nothing to start.", file=out)
        elif detach and not (launched.is_awaited or interrupts):
            print("Follow with `launcher status`, `launcher wait` or `launcher logs -f RUN`.", file=out)
        else:
            _follow(runs, ours, interrupts, out, stream or all(each.is_serial for each in traits))
            print_summary(runs, time.monotonic() - began, out)
            if launched.notice and not interrupts:  # a rented machine may be shut down as soon as we return
                text.print_notes((f"{fault}." for fault in launched.notice.settle()), out)
    if interrupts:
        raise Interrupted(runs)
    return runs


def _follow(runs: list[RunStatus], ours: list[int], interrupts: list[int], out: TextIO, stream: bool) -> None:
    handled, known = 0, len(runs)
    with view(runs, out, stream=stream) as update, contextlib.closing(follow(runs)) as looks:
        for changed in looks:
            update(changed)
            ours += range(known, len(runs))  # those that our stages have started
            known = len(runs)
            if len(interrupts) > handled:
                handled = len(interrupts)
                query.cancel([runs[index] for index in ours], at_once=handled > 1)
                if any(runs[index].state in states.LIVE for index in ours):
                    gently = "Stopping: runs get their grace to save. Ctrl-C again kills them at once."
                    print("\nKilling." if handled > 1 else f"\n{gently}", file=sys.stderr, flush=True)
            # Runs that another command started are not ours to stop.
            if handled > 2 or (handled and not any(runs[index].state in states.LIVE for index in ours)):
                break
