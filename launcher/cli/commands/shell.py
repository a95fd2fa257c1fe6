"""`launcher shell`."""

import os
import shlex
import time
from dataclasses import asdict

from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import Parser, duration_s, runs_parser
from launcher.cli.display import text
from launcher.cli.outcome import print_json
from launcher.control import query
from launcher.host import shell as host
from launcher.runs.pending import is_pending
from launcher.runs.spec import Tunnel
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.transport import calls, connection
from launcher.worker.shell import attached
from launcher.worker.shell.request import Shell


def make_parser() -> Parser:
    parser = runs_parser("shell", one=True)
    parser.add_argument("--time", metavar="T", help="end the shell after this long (default on Slurm: 1h at most)")
    parser.add_argument("--current-code", action="store_true", help="use the project's files, not the run's snapshot")
    parser.add_argument("--dry-run", action="store_true", help="show what would be started; write and start nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run: print only a JSON list of one object")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    if flags.json and not flags.dry_run:
        raise Refused(Problem("--json", "a shell prints what its commands print. Add --dry-run, or leave it out."))
    time_s, run = _time(flags.time), _run(flags.run, flags.results_dir)
    if flags.current_code and run.tunnel:
        fix = "Edit the shell's copy, or launch again."
        raise Refused(Problem("--current-code", f"{run.tunnel.host} has only snapshots of the project. {fix}"))
    token = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    shell = Shell(run.results_dir, run.id, run.launch, token, time_s, flags.current_code)
    names = calls.call(run.tunnel, host.check, shell)
    if flags.dry_run:
        _show(calls.call(run.tunnel, host.preview, shell), run, as_json=flags.json)
        return 0
    if not run.tunnel:
        return host.open_shell(shell)
    return _open_far(run.tunnel, run.executor, shell, names)


def _open_far(tunnel: Tunnel, executor: str, shell: Shell, names: list[str]) -> int:
    from launcher.executors.requests import requests  # slow to import

    attached.exit_on_hangup()
    with requests(executor).shell_tunnel(tunnel, lambda: calls.call(tunnel, host.preview, shell).request) as way:
        calls.forward(way, names)
        arguments = calls.call(way, host.far_command, shell, names)
        return attached.run_attached(connection.attached_command(way, arguments), is_relay=True)


def _time(given: str | None) -> float | None:
    time_s = None if given is None else duration_s("--time", given)
    if time_s is not None and time_s <= 0:
        raise Refused(Problem("--time", f"{given} leaves no time. Give a duration such as 30m."))
    return time_s


def _run(word: str | None, results_dir: str | None) -> RunStatus:
    only_stored = "a store lacks a run's code and environment. Launch the run here, and open a shell for that."
    for given in (word, results_dir):
        if given and "://" in given:
            raise Refused(Problem(given, only_stored))
    run = query.select_one(word, query.listed(results_dir, with_pending=True))
    if is_pending(run.id):
        raise Refused(Problem(run.id, "is no run yet, as it waits for its parents. Name a run that has been started."))
    if run.state == State.UNKNOWN and not run.launch:
        raise OSError(run.detail)
    return run


def _show(preview: host.Preview, run: RunStatus, *, as_json: bool) -> None:
    where = run.tunnel.host if run.tunnel else None
    if as_json:
        print_json([{**asdict(preview), "host": where}])
        return
    facts = {
        "id": preview.id,
        "host": where,
        "request": preview.request,
        "scratch": preview.scratch,
        "code": f"a copy of {preview.code}" if preview.code else "the project's own files",
        "workdir": preview.workdir,
        "shell": shlex.join(preview.shell),
        "run": shlex.join(preview.command),
    }
    text.print_facts(facts.items())
