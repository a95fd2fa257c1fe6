"""What submitit runs in an allocation: a pool that takes jobs from the list, for as long as they can finish."""

import contextlib
import math
import os
import selectors
import signal
import tempfile
import time
from collections import deque
from dataclasses import dataclass, replace

from launcher.executors.pool.leases import Leases
from launcher.executors.pool.placement import Demand, Placer
from launcher.executors.slurm import commands
from launcher.executors.slurm.allocation import cpus_on_node, own_job_id, restart_count, show_job, stop_reason
from launcher.executors.slurm.site.facts import RUNNING, parse_fields
from launcher.executors.slurm.site.limits import parse_time
from launcher.gpu_pool.live_job import Ending, Job
from launcher.gpu_pool.slurm.job_list import JobList
from launcher.gpu_pool.slurm.settings import Settings
from launcher.gpu_pool.sweep import running_jobs
from launcher.hardware.gpus import find_gpus
from launcher.hardware.limits import oom_kills, usable_cpus
from launcher.runs.spec import Cluster, Resources

_POLL_S = 0.5
_SLOWER = 1.25  # than the slowest so far, is what a job is allowed for


@dataclass(frozen=True)
class _Started:
    number: int
    at: float
    is_first: bool  # it has the whole slice
    oom_kills: int | None


def serve(jobs: JobList, settings: Settings) -> None:
    # Lightning takes these to mean that srun has started its ranks.
    for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as leases:
        _Allocation(jobs, settings, Leases(leases)).run()


class _Allocation:
    def __init__(self, jobs: JobList, settings: Settings, leases: Leases) -> None:
        self._jobs, self._settings, self._id = jobs, settings, own_job_id()
        self._restarts = restart_count()
        self._caught: set[int] = set()
        for each in (signal.SIGTERM, signal.SIGURG):
            signal.signal(each, lambda number, _: self._caught.add(number))
        devices = tuple(gpu.id for gpu in find_gpus(os.environ)[1]) if settings.gpus_per_job else ()
        if len(devices) < settings.gpus_per_job:
            raise SystemExit(
                f"a job needs {settings.gpus_per_job} GPUs, but {os.uname().nodename} shows {len(devices)}"
            )
        cluster = Cluster("pool", devices, settings.jobs_per_gpu, settings.slots)
        self._demand = Demand(Resources(gpus=settings.gpus_per_job), cluster)
        self._placer = Placer(leases, cpus_on_node() or usable_cpus(), owns_gpus=True)
        fields = self._show()
        limit_s = parse_time(fields["TimeLimit"]) if fields else 60 * settings.parameters["timeout_min"]
        left_s = (limit_s or math.inf) - (parse_time(fields.get("RunTime", "")) or 0)
        self._deadline = time.monotonic() + left_s - settings.parameters["signal_delay_s"]
        self._listed: deque[int] = deque()  # the waiting jobs, as last seen
        self._longest_s = 0.0  # of the jobs that have ended in this slice
        self._reason: str | None = None

    def run(self) -> None:
        self._jobs.give_back(self._id)  # from a slice that Slurm cut short
        with running_jobs() as running:
            self._fill(running, is_first=True)
            while running.get_map() and not self._must_stop() and time.monotonic() < self._deadline:
                for key, _ in running.select(_POLL_S):
                    self._collect(running, key)
                self._fill(running, is_first=False)
            cut_off = [key.data for key in running.get_map().values()]
        timed_out, allowed = self._reason in (None, "timeout"), self._settings.max_num_timeout
        for job in cut_off:
            if timed_out and job.is_first and self._jobs.count(f"timeout-of-job-{job.number}") > allowed:
                why = "did not finish in a whole allocation. Raise hydra.launcher.timeout_min or .max_num_timeout"
                self._jobs.end(job.number, self._id, Ending(why=why))
        self._jobs.give_back(self._id)
        if not self._jobs.numbers("waiting"):
            return
        if timed_out and self._jobs.count(f"timeout-of-{self._id}") > allowed:
            raise SystemExit("it ran out of time. Raise hydra.launcher.timeout_min, .max_num_timeout or .allocations")
        self._requeue()

    def _fill(self, running: selectors.BaseSelector, *, is_first: bool) -> None:
        while not self._must_stop() and time.monotonic() + _SLOWER * self._longest_s < self._deadline:
            if not (placed := self._placer.place(self._demand)):
                return
            placement, lease = placed
            with contextlib.closing(lease):
                if not (taken := self._take()):
                    lease.release()
                    return
                number, request = taken
                print(f"starting #{number}", *(f"GPU {device}" for device in placement.devices), flush=True)
                errors = "out" if self._settings.parameters["stderr_to_stdout"] else "err"
                started = _Started(number, time.monotonic(), is_first, oom_kills())
                with self._jobs.log(number, "out").open("ab") as out, self._jobs.log(number, errors).open("ab") as err:
                    running.register(Job(request, placement, lease, out, err), selectors.EVENT_READ, started)

    def _take(self) -> tuple[int, bytes] | None:
        for _ in range(2):  # what was seen before, then a fresh listing
            while self._listed:
                number = self._listed.popleft()
                if request := self._jobs.take(number, self._id):
                    return number, request
            self._listed.extend(self._jobs.numbers("waiting"))
        return None

    def _collect(self, running: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
        assert isinstance(key.fileobj, Job)
        ending, started = key.fileobj.ending(), key.data
        # Slurm's TERM may reach a job before it reaches us, and a job that it stops may return as if it had finished.
        if self._must_stop(ask=not ending.reply):
            return
        running.unregister(key.fileobj)
        key.fileobj.close()
        if ending.code == b"-9" and oom_kills() != started.oom_kills:
            why = "was killed when its allocation ran out of memory. Raise hydra.launcher.mem_gb, or run fewer at once"
            ending = replace(ending, why=why)
        self._jobs.end(started.number, self._id, ending)
        self._longest_s = max(self._longest_s, time.monotonic() - started.at)

    def _must_stop(self, *, ask: bool = False) -> bool:
        """Whether Slurm is ending this slice. URG alone proves nothing: it may be the time limit's, a minute early."""
        if not self._reason and (ask or self._caught):
            self._caught.discard(signal.SIGURG)
            guess = "preempted" if signal.SIGTERM in self._caught else None
            self._reason = stop_reason(self._show(), self._restarts) or guess
        return bool(self._reason)

    def _requeue(self) -> None:
        fields = self._show()
        if not fields:
            raise SystemExit("Slurm did not answer, and a requeue could have revived a cancelled job")
        if fields.get("JobState") in RUNNING and int(fields.get("Restarts", 0)) == self._restarts:
            try:
                commands.run(["scontrol", "requeue", self._id])
            except commands.SlurmError as error:
                raise SystemExit(f"it could not be requeued: {error}") from None

    def _show(self) -> dict[str, str]:
        """This job's fields; empty if Slurm does not answer."""
        return parse_fields(show_job(self._id, tries=3, timeout_s=20))
