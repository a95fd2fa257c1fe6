"""`launcher retry`."""

from dataclasses import replace

from launcher.cli.arguments import Parser, add_launch_flags, runs_parser
from launcher.cli.display.launch_view import Interrupted, show
from launcher.cli.outcome import finish, latest, output
from launcher.control import query
from launcher.control.launch import Request, launch
from launcher.control.retry import retry_plan
from launcher.host.decision import Action, Decision
from launcher.runs import states
from launcher.runs.pending import is_pending


def make_parser() -> Parser:
    parser = runs_parser("retry")
    add_launch_flags(parser, rerun=False)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    selected, out = query.select(flags.runs, flags.results_dir, with_stages=True), output(flags)
    ended = [run for run in selected if run.state in states.RESUMABLE]
    if not ended:
        print("Nothing to retry: no run has failed, been interrupted or been cancelled.", file=out)
        if any(run.state == states.State.STOPPED for run in selected):
            print("To continue runs that were stopped early, repeat their command without early_stop.steps.", file=out)
        return finish(selected, flags)
    runs, waiting = [run for run in ended if not is_pending(run.id)], [run for run in ended if is_pending(run.id)]
    (launched,) = launch(Request(plan=retry_plan(runs, flags.results_dir), dry_run=flags.dry_run))
    if waiting:  # they follow from their parents' states, and so wait again
        if flags.dry_run:
            revived = [replace(run, detail="follows its parents again") for run in waiting]
        else:
            query.advance_pending(waiting, revive=True)
            revived = query.with_started(query.refresh(waiting), known=selected)
        decisions = [Decision(Action.WAIT if is_pending(run.id) else Action.START, run) for run in revived]
        launched.decisions.extend(decisions)
        launched.runs.extend(decision.status for decision in decisions)
    others = [run for run in selected if not (is_pending(run.id) and run.state in states.RESUMABLE)]
    try:
        retried = show(launched, flags)
    except Interrupted as stop:
        finish(latest([*others, *stop.runs]), flags)
        raise
    return 0 if flags.dry_run else finish(latest([*others, *retried]), flags)
