"""Point a run at its snapshot instead of the live project."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from launcher.base.codec import NUMBERS, altered
from launcher.base.paths import is_below
from launcher.runs.spec import Environment, RunSpec
from launcher.snapshots.editable import import_roots

_PER_RUN = ("args", "resume_args", "init_args", "params", "overrides")
_PATH_END = re.compile(r"""[\s:,;'"\])}&|<>]""")
_MAX_ENDS = 16  # how many of those characters a path may hold and still be recognised inside longer text


def relocated(spec: RunSpec, snapshot: str) -> RunSpec:
    return next(all_relocated([spec], snapshot))


def all_relocated(specs: Iterable[RunSpec], snapshot: str) -> Iterator[RunSpec]:
    """Each spec with its paths moved into the snapshot. The disk is asked once about what the runs share."""
    environments: dict[object, tuple[Environment, Environment]] = {}
    code: dict[object, dict[str, Any]] = {}
    for spec in specs:
        if not spec.project:
            yield spec
            continue
        program, given = spec.program, spec.environment
        place = spec.project, spec.results_dir, program.python
        if (key := (*place, program.workdir, program.target, program.config_files)) not in code:
            code[key] = {
                "workdir": _path(program.workdir, spec, snapshot),
                "target": _value(program.target, spec, snapshot),
                "config_files": tuple(_path(path, spec, snapshot) for path in program.config_files),
            }
        if (setting := (*place, program.kind, program.target[:1], id(given))) not in environments:
            environments[setting] = _environment(spec, snapshot), given  # kept, so that its id stays its own
        own = {name: _value(value, spec, snapshot) for name in _PER_RUN if (value := getattr(program, name))}
        yield altered(spec, program=altered(program, **code[key], **own), environment=environments[setting][0])


def _environment(spec: RunSpec, snapshot: str) -> Environment:
    """The variables, pointed at the snapshot. PYTHONPATH precedes site-packages, so it overrules editable installs."""
    given = spec.environment
    values = _value(given.values, spec, snapshot)
    source = given.forwarded.get("PYTHONPATH")
    before = os.environ.get(source, "") if source else given.values.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    entries = [_path(entry, spec, snapshot) for entry in before.split(":")] if before else []
    for root in import_roots(spec):
        moved = _path(root, spec, snapshot)
        if moved != root and moved not in entries:
            entries.append(moved)
    environment, after = replace(given, values=values), ":".join(entries)
    return environment if after == before else environment.with_values({"PYTHONPATH": after})


def _value(value: Any, spec: RunSpec, snapshot: str) -> Any:
    if isinstance(value, dict):
        return {key: item if type(item) in NUMBERS else _value(item, spec, snapshot) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_value(item, spec, snapshot) for item in value)
    return _text(value, spec, snapshot) if isinstance(value, str) and spec.project in value else value


def _text(text: str, spec: RunSpec, snapshot: str) -> str:
    """Move the project's paths in a text. They may stand alone, after `--flag=`, in a list or in a shell line."""

    def swap(match: "re.Match[str]") -> str:
        rest = text[match.end() :]
        if rest[:1] == " " and " " not in text[: match.start()] and not rest.startswith(" -"):
            return spec.project  # a neighbour, such as "project copy"
        ends = [found.start() for found in _PATH_END.finditer(rest)][:_MAX_ENDS]
        for end in [len(rest), *reversed(ends)]:
            path = spec.project + rest[:end]
            if _is_in_snapshot(path, spec, snapshot):
                return snapshot
            if os.path.lexists(path):
                break
        return spec.project

    return re.sub(r"""(?<![^\s=:,;'"\[({<@])""" + re.escape(spec.project), swap, text)


def _path(path: str, spec: RunSpec, snapshot: str) -> str:
    return snapshot + path[len(spec.project) :] if _is_in_snapshot(path, spec, snapshot) else path


def _is_in_snapshot(path: str, spec: RunSpec, snapshot: str) -> bool:
    """Whether the snapshot has a copy of the path. For what it only links to, the live path is plainer."""
    plain = os.path.normpath(path)
    if not (is_below(path, spec.project) and is_below(plain, spec.project)) or is_below(plain, snapshot):
        return False
    if path == spec.program.python or "\0" in path:
        return False
    if is_below(plain, spec.results_dir) and not is_below(spec.project, spec.results_dir):
        return False
    if not os.path.isdir(snapshot):
        return os.path.exists(path) or not os.access(spec.project, os.X_OK)  # the project is on another machine
    if path == spec.project:  # most runs' working folder, which needs no walk
        return True
    there = snapshot + path[len(spec.project) :]
    return os.path.exists(there) and is_below(os.path.realpath(there), os.path.realpath(snapshot))
