"""What a launching command says it has done, or in a dry run would do."""

import argparse
from collections import Counter, defaultdict
from typing import TextIO

from launcher.base.problems import some
from launcher.cli.display import text
from launcher.cli.outcome import output, print_json
from launcher.control.launch import Launched
from launcher.control.preflight import Checked
from launcher.control.preflight.projection import Projection
from launcher.executors import registry
from launcher.executors.interface import Submission
from launcher.host.decision import LAUNCHING, Action, Decision
from launcher.runs.cost import money
from launcher.runs.states import LIVE, PAUSED, State
from launcher.runs.status import as_json

_ACTIONS = {
    Action.START: "to start", Action.CONTINUE: "to continue", Action.RERUN: "to start afresh",
    Action.SKIP: "skipped (completed)", Action.ADOPT: "adopted (complete on disk or in the store)",
    Action.LIVE: "left alone (already live)", Action.UNKNOWN: "left alone (state unknown)",
    Action.WAIT: "waiting for parents",
}  # fmt: skip


def _counts(decisions: list[Decision]) -> str:
    counts = Counter(map(_words, decisions))
    order = dict.fromkeys([*_ACTIONS.values(), *counts])
    return ", ".join(f"{counts[words]:,} {words}" for words in order if counts[words])


def _words(decision: Decision) -> str:
    run = decision.status
    if decision.action in (Action.SKIP, Action.LIVE) and run.state == State.STOPPED:
        return "skipped (stopped early)"
    if decision.action in (Action.SKIP, Action.LIVE) and run.cause == PAUSED:
        return "paused until they can be compared"
    if decision.action == Action.WAIT and run.state == State.CANCELLED:
        return "held up by parents that did not complete"
    return "to continue (no longer outranked)" if is_revived(decision) else _ACTIONS[decision.action]


def is_revived(decision: Decision) -> bool:
    """Whether it is a stopped run that the command's own comparison has let go on."""
    return decision.action == Action.SKIP and decision.status.state in LIVE


def announce(decisions: list[Decision], out: TextIO) -> None:
    runs = [decision.status for decision in decisions]
    folders = {text.place(run, run.dir if len(runs) == 1 else run.results_dir) for run in runs}
    print(f"{text.count(len(runs), 'run')} in {', '.join(sorted(folders))}: {_counts(decisions)}.", file=out)
    _print_notes(decisions, out)
    sent = [decision.status for decision in decisions if decision.action in LAUNCHING]
    jobs = Counter((run.executor, run.job_id.partition("_")[0]) for run in sent if run.job_id)
    for (executor, job), number in jobs.items():
        noun = registry.executor(executor).traits.job_noun
        print(f"Submitted {noun} {job}{f' ({number} runs)' if number > 1 else ''}.", file=out)
    if packed := [run for run in sent if run.is_packed]:
        from launcher.cli.display.allocations import print_submitted

        print_submitted(packed, out)
    for executor, held in Counter(run.executor for run in sent if run.awaited_sweep).items():
        print(registry.executor(executor).traits.held_back.format(runs=text.count(held, "run")), file=out)
    for detail, number in Counter(run.detail for run in sent if run.state == State.INTERRUPTED).items():
        print(f"{text.count(number, 'run')} {detail}. The same command sends what is missing.", file=out)
    out.flush()


def _print_notes(decisions: list[Decision], out: TextIO) -> None:
    """Print each note on the runs once, with the run that it concerns or their number."""
    concerned = defaultdict(list)
    for decision in decisions:
        unknown = [decision.status.detail] if decision.action == Action.UNKNOWN else []
        for note in (*decision.notes, *unknown):
            concerned[note].append(decision.status.id)
    for note, ids in concerned.items():
        print(f"note: {ids[0] if len(ids) == 1 else text.count(len(ids), 'run')}: {note}.", file=out)


def show_dry_run(launched: Launched, flags: argparse.Namespace) -> None:
    checked, decisions, out = launched.checked, launched.decisions, output(flags)
    if flags.json:
        print_json({**as_json(decision.status), "action": decision.action} for decision in decisions)
    else:
        for decision in decisions:
            run = decision.status
            out.write(f"{decision.action:<9}{run.id}\n{_stage_line(decision)}    {text.shell_line(run.command)}\n")
    for submission in _scripts(checked):
        print(f"\n{submission.text}", file=out)
        if submission.allocations:
            jobs, runs = text.count(submission.allocations, "allocation"), text.count(len(submission.members), "run")
            print(f"# {jobs} of this script would be submitted for {runs}.\n", file=out)
    for submission in _scripts(checked.drafts) if checked.drafts else ():
        print(f"\n{submission.text}", file=out)
    _print_notes(decisions, out)
    print(f"Dry run of {text.count(len(decisions), 'run')}: {_counts(decisions)}. Nothing was written.", file=out)
    _print_projection(checked.projection, out)


def _scripts(checked: Checked) -> list[Submission]:
    return [each for batch in checked.batches for each in batch.rendered.submissions if each.text]


def _stage_line(decision: Decision) -> str:
    run, origin = decision.status, decision.status.origin
    if not origin:
        return ""
    step = "" if origin.step is None else f" at step {origin.step}"
    about = run.detail if decision.action == Action.WAIT else f"from {some([one.id for one in origin.parents])}{step}"
    return f"    stage {origin.stage}: {about}\n"


def _print_projection(projection: Projection, out: TextIO) -> None:
    if projection.basis:
        cost, at_most = projection.cost, "" if projection.measured else "at most "
        price = "an unknown cost (no hardware.price_per_hour)" if cost is None else f"a cost of {money(cost)}"
        work = f"{projection.hours:,.2f} hours of runs in {text.count(projection.slices, 'time slice')}"
        rest = f" Not counted: {text.count(projection.unknown, 'run')} with neither." if projection.unknown else ""
        print(f"From {projection.basis}: {at_most}{work}, at {price}.{rest}", file=out)
    if projection.too_few_retries:
        runs = text.count(projection.too_few_retries, "run")
        print(f"note: {runs} would need more slices than job.retries.timeout allows.", file=out)
