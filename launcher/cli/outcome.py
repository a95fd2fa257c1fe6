"""What a command leaves to scripts: its JSON and its exit code."""

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from launcher.cli.arguments import INCOMPLETE
from launcher.runs import states
from launcher.runs.states import State
from launcher.runs.status import RunStatus

_JSON_KEYS = ("id", "dir", "state", "cause", "exit_code", "attempt_count", "params", "metrics", "command", "devices",
              "name", "detail", "log", "started", "ended", "gpu_hours", "cost")  # fmt: skip


def output(flags: argparse.Namespace) -> TextIO:
    """Where text for people goes."""
    return sys.stderr if flags.json else sys.stdout


def finish(runs: list[RunStatus], flags: argparse.Namespace) -> int:
    """Print the JSON, if asked for, and return the exit code."""
    if flags.json and not getattr(flags, "dry_run", False):
        print_json(map(as_json, runs))
    return 0 if all(run.state in (State.COMPLETED, *states.LIVE) for run in runs) else INCOMPLETE


def latest(runs: Iterable[RunStatus]) -> list[RunStatus]:
    """Each run once, in the order of first appearance and with its last status."""
    return list({(run.tunnel, run.results_dir, run.id): run for run in runs}.values())


def as_json(run: RunStatus) -> dict[str, Any]:
    return {
        **{key: getattr(run, key) for key in _JSON_KEYS},
        "slurm_job_id": run.job_id,
        "host": run.tunnel and run.tunnel.host,
    }


def print_json(objects: Iterable[dict[str, Any]]) -> None:
    print("[" + ",\n ".join(map(_strict_json, objects)) + "]")


def _strict_json(data: Any) -> str:
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:  # a param such as clip=inf
        return json.dumps(json.loads(json.dumps(data), parse_constant=str))
