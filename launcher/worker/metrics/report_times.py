"""When a job reported which step, to give a step to a checkpoint that has none in its name."""

import collections
import contextlib
import os
import statistics
import time
from typing import Optional

from launcher.runs.folder import RunFolder
from launcher.worker.metrics.collect import HISTORIES, LOG_METRICS
from launcher.worker.metrics.rows import json_rows
from launcher.worker.metrics.steps import EVENT_TIME, step_of

JUST_AFTER_S = 1.0
_TAIL_BYTES, _MOST_LINES, _NEIGHBOURS = 1 << 16, 4000, 4


class ReportTimes:
    def __init__(self, folder: RunFolder) -> None:
        self._log = folder.of_attempt(folder.look().attempt, "log")
        self._printed: collections.deque[float] = collections.deque(maxlen=_MOST_LINES)  # when the log grew
        self._offsets: dict[str, Optional[int]] = {folder.own(name): None for name in HISTORIES}
        self._lines: collections.deque[tuple[float, bytes]] = collections.deque(maxlen=_MOST_LINES)
        self._read_at = float("inf")
        self.read()
        self.known_from = max((at for at, _ in self._lines), default=0.0)  # earlier lines have no time of their own

    def read(self) -> None:
        """Note the new lines. A file's time is that of its last; the others are spread since the last call."""
        now = time.time()
        with contextlib.suppress(OSError):
            status = os.stat(self._log)
            if status.st_size and not (self._printed and self._printed[-1] == status.st_mtime):
                self._printed.append(status.st_mtime)
        for path, offset in self._offsets.items():
            self._offsets[path] = offset or 0
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if status.st_size == offset:
                    continue
                start = max(0, status.st_size - _TAIL_BYTES) if offset is None or offset > status.st_size else offset
                with open(path, "rb") as file:
                    *lines, rest = os.pread(file.fileno(), status.st_size - start, start).split(b"\n")
                self._offsets[path] = status.st_size - len(rest)
                gap = max(0.0, status.st_mtime - self._read_at) / max(1, len(lines))
                times = [status.st_mtime + gap * n for n in range(1 - len(lines), 1)]
                if path.endswith(LOG_METRICS) and offset is not None:  # the regexes lag behind the output
                    printed = [at for at in self._printed if at <= status.st_mtime][-len(lines) :]
                    times = printed if len(printed) == len(lines) else times
                self._lines.extend(zip(times, lines))
        self._read_at = now

    def step_at(self, saved: float) -> Optional[int]:
        """The step last reported by then, or one that followed at once. 0 before the first; None if there is none."""
        rows = ((row.get(EVENT_TIME, at), step_of(row)) for at, line in self._lines for row in json_rows(line))
        reports = [(at, int(step)) for at, step in rows if step is not None and 0 <= step < 1e18]
        reports.sort(key=lambda report: report[0])
        if not reports:
            return None
        before = [report for report in reports if report[0] <= saved]
        last_at, last = before[-1] if before else (-float("inf"), 0)
        if len(before) == len(reports):
            return last
        next_at, following = reports[len(before)]
        # A report that belongs to the save comes much sooner than a further step could.
        changes = [at for (_, earlier), (at, step) in zip([(0, -1), *reports], reports) if step != earlier]
        near = sorted(sorted(changes, key=lambda at: abs(at - saved))[:_NEIGHBOURS])
        pace_s = statistics.median_low([b - a for a, b in zip(near, near[1:])] or [float("inf")])
        return following if next_at - saved < min(JUST_AFTER_S, pace_s / 4, saved - last_at) else last
