"""The Slurm job that the worker finds itself in: why it is being stopped, and how it goes on."""

import contextlib
import math
import os
import signal
import sys
import time
from dataclasses import replace
from datetime import datetime
from typing import Optional

from launcher.base import records
from launcher.executors.slurm import commands, setup
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.site.facts import RUNNING, parse_fields
from launcher.executors.slurm.site.limits import parse_time
from launcher.executors.slurm.submission import SCRIPT, SENT, Array, Sent
from launcher.hardware.gpus import find_gpus
from launcher.runs.spec import TUNER, RunSpec
from launcher.runs.states import State
from launcher.worker.command.prepare import Placement
from launcher.worker.processes.watchdog import Errand

_SHORTEST_POLL_S, _LONGEST_POLL_S = 20.0, 300.0
_GUESS_AFTER_S = 1.0  # a signalled job is told to save by then, whether or not Slurm has said why
_PATIENCE_S = 5.0  # before the job starts, and after it has ended
_BACKSTOP_LEAD_S = 90  # the script's signal is due 10 s before the limit, and Slurm may send it a minute early
_TRIES = 3


class ThisJob:
    """The Slurm executor's Allocation."""

    def __init__(self, submission: str, array: Array, prepared: setup.Outcome) -> None:
        env = os.environ
        self._submission, self._array, self._prepared = submission, array, prepared
        self.job_id = own_job_id()
        sent = records.read(f"{submission}/{SENT}", Sent) if "SLURM_RESTART_COUNT" in env else None
        self.index = sent.index_of(self.job_id) if sent else int(env.get("SLURM_ARRAY_TASK_ID", 0))
        self._restarts = restart_count()
        self._reason: Optional[str] = None
        self._grace_end: Optional[str] = None
        self._errand = Errand(lambda: show_job(self.job_id, _TRIES))
        self._end, self.seconds_used = math.inf, 0
        self._poll_s = self._next_poll = math.inf
        self._signalled_at: dict[int, float] = {}

    def place(self, spec: RunSpec) -> Optional[tuple[RunSpec, Placement]]:
        assert spec.slurm
        if self._prepared.failure and self.stop_reason(set(), True):  # it was Slurm that ended the script
            return None
        self.watch_for_preemption(spec.slurm.silent_grace_s)
        placement = replace(on_this_node(spec), remarks=self._prepared.remarks, failure=self._prepared.failure)
        return setup.after_setup(spec), spreading(spec, placement)

    def seconds_left(self) -> Optional[int]:
        self._errand.send()
        fields = parse_fields(self._errand.answer(_PATIENCE_S) or "")
        limit, used = (parse_time(fields.get(name, "")) for name in ("TimeLimit", "RunTime"))
        self.seconds_used = used or 0
        if limit is None:
            return None
        self._end = time.monotonic() + limit - self.seconds_used
        return limit - self.seconds_used

    def watch_for_preemption(self, silent_grace_s: dict[str, int]) -> None:
        """Plan to ask Slurm at intervals, where a preemption would go unnoticed.

        At the start of a GraceTime Slurm signals only job steps, and the worker is none: it has to ask.
        """
        if grace_s := silent_grace_s.get(os.environ.get("SLURM_JOB_PARTITION", "")):
            self._poll_s = min(_LONGEST_POLL_S, max(_SHORTEST_POLL_S, grace_s / 4))
            self._next_poll = time.monotonic() + self._poll_s

    def stop_reason(self, caught: set[int], final: bool) -> Optional[str]:
        """Why Slurm wants the job to stop, if it does. Waits for Slurm only if `final`, when the job has ended.

        No signal tells by itself: TERM is preemption or scancel, and our own signal the time limit or preemption.
        """
        now = time.monotonic()
        fresh = (caught & {signal.SIGTERM, signal.SIGURG}) - self._signalled_at.keys()
        self._signalled_at.update(dict.fromkeys(fresh, now))
        if final or fresh or (now > self._next_poll and not self._reason and not self._errand.unanswered):
            self._errand.send()
            self._next_poll = now + self._poll_s
        fields = parse_fields(self._errand.answer(_PATIENCE_S if final else 0.0) or "")
        self._reason = self._reason_in(fields) or self._reason
        if fields.get("JobState") in RUNNING and fields.get("PreemptTime", "None") != "None":
            self._grace_end = fields.get("EndTime")
        if self._reason or not self._signalled_at:
            return self._reason
        first = min(self._signalled_at.values())
        if self._errand.unanswered and not final and now < first + _GUESS_AFTER_S:
            return None
        if signal.SIGTERM in caught or first < self._end - _BACKSTOP_LEAD_S < math.inf:
            return "preempted"
        return None if final else "timeout"

    def reason_now(self) -> Optional[str]:
        """Why Slurm wants the job to stop, asked by this very process. None also if Slurm is slow to answer."""
        return self._reason_in(self._show(timeout_s=_PATIENCE_S))

    def is_cancelled(self) -> bool:
        return self._reason_in(self._show()) == State.CANCELLED

    def keep_place(self, results_dir: str, command: str) -> None:
        from launcher.executors.slurm.stages import keep_place

        with contextlib.suppress(OSError):  # `status` says that the children were put off
            keep_place(results_dir, command, self.job_id)

    def requeue(self) -> None:
        fields = self._show(_TRIES)
        if not fields:
            raise SlurmError("Slurm does not answer, and a requeue could revive a cancelled job")
        if self._reason_in(fields) == State.CANCELLED or _was_requeued(fields, self._restarts):
            return
        try:
            commands.run(["scontrol", "requeue", self.job_id])
        except SlurmError:  # the site, or the user, forbids it
            if not _was_requeued(self._show(), self._restarts):
                index = [f"--array={self.index}"] if "array" in self._array.flags else []
                script = f"{self._submission}/{SCRIPT}"
                commands.run(
                    ["sbatch", f"--dependency=afterany:{self.job_id}", *index, script], flags=self._array.flags
                )

    def release(self, *, cancelled: bool) -> None:
        """Undo a requeue of Slurm's own that has nothing left to do, and let Slurm show a cancelled run as such."""
        if cancelled or (self._reason == "preempted" and _was_requeued(self._show(), self._restarts)):
            with contextlib.suppress(SlurmError):
                commands.run(["scancel", self.job_id])

    def _show(self, tries: int = 1, timeout_s: float = commands.TIMEOUT_S) -> dict[str, str]:
        return parse_fields(show_job(self.job_id, tries, timeout_s))

    def _reason_in(self, fields: dict[str, str]) -> Optional[str]:
        return stop_reason(fields, self._restarts, self._grace_end)


