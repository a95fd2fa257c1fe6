"""Read and cancel runs on the machine that holds their folders."""

import os
from dataclasses import replace
from typing import Optional

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.executors import registry
from launcher.host.advance import advance
from launcher.host.parallel_read import read_each
from launcher.runs import states
from launcher.runs.folder import SET_ASIDE, Attempt, Launch, RunFolder, find_ids, folders_above_runs
from launcher.runs.pending import is_pending, open_pending, pending_ids
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus, read_status
from launcher.runs.sweep import SweepFolder
from launcher.worker.log import read_tail

LOG_CHUNK = 4 << 20


@dataclass(frozen=True)
class Ref:
    """A run, and how far it had got when it was last seen."""

    results_dir: str
    id: str
    launch: int
    attempt: int

    @property
    def folder(self) -> RunFolder:
        return RunFolder(f"{self.results_dir}/{self.id}")


@dataclass(frozen=True)
class History:
    launches: list[Launch]
    attempts: list[Attempt]


def list_runs(results_dir: str, with_pending: bool = False) -> list[RunStatus]:
    # The pending children first: one that starts its run meanwhile is then listed twice, rather than not at all.
    pending = [_status(results_dir, one) for one in pending_ids(results_dir)] if with_pending else []
    ids = list(find_ids(results_dir))
    dirs = [f"{results_dir}/{run_id}" for run_id in ids]
    runs = read_each(dirs, lambda index: read_status(results_dir, ids[index], registry.presence))
    return runs + [run for run in pending if run.state != State.COMPLETED]


def list_previous(results_dir: str) -> list[RunStatus]:
    """The runs that --rerun has set aside. The id of each is its path, as in NAME/.previous/LABEL-HASH.1."""
    folders = filter(os.path.isdir, (f"{above}/{SET_ASIDE}/" for above in folders_above_runs(results_dir)))
    ids = [run_id for folder in folders for run_id in find_ids(results_dir, folder.removeprefix(f"{results_dir}/"))]
    return read_each([f"{results_dir}/{run_id}" for run_id in ids], lambda index: _status(results_dir, ids[index]))


def statuses(refs: list[Ref]) -> list[RunStatus]:
    return [_status(ref.results_dir, ref.id) for ref in refs]


def _status(results_dir: str, run_id: str) -> RunStatus:
    if is_pending(run_id):
        from launcher.host.stages.outlook import Graph, pending_status

        return pending_status(Graph(results_dir, results_dir), run_id)
    run = read_status(results_dir, run_id, registry.presence)
    if SET_ASIDE in run.dir.split("/"):
        run = replace(run, previous=True)
    is_gone = run.state == State.PENDING and not run.launch
    return replace(run, state=State.CANCELLED, detail="its folder is gone") if is_gone else run


def cancel(refs: list[Ref], at_once: bool) -> None:
    waiting = [run for run in statuses([ref for ref in refs if is_pending(ref.id)]) if run.state == State.PENDING]
    for pending in filter(None, (open_pending(run.results_dir, run.id) for run in waiting)):
        records.touch(pending.own("cancel"))
    runs = statuses([ref for ref in refs if not is_pending(ref.id)])
    # Pending runs first, or they would start on the devices that the others free.
    for run in sorted(runs, key=lambda run: run.state != State.PENDING):
        folder = RunFolder(run.dir)
        if run.state in states.MAYBE_LIVE and os.path.isdir(run.dir):
            folder.mark(run.launch, "cancel")
            if at_once:
                folder.mark(run.launch, "kill")
        else:
            kill_lost(run)
    # A running job is left to its worker: a scheduler's own grace may be shorter than the job's.
    ended = (State.PENDING, State.UNKNOWN, State.RUNNING) if at_once else (State.PENDING,)
    for name in {run.executor for run in runs if run.executor}:
        registry.executor(name).cancel([run for run in runs if run.executor == name and run.state in ended])
    if compared := [run for run in runs if run.is_compared and run.state == State.PENDING]:
        from launcher.host.contest import advance_contests

        for results_dir in {run.results_dir for run in compared}:  # others may be waiting for these
            advance_contests(results_dir, [run.id for run in compared if run.results_dir == results_dir])


def advance_sweep(results_dir: str, token: str) -> None:
    advance(SweepFolder(results_dir, token))


def kill_lost(run: RunStatus) -> None:
    """End the processes of an attempt whose worker died without anyone recording it."""
    from launcher.worker.processes.tree import kill_orphans, kill_survivors

    folder = RunFolder(run.dir)
    attempt = folder.attempt(run.attempt_count)
    unsettled = attempt and attempt.state == State.RUNNING
    if attempt and unsettled and not process.is_alive(attempt.worker, folder.of_attempt(attempt.number)):
        kill_survivors(attempt.worker)
    elif run.attempt_count and not attempt:
        kill_orphans(run.dir)


def history(ref: Ref) -> History:
    launches = filter(None, map(ref.folder.launch, range(1, ref.launch + 1)))
    return History(list(launches), ref.folder.attempts(ref.attempt))


def specs(refs: list[Ref]) -> list[Optional[RunSpec]]:
    launches = ((ref, ref.folder.launch(ref.launch)) for ref in refs)
    return [
        replace(launch.spec(), results_dir=ref.results_dir, run_name=ref.id) if launch else None
        for ref, launch in launches
    ]


def read_log(ref: Ref, attempt: int, offset: int) -> bytes:
    try:
        with open(ref.folder.of_attempt(attempt, "log"), "rb") as file:
            file.seek(offset)
            return file.read(LOG_CHUNK)
    except FileNotFoundError:
        return b""


def log_tails(refs: list[Ref]) -> list[str]:
    return [read_tail(ref.folder.of_attempt(ref.attempt, "log"), 8192) for ref in refs]
