"""Folders that are fetched once for all runs, and fetched again if a job has changed them."""

import hashlib
import json
import os
import shutil
from typing import Callable

from launcher.base.locks import file_lock
from launcher.storage.stores.common import sha256_of
from launcher.storage.stores.protocol import Damaged


def cached(cache_dir: str, identity: object, fill: Callable[[str], dict[str, str]]) -> str:
    """The folder that `fill` filled, now or earlier. `fill` returns the SHA-256s that it knows, by path.

    It finds what an earlier one left when it was killed or failed, unless that one raised Damaged.
    """
    entry = os.path.join(os.path.abspath(cache_dir), hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24])
    record, staging = entry + ".json", entry + ".partial"
    os.makedirs(cache_dir, exist_ok=True)
    with file_lock(entry + ".lock", required=True):
        if _intact(entry, record):
            return entry
        for path in (record, entry):
            remove(path)
        os.makedirs(staging, exist_ok=True)
        try:
            known = fill(staging)
            files = {
                os.path.relpath(path, staging): [_stamp(path), known.get(path) or sha256_of(path)]
                for path in files_below(staging)
            }
            os.rename(staging, entry)
        except Damaged:
            remove(staging)
            raise
        with open(record, "w", encoding="utf-8") as file:  # a torn one does not parse
            json.dump(files, file)
    return entry


def _intact(entry: str, record: str) -> bool:
    """Whether an entry is as recorded. Hashes only the files that may have been touched since."""
    try:
        with open(record, encoding="utf-8") as file:
            files, recorded_ns = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        for name, (stamp, sha256) in files.items():
            path = os.path.join(entry, name)
            if not (_stamp(path) == stamp and stamp[-1] < recorded_ns) and sha256_of(path) != sha256:
                return False
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError, AttributeError):
        return False
    return bool(files)


def _stamp(path: str) -> list[int]:
    stat = os.stat(path)
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def files_below(folder: str) -> list[str]:
    return sorted(os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)
