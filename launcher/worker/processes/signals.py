"""Wait for output, a signal or a time-out, whichever comes first."""

import contextlib
import os
import select
import signal
from collections.abc import Sequence


class Signals:
    """Catches the given signals, and child exits, for the rest of the process's life."""

    def __init__(self, *numbers: int) -> None:
        self.caught: set[int] = set()
        self.woke = False  # whether a signal ended the last wait
        self._read, self._write = os.pipe()
        for fd in (self._read, self._write):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *numbers):
            signal.signal(number, lambda number, _: self.caught.add(number))

    def wait(self, timeout_s: float, fds: Sequence[int] = ()) -> list[int]:
        """Returns those of `fds` that can be read."""
        ready = select.select([self._read, *fds], [], [], max(0.0, timeout_s))[0]
        self.woke = self._read in ready
        if self.woke:
            ready.remove(self._read)
            with contextlib.suppress(BlockingIOError):
                os.read(self._read, 4096)
        return ready

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        os.close(self._read)
        os.close(self._write)
