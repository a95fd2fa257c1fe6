"""Tell whether a stored run is the planned one, where its hash alone does not say.

The first release gave one hash to `1.1` and `1.10`, and to all versions of an included file. And no hash holds how
params are passed, or the working folder.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Optional

from launcher.base.codec import altered
from launcher.base.paths import is_below
from launcher.runs.folder import HASH_DIGITS, Code, Launch
from launcher.runs.spec import RunSpec
from launcher.snapshots.copies import digest_of
from launcher.snapshots.fingerprint import git
from launcher.storage import stored_runs
from launcher.storage.stored_runs import StoredRun
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each
from launcher.storage.stores.protocol import Store
from launcher.worker.command.arguments import leaves
from launcher.worker.command.notation import yaml_value

UNPROVEN = (
    "its record is too old to show that its included config files and typed numbers were as they are now. "
    "If they have changed, add --rerun"
)


def under_earlier_hash(spec: RunSpec) -> RunSpec:
    return altered(spec, hash=spec.earlier_hash, earlier_hash=None)


def under_spare_hash(spec: RunSpec) -> RunSpec:
    """Another hash, for a run whose own is taken by one that got something different."""
    passing = _passing(spec.identity, {**vars(spec.program), "flags": vars(spec.program.flags)}, spec.project)
    text = json.dumps([spec.hash, passing], sort_keys=True)
    return altered(spec, hash=hashlib.sha256(text.encode()).hexdigest(), earlier_hash=None)


def differences(spec: RunSpec, launch: Launch, is_completed: bool) -> Iterator[str]:
    """What the job of this launch is known to have got that the planned one would not."""
    old, new = launch.run["program"], spec.program
    if old["pass_params"] == new.pass_params and (old["params"], old["overrides"]) != (new.params, new.overrides):
        yield from _text_differences(spec, old["params"], old["overrides"])
    if "included_files" in launch.run:
        yield from _include_differences(spec, launch.run["identity"])
    else:
        for path, digest in spec.included_files.items():
            if _digest_then(launch.code, spec.project, path) not in (None, digest):
                yield f"{path} has changed"
    # An unfinished run goes on, since mending these is the usual way to get it going.
    was = old["pass_params"], old["flags"], old["workdir"]
    is_recorded = bool(old["target"])  # a copy from a store does not say how its job was started
    if is_completed and is_recorded and was != (new.pass_params, vars(new.flags), new.workdir):
        before = _passing(spec.identity, old, launch.run["project"])
        after = _passing(spec.identity, {**vars(new), "flags": vars(new.flags)}, spec.project)
        yield from (
            f"{key}: {before[key]} -> {after[key]}" for key in after if before.get(key, after[key]) != after[key]
        )


def is_proven(spec: RunSpec, launch: Launch) -> bool:
    """Whether `differences` could look at all of the included files."""
    known = (_digest_then(launch.code, spec.project, path) for path in spec.included_files)
    return "included_files" in launch.run or all(known)


def may_be_taken_in_store(spec: RunSpec) -> bool:
    """Whether a number of this run could have been typed with more zeros, which a store's record would show."""
    params = spec.identity.get("params") if spec.storage.uri and spec.program.pass_params == "flags" else None
    return bool(params and re.search(r"\d\.\d", str(params)))


def differs_in_store(spec: RunSpec, stored: StoredRun) -> bool:
    if spec.program.pass_params == "flags" and any(_text_differences(spec, stored.params, {})):
        return True
    return "includes" in stored.identity and any(_include_differences(spec, stored.identity))


def is_proven_in_store(spec: RunSpec, stored: StoredRun) -> bool:
    has_includes = "includes" in stored.identity or "includes" not in spec.identity
    return has_includes and spec.program.pass_params != "set"


def found_in_stores(runs: dict[int, RunSpec], stores: dict[int, Store]) -> list[int]:
    """The indices of the runs that their stores have a place for. Each experiment is listed once."""
    experiments = {(store, runs[i].name) for i, store in stores.items()}
    known = {(store, name): set(store.children(name)) for store, name in experiments}
    return [i for i, store in stores.items() if runs[i].hash[:HASH_DIGITS] in known[store, runs[i].name]]


def read_from_stores(runs: dict[int, RunSpec]) -> dict[int, StoredRun]:
    """The newest record of each run that its store has. Raises OSError."""
    opened = functools.cache(open_store)
    stores = {i: opened(spec.storage.uri, spec.storage.endpoint_url) for i, spec in runs.items() if spec.storage.uri}
    there = found_in_stores(runs, stores)

    def read(index: int) -> Optional[StoredRun]:
        store, key = stores[index], stored_runs.run_key(runs[index])
        return stored_runs.read_stored(store, key, stored_runs.newest_generation(store, key))

    return {index: record for index, record in zip(there, each(read, there)) if record}


def _text_differences(spec: RunSpec, params: dict[str, Any], overrides: dict[str, Any]) -> Iterator[str]:
    """Yield the params that the job got as other text.

    Paths, and values that count as their `${...}`, may differ between the attempts of one run.
    """
    program = spec.program
    before, after = {**dict(leaves(params)), **overrides}, {**dict(leaves(program.params)), **program.overrides}
    for key, value in leaves(spec.identity.get("params", {})):
        if key in before and key in after and not set(str(value)) & set("/~$"):
            old, new = _as_text(before[key]), _as_text(after[key])
            if old != new and before[key] != after[key]:  # 1e5 may be recorded as 100000 or as 100000.0
                yield f"params.{key}: {old} -> {new}"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else yaml_value(json.loads(json.dumps(value, sort_keys=True)))


def _include_differences(spec: RunSpec, identity: dict[str, Any]) -> Iterator[str]:
    if identity.get("includes") != spec.identity.get("includes"):
        yield "its included config files have changed"


def _passing(identity: dict[str, Any], program: dict[str, Any], project: str) -> dict[str, str]:
    """The settings, outside the identity, that change what this job gets."""
    kinds = {type(value) for _, value in leaves(identity.get("params", {}))}
    found = {"job.pass_params": program["pass_params"]} if kinds else {}
    if program["pass_params"] == "flags":
        used = (name for name, kind in (("bools", bool), ("lists", list)) if kind in kinds)
        found.update({f"job.flags.{name}": program["flags"][name] for name in used})
    if is_below(program["workdir"], project):  # any other folder is a matter of the machine
        found["job.workdir"] = os.path.relpath(program["workdir"], project)
    return found


def _digest_then(code: Optional[Code], project: str, path: str) -> Optional[str]:
    """The digest that a file of the project had at a launch, if its snapshot or its commit still tells."""
    if code and code.snapshot:
        copy = os.path.normpath(f"{os.path.realpath(code.snapshot)}/{path}")
        if not path.startswith("..") and os.path.realpath(copy) == copy:  # a link leads to today's file
            with contextlib.suppress(OSError):
                return digest_of(copy)
    return _committed(project, code.commit, path) if code and code.commit and code.dirty is False else None


@functools.lru_cache(maxsize=1024)
def _committed(project: str, commit: str, path: str) -> Optional[str]:
    content = git(project, "cat-file", "--filters", f"{commit}:./{path}")
    return None if content is None else hashlib.sha256(content).hexdigest()
