"""Run a job's process tree to its end, carrying out the stop protocol."""

import contextlib
import ctypes
import fcntl
import math
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Callable, Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.base.process import HAS_PROC
from launcher.runs.spec import Limits
from launcher.worker.log import Log
from launcher.worker.output_buffer import OutputBuffer
from launcher.worker.processes import keeper, tree
from launcher.worker.processes.signals import Signals

if TYPE_CHECKING:
    from launcher.worker.processes.stopping import StopSignal

_POLL_S, _SLOWEST_POLL_S = 0.25, 1.0
_PIPE_BYTES, _SMALLEST_PIPE_BYTES = 1 << 18, 1 << 13
_LONGEST_REST_S = 0.02  # short, since the tuner times steps by when their lines arrive
_SET_PIPE_SIZE = 1031
_MALLOPT = getattr(ctypes.CDLL(None), "mallopt", None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Helpers that outlive the main process, such as a logger's uploader, get this long before TERM and then before KILL.
_LINGER_S = 2.0
_LINGER_GRACE_S = 10.0
# For a runtime to clear away a container whose processes we have killed, and for srun to end its step: the step of a
# killed srun can hold its nodes until the job ends.
_TIDY_S = 3.0
# For the regexes, once a job that was stopped has gone: to catch up, and failing that for its last lines.
_CATCH_UP_S, _HURRIED_CATCH_UP_S, _LAST_LINES_S = 2.5, 0.25, 0.5
_OF_THIS_THREAD = 0x20000000  # __WNOTHREAD: the job and its orphans, but not the buffer's matcher


@dataclass(frozen=True)
class Stop:
    reason: str  # cancelled, or a cause
    at_once: bool = False
    label: str = ""  # for the log, in place of the reason


@dataclass(frozen=True)
class Watch:
    """What the supervisor calls while the job runs."""

    output: Optional[Callable[[bytes], None]]  # in a thread of its own
    poll: Callable[[], bool]  # returns whether the job showed a sign of life
    stop: Callable[[], Optional[Stop]]
    warned: Callable[[str], None] = lambda reason: None
    is_idle: Callable[[], bool] = lambda: False  # its GPUs have done nothing for too long


@dataclass(frozen=True)
class Ending:
    exit_code: int  # 128 + N for signal N, as shells have it
    warned: Optional[str] = None  # the reason, if the job was told to stop
    largest_process_bytes: int = 0  # the peak of any one of its processes; 0 if unknown


class Supervisor:
    def __init__(self, limits: Limits, stop_file: str, log: Log, signals: Signals, watch: Watch) -> None:
        self._limits, self._stop_file, self._log, self._signals, self._watch = limits, stop_file, log, signals, watch
        self._began = self._last_sign = time.monotonic()
        self._room, self._rest_s = _SMALLEST_PIPE_BYTES, 0.0
        limit = limits.max_runtime_s
        self._warn_at = math.inf if limit is None else self._last_sign + limit - limits.grace_s
        self._term_at = self._kill_at = math.inf
        self._warned: Optional[str] = None
        self._exit_code: Optional[int] = None
        self._largest_bytes = 0
        self._killed_at: Optional[float] = None
        self._stop_signal: Optional[StopSignal] = None
        self._buffer = OutputBuffer(watch.output, log)

    def run(
        self,
        argv: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        locks: Sequence[int],
        *,
        relay: bool = False,
        box: Optional[tree.Box] = None,
    ) -> Ending:
        """Run the job to its end. It inherits `locks`, so that they are held while it lives even if we are killed.

        With `relay` it is srun, which would answer a signal by killing its tasks: they are told over its stdin.
        With `box` the job runs in that container; an engine's lasts only as long as its stdin is open.
        """
        self._relay, self._box = relay, box
        stored = box if box and box.is_stored and not relay else None
        if stored:  # before we adopt orphans, since rootless Podman's first call starts a helper that must stay
            tree.remove(stored)
        tree.adopt_orphans()
        _keep_freed_memory()
        pipe, job_end = os.pipe()
        with contextlib.suppress(OSError):
            self._room = fcntl.fcntl(pipe, _SET_PIPE_SIZE, _PIPE_BYTES)
        try:
            self._job = subprocess.Popen(
                argv, cwd=cwd, env=env, stdin=subprocess.PIPE if relay or stored else subprocess.DEVNULL,
                bufsize=0, stdout=job_end, stderr=job_end, pass_fds=locks, start_new_session=True,
            )  # fmt: skip
        except (OSError, ValueError) as error:
            self._log.remark(f"cannot start {argv[0]}: {error}")
            os.close(pipe)
            return Ending(127 if isinstance(error, FileNotFoundError) else 126)
        finally:
            os.close(job_end)
        keeper.note_start(self._job.pid, pipe)
        try:
            self._follow(pipe)
            self._catch_up()
        except BaseException:
            tree.signal_all(self._job.pid, signal.SIGKILL)
            raise
        finally:
            self._buffer.abandon()
            os.close(pipe)
            if self._job.stdin:
                self._job.stdin.close()
            if stored:
                tree.remove(stored)
        assert self._exit_code is not None
        return Ending(self._exit_code, self._warned, self._largest_bytes)

    def _follow(self, pipe: int) -> None:
        os.set_blocking(pipe, False)
        sources, checked_at, resting = [pipe], time.monotonic(), False
        was_termed = False  # a TERM is passed on at once: a job that ends after it is not known to be complete
        while self._reap():
            is_termed = signal.SIGTERM in self._signals.caught
            if is_termed != was_termed or time.monotonic() >= checked_at + self._poll_s():
                was_termed = is_termed
                self._check()
                checked_at = time.monotonic()
            if self._buffer.is_full:  # of what the log could not take; the job waits, which is no stall
                self._signals.wait(_LONGEST_REST_S)
                self._last_sign = time.monotonic()
            elif resting:
                self._signals.wait(self._rest_s)
                resting = False
            elif self._signals.wait(checked_at + self._poll_s() - time.monotonic(), sources):
                sources = sources if self._copy(pipe) else []
                resting = self._rest_s > 0
        while self._copy(pipe):
            pass
        self._buffer.add(self._log.flush())

    def _catch_up(self) -> None:
        """Wait until all output has been read, but not beyond a stop or the time limit."""
        self._buffer.end()
        ended = time.monotonic()
        while not self._buffer.wait(_POLL_S):
            self._watch.poll()
            stop, now = self._watch.stop(), time.monotonic()
            if self._killed_at is not None or (stop and stop.at_once) or now >= self._warn_at + self._limits.grace_s:
                patience_s = _HURRIED_CATCH_UP_S
            else:
                patience_s = _CATCH_UP_S if stop or self._warned else math.inf
            if now >= ended + patience_s:
                self._buffer.skip_to_last_lines()
                self._buffer.wait(_LAST_LINES_S)
                return

    def _poll_s(self) -> float:
        """The time between looks. It grows as the job runs, though never so as to cost it much of its grace."""
        now, signalled = time.monotonic(), self._signals.caught - {signal.SIGCHLD}
        if signalled or self._warned or self._exit_code is not None:
            return _POLL_S
        return max(_POLL_S, min(_SLOWEST_POLL_S, (now - self._began) / 10, self._limits.grace_s / 20))

    def _copy(self, pipe: int) -> bool:
        """Move a piece of output into the log. Returns whether there was any."""
        try:
            data = os.read(pipe, _PIPE_BYTES)
        except BlockingIOError:
            return False
        self._last_sign = time.monotonic()
        # Waking us for each line would cost the job more than printing it, so we rest while the pipe has room.
        if len(data) > self._room // 2:
            self._rest_s = 0.0
        elif len(data) < self._room // 8:
            self._rest_s = min(_LONGEST_REST_S, 2 * self._rest_s + 1e-5)
        self._buffer.add(self._log.write(data))
        return bool(data)

    def _reap(self) -> bool:
        """Returns whether any process of the tree is left."""
        whom, which = (-1, _OF_THIS_THREAD) if HAS_PROC else (self._job.pid, 0)
        while True:
            try:
                pid, status, used = os.wait4(whom, os.WNOHANG | which)
            except ChildProcessError:
                return not HAS_PROC and _group_lives(self._job.pid)
            if pid == 0:
                return True
            if HAS_PROC:  # Linux counts in KiB
                self._largest_bytes = max(self._largest_bytes, used.ru_maxrss << 10)
            if pid == self._job.pid:
                keeper.note_exit(status)
                self._job.returncode = code = os.waitstatus_to_exitcode(status)
                self._exit_code = code if code >= 0 else 128 - code
                if not self._warned:
                    self._term_at = time.monotonic() + _LINGER_S
                    self._kill_at = self._term_at + min(self._limits.grace_s, _LINGER_GRACE_S)

    def _check(self) -> None:
        """Poll the watch, and take the next step of the stop protocol if one is due."""
        now = time.monotonic()
        self._buffer.report()
        if self._stop_signal:
            self._stop_signal.follow_up()
        if self._watch.poll():
            self._last_sign = now
        stop = self._watch.stop() or self._overdue(now)
        if stop and stop.at_once:
            self._kill_at = now
        if stop:
            self._reap()  # looking takes time, in which the job may have ended by itself
        if stop and self._exit_code is None:
            if not self._warned:
                self._warn(stop)
            if self._warned != stop.reason and (not self._warned or stop.reason == "cancelled"):
                self._warned = stop.reason
                self._watch.warned(stop.reason)
        if now >= self._kill_at:
            self._kill(now)
        elif now >= self._term_at:
            self._log.remark("the job has exited; ending the processes that it left behind")
            self._term_at = math.inf
            tree.signal_all(self._job.pid, signal.SIGTERM)

    def _kill(self, now: float) -> None:
        if self._killed_at is None:
            self._log.remark("killing what is still running")
            self._killed_at = now
        if self._job.stdin:
            self._job.stdin.close()
        if self._box:
            tree.kill_inside(self._box)
        if not (self._box or self._relay) or now >= self._killed_at + _TIDY_S:
            tree.signal_all(self._job.pid, signal.SIGKILL)

    def _overdue(self, now: float) -> Optional[Stop]:
        if now >= self._warn_at:
            return Stop("timeout")
        if self._watch.is_idle():
            return Stop("idle")
        silence = self._limits.stall_timeout_s
        return Stop("stalled") if silence is not None and now - self._last_sign > silence else None

    def _warn(self, stop: Stop) -> None:
        keeper.withdraw()
        with contextlib.suppress(OSError):
            records.touch(self._stop_file)
        if stop.at_once:
            return
        name, grace_s = self._limits.stop_signal, self._limits.grace_s
        self._log.remark(f"{stop.label or stop.reason}: asking the job to save and exit within {grace_s:g} s")
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        if self._relay and self._job.stdin:
            with contextlib.suppress(OSError, ValueError):
                self._job.stdin.write(f"{stop.reason}\n".encode())
        elif name:
            from launcher.worker.processes.stopping import StopSignal

            self._stop_signal = StopSignal(self._job.pid, signal.Signals[f"SIG{name}"], self._box, grace_s)


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory, or it would fault pages in again for each piece of output."""
    if _MALLOPT:
        _MALLOPT(_MMAP_THRESHOLD, 4 << 20)
        _MALLOPT(_TRIM_THRESHOLD, 8 << 20)


def _group_lives(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
