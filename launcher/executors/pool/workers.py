"""A dispatcher's workers: forks of it, each of which carries out one attempt at a time.

A fork costs more than all the rest of a short attempt. So a young worker that has completed a run, and has nothing
left of it, says so over a socket and may be sent the next one, with the descriptors of its lease.
"""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Callable, NoReturn, Optional

from launcher.base import codec, process
from launcher.base.frozen import dataclass
from launcher.base.problems import complain
from launcher.base.process import Process
from launcher.executors.interface import Advance
from launcher.executors.pool.leases import Lease
from launcher.runs.folder import Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.sweep import SweepFolder
from launcher.worker.attempt import STOP_SIGNALS, run_attempt
from launcher.worker.command.prepare import Placement
from launcher.worker.processes import keeper
from launcher.worker.processes.signals import Signals

_COMPLETED_EXIT, _OTHER_EXIT = 0, 3
_COMPLETED, _HELD = b".", b"+"  # what a worker says: of its run, and of a checkpoint
_YOUNG_S = 10.0  # which also bounds the age of whatever a worker has cached
_MOST_FDS = 250  # that one message can carry


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    launch: Launch
    spec: RunSpec

    @property
    def sweep(self) -> SweepFolder:
        return SweepFolder(self.spec.results_dir, self.launch.sweep or "")


# Called in the worker. Returns the spec to execute, and the placement with what cannot be sent over a socket.
Equip = Callable[[Run, Placement], tuple[RunSpec, Placement]]


@dataclass(frozen=True)
class _Order:
    folder: RunFolder
    launch: Launch
    placement: Placement
    seats: int


@dataclass
class _Worker:
    process: Process
    run: Optional[Run]
    channel: Optional[socket.socket]  # closed to dismiss it

    def hang_up(self) -> None:
        if self.channel:
            self.channel.close()
            self.channel = None


class Workers:
    def __init__(self, signals: Signals, advance: Advance, equip: Optional[Equip] = None) -> None:
        self._signals, self._advance = signals, advance
        self._equip = equip or (lambda run, placed: (run.spec, placed))
        self._has_keepers = process.HAS_PROC and not equip  # in a scheduler's job, no job outlives its supervisors
        self._all: dict[int, _Worker] = {}  # by the pid of our child: the worker, or its keeper
        self.news: deque[Run] = deque()  # runs that have ended or had a checkpoint held, for their stages

    def __len__(self) -> int:
        return len(self._all)

    def are_busy(self) -> bool:
        return any(worker.run for worker in self._all.values())

    def running(self) -> list[tuple[Run, Process]]:
        return [(worker.run, worker.process) for worker in self._all.values() if worker.run]

    def channels(self) -> list[int]:
        return [worker.channel.fileno() for worker in self._all.values() if worker.channel]

    def start(self, run: Run, placement: Placement, lease: Lease) -> None:
        idle = next((worker for worker in self._all.values() if worker.channel and not worker.run), None)
        if idle and idle.channel and _is_plain(run.spec) and len(lease.fds) <= _MOST_FDS:
            idle.run = run
            try:
                _send(idle.channel, _Order(run.folder, run.launch, placement, len(lease.seats)), lease.fds)
            except OSError:
                idle.hang_up()  # it exits with no record, and the run is tried again
        else:
            self._fork(run, placement, lease)
        lease.close()

    def dismiss_idle(self) -> None:
        for worker in self._all.values():
            if not worker.run:
                worker.hang_up()

    def terminate(self) -> None:
        for worker in self._all.values():
            with contextlib.suppress(ProcessLookupError):
                if process.is_alive(worker.process, ""):
                    os.kill(worker.process.pid, signal.SIGTERM)

    def collect(self, readable: list[int]) -> list[tuple[Run, Process]]:
        """Take note of those that have spoken or exited. Returns the runs that may have ended without completing."""
        ended = []
        for worker in self._all.values():
            if worker.channel and worker.channel.fileno() in readable:
                with contextlib.suppress(OSError):
                    if said := worker.channel.recv(1):
                        self.news.extend(filter(None, [worker.run]))
                        worker.run = None if said == _COMPLETED else worker.run
                        continue
                worker.hang_up()
        while self._all:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid not in self._all:
                continue  # cluster.setup has left it to us
            worker = self._all.pop(pid)
            worker.hang_up()
            self.news.extend(filter(None, [worker.run]))
            if os.waitstatus_to_exitcode(status) != _COMPLETED_EXIT and worker.run:
                ended.append((worker.run, worker.process))
        return ended

    def _fork(self, run: Run, placement: Placement, lease: Lease) -> None:
        ours, theirs = socket.socketpair() if len(self._all) < _MOST_FDS else (None, None)  # select() has a limit too
        pid, worker_pid = keeper.fork() if self._has_keepers else (os.fork(), 0)
        if pid == 0:
            self._signals.close()
            for channel in filter(None, [ours, *(worker.channel for worker in self._all.values())]):
                channel.close()  # or no worker would notice the dispatcher's end
            _work(theirs, (run, placement, lease), self._advance, self._equip)
        if theirs:
            theirs.close()
        self._all[pid] = _Worker(process.identify(worker_pid or pid), run, ours)


