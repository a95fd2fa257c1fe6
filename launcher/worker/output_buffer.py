"""Hand a job's output to whoever reads it in a thread, so that neither the job nor its supervisor waits."""

import queue
import threading
from typing import Callable, Optional

from launcher.worker.metrics import matching

_MOST_BYTES = 64 << 20


class OutputBuffer:
    def __init__(self, read: Optional[Callable[[bytes], None]], say: Callable[[str], None]) -> None:
        self._read, self._say = read, say
        self._pieces: queue.SimpleQueue[Optional[bytes]] = queue.SimpleQueue()
        self._remarks: queue.SimpleQueue[str] = queue.SimpleQueue()  # the log has one writer
        self._matcher = matching.Matcher(self._remarks.put)
        self._thread: Optional[threading.Thread] = None
        self._added = self._done = 0
        self._error: Optional[Exception] = None

    @property
    def is_full(self) -> bool:
        return self._added - self._done > _MOST_BYTES

    def add(self, data: bytes) -> None:
        if not (data and self._read):
            return
        self._added += len(data)
        self._pieces.put(data)
        if not self._thread:
            self._thread = threading.Thread(target=self._work, args=(self._read,), daemon=True)
            self._thread.start()

    def report(self) -> None:
        """Says what the thread has given up, and raises what it has raised."""
        while not self._remarks.empty():
            self._say(self._remarks.get())
        if self._error:
            raise self._error

    def end(self) -> None:
        if self._thread:
            self._pieces.put(None)

    def wait(self, timeout_s: float) -> bool:
        """Returns whether all has been read."""
        if self._thread:
            self._thread.join(timeout_s)
        self.report()
        return not (self._thread and self._thread.is_alive())

    def abandon(self) -> None:
        if self._thread and self._thread.is_alive():
            self._say(f"no time is left to try the regexes on the last {self._added - self._done} bytes of output")
            self._matcher.abandon()
            self._pieces.put(None)
            self._thread.join()

    def _work(self, read: Callable[[bytes], None]) -> None:
        try:
            with self._matcher:
                while not self._matcher.abandoned and (data := self._pieces.get()):
                    read(data)
                    self._done += len(data)
                read(b"\n")  # an unfinished last line must not be left to a reader with no time limit
        except Exception as error:
            self._error = error
