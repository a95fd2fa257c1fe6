"""`launcher show`."""

import json
import shlex
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from launcher.analysis import columns
from launcher.base import codec
from launcher.cli import stores
from launcher.cli.arguments import Parser, add_json
from launcher.cli.display import lineage, text
from launcher.cli.outcome import print_json
from launcher.control import query
from launcher.executors import registry
from launcher.host.query import History
from launcher.runs.folder import Launch
from launcher.runs.pending import is_pending
from launcher.runs.states import State, when_cancelled
from launcher.runs.status import RunStatus, as_json
from launcher.worker.command.arguments import leaves


def make_parser() -> Parser:
    parser = stores.parser_for("show", one=True)
    add_json(parser)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    if stored := stores.select_one(flags):
        from launcher.cli.display.stored_run import describe  # not at start-up

        about = describe(stored, flags.endpoint_url)
        _print(stored.run, about.history, about.listed, about.fields if flags.json else None, about.facts)
        stores.mention_code([stored])
        return 0
    listed = query.listed(flags.results_dir, with_pending=True)
    run = query.select_one(flags.run, listed)
    history = History([], []) if is_pending(run.id) else query.history(run)
    launch = history.launches[-1] if history.launches else None
    _print(run, history, listed, as_json(run) if flags.json else None, _facts(run, launch))
    return 0


def _print(
    run: RunStatus,
    history: History,
    listed: list[RunStatus],
    fields: dict[str, Any] | None,
    facts: Iterable[tuple[str, str | None]],
) -> None:
    """Print JSON if given its `fields`, and else text."""
    ancestors, children = lineage.ancestors(run, listed), lineage.children(run, listed)
    if fields:
        relatives = {"ancestors": list(map(asdict, ancestors)), "children": [child.id for child in children]}
        print_json([{**fields, **relatives, **json.loads(codec.dumps(history))}])
        return
    text.print_facts([("id", run.id), ("state", text.state_and_detail(run)), *facts])
    text.print_facts(lineage.facts(run, ancestors, children))
    for heading, values in (("params", dict(leaves(run.params))), ("metrics", run.metrics)):
        if values:
            print(f"\n{heading}", *(f"  {name}: {text.plain(str(value))}" for name, value in values.items()), sep="\n")
    if history.attempts:
        print("", *text.table(columns.without_empty(list(_attempt_rows(run, history)))), sep="\n")


def _facts(run: RunStatus, launch: Launch | None) -> Iterator[tuple[str, str | None]]:
    yield "host", run.tunnel.host if run.tunnel else None
    yield "folder", None if is_pending(run.id) else run.dir
    yield "log", run.log
    yield "executor", run.executor
    if run.job_id:
        yield registry.executor(run.executor or registry.DEFAULT).traits.job_noun, run.job_id
    yield "command", shlex.join(run.command)
    if launch:
        spec = launch.spec()
        yield "workdir", spec.program.workdir
        yield "snapshot", launch.code.snapshot if launch.code else None
        yield "hash", spec.hash
        yield "mounts", ", ".join(f"{mount.source}:{mount.target}" for mount in spec.environment.mounts)
        yield "variables", ", ".join([*spec.environment.values, *spec.environment.forwarded])


def _attempt_rows(run: RunStatus, history: History) -> Iterator[tuple[str, ...]]:
    yield "ATTEMPT", "STARTED", "ELAPSED", "STATE", "EXIT", "HOST", "GPU", "CODE", "RESUMED FROM"
    codes = {launch.number: launch.code for launch in history.launches}
    for attempt in history.attempts:
        code = codes.get(attempt.launch)
        ending, cause = (
            when_cancelled(attempt.detail)[:2] if attempt.state == State.CANCELLED else (attempt.state, attempt.cause)
        )
        state = f"{ending} ({cause})" if cause else ending
        is_current = not attempt.ended and attempt.state != State.UNKNOWN  # a store keeps only the last ending
        seconds = attempt.ended - attempt.started if attempt.ended else text.elapsed(run) if is_current else None
        yield (
            str(attempt.number),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.started)) if attempt.started else "",
            "" if seconds is None else text.duration(seconds),
            text.state_of(run) if is_current else state,
            "" if attempt.exit_code is None else str(attempt.exit_code),
            attempt.worker.host,
            " ".join(filter(None, (",".join(attempt.devices), attempt.gpu_name))),
            text.code_version(code),
            (attempt.resumed_from or "").removeprefix(run.dir + "/"),
        )
