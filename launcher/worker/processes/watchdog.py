"""Helpers beside the worker, in processes that do not count among the job's. Start them before adopting orphans."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterator
from typing import Callable, Optional

from launcher.base import process
from launcher.worker.processes.tree import kill_survivors


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """End the job if its worker is killed, on clusters that would not.

    Without cgroups (proctrack/linuxproc or pgid), Slurm loses sight of a dead batch step's descendants. It gives their
    GPUs to the next job while they run on.
    """
    me = process.identify(os.getpid())

    def watch(listen: int) -> None:
        if not os.read(listen, 1):
            kill_survivors(me)

    tell = _start_aside(watch)
    try:
        yield
        with contextlib.suppress(OSError):
            os.write(tell, b".")
    finally:
        os.close(tell)


class Errand:
    """Asks a slow question each time it is sent, so that the worker never has to wait for the answer."""

    def __init__(self, ask: Callable[[], str]) -> None:
        self._answers, reply = os.pipe()

        def serve(listen: int) -> None:
            while requests := os.read(listen, 64):  # one answer serves all that have piled up
                os.write(reply, (ask().partition("\n")[0][:8000] + "\n").encode(errors="replace") * len(requests))

        self._requests = _start_aside(serve)
        os.close(reply)
        self._received = b""
        self.unanswered = 0

    def send(self) -> None:
        with contextlib.suppress(OSError):
            self.unanswered += os.write(self._requests, b"?")

    def answer(self, wait_s: float = 0.0) -> Optional[str]:
        """The answer to the latest request, once it has come."""
        give_up = time.monotonic() + wait_s
        while self.unanswered and select.select([self._answers], [], [], max(0.0, give_up - time.monotonic()))[0]:
            data = os.read(self._answers, 1 << 16) or b"\n" * self.unanswered  # the helper was killed
            *lines, self._received = (self._received + data).split(b"\n")
            self.unanswered -= len(lines)
            if not self.unanswered:
                return lines[-1].decode(errors="replace")
        return None


def _start_aside(work: Callable[[int], None]) -> int:
    """Runs `work` in a grandchild, with the reading end of a pipe. Returns the writing end."""
    listen, tell = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.setsid()
            os.close(tell)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of the job
            if os.fork() == 0:
                work(listen)
        finally:
            os._exit(0)
    os.close(listen)
    os.waitpid(child, 0)
    return tell
