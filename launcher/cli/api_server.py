"""One call of launcher.api, in the project's folder: a JSON request on stdin, and a JSON answer on stdout."""

import contextlib
import io
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher.base import codec
from launcher.base.problems import Problem, Refused
from launcher.cli import stores
from launcher.cli.arguments import command_module
from launcher.cli.display import text
from launcher.control import query
from launcher.control.follow import follow
from launcher.host.decision import Decision
from launcher.runs import states
from launcher.runs.status import RunStatus, as_json

if TYPE_CHECKING:
    from launcher.control.launch import Request

Json = dict[str, Any]
_CALLER = os.getppid()


class _TimedOut(Exception):
    """A wait has passed its deadline. Not TimeoutError, which a network can raise too."""


def main() -> None:
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a plugin prints must not get into the answer
    question, *arguments = json.load(sys.stdin)
    questions: dict[str, Callable[..., Any]]
    questions = {"sweep": _sweep, "select": _select, "wait": _wait, "cancel": _cancel, "command": _command}
    try:
        answer: Json = {"value": questions[question](*arguments)}
    except Refused as refusal:
        problems = ((each.key, each.message.replace("Add -m", "Pass multirun=True")) for each in refusal.problems)
        answer = {"problems": list(dict.fromkeys(problems))}
    except (OSError, _TimedOut) as error:
        answer = {"error": str(error), "timed_out": isinstance(error, _TimedOut)}
    with out:
        out.write(codec.dumps(answer))


def _sweep(
    overrides: list[str],
    config_dirs: list[str],
    multirun: bool,
    rerun: bool,
    stale: bool,
    dry_run: bool,
    stage: list[Any] | None,
) -> list[Json]:
    from launcher.config.hydra.compose import compose  # the other questions need no Hydra
    from launcher.control.launch import Request, launch

    if rerun and stale:
        raise Refused(Problem("rerun_stale", "picks some runs, and rerun all. Pass one of the two."))
    request = _stage(stage[0], stage[1], overrides, multirun, config_dirs) if stage else None
    request = request or Request(compose(overrides, multirun=multirun, config_dirs=config_dirs))
    request, answers = replace(request, rerun=rerun, rerun_stale=stale, dry_run=dry_run), []
    for launched in launch(request):
        if launched.interrupts:
            raise KeyboardInterrupt
        if launched.is_awaited:
            _follow(launched.runs)
        for run, decision in zip(launched.runs, launched.decisions, strict=True):
            answers.append(_answer(run, decision, launched.checked.notes, exists=bool(run.launch) or not dry_run))
    if request.study.stopped:
        for answer in answers:
            answer["notes"].append(f"the study stopped early: {request.study.stopped}")
    return answers


def _stage(names: list[str], keys: Json, overrides: list[str], multirun: bool, config_dirs: list[str]) -> "Request":
    from launcher.cli.commands.after import stage_request
    from launcher.cli.parents import Places
    from launcher.config import schema
    from launcher.config.check import check

    problems: list[Problem] = []
    stage = check(schema.Stage, {**keys, "set": overrides}, "", problems)
    if problems:
        raise Refused(*problems)
    return stage_request(stage, names, multirun, config_dirs, Places(None, None))


def _command(command: str, words: list[str], is_json: bool) -> Any:
    """Run a command, and return what it prints."""
    data, said = io.BytesIO(), io.StringIO()
    printed = io.TextIOWrapper(data, "utf-8", "replace", write_through=True)  # logs are written as bytes
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(said):
            code = command_module(command).main(words)
    except SystemExit:  # from argparse
        raise Refused(Problem(command, said.getvalue().rpartition("error: ")[2].strip())) from None
    if code:
        raise OSError(said.getvalue().strip())
    return json.loads(data.getvalue()) if is_json else data.getvalue().decode(errors="replace")


def _select(names: list[str], results_dir: str | None) -> list[Json]:
    here, stored = stores.select(names, results_dir, None)
    there = [{**_answer(one.run), **stores.stored_json(one), "handle": {}} for one in stored]
    return [*map(_answer, here), *there]


def _wait(handles: list[Json], deadline: float | None) -> list[Json]:
    runs = _refreshed(codec.decode(list[RunStatus], handles))
    _follow(runs, deadline)
    return list(map(_answer, runs))


def _cancel(handles: list[Json], now: bool) -> list[Json]:
    query.cancel_with_started([run for run in codec.decode(list[RunStatus], handles) if not run.elsewhere], at_once=now)
    return _wait(handles, None)


def _refreshed(runs: list[RunStatus]) -> list[RunStatus]:
    fresh = iter(query.refresh([run for run in runs if not run.elsewhere]))
    return query.with_started([run if run.elsewhere else next(fresh) for run in runs])


def _follow(runs: list[RunStatus], deadline: float | None = None) -> None:
    for _ in follow(runs):
        if os.getppid() != _CALLER:
            sys.exit(1)
        if deadline is not None and time.time() >= deadline:
            unended = [run for run in runs if run.state in states.MAYBE_LIVE and not run.elsewhere]
            if unended:
                raise _TimedOut(f"{len(unended):,} of {text.count(len(runs), 'run')} did not end in time.")


def _answer(run: RunStatus, decision: Decision | None = None, notes: Sequence[str] = (), exists: bool = True) -> Json:
    """A run as JSON for the API, with the handle by which a later call finds it again."""
    handle = run if run.elsewhere else {key: getattr(run, key) for key in ("id", "results_dir", "state", "tunnel")}
    action, own = (decision.action, decision.notes) if decision else (None, ())
    return {**as_json(run), "action": action, "notes": [*own, *notes], "handle": handle if exists else None}
