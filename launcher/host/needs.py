"""Check, on the machine that will run them, that runs have what they need."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import Optional

from launcher.base.problems import did_you_mean
from launcher.runs.needs import Need

_LEAST_FREE_BYTES = 200 << 20
_RECORD_BYTES, _RECORD_FILES = 32 << 10, 10  # what we ourselves write for a run
# Looks without importing: a package's import may take seconds, or need a GPU.
_FIND_MODULE = """
import importlib.machinery, importlib.util, sys
top, *parts = sys.argv[1].split(".")
spec = importlib.util.find_spec(top)
for part in parts:
    spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
sys.exit(0 if spec else 3)
"""


def check_needs(needs: list[Need], variables: dict[str, str]) -> list[Optional[str]]:
    """For each need, what is wrong, or None. `variables` are the job's PATH and PYTHONPATH, where it sets them."""
    env = {**os.environ, **variables}
    return [_check(need, env) for need in needs]


def check_results_dir(path: str, runs: int) -> Optional[str]:
    existing = path
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    where = path if existing == path else f"{path} cannot be created: {existing}"
    fix = "Choose another with results_dir=DIR."
    if not os.path.isdir(existing):
        return f"{where} is not a folder. {fix}"
    if not os.access(existing, os.W_OK | os.X_OK) or existing.split("/")[1] in ("proc", "sys"):
        return f"{where} is not writable. {fix}"
    disk = os.statvfs(existing)
    free, needed = disk.f_bavail * disk.f_frsize, _LEAST_FREE_BYTES + runs * _RECORD_BYTES
    if disk.f_blocks and free < needed:  # mounted buckets report no size
        return f"{path} is nearly full: {free >> 20} MB are free, and at least {needed >> 20} MB must be. {fix}"
    if disk.f_files and disk.f_favail < runs * _RECORD_FILES:
        return f"{path} is nearly full: it has room for only {disk.f_favail} more files. {fix}"
    return None


def _check(need: Need, env: Mapping[str, str]) -> Optional[str]:
    if need.kind == "module":
        return _check_module(need, env)
    if need.kind == "program":
        return _check_program(need, env)
    try:
        os.stat(need.value)
    except (FileNotFoundError, NotADirectoryError):
        if need.kind == "output" and not _matches(need.value):
            return _check_creatable(need)
        return None if need.kind in ("path", "output") and _matches(need.value) else _not_found(need)
    except (OSError, ValueError) as error:
        return f"cannot look at {need.value}: {getattr(error, 'strerror', error)}. {need.fix}".rstrip()
    if need.kind == "dir" and not os.path.isdir(need.value):
        return f"{need.value} is a file, not a folder. {need.fix}".rstrip()
    if need.kind == "file" and os.path.isdir(need.value):
        return f"{need.value} is a folder, not a file. {need.fix}".rstrip()
    return None


def _check_creatable(need: Need) -> Optional[str]:
    """Check a path that the job is to create.

    If not even its top folder is there, it is a typo or a disk that is not mounted.
    """
    above = need.value
    while not os.path.lexists(above):
        above = os.path.dirname(above)
    if above.strip("/") and os.path.isdir(above) and os.access(above, os.W_OK | os.X_OK):
        return None
    fix = "Correct the path, or list the key in job.unchecked."
    return f"{need.written or need.value} not found, and it is not to be created in {above}. {fix}"


def _matches(path: str) -> bool:
    """Whether the path matches anything as a glob, or as the prefix of files such as corpus.bin and corpus.idx."""
    patterns = [path, *(glob.escape(path) + separator + "*" for separator in "._-")]
    if path.endswith((".", "_", "-")):
        patterns.append(glob.escape(path) + "*")
    return any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns)


def _not_found(need: Need) -> str:
    folder, name = os.path.split(need.value.rstrip("/"))
    try:
        hint = did_you_mean(name, os.listdir(folder)[:2000])
    except OSError:
        hint = ""
    fix = need.fix or ("If the job creates it, list the key in job.unchecked." if need.kind == "path" else "")
    looked = f" (looked at {need.value})" if need.written and need.written != need.value else ""
    return f"{need.written or need.value} not found{looked}.{hint or (fix and ' ' + fix) or ' Correct the path.'}"


def _check_program(need: Need, env: Mapping[str, str]) -> Optional[str]:
    if "/" not in need.value:
        found = shutil.which(need.value, path=env.get("PATH"))
        return None if found else f"{need.value} is not on PATH. {need.fix or 'Install it, or give its full path.'}"
    path = os.path.join(need.workdir or "", need.value)
    if not os.path.isfile(path):
        return _not_found(Need("file", need.key, path, need.written, fix=need.fix))
    return None if os.access(path, os.X_OK) else f"{path} is not executable. Run: chmod +x {path}"


def _check_module(need: Need, env: Mapping[str, str]) -> Optional[str]:
    python = need.python or sys.executable
    try:
        workdir = need.workdir if need.workdir and os.path.isdir(need.workdir) else None
        command = [python, "-c", _FIND_MODULE, need.value]
        code = subprocess.run(command, cwd=workdir, env=env, capture_output=True, timeout=60).returncode
    except (OSError, subprocess.TimeoutExpired):
        return None  # the interpreter has a check of its own
    fix = need.fix or "Install it, or set job.python to an interpreter that has it."
    return f"{python} has no module {need.value}. {fix}" if code == 3 else None
