"""A started job, as the app sees it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus

from launcher.base.process import identify
from launcher.executors.pool.leases import Lease
from launcher.gpu_pool.messages import JobError, unpack_result
from launcher.worker.command.prepare import Placement
from launcher.worker.processes.tree import kill_survivors

# Our package is found by its own path, and the app's folder is left off: it may hold a launcher.py.
_ROOT = str(Path(__file__).resolve().parents[2])
_START = "import sys; sys.path[:] = [*filter(None, sys.path), {!r}]; from launcher.gpu_pool.{} import main; main()"


class Job:
    def __init__(self, overrides: list[str], request: bytes, placement: Placement, lease: Lease) -> None:
        self._overrides = overrides
        self._reply = tempfile.TemporaryFile()  # noqa: SIM115
        self._line, theirs = socket.socketpair()
        threads = {"OMP_NUM_THREADS": str(placement.threads)} if placement.threads else {}
        with theirs, tempfile.TemporaryFile() as sent:
            sent.write(request)
            sent.seek(0)
            files = [sent.fileno(), self._reply.fileno()]
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            if getattr(sys.__stdout__, "write_through", False):
                flags.append("-u")
            command = [sys.executable, *flags, "-c", _START.format(_ROOT, "job_process"), *map(str, files)]
            orders = json.dumps([lease.seats, lease.gates, theirs.fileno(), files, command])
            self._keeper = subprocess.Popen(
                [sys.executable, "-S", "-c", _START.format(_ROOT, "keeper"), orders],
                env={**threads, **os.environ, **placement.variables},
                stdin=subprocess.DEVNULL,
                pass_fds=(*lease.fds, theirs.fileno(), *files),
                start_new_session=True,
            )
        self._identity = identify(self._keeper.pid)

    def fileno(self) -> int:
        """A descriptor that is readable once the job has ended."""
        return self._line.fileno()

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        kill_survivors(self._identity)

    def wait(self) -> None:
        if self._keeper.wait():
            self.kill()

    def result(self) -> JobReturn:
        self.wait()
        code = self._line.recv(32)
        self._reply.seek(0)
        try:
            return unpack_result(self._reply.read())
        except Exception as error:
            unreadable = code == b"0" and self._reply.tell()
            why = f"gave a result that cannot be read: {error}" if unreadable else _ending(code)
            return JobReturn(self._overrides, status=JobStatus.FAILED, _return_value=JobError(f"the job {why}"))

    def close(self) -> None:
        self._line.close()
        self._reply.close()


def _ending(code: bytes) -> str:
    if not code:
        return "was ended, because the process that held its lease died"
    if int(code) < 0:
        return f"was killed by signal {-int(code)} ({signal.strsignal(-int(code))})"
    return f"exited with code {int(code)} before it returned"
