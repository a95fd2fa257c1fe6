"""Read thousands of completed runs on several cores."""

import contextlib
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Callable, TypeVar

from launcher.runs.folder import RunFolder

T = TypeVar("T")
LEAST_SHARE = 500  # runs that are worth a fork
_MOST_PROCESSES = 4  # this may be a login node


def read_each(run_dirs: Sequence[str], read: Callable[[int], T]) -> list[T]:
    """`read` of each index. Forks take only completed runs, about which no scheduler has to be asked.

    Whatever a fork does not deliver is read here, so errors are raised as they would be without it.
    """
    count = len(run_dirs)
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)), count // LEAST_SHARE) if can_fork else 1
    found: dict[int, T] = {}

    def completed(first: int) -> dict[int, T]:
        share = range(first, count, processes)
        return {index: read(index) for index in share if os.access(RunFolder(run_dirs[index]).own("completed"), 0)}

    if processes > 1:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pipes = [stack.enter_context(_forked(completed, first)) for first in range(1, processes)]
            found.update(completed(0))
            for pipe in pipes:
                found.update(pickle.loads(pipe.read()))
    return [found[index] if index in found else read(index) for index in range(count)]


@contextlib.contextmanager
def _forked(work: Callable[[int], object], argument: int) -> Iterator[IO[bytes]]:
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb") as answer:
            pid = os.fork()
            if not pid:
                try:
                    pipe.close()  # or it would wait for ever to write, if we were killed
                    answer.write(pickle.dumps(work(argument)))
                    answer.close()
                finally:
                    os._exit(0)
        try:
            yield pipe
        finally:
            with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
