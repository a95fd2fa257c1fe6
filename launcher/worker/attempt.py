"""One attempt of one run, from claiming it to recording how it ended."""

import contextlib
import errno
import os
import signal
import time
import traceback
from dataclasses import replace
from typing import Optional

from launcher.base import process, records
from launcher.base.locks import folder_lock
from launcher.base.problems import complain
from launcher.base.secrets import declare_secret
from launcher.runs import cost, states
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.worker.attempt_record import AttemptRecord, Gone
from launcher.worker.command.batch_size import halvings_after
from launcher.worker.command.prepare import Placement
from launcher.worker.processes import keeper, tree
from launcher.worker.processes.signals import Signals
from launcher.worker.running_attempt import RunningAttempt

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGURG)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE)


def run_attempt(
    folder: RunFolder, launch: Launch, spec: RunSpec, placement: Placement, signals: Optional[Signals] = None
) -> Optional[Attempt]:
    """Claim and run an attempt; None if the run is no longer this launch's. Takes over signals and children."""
    signals = signals or Signals(*STOP_SIGNALS)
    declare_secret(spec.notify.webhook_env if spec.notify else None)
    with folder_lock(folder.own("")) as run_lock:
        listing = folder.look()
        if listing.completed or listing.launch != launch.number or listing.marked("cancel"):
            return None
        number = listing.attempt + 1
        try:
            os.mkdir(folder.attempt_dir(number))
        except FileExistsError:
            return None
        previous = folder.attempt(listing.attempt)
        if listing.attempt and (not previous or previous.state == State.RUNNING):  # nobody has seen it to its end
            tree.kill_orphans(folder.path)
        gpu_hours, money = cost.used(previous, folder.last_seen(previous)) if previous else (0.0, 0.0)
        claimed = Attempt(
            number, launch.number, process.identify(os.getpid()), time.time(), slurm_job_id=placement.job_id,
            devices=placement.devices, gpu_name=placement.gpu_name, metrics=previous.metrics if previous else {},
            gpus=spec.resources.gpus * spec.resources.nodes, hourly=cost.hourly(spec.resources),
            earlier_gpu_hours=gpu_hours, earlier_cost=money, halvings=halvings_after(spec, previous),
        )  # fmt: skip
        with contextlib.closing(AttemptRecord(folder, launch, claimed)) as record:
            try:
                with contextlib.closing(record.log):
                    running = RunningAttempt(folder, launch, spec, placement, record, signals)
                    ended = _execute(running, (*placement.locks, run_lock))
                record.check_folder()
            except Gone:
                tree.kill_survivors(claimed.worker)
                complain(OSError(f"the records of {folder.path} were removed, so its job was killed"))
                return None
            ended = conclude(folder, spec, record.timed(ended))
            if ended.state == State.COMPLETED:
                keeper.withdraw()
            return ended


def _execute(running: RunningAttempt, locks: tuple[int, ...]) -> Attempt:
    """Execute the attempt, and turn a fault of the worker's own into an ending."""
    try:
        return running.execute(locks)
    except Exception as error:
        is_disk = isinstance(error, OSError) and error.errno in _DISK_FAULTS
        running.log.remark(str(error) if is_disk else traceback.format_exc().rstrip())
        state, cause = (State.INTERRUPTED, "storage") if is_disk else (State.FAILED, "crash")
        return replace(running.record.current, state=state, cause=cause, detail=f"the worker: {error}")


def conclude(folder: RunFolder, spec: RunSpec, attempt: Attempt, *, keep_unknown: bool = False) -> Attempt:
    """Decide whether another attempt follows, and record the ending."""
    retry = attempt.is_excused
    if attempt.cause in spec.limits.retries and not retry:
        counted = (other for other in folder.attempts(attempt.number - 1) if not other.is_excused)
        earlier = [other.cause for other in counted if other.launch == attempt.launch]
        retry = states.may_retry(attempt.cause, earlier, spec.limits.retries)
        if not retry and attempt.cause and (attempt.state == State.INTERRUPTED or spec.limits.retries[attempt.cause]):
            advice = _out_of_retries(attempt.cause, spec.limits.retries[attempt.cause])
            attempt = replace(attempt, detail="; ".join(filter(None, [attempt.detail, advice])))
    attempt = replace(attempt, ended=attempt.ended or time.time(), retry=retry)
    try:
        records.write(folder.of_attempt(attempt.number), attempt, keep_unknown=keep_unknown, squeeze=True)
    finally:
        if attempt.state == State.COMPLETED:  # an empty file fits even on a full disk
            records.touch(folder.own("completed"))
    return attempt


def _out_of_retries(cause: str, allowed: int) -> str:
    more = f"the same command with job.retries.{cause}={max(2 * allowed, 3)}"
    return f"no retries are left ({allowed} allowed); `launcher retry` continues it, as does {more}"


def settle_lost(folder: RunFolder, spec: RunSpec, attempt: Attempt) -> Attempt:
    """Close the record of an attempt whose worker is gone, once nothing of it is running."""
    tree.kill_survivors(attempt.worker)
    last_seen = os.stat(folder.of_attempt(attempt.number)).st_mtime
    cancelled = folder.is_marked(attempt.launch, "cancel")
    state, cause = states.when_gone(State.CANCELLED if cancelled else attempt.warned)
    lost = replace(attempt, state=state, cause=cause, detail="its worker is gone", ended=last_seen)
    if folder.look().completed:
        lost = replace(attempt, state=State.COMPLETED, exit_code=0, ended=last_seen)
    return conclude(folder, spec, lost, keep_unknown=True)
