"""The detached process that carries out one launch on this machine, giving each attempt to a worker.

It reads the path of its log from stdin, then its queue until that closes, which it also does if the launcher is killed.
"""

import contextlib
import gc
import json
import os
import resource  # noqa: F401  (os.wait4 would import it in each worker)
import signal
import sys
import time
from collections import deque
from typing import Optional

from launcher.base import process
from launcher.executors.interface import Advance
from launcher.executors.pool.endings import Endings
from launcher.executors.pool.placement import Placer
from launcher.executors.pool.queue import Queue, needs_only_cpus, own_queue
from launcher.executors.pool.workers import Run, Workers
from launcher.hardware.limits import oom_kills
from launcher.runs.folder import Owner, RunFolder
from launcher.runs.states import State
from launcher.worker import usage_meter  # noqa: F401  (once here, and not in each worker)
from launcher.worker.attempt import settle_lost
from launcher.worker.processes.signals import Signals

_POLL_S, _SLOWEST_POLL_S = 0.25, 2.0  # for what others free; our own workers wake us


class _Lane:
    """Runs that start in their order, because they wait for the same thing."""

    def __init__(self) -> None:
        self.queue: deque[tuple[str, int]] = deque()
        self.placer = Placer()
        self.head: Optional[Run] = None
        self.head_since = time.monotonic()
        self._waiting_for: Optional[str] = None
        os.register_at_fork(after_in_child=self.placer.leases.disown_ticket)

    def put_first(self, path: str, launch: int) -> None:
        if self.head:
            self.queue.appendleft((self.head.folder.path, self.head.launch.number))
            self.leave_head()
        self.queue.appendleft((path, launch))

    def leave_head(self) -> None:
        self.say_waiting(None)
        self.placer.leases.stop_waiting()
        self.head = None

    def say_waiting(self, why: Optional[str]) -> None:
        assert self.head
        if why != self._waiting_for:
            self._waiting_for = why
            with contextlib.suppress(OSError):
                self.head.folder.mark(self.head.launch.number, "waiting", why or "")


class _Inbox:
    """Reads the launcher's pipe into the lanes.

    The launcher names each run before it claims it, so a run is ours to look at once the next has been named.
    """

    def __init__(self, lanes: dict[bool, _Lane]) -> None:
        self._lanes, self._held = lanes, b""
        self.fds = [sys.stdin.fileno()]

    def read(self) -> None:
        data = os.read(self.fds[0], 1 << 16)
        lines = (self._held + data).split(b"\n")
        kept = 2 if data else 1
        self._held = b"\n".join(lines[-kept:])
        for path, number, lane in map(json.loads, lines[:-kept]):
            self._lanes[lane].queue.append((path, number))
        if not data:
            self.fds = []


