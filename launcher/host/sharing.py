"""Results folders that a group shares: what all users write to stays open to them, whatever the umask."""

import contextlib
import os
import pwd
import stat
from collections.abc import Iterable
from typing import Optional

from launcher.executors.registry import PACKAGES
from launcher.runs.folder import RECORDS, SET_ASIDE
from launcher.runs.pending import PENDING
from launcher.snapshots.copies import with_parents

# The folders below RECORDS that commands write to.
OF_EVERY_LAUNCH = (
    "blobs",
    "code",
    "dispatchers",
    "inputs",
    "launching",
    "libraries",
    "rehearsals",
    "snapshots",
    "sweeps",
    "workers",
    *PACKAGES,
)
# Opened too, but a launch that has no use for them is not refused if they are closed.
OF_FEATURES = ("contests", "held", "notices", f"notices/{PENDING}", "packs", "parents", "shells", "waiters")
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def open_to_group(results_dir: str, experiments: list[str]) -> None:
    """Give the folders above the runs the results folder's group and mode. A run's own folder stays its owner's."""
    if not os.path.isdir(results_dir):
        return
    top = os.stat(results_dir)
    umask = os.umask(0o022)
    os.umask(umask)
    if not top.st_mode & _OTHERS_WRITE & umask:
        return
    blobs = [f"{results_dir}/{RECORDS}/blobs/{number:02x}" for number in range(256)]
    features = [*(f"{RECORDS}/{name}" for name in OF_FEATURES), *(f"{name}/{PENDING}" for name in experiments)]
    for path in [*_common_folders(results_dir, experiments), *blobs, *(f"{results_dir}/{name}" for name in features)]:
        with contextlib.suppress(PermissionError):  # it is another user's, or we are outside the group
            os.makedirs(path, exist_ok=True)
            found = os.stat(path)
            if found.st_uid == os.getuid() and (top.st_mode & ~found.st_mode or found.st_gid != top.st_gid):
                os.chmod(path, stat.S_IMODE(found.st_mode | top.st_mode))
                os.chown(path, -1, top.st_gid)


def closed_to_us(results_dir: str) -> Optional[str]:
    """Why this user cannot launch into a results folder that is itself writable."""
    cause = why_closed(_common_folders(results_dir, []))
    fix = "Their next launch there opens it, if the results folder is writable for its group"
    return cause and f"{cause}. {fix}. Or choose another results_dir."


def why_closed(folders: Iterable[str]) -> Optional[str]:
    """Name the first of these folders that this user cannot write to, and its owner."""
    closed = next((path for path in folders if not is_open(path)), None)
    return closed and f"{closed} is not writable, and belongs to {owner_of(closed)}"


def is_open(path: str) -> bool:
    return os.access(path, os.W_OK | os.X_OK) or not os.path.exists(path)


def owner_of(path: str) -> str:
    uid = os.stat(path).st_uid
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def _common_folders(results_dir: str, experiments: list[str]) -> list[str]:
    """The folders that every user must be able to write to.

    An experiment may be nested, as the folders above a run_name are.
    """
    above_runs = [f"{name}/{SET_ASIDE}" for name in experiments]
    ours = [RECORDS, *(f"{RECORDS}/{name}" for name in OF_EVERY_LAUNCH)]
    names = [*ours, *sorted(with_parents(experiments)), *above_runs]
    return [os.path.normpath(f"{results_dir}/{name}") for name in names]
