"""Show runs while they are followed: as a live table, as plain lines, or as their own output."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from launcher.cli.display import text
from launcher.cli.display.run_counts import RunCounts
from launcher.control import query
from launcher.host.query import LOG_CHUNK
from launcher.runs import states
from launcher.runs.pending import ABOUT_TO_START
from launcher.runs.states import State
from launcher.runs.status import RunStatus

Update = Callable[[list[int]], None]  # takes the indices of the runs that changed
_REDRAW_S, _SLOWEST_REDRAW_S = 1.0, 5.0
_SHARE = 1 / 400  # of a core, for drawing
_PROGRESS_LINE_S = 60.0


class LogStream:
    """Copies a run's logs, attempt after attempt, as they grow."""

    def __init__(self, attempt: int, out: TextIO) -> None:
        self._attempt, self._offset, self._out = max(1, attempt), 0, out
        self._at_line_start = True

    def copy(self, run: RunStatus) -> None:
        while self._attempt <= run.attempt_count:
            try:
                data = query.read_log(run, self._attempt, self._offset)
            except OSError:
                if run.state in states.MAYBE_LIVE:
                    return  # the next call goes on from here
                raise
            self._offset += len(data)
            if data:
                self._write(data)
            if len(data) < LOG_CHUNK:
                if self._attempt == run.attempt_count:
                    break
                self._attempt, self._offset = self._attempt + 1, 0

    def end_line(self) -> None:
        if not self._at_line_start:
            self._write(b"\n")

    def _write(self, data: bytes) -> None:
        self._at_line_start = data.endswith(b"\n")
        self._out.flush()
        self._out.buffer.write(data)
        self._out.buffer.flush()


@contextlib.contextmanager
def view(runs: list[RunStatus], out: TextIO, *, stream: bool) -> Iterator[Update]:
    if stream:
        yield _streamed(runs, out)
    elif text.is_terminal(out):
        with _live_table(runs, out) as update:
            yield update
    else:
        yield _plain_lines(runs, out)


def _event(run: RunStatus) -> str:
    words = [run.id, text.state_of(run)]
    if run.state == State.RUNNING:
        words.append(f"on GPU {','.join(run.devices)}" if run.devices else "")
        words.append(f"(attempt {run.attempt_count})" if run.attempt_count > 1 else "")
    elif (seconds := text.elapsed(run)) is not None:
        words += [f"after {text.duration(seconds)}", text.metrics_of(run)]
    return " ".join(filter(None, [time.strftime("%H:%M:%S"), *words, run.detail and f"({run.detail})"]))


def _announcer(runs: list[RunStatus], out: TextIO) -> Callable[[RunStatus], None]:
    said = {run.dir: (run.state, run.attempt_count, run.detail) for run in runs}

    def announce(run: RunStatus) -> None:
        news = (run.state, run.attempt_count, run.detail)
        # Runs that are dropped from the queue by the thousand are counted in the summary instead.
        if (
            said.get(run.dir) != news
            and run.detail != ABOUT_TO_START
            and (run.state in states.MAYBE_LIVE or run.started)
        ):
            print(_event(run), file=out, flush=True)
        said[run.dir] = news

    return announce


def _plain_lines(runs: list[RunStatus], out: TextIO) -> Update:
    announce = _announcer(runs, out)
    counts, reported = RunCounts(runs), time.monotonic()

    def update(changed: list[int]) -> None:
        nonlocal reported
        counts.note(changed)
        for index in changed:
            announce(runs[index])
        if time.monotonic() - reported > _PROGRESS_LINE_S:
            reported = time.monotonic()
            for run in counts.running():
                if run.metrics:
                    print(f"{time.strftime('%H:%M:%S')} {run.id} {text.metrics_of(run)}", file=out)
            print(f"{time.strftime('%H:%M:%S')} {counts.progress()}", file=out, flush=True)

    return update


def _streamed(runs: list[RunStatus], out: TextIO) -> Update:
    announce = _announcer(runs, out)
    first = [run.attempt_count + (run.state != State.RUNNING) for run in runs]
    streams = {index: LogStream(first[index], out) for index, run in enumerate(runs) if run.state == State.RUNNING}

    def update(changed: list[int]) -> None:
        for index in sorted({*streams, *changed}, key=lambda index: (index not in streams, index)):
            run = runs[index]
            first.extend([1] * (len(runs) - len(first)))  # a stage has started more
            if index not in streams and run.attempt_count >= first[index]:
                streams[index] = LogStream(first[index], out)
                if len(runs) > 1:
                    print(text.paint(f"== {run.id}", "heading", out), file=out)
            if index in streams:
                streams[index].copy(run)
                if run.state not in states.MAYBE_LIVE or run.cause == states.PAUSED:
                    streams.pop(index).end_line()
                    first[index] = run.attempt_count + 1
            elif run.state == State.PENDING:
                announce(run)

    return update


@contextlib.contextmanager
def _live_table(runs: list[RunStatus], out: TextIO) -> Iterator[Update]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    counts, due = RunCounts(runs), 0.0

    def update(changed: list[int]) -> None:
        nonlocal due
        counts.note(changed)
        if time.monotonic() < due:
            return
        cpu = time.process_time()
        room = max(3, shutil.get_terminal_size().lines - 6)
        lines = text.run_table(counts.most_relevant(room), out, fit=True)
        if (total := counts.count(*State)) > room:
            lines.append(f"and {total - room:,} more")
        done = total - counts.count(*states.LIVE)
        footer = Table.grid(padding=(0, 1))
        footer.add_row(ProgressBar(total, done, width=16), f"{done:,}/{total:,}", counts.progress())
        live.update(Group(Text.from_ansi("\n".join(lines), no_wrap=True), footer), refresh=True)
        due = time.monotonic() + min(_SLOWEST_REDRAW_S, max(_REDRAW_S, (time.process_time() - cpu) / _SHARE))

    with Live(console=Console(file=out), auto_refresh=False, transient=True) as live:
        yield update
