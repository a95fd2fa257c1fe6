"""What a run executes: its command, arguments and params."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.base.paths import is_below
from launcher.config import schema
from launcher.config.assemble import Assembled, locate
from launcher.config.values import Spelled, Tree, flattened, is_within, plain
from launcher.plan.checks.formats import split_words
from launcher.plan.checks.visibility import ONLY_PROJECT
from launcher.plan.paths import Paths, Scan
from launcher.plan.report import Report
from launcher.runs.needs import Need
from launcher.runs.spec import Flags, Program, Snapshot

KINDS = ("script", "module", "command")
_SHELL_WORDS = frozenset({"&&", "||", "|", ">", ">>", "<", "2>&1"})


def words(report: Report, key: str, value: Any) -> list[tuple[str, str]]:
    """Command-line words, each with its key, from a string, a list or a map of named ones."""
    if isinstance(value, dict):
        named = ((f"{key}.{name}", item) for name, item in value.items() if item is not None)
        return [word for name, item in named for word in (_listed(name, item) or [(name, item)]) if word[1] != []]
    if not isinstance(value, str):
        return _listed(key, value)
    split = split_words(report, key, value)
    if operators := _SHELL_WORDS.intersection(split).intersection(value.split()):
        report.refuse(key, f"holds {min(operators)}, but no shell reads it. Write job.command: [bash, -c, '...'].")
    return _listed(key, split)


def _listed(key: str, value: Any) -> list[tuple[str, str]]:
    items = enumerate(value) if isinstance(value, list) else ()
    return [(f"{key}[{index}]", item) for index, item in items if item is not None]


def build_program(report: Report, job: schema.Job, scan: Scan, project: Path) -> Program:
    """Build the program but for its params, which differ by run. `project` is the checkout, if there is a source."""
    paths = replace(scan.paths, project=str(project))
    workdir = os.path.normpath(os.path.join(project, paths.translate(job.workdir or ".")))
    if job.workdir:
        _require(report, paths, "dir", "job.workdir", job.workdir, workdir)
    python = paths.translate(job.python or ("python3" if paths.is_far or paths.is_contained else sys.executable))
    # Not normalised or resolved: a virtual environment's python is a link that must be called by its own name.
    python = os.path.join(paths.home if paths.is_far else scan.paths.project, python) if "/" in python else python
    kind = next((kind for kind in KINDS if getattr(job, kind)), "command")
    target = _target(report, job, paths, project, workdir, python)
    uses_python = kind == "module" or job.distributed == "torchrun" or (job.script or "").endswith(".py")
    uses_python = uses_python or bool(job.requirements or (job.tracker and job.python))
    if uses_python and (job.python or paths.is_far) and not paths.is_contained:
        written = job.python if job.python and job.python != python else None
        report.needs.append(Need("program", "job.python", python, written, workdir=workdir))
    elif job.python and not uses_python:
        report.refuse("job.python", "is only used for a .py script, a module, torchrun or job.tracker. Remove it.")
    init_args = Scan(paths).words(words(report, "job.init_args", job.init_args))
    return Program(
        kind=kind,
        target=target,
        workdir=workdir,
        python=python,
        args=scan.words(words(report, "job.args", job.args)),
        pass_params=job.pass_params,
        flags=Flags(job.flags.join, job.flags.bools, job.flags.lists),
        resume_args=Scan(paths).words(words(report, "job.resume_args", job.resume_args)),
        distributed=job.distributed,
        init_args=None if job.init_args is None else init_args,
    )


def _target(report: Report, job: schema.Job, paths: Paths, project: Path, workdir: str, python: str) -> tuple[str, ...]:
    given = [f"job.{kind}" for kind in KINDS if getattr(job, kind)]
    if len(given) > 1:
        fix = f"For a program of your own add job=script, or set {given[1]}=null."
        report.refuse(given[0], f"{' and '.join(given)} are set, and a job runs only one. {fix}")
    for key, text in (("job.script", job.script), ("job.module", job.module), ("job.workdir", job.workdir)):
        if text and "${run:" in text:
            report.refuse(key, f"{text} must be known before the run starts, so it cannot hold ${{run:...}}.")
    if job.script:
        script = _script(paths.translate(job.script), paths, project, workdir)
        need = "file" if script.endswith((".py", ".sh", ".bash")) else "program"
        fix = ONLY_PROJECT if paths.is_far and not is_below(script, paths.project) else ""
        _require(report, paths, need, "job.script", job.script, script, workdir, fix)
        return (script,)
    if job.module:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", job.module) or job.module.endswith(".py"):
            report.refuse("job.module", f"{job.module!r} is not a module's name. For a file, use job.script.")
        elif not paths.is_contained and not job.module.startswith("launcher.jobs."):  # the worker brings those along
            report.needs.append(Need("module", "job.module", job.module, python=python, workdir=workdir))
        return (job.module,)
    command = words(report, "job.command", job.command)
    if not command:
        return ()
    first = paths.translate(command[0][1])
    if "${run:" not in first and ("/" in first or not paths.is_contained):
        _require(report, paths, "program", "job.command", command[0][1], first, workdir)
    # Apart, because a file named here is code, which no identity holds and which may be the image's own.
    rest = Scan(paths)
    target = (first, *rest.words(command[1:]))
    report.needs += rest.needs
    return target


def _script(name: str, paths: Paths, project: Path, workdir: str) -> str:
    """A script's path: from the project, else from workdir, which may not be visible from here."""
    found = locate(name, project, paths.behind(workdir))
    own = locate(name, project, None)
    is_hidden = not is_below(workdir, paths.project) and (paths.is_far or not paths.is_on_host(workdir))
    if found != own or (is_hidden and not os.path.exists(own)):
        return os.path.normpath(os.path.join(workdir, name))
    return own