class _Dispatcher:
    def __init__(self, heartbeat: str, advance: Advance) -> None:
        self._heartbeat, self._advance = heartbeat, advance
        self._lanes = {False: _Lane(), True: _Lane()}  # by `needs_only_cpus`
        self._inbox = _Inbox(self._lanes)
        self._me = process.identify(os.getpid())
        self._signals = Signals(signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        self._beat_at = time.monotonic()
        self._workers = Workers(self._signals, advance)
        self._endings = Endings(advance, heartbeat)
        self._children: list[tuple[str, int, bool]] = []
        own_queue.append(Queue(Owner(self._me, heartbeat), lambda *entry: self._children.append(entry)))

    def run(self) -> None:
        while self._workers or self._blocked() or self._inbox.fds:
            readable = self._wait()
            for run in self._endings.settle(self._workers.collect(readable)):
                self._lanes[needs_only_cpus(run.spec)].put_first(run.folder.path, run.launch.number)
            if self._signals.caught & {signal.SIGTERM, signal.SIGINT}:
                self._workers.terminate()
                break
            self._advance_stages()
            for lane in self._lanes.values():
                self._start_what_fits(lane)
            # Not sooner: a device is free a moment before its worker is, and a spare one then saves a fork.
            if not (self._blocked() or self._inbox.fds) or not (readable or self._signals.woke):
                self._workers.dismiss_idle()
        for lane in self._lanes.values():
            lane.placer.leases.stop_waiting()

    def _advance_stages(self) -> None:
        """Queue the children that are due, ahead of what else waits."""
        # Not while the command is claiming runs: it holds the results folder's lock, and needs us to read its pipe.
        while self._workers.news and not self._inbox.fds:
            run = self._workers.news.popleft()
            self._advance.stages(run.spec.results_dir, run.launch)
        while self._children:
            path, launch, lane = self._children.pop()
            self._lanes[lane].put_first(path, launch)

    def _blocked(self) -> list[_Lane]:
        return [lane for lane in self._lanes.values() if lane.head]

    def _wait(self) -> list[int]:
        """Wait until there may be something to start. Returns the workers' channels that can be read."""
        now = time.monotonic()
        if now - self._beat_at > process.HEARTBEAT_S:
            self._beat_at = now
            with contextlib.suppress(OSError):
                os.utime(self._heartbeat)
        polls = (min(_SLOWEST_POLL_S, max(_POLL_S, (now - lane.head_since) / 10)) for lane in self._blocked())
        until = now + min(polls, default=process.HEARTBEAT_S)
        while True:
            readable = self._signals.wait(until - time.monotonic(), [*self._inbox.fds, *self._workers.channels()])
            if not (self._inbox.fds and self._inbox.fds[0] in readable):
                return readable
            self._inbox.read()
            has_new_head = any(lane.queue and not lane.head for lane in self._lanes.values())
            if (
                len(readable) > 1
                or not self._inbox.fds
                or has_new_head
                or not self._blocked()
                or self._signals.woke
                or time.monotonic() > until
            ):
                return readable

    def _start_what_fits(self, lane: _Lane) -> None:
        while lane.head or lane.queue:
            has_waited = bool(lane.head)
            if not has_waited:
                lane.head, lane.head_since = self._load(*lane.queue.popleft()), time.monotonic()
            run = lane.head
            if run is None:
                continue
            if run.folder.is_marked(run.launch.number, "cancel") or (has_waited and _is_gone(run)):
                lane.leave_head()
                continue
            if self._workers.are_busy() and run.spec.cluster.executor == "local":
                return
            placed = lane.placer.place(run.spec)
            if placed is None:
                lane.say_waiting(lane.placer.waiting_for())
                return
            placement, lease = placed
            if run.folder.is_marked(run.launch.number, "cancel"):  # by the run that has just freed the device
                lease.close()
                continue
            lane.leave_head()
            self._workers.start(run, placement, lease)

    def _load(self, path: str, number: int) -> Optional[Run]:
        folder = RunFolder(path)
        launch = folder.launch(number)
        if not (launch and launch.owner and launch.owner.process == self._me):
            return None  # another launcher won it
        run = Run(folder, launch, launch.spec())
        last = folder.last_attempt() if number > 1 else None
        if last and last.state == State.RUNNING and not process.is_alive(last.worker, folder.of_attempt(last.number)):
            with contextlib.suppress(OSError):
                settle_lost(folder, run.spec, last)
        return run


def _is_gone(run: Run) -> bool:
    """Whether it was deleted, or set aside by --rerun, whose new folder has a launch of the same number."""
    try:
        launch = run.folder.launch(run.launch.number)
    except OSError:
        return False  # could not look; its worker will say why
    return not launch or launch.owner != run.launch.owner


def main(advance: Advance) -> int:
    oom_kills()  # finds the cgroup once, for all workers
    with open(0, "rb", buffering=0, closefd=False) as queue:  # unbuffered, to leave the runs that follow
        settings = queue.readline()
    if not settings.endswith(b"\n"):
        return 0  # a spare whose command was killed
    heartbeat = json.loads(settings)
    with open(heartbeat, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    gc.freeze()  # so that collections in a worker do not copy our pages
    _Dispatcher(heartbeat, advance).run()
    with contextlib.suppress(OSError):
        if not os.path.getsize(heartbeat):
            os.unlink(heartbeat)
    return 0
