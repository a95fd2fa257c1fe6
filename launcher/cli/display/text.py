"""Formatting that the commands share."""

import os
import re
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from launcher.base.problems import Problem, Refused
from launcher.runs.cost import money
from launcher.runs.folder import Code
from launcher.runs.states import State
from launcher.runs.status import RunStatus

_COLOURS = {
    State.COMPLETED: "32", State.RUNNING: "36", State.FAILED: "31", State.INTERRUPTED: "33",
    State.CANCELLED: "33", State.STOPPED: "36", State.UNKNOWN: "35", State.PENDING: "2", "heading": "1",
}  # fmt: skip
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0a-\x1f\x7f]")
_HASH_END = re.compile(r"(?<=-[0-9a-f]{6})[0-9a-f]{6}$")
_NO_QUOTES = re.compile(r"[\w@%+=:,./-]*", re.ASCII)
_MOST_PROBLEMS = 50
_METRICS_SHOWN = 3
_OTHER_COLUMNS = 50


def is_terminal(stream: TextIO) -> bool:
    # Colab and Jupyter run commands on a pseudo-terminal that cannot move its cursor.
    notebook = any(name in os.environ for name in ("JPY_PARENT_PID", "COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"))
    return stream.isatty() and os.environ.get("TERM") != "dumb" and not notebook


def agrees(question: str, if_unasked: Problem) -> bool:
    """Ask for a yes on the terminal. Raises Refused if there is none."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise Refused(if_unasked)
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def paint(text: str, style: str, stream: TextIO) -> str:
    return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if is_terminal(stream) and not os.environ.get("NO_COLOR") else text


def plain(text: str) -> str:
    """What a job printed, without the codes that would redraw our screen."""
    return _CONTROL.sub("", text)


def table(rows: Sequence[Sequence[str]], painted_for: TextIO | None = None) -> list[str]:
    """The rows as aligned lines of plain text. With `painted_for`, the first is a heading as that stream shows one."""
    from launcher.analysis import columns  # not at start-up

    lines = columns.aligned([[plain(cell) for cell in row] for row in rows])
    return [paint(lines[0], "heading", painted_for), *lines[1:]] if painted_for else lines


def print_facts(facts: Iterable[tuple[str, str | None]]) -> None:
    """Print each fact after its label, unless it is empty."""
    for label, fact in facts:
        if fact:
            print(f"{label:<10}{fact}")


def print_notes(notes: Iterable[str], out: TextIO) -> None:
    for note in notes:
        print(f"note: {note}", file=out)


def shell_line(words: Sequence[str]) -> str:
    """The words as `shlex.join` gives them, but faster where none needs quotes."""
    return " ".join(words) if all(words) and _NO_QUOTES.fullmatch("".join(words)) else shlex.join(words)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f}s" if seconds < 9.95 else f"{seconds:.0f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(number: int | None) -> str:
    if number is None:
        return "unknown"
    if number < 2**20:
        return f"{number / 2**10:.0f} KiB"
    return f"{number / 2**30:.1f} GiB" if number >= 2**30 else f"{number / 2**20:.0f} MiB"


def short_path(path: str) -> str:
    return path.removeprefix(os.getcwd() + "/")


def place(run: RunStatus, path: str) -> str:
    return f"{run.tunnel.host}:{path}" if run.tunnel else short_path(path)


def elapsed(run: RunStatus) -> float | None:
    end = time.time() if run.state == State.RUNNING else run.ended
    return None if run.started is None or end is None else max(0.0, end - run.started)


def state_of(run: RunStatus) -> str:
    return f"{run.state} ({run.cause})" if run.cause else run.state


def state_and_detail(run: RunStatus) -> str:
    return f"{state_of(run)}: {run.detail}" if run.detail else state_of(run)


def code_of(run: RunStatus) -> str:
    """The id of a run's code, after those that its earlier attempts ran."""
    return ">".join([*run.earlier_code, run.code or ""])


def code_version(code: Code | None) -> str:
    """The id, and the commit that the code is or was changed from."""
    if not (code and code.commit):
        return code.shown_id if code else ""
    return f"{code.shown_id} ({'edited from ' if code.dirty else ''}commit {code.commit[:8]})"


def value(metric: Any) -> str:
    if isinstance(metric, int) and abs(metric) >= 1e20:
        from decimal import Decimal  # a float cannot hold all of these

        return f"{Decimal(metric):.4g}"
    if not isinstance(metric, float):
        return plain(str(metric))
    return f"{metric:.0f}" if 1e4 <= abs(metric) < 1e9 else f"{metric:.4g}"