def _require(
    report: Report, paths: Paths, kind: str, key: str, written: str, seen: str, workdir: str = "", fix: str = ""
) -> None:
    """Add a Need for the host's path, unless it is the image's own. Refuse a path that the container would lack."""
    if paths.is_on_host(whole := os.path.join(workdir, seen)):
        path, folder = paths.behind(seen), paths.behind(workdir) or None
        report.needs.append(Need(kind, key, path, None if written == path else written, workdir=folder, fix=fix))
    elif inside := paths.mounted_at(whole):
        report.refuse(key, f"{whole} is the host's path, which the container does not see. Did you mean {inside}?")
    elif (
        kind != "dir" and not written.startswith("/") and (written.startswith("~") or is_below(workdir, paths.project))
    ):
        fix = "Move it into the project, or mount its folder."
        report.refuse(key, f"{written} is outside the project and under no mount, so the container lacks it. {fix}")


def build_snapshot(report: Report, given: schema.Snapshot, is_serial: bool, is_far: bool) -> Snapshot | None:
    """The run's snapshot, or None. By default a run that may wait takes one. Over ssh it carries the code."""
    if is_far:
        fix = "Remove it, and use a mount for what is already there: ++mount_x=SOURCE:TARGET."
        if given.enabled is False:
            report.refuse("job.snapshot.enabled", f"is false, but the code travels as a snapshot. {fix}")
        if given.link:
            cause = f"{', '.join(given.link)} cannot be linked from the far side to this machine."
            report.refuse("job.snapshot.link", f"{cause} {fix}")
        return Snapshot()
    for index, glob in enumerate(given.link):
        if not glob or glob.startswith(("/", "~")) or ".." in glob.split("/"):
            fix = "Give a path or glob relative to it, such as data; other paths are never copied."
            report.refuse(f"job.snapshot.link[{index}]", f"{glob!r} is not inside the project. {fix}")
    enabled = not is_serial if given.enabled is None else given.enabled
    return Snapshot(tuple(os.path.normpath(glob) for glob in given.link)) if enabled else None


def changes(report: Report, assembled: Assembled, written: Tree, params: Tree, scan: Scan, style: str) -> Tree:
    """Program.overrides: what the script configs alone would not tell the job."""
    as_written = dict(flattened(written))
    final = dict(flattened(params))
    keys: list[str] = []
    for setting in assembled.given:
        if setting.prefix == "~" and style == "set" and _is_inside(setting.param, assembled.script_config.params):
            report.refuse(setting.key, "is in a script config, and --set cannot remove a key. Set it to null.")
        names = [setting.param] if setting.param in final else map(".".join, setting.param_paths())
        keys += [key for name in names for key in _touched(name, final)]
    keys += [key.removeprefix("job.params.") for key in scan.changed]
    overrides = {key: final[key] for key in keys if key in final}
    if style == "set":
        # The job parses `--set` itself, so it gets the text that was typed.
        for key, value in overrides.items():
            original = as_written.get(key)
            if isinstance(original, Spelled) and repr(plain(original)) == repr(value):
                overrides[key] = original.text
    return overrides


def _touched(key: str, final: Tree) -> list[str]:
    """The keys of `final` that a value given for this key changes: itself, or else those below or above it."""
    return [key] if key in final else [name for name in final if is_within(name, key) or is_within(key, name)]


def _is_inside(key: str, params: Tree) -> bool:
    return any(is_within(name, key) for name, _ in flattened(params))
