"""A started job, as the app sees it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import spawn
from pathlib import Path
from typing import BinaryIO

from hydra.core.utils import JobReturn, JobStatus

from launcher.base.process import identify
from launcher.executors.pool.leases import Lease
from launcher.gpu_pool.messages import JobError, unpack_result
from launcher.worker.command.prepare import Placement
from launcher.worker.processes.tree import kill_survivors

# Our package is found by its own path, and the app's folder is left off: it may hold a launcher.py.
_ROOT = str(Path(__file__).resolve().parents[2])
_START = "import sys; sys.path[:] = [*filter(None, sys.path), {!r}]; from launcher.gpu_pool.{} import main; main()"


@dataclass(frozen=True)
class Ending:
    """How a job ended. The reply stays pickled, since only the app has the classes that it may name."""

    reply: bytes = b""
    code: bytes = b""
    why: str = ""  # where more is known than the code tells

    def result(self, overrides: Sequence[str]) -> JobReturn:
        try:
            return unpack_result(self.reply)
        except Exception as error:
            unreadable = self.code == b"0" and self.reply
            why = self.why or (f"gave a result that cannot be read: {error}" if unreadable else _in_words(self.code))
            return JobReturn(list(overrides), status=JobStatus.FAILED, _return_value=JobError(f"the job {why}"))


class Job:
    def __init__(
        self,
        request: bytes,
        placement: Placement,
        lease: Lease,
        out: BinaryIO | None = None,
        err: BinaryIO | None = None,
    ) -> None:
        self._reply = tempfile.TemporaryFile()  # noqa: SIM115
        self._line, theirs = socket.socketpair()
        threads = {"OMP_NUM_THREADS": str(placement.threads)} if placement.threads else {}
        with theirs, tempfile.TemporaryFile() as sent:
            sent.write(request)
            sent.seek(0)
            files = [sent.fileno(), self._reply.fileno()]
            spawned = spawn.get_command_line()  # has this interpreter's flags, such as -O and -W
            flags = spawned[1 : spawned.index("-c")]
            if getattr(sys.__stdout__, "write_through", False):
                flags.append("-u")
            command = [sys.executable, *flags, "-c", _START.format(_ROOT, "job_process"), *map(str, files)]
            orders = json.dumps([lease.seats, lease.gates, theirs.fileno(), files, command])
            self._keeper = subprocess.Popen(
                [sys.executable, "-S", "-c", _START.format(_ROOT, "keeper"), orders],
                env={**threads, **os.environ, **placement.variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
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

    def ending(self) -> Ending:
        self.wait()
        self._reply.seek(0)
        return Ending(self._reply.read(), self._line.recv(32))

    def close(self) -> None:
        self._line.close()
        self._reply.close()


def _in_words(code: bytes) -> str:
    if not code:
        return "was ended, because the process that held its lease died"
    if int(code) < 0:
        return f"was killed by signal {-int(code)} ({signal.strsignal(-int(code))})"
    return f"exited with code {int(code)} before it returned"