def metrics_of(run: RunStatus) -> str:
    first = [name for name in dict.fromkeys(("step", run.objective or "", "loss")) if name in run.metrics]
    names = first + [name for name in run.metrics if name not in first and name != "completed"]
    return " ".join(f"{plain(name)}={value(run.metrics[name])}" for name in names[:_METRICS_SHOWN])


def tally(runs: Iterable[RunStatus]) -> str:
    counts = Counter(run.state for run in runs)
    return ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])


def no_runs(results_dir: str | None) -> str:
    return f"No runs in {results_dir}." if results_dir else "No runs were launched from this directory."


def spending(runs: Sequence[RunStatus]) -> str:
    """A sentence on GPU-hours and cost so far, or nothing for runs that had no GPU and no price."""
    gpu_hours, costs = sum(run.gpu_hours for run in runs), [run.cost for run in runs if run.cost is not None]
    unpriced = sum(run.cost is None and run.gpu_hours > 0 for run in runs)
    price = f"cost {money(sum(costs))}" + (f" plus {count(unpriced, 'run')} of unknown price" if unpriced else "")
    return f" So far {gpu_hours:.2f} GPU-hours, {price if costs else 'cost unknown'}." if gpu_hours or costs else ""


def short_ids(ids: list[str], room: int) -> list[str]:
    """Shorten ids to fit: drop the experiment they share, then most of their hash. Each still selects its run."""
    if max(map(len, ids), default=0) > room and len({name.partition("/")[0] for name in ids}) == 1:
        ids = [name.partition("/")[2] or name for name in ids]
    if max(map(len, ids), default=0) > room:
        cut = [_HASH_END.sub("", name) for name in ids]
        return cut if len(set(cut)) == len(cut) else ids
    return ids


def run_table(runs: Sequence[RunStatus], stream: TextIO, *, fit: bool = False) -> list[str]:
    """The lines of a table of runs. On a terminal, ids and metrics are cut to its width; with `fit`, all is."""
    from launcher.analysis import columns  # not at start-up

    coloured = is_terminal(stream)
    width = shutil.get_terminal_size().columns if coloured else sys.maxsize
    room = max(24, width // 2 - 4)
    rows = [("RUN", "STATE", "JOB", "GPU", "ATTEMPT", "CODE", "ELAPSED", "LATEST")]
    code_differs = len({one for run in runs for one in (*run.earlier_code, run.code) if one}) > 1
    for run, name in zip(runs, short_ids([run.id for run in runs], width - _OTHER_COLUMNS), strict=True):
        seconds = elapsed(run)
        rows.append((
            _shorten(name, room) if fit else name,
            state_of(run),
            run.job_id or "",
            ",".join(device[:12] for device in run.devices),
            str(run.attempt_count) if run.attempt_count > 1 else "",
            code_of(run) if code_differs else "",
            "" if seconds is None else duration(seconds),
            "  ".join(filter(None, (metrics_of(run), run.detail))),
        ))  # fmt: skip
    lines = []
    for run_or_heading, cells in zip([None, *runs], columns.padded(columns.without_empty(rows)), strict=False):
        style = run_or_heading.state if run_or_heading else "heading"
        line = "  ".join(cells).rstrip()
        if len(line) > width and (fit or not (run_or_heading and run_or_heading.detail)):
            line = line[: width + 1].rpartition(" ")[0].rstrip()  # half a number would read as another number
        if coloured:
            start, end = (0, len(line)) if style == "heading" else (len(cells[0]), len(cells[0] + cells[1]) + 2)
            line = line[:start] + paint(line[start:end], style, stream) + line[end:]
        lines.append(line)
    return lines


def refusal(refused: Refused, *, launching: bool) -> str:
    lines = list(dict.fromkeys(f"{problem.key}: {problem.message}" for problem in refused.problems))
    if not launching and len(lines) == 1:
        return lines[0]
    heading = count(len(lines), "problem")
    total = refused.total_runs
    if total and total > 1:
        affected = {problem.run for problem in refused.problems}
        heading += f" in {total if None in affected else len(affected):,} of {total:,} runs"
    if len(lines) > _MOST_PROBLEMS:  # every key gets a line before any gets a second
        seen: Counter[str] = Counter()
        ranks = {}
        for line in lines:
            key = line.partition(": ")[0]
            ranks[line] = seen[key] = seen[key] + 1
        lines = [*sorted(lines, key=ranks.__getitem__)[:_MOST_PROBLEMS], f"and {len(lines) - _MOST_PROBLEMS:,} more"]
    body = "".join("\n  " + line.replace("\n", "\n    ") for line in lines)
    return f"{heading}{'; nothing was submitted' if launching else ''}.{body}"


def _shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width // 2] + "…" + text[-(width - width // 2 - 1) :]
