"""The objective's value at each checkpoint. Of a file of lines, only what is new is read."""

import bisect
import contextlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Optional

from launcher.runs.folder import RunFolder
from launcher.runs.spec import Reporting
from launcher.storage import naming
from launcher.storage.stores.common import stamp
from launcher.worker import rows
from launcher.worker.metrics import HISTORIES, result_files, step_of
from launcher.worker.rows import Row

_NOTICED_WITHIN_S = 1.5
_HEAD_BYTES = 16 << 10


class Scores:
    def __init__(self, reporting: Reporting, folder: RunFolder, metric: str) -> None:
        self._reporting, self._folder, self._metric = reporting, folder, metric
        self._values: dict[str, dict[float, float]] = {"step": {}, "epoch": {}, "time": {}}
        self._places: dict[str, list[float]] = {axis: [] for axis in self._values}  # in order
        self._stamps: dict[str, tuple[int, int]] = {}
        self._read: dict[str, tuple[bytes, int]] = {}  # how each file began, and where its unread lines start
        self._counters: dict[str, Row] = {}  # the last step and epoch of each file

    def refresh(self) -> None:
        now = time.time()
        for path in (*map(self._folder.own, HISTORIES), *result_files(self._reporting, self._folder.path)):
            with contextlib.suppress(OSError):
                if (seen := stamp(path)) != self._stamps.get(path):
                    self._take(path, self._new_rows(path), now)
                    self._stamps[path] = seen

    def of(self, name: str, step: Optional[int], modified_ns: int) -> Optional[float]:
        """The value in its name, else the last at or before its step or epoch, else the last before it was saved."""
        if spelled := re.search(rf"(?:^|[-/]){re.escape(self._metric)}=(-?\d+\.\d+)", name):
            return float(spelled[1])
        axis, other = ("epoch", "step") if naming.counts_epochs(name) else ("step", "epoch")
        if step is not None and self._places[axis]:
            return self._last(axis, step)
        if step is not None and step in self._values[other]:
            return self._values[other][step]
        return self._last("time", modified_ns / 1e9 + _NOTICED_WITHIN_S)

    def _last(self, axis: str, place: float) -> Optional[float]:
        at = bisect.bisect_right(self._places[axis], place)
        return self._values[axis][self._places[axis][at - 1]] if at else None

    def _take(self, path: str, found: Iterable[Row], now: float) -> None:
        counters = self._counters.setdefault(path, _counters_in(os.path.relpath(path, self._folder.path)))
        for row in found:
            latest = {"step": step_of(row), "epoch": row.get("epoch")}
            counters.update({axis: at for axis, at in latest.items() if isinstance(at, (int, float))})
            if isinstance(row.get(self._metric), (int, float)):
                for axis, place in {**counters, "time": now}.items():
                    if place not in self._values[axis]:
                        bisect.insort(self._places[axis], place)
                    self._values[axis][place] = row[self._metric]

    def _new_rows(self, path: str) -> Iterator[Row]:
        is_table = path.lower().endswith(rows.TABLES)
        if not (is_table or path.lower().endswith(rows.BY_LINE)):
            yield from rows.file_rows(path)
            yield from _listed_rows(path)
            return
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
            before, offset = self._read.get(path, (b"", 0))
            if not head.startswith(before) or offset > os.path.getsize(path):  # it was written anew
                offset = 0
            file.seek(offset)
            data = file.read()
        self._read[path] = head, offset + data.rfind(b"\n") + 1
        if not is_table:
            yield from (row for line in data.splitlines() for row in rows.json_rows(line))
        elif offset < _HEAD_BYTES:
            yield from rows.file_rows(path)
        else:
            top = [line for line in head.decode("utf-8-sig", "replace").splitlines() if line.strip()]
            lines = data.decode(errors="replace").splitlines()
            yield from rows.csv_rows(iter([top[rows.header_index(top)], *filter(str.strip, lines)]))


def _counters_in(path: str) -> Row:
    """A result file may give its step only in its path, as checkpoint-200/eval.json does."""
    named = (part for part in path.split("/") if naming.spells_step(part))
    return {"epoch" if naming.counts_epochs(part) else "step": naming.step_in(part) or 0 for part in named}


def _listed_rows(path: str) -> Iterator[Row]:
    """A history that is a list inside a JSON object, as in trainer_state.json."""
    with contextlib.suppress(ValueError, AttributeError, RecursionError), open(path, "rb") as file:
        for value in json.load(file).values():
            yield from rows.json_rows(json.dumps(value)) if isinstance(value, list) else ()
