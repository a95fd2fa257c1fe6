"""Copy the scalars of event files into a history of JSON lines, which curves, scores and stores read like any other.

The history also says how far each file has been copied, so a later attempt goes on from there, on any machine.
"""

import contextlib
import functools
import heapq
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Optional

from launcher.runs.folder import RunFolder
from launcher.storage.stores.common import stamp
from launcher.worker.metrics.event_files import Event, EventFile
from launcher.worker.metrics.numerals import portable
from launcher.worker.metrics.rows import Row, is_event_file, json_rows
from launcher.worker.metrics.steps import EVENT_METRICS, EVENT_TIME, RESTART_STEP

_COPIED, _FOLDER = "@.copied", "@.folder"
_MOST_AT_ONCE = 10_000  # events, so that a poll does not keep the worker from a cancel
_EVALUATIONS = ("validation", "valid", "val", "eval", "test")


class EventHistory:
    def __init__(self, folder: RunFolder) -> None:
        self.latest: Row = {}
        self._root, self._path = folder.path, folder.own(EVENT_METRICS)
        self._files: dict[str, EventFile] = {}  # by their paths from the run's folder
        self._stamps: dict[str, tuple[int, int]] = {}
        self._name = functools.cache(metric_name)
        self._load()

    @property
    def damaged(self) -> list[str]:
        return [name for name, file in self._files.items() if file.is_damaged]

    def copy(self, paths: Iterable[str]) -> Optional[list[Row]]:
        """Copy some of what is new, in the order of its times. Returns the rows, or None if no file has changed."""
        changed = {}
        for path in paths:
            with contextlib.suppress(OSError):
                if (seen := stamp(path)) != self._stamps.get(name := os.path.relpath(path, self._root)):
                    changed[name] = seen
        if not changed:
            return None
        places = {name: self._place(name) for name in changed}
        merged = heapq.merge(*map(self._events, changed), key=lambda found: found[0].time)
        rows: list[Row] = []
        count = 0
        for event, name, place in itertools.islice(merged, _MOST_AT_ONCE):
            places[name], count = place, count + 1
            self._add(rows, event, os.path.dirname(name))
        if count < _MOST_AT_ONCE:
            self._stamps.update(changed)
        else:  # the merge has read ahead
            for name, place in places.items():
                self._files[name].offset, self._files[name].head = place
        self._append([*rows, *({_COPIED: [name, *self._place(name)]} for name in changed)])
        return [_metrics(row) for row in rows if RESTART_STEP not in row]

    def _place(self, name: str) -> tuple[int, str]:
        file = self._files.setdefault(name, EventFile(f"{self._root}/{name}"))
        return file.offset, file.head

    def _events(self, name: str) -> Iterator[tuple[Event, str, tuple[int, str]]]:
        file = self._files[name]
        with contextlib.suppress(OSError):  # result_flaws tells of it
            yield from ((event, name, (file.offset, file.head)) for event in file.read())

    def _add(self, rows: list[Row], event: Event, folder: str) -> None:
        if event.is_restart:
            self._append(rows)
            rows[:] = [{RESTART_STEP: event.step}] if self._purge(folder, event.step) else []
        # Lightning logs hp_metric=-1 at step 0 whenever it starts, which would look like a run that starts over.
        scalars = {tag: value for tag, value in event.scalars.items() if (tag, value) != ("hp_metric", -1)}
        if not scalars:
            return
        path = f"{self._root}/{folder}".rstrip("/")
        row = {self._name(path, tag): portable(value) for tag, value in scalars.items()}
        row.update({"step": event.step, EVENT_TIME: event.time, _FOLDER: folder})
        if rows and (rows[-1].get("step"), rows[-1].get(_FOLDER)) == (event.step, folder):
            rows[-1].update(row)
        else:
            rows.append(row)
        # The highest step, since some tags count epochs, and add_hparams has no step at all.
        self.latest.update(_metrics(row), step=max(event.step, self.latest.get("step") or event.step))

    def begin_attempt(self) -> None:
        """Let the step fall back to wherever the job resumes."""
        self.latest.pop("step", None)

    def _append(self, rows: list[Row]) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the job
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "a+b") as history:
                if history.tell() and os.pread(history.fileno(), 1, history.tell() - 1) != b"\n":
                    history.write(b"\n")
                history.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())

    def _load(self) -> None:
        with contextlib.suppress(OSError), open(self._path, "rb") as history:
            for line in history:
                with contextlib.suppress(ValueError, TypeError):  # a torn or a blanked line
                    row = json.loads(line)
                    if _COPIED in row:
                        name, offset, head = row[_COPIED]
                        self._files[name] = EventFile(f"{self._root}/{name}", offset, head)
                    elif "step" in row:
                        self.latest.update(_metrics(row))

    def _purge(self, folder: str, step: int) -> bool:
        """Blank the rows from this step on, of this folder and those below. Other readers' offsets stay true."""
        self.latest, offset, purged = {}, 0, False
        below = f"{folder}/".lstrip("/")
        with contextlib.suppress(OSError), open(self._path, "r+b") as history:
            for line in history:
                for row in (row for row in json_rows(line) if "step" in row):
                    if row["step"] >= step and f"{row.get(_FOLDER)}/".startswith(below):
                        os.pwrite(history.fileno(), b" " * (len(line) - 1), offset)
                        purged = True
                    else:
                        self.latest.update(_metrics(row))
                offset += len(line)
        return purged


def metric_name(folder: str, tag: str) -> str:
    """The tag, and the folder's name where writers use one tag for several series. Other folders are restarts."""
    above, own = os.path.split(folder)
    stem = tag.replace("/", "_") + "_"
    if own.startswith(stem) and _holds_events(above):  # torch's add_scalars
        return f"{tag}/{own.removeprefix(stem)}"
    if above.endswith(f"/{tag}") and _holds_events(above.removesuffix(tag)):  # tensorboardX's
        return f"{tag}/{own}"
    if own in _EVALUATIONS and not tag.startswith(own) and os.path.isdir(f"{above}/train"):  # as Keras has it
        return f"{own}/{tag}"
    return tag


def _holds_events(folder: str) -> bool:
    try:
        return any(map(is_event_file, os.listdir(folder)))
    except OSError:
        return False


def _metrics(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in (EVENT_TIME, _FOLDER)}
