"""Collect what a job reports while it runs: in the metrics file, in its log and in result files."""

import contextlib
import glob
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Optional

from launcher.runs.folder import RunFolder
from launcher.runs.spec import Reporting
from launcher.worker.log import read_tail
from launcher.worker.matching import LinePattern, remark_once
from launcher.worker.rows import Row, file_rows, json_flaw, json_rows, number_or_text
from launcher.worker.values import Values, fill_text

LOG_METRICS = "log-metrics.jsonl"
HISTORIES = ("metrics.jsonl", LOG_METRICS)
_LONGEST_LINE = 1 << 20
_LABEL = re.compile(r"^\[[\w.-]+(?: rank \d+)?\] ", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Metrics:
    def __init__(self, reporting: Reporting, folder: RunFolder, values: Values, *, labelled: bool = False) -> None:
        self._labelled = labelled  # each line starts with its node's name
        self.latest: Row = {}  # of this attempt
        self.first_step: Optional[float] = None
        self._has_stepped = False
        self.log_says_complete = False
        self._folder = folder
        self._patterns = {name: LinePattern(regex) for name, regex in reporting.metrics.items()}
        complete = reporting.complete_when and reporting.complete_when.log
        self._complete = LinePattern(complete) if complete else None
        self.has_regexes = bool(self._patterns or self._complete)
        self._unfinished_line = bytearray()
        self._reporting = reporting
        self._next_files = 0.0
        self._path = values["metrics_file"]
        with open(self._path, "a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # the last attempt died mid-line
            self._offset = file.tell()

    def scan_log(self, data: bytes) -> None:
        if not self.has_regexes:
            return
        lines, newline, rest = data.replace(b"\r", b"\n").rpartition(b"\n")
        if newline:
            text = (self._unfinished_line + lines).decode(errors="replace")
            self._unfinished_line.clear()
            self._scan_lines(_COLOUR.sub("", text) if "\x1b" in text else text)
        self._unfinished_line += rest
        if len(self._unfinished_line) > 2 * _LONGEST_LINE:  # not at each piece, since it copies
            del self._unfinished_line[:-_LONGEST_LINE]
            remark_once("a line of output is longer than 2 MB; the regexes are tried only on the end of such lines")

    def _scan_lines(self, text: str) -> None:
        if self._labelled:
            text = _LABEL.sub("", text)
        if self._complete and any(self._complete.matches(text)):
            self.log_says_complete = True
        rows: dict[int, Row] = {}  # by the line's position, so that a step and its loss stay together
        for name, pattern in self._patterns.items():
            for line, match in pattern.matches(text):
                rows.setdefault(line, {})[name] = number_or_text(match[match.lastindex or 0])
        ordered = [rows[position] for position in sorted(rows)]
        for row in ordered:
            self._take(row)
        if ordered:
            with contextlib.suppress(OSError), open(self._folder.own(LOG_METRICS), "a") as history:
                history.write(_json_lines(ordered))

    def poll(self, *, final: bool = False) -> bool:
        """Returns whether the metrics file grew, which is a sign of life."""
        if final:
            self.scan_log(b"\n")
        before = self._offset
        with contextlib.suppress(OSError):
            self._read_metrics_file(final)
        if self._reporting.metrics_from and (final or time.monotonic() > self._next_files):
            began = time.monotonic()
            results = result_metrics(self._reporting, self._folder.path)
            self.latest.update(results)
            self._note_step(results)
            self._next_files = began + max(2.0, 200 * (time.monotonic() - began))  # large files are read rarely
        return self._offset != before

    def _take(self, row: Row) -> None:
        self.latest.update(row)
        self._has_stepped = self._has_stepped or self._note_step(row)

    def _note_step(self, row: Row) -> bool:
        """A result file shows an earlier attempt's step until this one writes to it, so the lowest counts."""
        step = step_of(row)
        if step is not None and (self.first_step is None or step < self.first_step):
            self.first_step = step
        return step is not None

    def _read_metrics_file(self, final: bool) -> None:
        size = os.stat(self._path).st_size
        if size == self._offset:
            return
        with open(self._path, "rb") as file:
            self._offset = file.seek(self._offset if size > self._offset else 0)
            for line in file:
                if not (final or line.endswith(b"\n")):
                    break
                self._offset += len(line)
                for row in json_rows(line):
                    self._take(row)


def _json_lines(rows: list[Row]) -> str:
    """One call of the encoder for all rows is much faster, and will do unless a text holds a brace."""
    text = json.dumps(rows)[1:-1]
    return (text.replace("}, {", "}\n{") if text.count("{") == len(rows) else "\n".join(map(json.dumps, rows))) + "\n"


def result_metrics(reporting: Reporting, run_dir: str) -> Row:
    """The last values in the files that job.metrics_from names."""
    latest: Row = {}
    for path in result_files(reporting, run_dir):
        with contextlib.suppress(OSError):
            for row in file_rows(path):
                latest.update(row)
    return latest


def result_flaws(reporting: Reporting, run_dir: str) -> Iterator[str]:
    """For after the job, when a file can no longer be half written."""
    for path in filter(os.path.isfile, result_files(reporting, run_dir)):
        name = os.path.relpath(path, run_dir)
        try:
            if flaw := json_flaw(path):
                yield f"job.metrics_from: {name} is not valid JSON, so its metrics may be missing or old: {flaw}"
        except OSError as error:
            yield f"job.metrics_from: {name} cannot be read: {error.strerror}"


def result_files(reporting: Reporting, run_dir: str) -> list[str]:
    escaped = glob.escape(run_dir)
    patterns = (os.path.join(escaped, fill_text(pattern, {"dir": escaped})) for pattern in reporting.metrics_from)
    return [path for pattern in patterns for path in sorted(glob.glob(pattern, recursive=True))]


def step_of(row: Row) -> Optional[float]:
    steps = (row.get(name) for name in ("step", "global_step", "_step", "iteration", "iter"))
    return next((step for step in steps if isinstance(step, (int, float))), None)


def last_step(folder: RunFolder) -> Optional[float]:
    """The step that the run's earlier attempts reported last."""
    lines = (line for name in HISTORIES for line in reversed(read_tail(folder.own(name), 1 << 16).splitlines()))
    return next((step for line in lines for row in json_rows(line) if (step := step_of(row)) is not None), None)
