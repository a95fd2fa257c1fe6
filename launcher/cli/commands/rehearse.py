"""`launcher rehearse`: prove that a job can be stopped and resumed, before a long queue wait."""

import shutil
import signal
import sys
import textwrap
import time
from typing import TextIO

from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import INCOMPLETE, Parser, add_json, add_overrides, command_parser, duration_s
from launcher.cli.display import text
from launcher.cli.display.summary import last_lines
from launcher.cli.outcome import output, print_json
from launcher.config.hydra.compose import compose
from launcher.control.launch import Request
from launcher.control.machines import Machines
from launcher.control.preflight import preflight
from launcher.plan.sweep import plan_sweep
from launcher.rehearse.checklist import Line, Verdict, checklist, is_safe
from launcher.rehearse.course import Progress, rehearse
from launcher.runs.states import State
from launcher.runs.status import RunStatus

_REMIND_S = 10.0
_SHORTEST_S = 5
_STYLES = {
    Verdict.OK: State.COMPLETED, Verdict.WARNING: State.INTERRUPTED, Verdict.FAILED: State.FAILED,
    Verdict.UNPROVEN: State.UNKNOWN,
}  # fmt: skip


def make_parser() -> Parser:
    parser = command_parser("rehearse")
    add_overrides(parser)
    about = "end by then, queue waits included (default: 15m)"
    parser.add_argument("--timeout", default="15m", metavar="T", help=about)
    add_json(parser, "the checklist on stdout, as JSON")
    return parser


def main(argv: list[str]) -> int:
    flags, began = make_parser().parse_intermixed_args(argv), time.monotonic()
    timeout_s, out, machines = _timeout(flags.timeout), output(flags), Machines()
    composition = compose(flags.overrides, multirun=flags.multirun, config_dirs=flags.config_dir)
    plan = plan_sweep(composition, look=machines.look)
    if plan.problems:
        preflight(plan, machines.only)  # which refuses it, with whatever else is wrong
    text.print_notes(plan.notes, out)
    if plan.runs[0].early_stop:
        print("note: early_stop does not apply to a rehearsal.", file=out)
    if plan.children:
        print("note: stages do not apply to a rehearsal.", file=out)
    if len(plan.runs) > 1:
        print(f"note: Only the first of {len(plan.runs):,} runs is rehearsed.", file=out)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the scratch run is cleared away then too
        signal.signal(number, signal.default_int_handler)
    lines = checklist(
        rehearse(Request(composition, plan, machines), timeout_s - (time.monotonic() - began), _progress(began, out))
    )
    if flags.json:
        print_json({"check": line.check, "verdict": line.verdict, "text": line.text} for line in lines)
    _print_checklist(lines, out)
    return 0 if is_safe(lines) else INCOMPLETE


def _timeout(given: str) -> float:
    timeout_s = duration_s("--timeout", given)
    if timeout_s < _SHORTEST_S:
        raise Refused(Problem("--timeout", f"{given} is too short to start a job twice. Give {_SHORTEST_S}s or more."))
    return timeout_s


def _progress(began: float, out: TextIO) -> Progress:
    last, due = "", 0.0

    def show(what: str, run: RunStatus) -> None:
        nonlocal last, due
        if what != last or time.monotonic() > due:
            last, due = what, time.monotonic() + _REMIND_S
            news = "  ".join(filter(None, (text.metrics_of(run), run.detail)))
            print(f"{text.duration(time.monotonic() - began):>6}  waiting for {what}  {news}".rstrip(), file=out)
            out.flush()

    return show


def _print_checklist(lines: list[Line], out: TextIO) -> None:
    width = shutil.get_terminal_size().columns if text.is_terminal(out) else sys.maxsize
    name_width = max(len(line.check) for line in lines)
    indent = " " * (name_width + 12)
    print(file=out)
    for line in lines:
        verdict = text.paint(f"{line.verdict:<8}", _STYLES[line.verdict], out)
        wrapped = textwrap.wrap(line.text, max(30, width - len(indent)), break_long_words=False, break_on_hyphens=False)
        print(f"{verdict}  {line.check:<{name_width}}  " + f"\n{indent}".join(wrapped), file=out)
        for said in last_lines(line.log_tail):
            print(f"{indent}| {said}", file=out)
    if is_safe(lines):
        print("\nThis job can be stopped and resumed.", file=out)
    elif any(line.verdict == Verdict.FAILED for line in lines):
        print("\nThis job would lose work.", file=out)
    else:
        print("\nThe rehearsal could not show that this job keeps its work.", file=out)
