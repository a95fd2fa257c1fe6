"""A run's identity: what decides its result, and nothing about where or when it runs.

Changing what is hashed orphans every stored run. The tests hold golden hashes.
"""

import contextlib
import functools
import glob
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from launcher.base.paths import is_below
from launcher.base.problems import Refused, did_you_mean
from launcher.base.secrets import is_secret_value
from launcher.config import edit, schema
from launcher.config.assemble import locate
from launcher.config.check import check
from launcher.config.files import decode
from launcher.config.hydra.overrides import Setting, split_key
from launcher.config.resolve.interpolate import NOW, Resolver
from launcher.config.resolve.resolvers import Unresolved
from launcher.config.values import Spelled, Tree, dotted, is_within, leaves, plain
from launcher.plan.paths import CONFIG_SUFFIXES
from launcher.plan.report import Report
from launcher.plan.sections.program import KINDS, words
from launcher.runs.spec import Program
from launcher.worker.command.notation import yaml_value

SMALL_BYTES = 1_000_000
COMMAND_KEYS = (*KINDS, "args", "env", "inputs", "init_from", "source")
# Module to the params added to that built-in job since its first release, with their defaults. At its default
# such a param is left out, so that runs from before it existed are still found.
LATER_PARAMS: dict[str, Tree] = {}

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def hash_of(report: Report, identity: Tree) -> str:
    text = _canonical(identity)
    if "\\u0000" in text:
        for keys, value in leaves(identity):
            key = dotted(keys[1:] if keys[0] == "include" else ("job", *keys))
            if NOW in str(value) or repr(NOW)[1:-1] in str(value):
                fix = "Use ${run:id} or ${run:dir} for a name of the run's own, or add the key to job.identity.exclude."
                report.refuse(key, f"${{now:...}} would make every launch a new run, never skipped or resumed. {fix}")
    return hashlib.sha256(text.encode()).hexdigest()


def command_identity(portable: Tree, exclude: list[str], project: Path, workdir: str | None) -> Tree:
    """The part that comes from COMMAND_KEYS."""
    job = check(schema.Job, _without({"job": portable}, exclude).get("job"), "job", [])
    script = job.script
    if script and not script.startswith("~"):
        script = locate(script, project, workdir)
        inside = is_below(script, str(project)) or not os.path.isabs(job.script or "")
        script = os.path.relpath(script, project) if inside else script
    env = {name: value for name, value in job.env.items() if value is not None}
    identity = {
        "script": script,
        "module": job.module,
        "command": [word for _, word in words(Report(), "", job.command)],
        "args": [word for _, word in words(Report(), "", job.args)],
        # Which variable holds a secret decides nothing, and a literal one, though refused, must not be kept.
        "env": {name: "secret" if is_secret_value(name, value) else value for name, value in env.items()},
        "inputs": {str(name): uri for name, uri in job.inputs.items() if uri is not None},
        "init_from": job.init_from,
        # Which repository the script is in. Its revision is code, which does not count.
        "source": job.source and (job.source.url or "").rstrip("/").removesuffix(".git"),
    }
    return {key: value for key, value in identity.items() if value}


def params_identity(report: Report, params: Tree, job: schema.Job, exclude: Sequence[str]) -> Tree:
    for key in exclude:
        name = key.removeprefix("job.params.")
        known = [dotted(keys) for keys, _ in leaves(params)] if name != key else []
        is_there = any(is_within(each, name) for each in known)
        if not is_there and (hint := did_you_mean(name, known)):
            report.refuse("job.identity.exclude", f"the job has no param {name}.{hint}")
    params = _counted(params, exclude)
    later = LATER_PARAMS.get(job.module or "", {})
    if later or (job.pass_params == "flags" and None in params.values()):
        unset = {key for key, value in params.items() if value is None and job.pass_params == "flags"}
        unset.update(key for key, default in later.items() if params.get(key) == default)
        params = {key: value for key, value in params.items() if key not in unset}
    return params


def as_passed(params: Tree, written: Tree, program: Program, exclude: Sequence[str]) -> Tree:
    """`params` with each number that reaches the job in a spelling of its own as that text."""
    if program.pass_params == "flags":
        typed: Tree = _with_versions(params, _counted(written, exclude))  # so that the items of lists pair up
        return typed
    for key, text in program.overrides.items() if program.pass_params == "set" else ():
        if isinstance(text, str):
            params = _with_text(params, key, text)
    return params


