"""Folders of the machine's cache that a tool fills once, however many runs want them at the same time."""

import contextlib
import hashlib
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import Callable, Optional

from launcher.base import records
from launcher.base.locks import file_lock
from launcher.base.secrets import masked

_LAST_LINES = 12


def cached_path(kind: str, *key: object) -> str:
    root = os.path.expanduser(os.environ.get("LAUNCHER_CACHE_DIR") or "~/.cache/launcher")
    return os.path.join(os.path.abspath(root), kind, hashlib.sha256(repr(key).encode()).hexdigest()[:20])


def is_built(folder: str) -> bool:
    return os.path.exists(f"{folder}.done") and os.path.isdir(folder)


def note_use(folder: str) -> None:
    """Date a built folder's last use, which `launcher clean` goes by."""
    with contextlib.suppress(OSError):
        os.utime(f"{folder}.done")


def build_once(folder: str, build: Callable[[int], None]) -> None:
    """Fill a folder unless it is built: in place, since an environment cannot be moved, and always from empty.

    `build` is given the lock to hand to its tools, so that one that outlives us still keeps others out.
    """
    done = f"{folder}.done"
    if is_built(folder):
        return
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with file_lock(f"{folder}.lock") as lock:
        if is_built(folder):
            return
        records.remove(done)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        os.mkdir(folder)
        build(lock)
        open(done, "w").close()


def run_tool(
    what: str,
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    cwd: Optional[str] = None,
    lock: Optional[int] = None,
    timeout_s: Optional[float] = None,
) -> str:
    """Run a command and return its output. Raises OSError with its last lines, secrets masked."""
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s,
            pass_fds=() if lock is None else (lock,), encoding="utf-8", errors="replace",
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise OSError(f"{what} did not answer within {timeout_s:g} s") from None
    except OSError as error:
        raise OSError(f"{what} could not be started: {error.filename or command[0]}: {error.strerror}") from None
    if done.returncode:
        said = masked(done.stdout + done.stderr, env)
        lines = [line for line in said.splitlines() if line.strip()][-_LAST_LINES:]
        raise OSError("\n    ".join([f"{what} failed (exit {done.returncode}):", *lines]))
    return done.stdout
