"""Wake a thread that is pausing."""

import contextlib
import threading


class Bell:
    """Rings that nobody has heard yet count as one.

    An Event is not safe in a signal handler. A SimpleQueue is, but its `get` can wait for ever if the thread loses the
    CPU for the whole timeout.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has rung already
            self._silent.release()

    def wait(self, timeout_s: float) -> bool:
        """Whether it rang before the timeout."""
        return self._silent.acquire(timeout=timeout_s)