def show_job(job_id: str, tries: int, timeout_s: float = commands.TIMEOUT_S) -> str:
    """The line of a job's fields, as scontrol shows it; empty if Slurm does not answer."""
    for pause_s in range(tries):
        time.sleep(pause_s)
        with contextlib.suppress(SlurmError):
            return commands.run(["scontrol", "--oneliner", "show", "job", job_id], timeout_s=timeout_s)
    return ""


def own_job_id() -> str:
    """This job's id. Empty outside a job. On an array's last element, SLURM_JOB_ID alone would mean the whole array."""
    env = os.environ
    is_array = "SLURM_ARRAY_JOB_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if is_array else env.get("SLURM_JOB_ID", "")


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def cpus_on_node() -> Optional[int]:
    return int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or None


def on_this_node(spec: RunSpec) -> Placement:
    """The GPUs and CPUs that Slurm has given us here."""
    gpus = find_gpus(os.environ)[1] if spec.resources.gpus else ()
    devices, name = tuple(gpu.id for gpu in gpus), gpus[0].name if gpus else None
    return in_this_step(Placement(devices, name, threads=cpus_on_node()))


def in_this_step(placement: Placement) -> Placement:
    """With what a container needs to know of the job step."""
    cards = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return replace(placement, passed=("SLURM_", "SLURMD_"), node_cards=tuple(cards.split(",")) if cards else ())


def spreading(spec: RunSpec, placement: Placement) -> Placement:
    """With the master's address, and the command that starts a task on each node or for each rank, if need be."""
    env, need = os.environ, spec.resources
    per_node = max(1, need.gpus) if spec.program.distributed == "ranks" else 1
    master_addr = _first_node() if need.nodes > 1 else "127.0.0.1"
    placement = replace(in_this_step(placement), job_id=own_job_id(), master_addr=master_addr)
    own = spec.slurm.srun_args if spec.slurm else ()
    if (need.nodes * per_node == 1 and not own) or TUNER in spec.program.target:
        return placement
    # Slurm 22.05's srun does not inherit --cpus-per-task.
    cpus = [f"--cpus-per-task={env['SLURM_CPUS_PER_TASK']}"] if "SLURM_CPUS_PER_TASK" in env else []
    shape = [f"--nodes={need.nodes}", f"--ntasks={need.nodes * per_node}", f"--ntasks-per-node={per_node}", *cpus]
    options = ["--kill-on-bad-exit=1", "--wait=0", *own, "--export=ALL", "--input=all"]
    task = [sys.executable, sys.argv[0], "launcher.executors.slurm.task"]
    return replace(placement, spread=("srun", *shape, *options, *task))


def _first_node() -> str:
    """Rank 0's node. The batch step, and so this worker, may be on another."""
    with contextlib.suppress(SlurmError, KeyError, IndexError):
        return commands.run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).split()[0]
    return os.environ.get("SLURMD_NODENAME", os.uname().nodename)


def stop_reason(fields: dict[str, str], restarts: int, grace_end: Optional[str] = None) -> Optional[str]:
    """Why the job is being stopped, by its fields.

    `grace_end` is the EndTime that the job showed while it ran on in a preemption's GraceTime.
    """
    if not fields:
        return None
    if _was_requeued(fields, restarts):
        return "preempted"
    state = fields.get("JobState")
    if fields.get("Reason") == "TimeLimit" or state == "TIMEOUT":
        return "timeout"
    if state in ("PREEMPTED", "NODE_FAIL"):
        return "preempted" if state == "PREEMPTED" else "lost"
    if state == "COMPLETING" and _ended_by_preemption(fields, grace_end):
        return "preempted"
    if state not in (*RUNNING, "SUSPENDED", "CONFIGURING"):
        return State.CANCELLED
    return "preempted" if fields.get("PreemptTime", "None") != "None" else None


def _ended_by_preemption(fields: dict[str, str], grace_end: Optional[str]) -> bool:
    """Whether a completing job was preempted.

    COMPLETING hides why a job that Slurm did not requeue has ended. An scancel cuts the grace short.
    """
    try:
        preempted, ended = (datetime.fromisoformat(fields.get(name, "")) for name in ("PreemptTime", "EndTime"))
        return ended >= datetime.fromisoformat(grace_end) if grace_end else (ended - preempted).total_seconds() <= 1
    except (ValueError, TypeError):  # TypeError: only one of them has a time zone
        return False


def _was_requeued(fields: dict[str, str], restarts: int) -> bool:
    shown = fields.get("Restarts", "")
    return shown.isdecimal() and int(shown) > restarts