def _is_plain(spec: RunSpec) -> bool:
    """Whether a used worker may take the run.

    Runtimes, git, pip and stores may start helpers that are meant to stay, which a used worker would adopt.
    """
    fetches = spec.source or spec.requirements or spec.storage.uri or spec.files.inputs or spec.files.init_from
    return not (spec.container or fetches)


def _work(
    channel: Optional[socket.socket], task: Optional[tuple[Run, Placement, Lease]], advance: Advance, equip: Equip
) -> NoReturn:
    code, dispatcher = _OTHER_EXIT, keeper.starter()
    try:
        os.setsid()
        _close_queue()
        signals, me, born = Signals(*STOP_SIGNALS), process.identify(os.getpid()), time.monotonic()
        while task:
            run, placement, lease = task
            lease.sign(me)
            spec, placement = equip(run, codec.altered(placement, announce=partial(_announce, channel)))
            attempt = run_attempt(run.folder, run.launch, spec, placement, signals)
            completed = attempt is not None and attempt.state == State.COMPLETED
            if attempt and not attempt.retry:  # before the device is free, in time to halt the sweep
                advance.sweep(run.sweep, attempt)
            if keeper.starter() != dispatcher:  # it would have started the run's children
                lease.release()
                advance.stages(run.spec.results_dir, run.launch)
                break
            lease.release()
            if not completed:
                break
            lease.close()
            untouched = signals.caught <= {signal.SIGCHLD} and threading.active_count() == 1
            if not (channel and untouched and _is_plain(run.spec) and time.monotonic() - born < _YOUNG_S):
                code = _COMPLETED_EXIT
                break
            task = _ask_for_more(channel)
            if signals.caught - {signal.SIGCHLD}:
                break  # it was not meant for the next run, which the dispatcher gives to a new worker
    except BaseException as error:
        complain(error)
    finally:
        os._exit(code)


def _announce(channel: Optional[socket.socket]) -> None:
    with contextlib.suppress(OSError):
        if channel:
            channel.send(_HELD)


def _close_queue() -> None:
    """Let go of the launcher's pipe. If the dispatcher died, the launcher would block on it for as long as we live."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)


def _send(channel: socket.socket, order: _Order, fds: tuple[int, ...]) -> None:
    line = f"{codec.dumps(order)}\n".encode()
    sent = socket.send_fds(channel, [line], fds) if fds else 0
    if sent < len(line):
        channel.sendall(line[sent:])


def _ask_for_more(channel: socket.socket) -> Optional[tuple[Run, Placement, Lease]]:
    try:
        channel.send(_COMPLETED)
        line, fds, _, _ = socket.recv_fds(channel, 1 << 16, _MOST_FDS)
        while not line.endswith(b"\n"):
            more = channel.recv(1 << 16)
            if not more:
                return None
            line += more
    except OSError:
        return None
    order = codec.decode(_Order, json.loads(line))
    if len(fds) != len(order.placement.locks):
        return None  # too many open files
    lease = Lease(seats=tuple(fds[: order.seats]), gates=tuple(fds[order.seats :]))
    return Run(order.folder, order.launch, order.launch.spec()), replace(order.placement, locks=lease.fds), lease
