"""The batch step of an allocation: a pool that takes runs from its pack's list, for as long as that pays."""

import contextlib
import gc
import math
import os
import sys
import tempfile
import time
from dataclasses import replace

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.base.locks import turn
from launcher.base.problems import complain
from launcher.executors.interface import Advance
from launcher.executors.pool.endings import Endings
from launcher.executors.pool.leases import Leases
from launcher.executors.pool.placement import Demand, Placer
from launcher.executors.pool.workers import Run, Workers
from launcher.executors.slurm import setup
from launcher.executors.slurm.allocation import ThisJob, cpus_on_node, restart_count
from launcher.executors.slurm.pack import memory
from launcher.executors.slurm.pack.meter import Meter
from launcher.executors.slurm.pack.sizes import share_of
from launcher.executors.slurm.pack.stay import Stay
from launcher.executors.slurm.pack.submit import Packed, cancel_queued, jobs_of, own_pack
from launcher.executors.slurm.submission import TASKS, left_mark, results_dir_of
from launcher.hardware.gpus import find_gpus
from launcher.hardware.limits import oom_kills, usable_cpus, usable_memory
from launcher.runs.folder import RunFolder
from launcher.runs.packs import PackFolder, Slice, needs_gpus
from launcher.runs.states import State
from launcher.worker.attempt import STOP_SIGNALS, settle_lost
from launcher.worker.processes.signals import Signals

_POLL_S = 0.25
_LIST_S = 2.0  # how often a free slot looks for what others have listed


@dataclass(frozen=True)
class _Taken:
    entry: str
    run: Run
    since: float