def _with_versions(node: Any, written: Any) -> Any:
    if isinstance(node, dict) and isinstance(written, dict):
        return {key: _with_versions(value, written.get(key)) for key, value in node.items()}
    if isinstance(node, list) and isinstance(written, list):
        return list(map(_with_versions, node, written))
    return written.text if isinstance(written, Spelled) and written.may_be_version else node


def _with_text(params: Tree, key: str, text: str) -> Tree:
    if isinstance(params.get(key), int | float):
        return params if text == yaml_value(params[key]) else {**params, key: text}
    name, _, rest = key.partition(".")
    return {**params, name: _with_text(params[name], rest, text)} if isinstance(params.get(name), dict) else params


def is_excluded(key: str, exclude: Sequence[str]) -> bool:
    return any(is_within(key, each) or key.startswith(f"{each}[") for each in exclude)


def excluded_keys(report: Report, names: Iterable[str]) -> list[str]:
    """Check job.identity.exclude, and return its whole keys. A bare name is a param."""
    keys = [name if name.startswith(("job.", "hardware.")) else f"job.params.{name}" for name in names]
    for key in keys:
        if key != "hardware.gpus" and split_key(key)[:2] not in [("job", part) for part in (*COMMAND_KEYS, "params")]:
            report.refuse("job.identity.exclude", f"{key} is not part of an identity. Remove it from the list.")
    return keys


def included(report: Report, resolver: Resolver, keys: Iterable[str]) -> Tree:
    """The values of the keys in job.identity.include. A group counts as the name of its chosen option."""
    values = {}
    for key in keys:
        try:
            values[key] = plain(resolver.select(f"hydra.runtime.choices.{key}" if key in schema.GROUPS else key))
        except Unresolved as error:
            report.refuse("job.identity.include", str(error).replace(f"${{{key}}} refers to", f"{key} is"))
    return values


class FileDigests:
    """Digests of files, each read once for the sweep."""

    def __init__(self, project: Path) -> None:
        self._project = project
        self._digest = functools.cache(_digest_if_readable)

    def named(self, files: Iterable[tuple[str, str, str]], workdir: str, exclude: Sequence[str]) -> dict[str, str]:
        """The small config files that params or arguments name, by the name that was written."""
        digests = {}
        for key, written, path in files:
            counts = (not key or written.endswith(CONFIG_SUFFIXES)) and not is_excluded(key, exclude)
            if counts and (digest := self._digest(os.path.join(workdir, path), small=True)):
                digests[written] = digest
        return digests

    def listed(self, report: Report, patterns: Iterable[tuple[str, str]]) -> dict[str, str]:
        """The digests of job.identity.files, from each pattern as written and as translated."""
        digests = {}
        for written, pattern in patterns:
            names = sorted(glob.glob(pattern, root_dir=self._project, recursive=True)) or [pattern]
            found = [digest for name in names if (digest := self._digest(os.path.join(self._project, name)))]
            if not found:
                report.refuse("job.identity.files", f"{written} matches no readable file. For a folder, write DIR/**.")
            digests[written] = found[0] if len(found) == 1 else hashlib.sha256("".join(found).encode()).hexdigest()
        return digests


def _digest_if_readable(path: str, *, small: bool = False) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and not (small and os.path.getsize(path) > SMALL_BYTES):
            return read_digest(path)
    return None


def read_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        data = file.read(SMALL_BYTES + 1)
        if path.endswith(CONFIG_SUFFIXES) and len(data) <= SMALL_BYTES:
            with contextlib.suppress(UnicodeError):
                data = decode(data).encode()  # a checkout on Windows is the same config
        while data:
            digest.update(data)
            data = file.read(SMALL_BYTES)
    return digest.hexdigest()


def _counted(params: Tree, exclude: Sequence[str]) -> Tree:
    return _without({"job": {"params": params}}, exclude)["job"].get("params", {}) if exclude else params


def _without(tree: Tree, keys: Iterable[str]) -> Any:
    for key in keys:
        with contextlib.suppress(Refused):
            tree = edit.apply(tree, Setting("~", key, None))
    return tree
