"""Show the allocations that packed runs share."""

import contextlib
from dataclasses import replace
from typing import TextIO

from launcher.analysis import columns
from launcher.cli.display import text
from launcher.control import packs
from launcher.executors import registry
from launcher.runs.cost import money
from launcher.runs.status import RunStatus


def print_allocations(runs: list[RunStatus], out: TextIO) -> None:
    rows = [("ALLOCATION", "NODE", "RUNS", "FULL", "AVERAGE", "UP", "STATE")]
    for each in packs.allocations(runs):
        job, stay = each.job, each.stay
        figures = ("",) * 5
        if stay:
            shares = f"{stay.share_used:.0%}", f"{each.mean_share:.0%}"
            figures = (stay.host, str(stay.runs), *shares, text.duration(each.up_s))
        rows.append((job.id, *figures, "running" if job.is_running else job.why or ""))
    if len(rows) > 1:
        print("", *text.table(columns.without_empty(rows), out), sep="\n", file=out)


def idle_spending(runs: list[RunStatus]) -> str:
    """A sentence on what idle slots add to the runs' own GPU-hours and cost, if anything."""
    with contextlib.suppress(OSError):
        amounts = list(packs.idle(runs))
        gpu_hours, cost = sum(each.gpu_hours for each in amounts), sum(each.cost or 0.0 for each in amounts)
        if parts := [f"{gpu_hours:.2f} GPU-hours"] * bool(gpu_hours) + [f"a cost of {money(cost)}"] * bool(cost):
            return f" Idle slots add {' and '.join(parts)}."
    return ""


def print_submitted(runs: list[RunStatus], out: TextIO) -> None:
    """Name the jobs that these runs, which have just been listed, will share."""
    if job_ids := [each.job.id for each in packs.allocations(replace(run, packs=run.packs[-1:]) for run in runs)]:
        jobs = f"{registry.executor(runs[0].executor).traits.job_noun}{'s' * (len(job_ids) > 1)} {', '.join(job_ids)}"
        print(f"Submitted {jobs} ({text.count(len(runs), 'run')}, packed).", file=out)
