"""What a command leaves to scripts: its JSON and its exit code."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from launcher.cli.arguments import INCOMPLETE
from launcher.runs import states
from launcher.runs.states import State
from launcher.runs.status import RunStatus, as_json, strict_json


def output(flags: argparse.Namespace) -> TextIO:
    """Where text for people goes."""
    return sys.stderr if flags.json else sys.stdout


def finish(runs: list[RunStatus], flags: argparse.Namespace) -> int:
    """Print the JSON, if asked for, and return the exit code."""
    if flags.json:
        print_json(map(as_json, runs))
    return 0 if all(run.state in (State.COMPLETED, State.STOPPED, *states.LIVE) for run in runs) else INCOMPLETE


def latest(runs: Iterable[RunStatus]) -> list[RunStatus]:
    """Each run once, in the order of first appearance and with its last status."""
    return list({(run.tunnel, run.results_dir, run.id): run for run in runs}.values())


def print_json(objects: Iterable[dict[str, Any]]) -> None:
    print("[" + ",\n ".join(map(strict_json, objects)) + "]")