class _Allocation:
    def __init__(self, folder: PackFolder, packed: Packed, prepared: setup.Outcome, advance: Advance, leases: str):
        self._folder, self._array, self._advance = folder, packed.array, advance
        self._job = ThisJob(folder.path, packed.array, prepared)
        self._id = self._job.job_id
        self._job.watch_for_preemption(packed.request.silent_grace_s)
        self._signals = Signals(*STOP_SIGNALS)
        self._devices = tuple(gpu.id for gpu in find_gpus(os.environ)[1]) if packed.pack.gpus else ()
        cpus = packed.pack.cpus or cpus_on_node() or usable_cpus()
        bytes_ = packed.pack.memory_bytes or usable_memory()
        self._pack = replace(packed.pack, gpus=len(self._devices), cpus=cpus, memory_bytes=bytes_)
        self._placer = Placer(Leases(leases), cpus, bytes_, owns_gpus=True)
        self._stay = Stay(self._job, self._pack, self._devices, prepared.remarks)
        self._workers = Workers(self._signals, advance, self._stay.equip)
        self._endings = Endings(advance, f"{folder.path}/{self._id}.log")
        price, began = packed.price_per_hour, time.time() - self._job.seconds_used
        first = Slice(self._id, os.uname().nodename, began, began, self._pack.gpus)
        name = f"{self._id}.{restart_count()}"
        self._meter = Meter(folder, name, replace(first, hourly=price and price * max(1, first.gpus)))
        self._taken: dict[str, _Taken] = {}  # by the run's folder
        self._list_at = 0.0
        self._too_long: set[str] = set()  # entries that wait for the next slice
        self._too_large: set[str] = set()
        self._has_tidied = False

    def run(self) -> int:
        for entry in self._folder.entries(self._id):  # from a stay that Slurm cut short
            self._folder.give_back(entry, self._id)
        readable: list[int] = []
        while True:
            if reason := self._job.stop_reason(self._signals.caught, False):
                self._stay.stop(reason)
            self._reap(readable)
            if not self._stay.stop_reason:
                self._fill()
            used = sum(share_of(taken.run.spec, self._pack) for taken in self._taken.values())
            self._meter.note(len(self._taken), used)
            if not self._taken and self._is_done():
                break
            if not (readable or self._signals.woke):
                self._workers.dismiss_idle()
            readable = self._signals.wait(_POLL_S if self._taken else 0, self._workers.channels())
            with contextlib.suppress(OSError):
                memory.relieve(self._workers.running(), self._pack)
        self._workers.dismiss_idle()
        self._meter.note(0, 0.0, has_ended=True)
        return self._leave()

    def _reap(self, readable: list[int]) -> None:
        """Strike off or give back the runs whose attempts have ended, and advance their stages."""
        going_on = {run.folder.path for run in self._endings.settle(self._workers.collect(readable))}
        for path in self._taken.keys() - {run.folder.path for run, _ in self._workers.running()}:
            taken = self._taken.pop(path)
            with contextlib.suppress(OSError):
                (self._folder.give_back if path in going_on else self._folder.strike)(taken.entry, self._id)
                is_completed = taken.run.folder.look().completed
                self._stay.note_ending(taken.run, time.monotonic() - taken.since, completed=is_completed)
        while self._workers.news:
            run, self._list_at = self._workers.news.popleft(), 0.0
            if self._stay.stop_reason != State.CANCELLED:  # whoever empties the queue wants it empty
                self._advance.stages(run.spec.results_dir, run.launch)

    def _fill(self) -> None:
        """Start the first runs of the list that fit. Those without GPUs wait apart, as on the pool."""
        if time.monotonic() <= self._list_at:
            return
        listed, self._list_at = self._folder.entries(), time.monotonic() + _LIST_S
        full: set[bool] = set()  # by `needs_gpus`
        for entry in listed:
            if needs_gpus(entry) not in full and entry not in self._too_long and entry not in self._too_large:
                try:
                    if not self._offer(entry):
                        full.add(needs_gpus(entry))
                except OSError as error:
                    complain(error)
                    self._too_long.add(entry)
        if listed:
            self._has_tidied = False
        elif not self._has_tidied:
            self._tidy()

    def _offer(self, entry: str) -> bool:
        """Start the entry's run, or pass it over. Returns False if it has to wait for room."""
        launch = self._folder.launch_of(entry)
        if not launch:
            self._folder.strike(entry)
            return True
        run = Run(RunFolder(f"{self._folder.results_dir}/{launch.id}"), launch, launch.spec())
        if not self._stay.has_time_for(run):
            self._too_long.add(entry)
            return True
        cluster = replace(run.spec.cluster, executor="pool", devices=self._devices)
        placed = self._placer.place(Demand(run.spec.resources, cluster)) if self._has_room_for(run) else None
        self._placer.leases.stop_waiting()
        if not placed and not self._taken:
            self._too_large.add(entry)
            print(f"launcher: {launch.id} does not fit {self._pack.gpus} GPUs and {self._pack.cpus} CPUs", flush=True)
        if not placed:
            return not self._taken
        with contextlib.ExitStack() as unused:
            unused.callback(placed[1].close)
            if self._folder.take(entry, self._id) and self._may_start(run, entry):
                unused.pop_all()
                self._taken[run.folder.path] = _Taken(entry, run, time.monotonic())
                self._meter.budget = self._meter.budget or launch.budget
                self._workers.start(run, *placed)
        return True

    def _has_room_for(self, run: Run) -> bool:
        """Whether the CPUs and the memory that the runs have asked for would still be there."""
        needs = [run.spec.resources, *(taken.run.spec.resources for taken in self._taken.values())]
        cpus, bytes_ = sum(need.cpus or 0 for need in needs), sum(need.memory_bytes or 0 for need in needs)
        return cpus <= (self._pack.cpus or math.inf) and bytes_ <= (self._pack.memory_bytes or math.inf)

    def _may_start(self, run: Run, entry: str) -> bool:
        """Close an attempt that died with its allocation. Returns whether the run has another."""
        last = run.folder.last_attempt()
        if last and last.state == State.RUNNING:
            last = settle_lost(run.folder, run.spec, last)
            if last.has_ended_launch(run.launch.number):
                self._folder.strike(entry, self._id)
                self._advance.sweep(run.sweep, last)
                self._workers.news.append(run)
                return False
        return True

    def _tidy(self) -> None:
        """With nothing listed: list again what dead siblings held, or else cancel those that are still queued."""
        self._has_tidied = True
        holders = [job_id for job_id in self._folder.holders() if job_id != self._id]
        with contextlib.suppress(OSError):
            on_nodes = {job.id for job in jobs_of(self._array) if job.is_on_a_node} if holders else set()
            for holder in set(holders) - on_nodes:
                for entry in self._folder.entries(holder):
                    self._folder.give_back(entry, holder)
                    self._list_at = 0.0
        if self._pack.allocations > 1:
            cancel_queued(self._folder, self._array)

    def _is_done(self) -> bool:
        """Whether nothing is left for this stay. If nothing is left at all, the job is marked as having left."""
        if self._stay.stop_reason:
            return True
        if self._workers.news:
            return False
        self._tidy()
        with contextlib.suppress(TimeoutError), turn(f"{self._folder.path}/sending"):
            listed = set(self._folder.entries()) - self._too_large
            if not listed:
                records.touch(left_mark(self._folder.path, self._id))
            if listed <= self._too_long:
                return True
        self._list_at = 0.0
        return False

    def _leave(self) -> int:
        """Go on in a new slice if work remains."""
        is_cancelled = self._stay.stop_reason == State.CANCELLED
        has_left = os.path.exists(left_mark(self._folder.path, self._id))
        if is_cancelled or has_left or not any(map(self._folder.launch_of, self._folder.entries())):
            records.touch(left_mark(self._folder.path, self._id))
            self._job.release(cancelled=False)
        else:
            print("launcher: work remains, so this allocation goes on in a new slice", flush=True)
            self._job.requeue()
        return int(bool(self._too_large))


def main(advance: Advance) -> int:
    path = sys.argv[1]
    folder, prepared = PackFolder(results_dir_of(path), os.path.basename(path)), setup.outcome(path)
    packed = records.read(f"{path}/{TASKS}", Packed)
    if not packed or prepared.failure:  # it takes no run, so a bad node fails none that a sibling can do
        sys.exit(f"launcher: {prepared.failure or f'cannot read {path}/{TASKS}'}")
    own_pack.append(packed)
    oom_kills()  # finds the cgroup once, for all workers
    gc.freeze()  # so that collections in a worker do not copy our pages
    try:
        with tempfile.TemporaryDirectory() as leases:
            return _Allocation(folder, packed, prepared, advance, leases).run()
    except OSError as error:
        complain(error)
        return 1
