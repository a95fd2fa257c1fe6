"""What is said when followed runs have ended."""

from collections import Counter
from typing import TextIO

from launcher.base.problems import did_you_mean
from launcher.cli.display import text
from launcher.control import query
from launcher.runs import states
from launcher.runs.pending import is_pending
from launcher.runs.states import State
from launcher.runs.status import RunStatus

_TAIL_LINES = 8
_LONGEST_TABLE = 30


def print_summary(runs: list[RunStatus], wall_s: float, out: TextIO) -> None:
    table = "\n".join(text.run_table(runs, out)) if len(runs) <= _LONGEST_TABLE else ""
    if table:
        print(f"\n{table}", file=out)
    troubled = [run for run in runs if run.state in (State.FAILED, State.INTERRUPTED, State.UNKNOWN) and run.started]
    previous = None
    for run, tail in zip(troubled, query.log_tails(troubled), strict=True):
        code = "" if run.exit_code is None else f", exit {run.exit_code}"
        heading = text.paint(f"{run.id} {text.state_of(run)}{code}", run.state, out)
        print(f"\n{heading}{': ' + run.detail if run.detail else ''}", file=out)
        lines = last_lines(tail)
        for line in ["(the same last lines)"] if lines and lines == previous else lines:
            print(f"  | {line}", file=out)
        previous = lines
        print(f"  log: {text.place(run, run.log or '')}", file=out)
    print(file=out)
    unfinished = (
        run for run in runs if run.state not in (State.COMPLETED, State.STOPPED) and run.cause != states.PAUSED
    )
    unexplained = (run for run in unfinished if not (is_pending(run.id) and (run.detail or "") in table))
    unstarted = Counter(run.detail for run in unexplained if run.detail and not run.started)
    for detail, number in unstarted.items():
        print(f"{text.count(number, 'run')} did not start: {detail}", file=out)
    times = [seconds for run in runs if (seconds := text.elapsed(run)) is not None]
    mean = f", mean run time {text.duration(sum(times) / len(times))}" if times else ""
    print(f"{text.count(len(runs), 'run')}: {text.tally(runs)}. Wall time {text.duration(wall_s)}{mean}.", file=out)
    if compared := [run for run in runs if run.is_compared]:
        _print_early_stopping(compared, out)
    if any(run.state in states.RESUMABLE for run in runs):
        print("The same command, or `launcher retry`, continues what did not complete.", file=out)


def _print_early_stopping(runs: list[RunStatus], out: TextIO) -> None:
    from launcher.analysis.usage import totals  # not at start-up

    if saving := any(run.state == State.STOPPED for run in runs) and totals.saving_text(totals.read(runs)):
        print(f"{saving} Without early_stop.steps, the same command continues the stopped runs.", file=out)
    done = [run for run in runs if run.state == State.COMPLETED]
    if done and not any(run.objective in run.metrics for run in runs):
        metric = done[0].objective
        hint = did_you_mean(metric or "", done[0].metrics)
        print(f"early_stop compared nothing: no run reported {metric}, the job.objective.metric.{hint}", file=out)


def last_lines(tail: str) -> list[str]:
    # A progress bar redraws its line; only its last state is worth showing.
    lines = (text.plain(line.rstrip("\r").rpartition("\r")[2]).rstrip() for line in tail.split("\n"))
    return [line[:300] for line in lines if line][-_TAIL_LINES:]
