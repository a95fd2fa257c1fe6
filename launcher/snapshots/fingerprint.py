"""Fingerprint the code that a launch will run, so that a later command can mention that it has changed."""

import contextlib
import hashlib
import subprocess
from collections.abc import Iterable
from typing import Optional

from launcher.runs.folder import Code


def describe_code(project: str, scripts: Iterable[str]) -> Code:
    commit = head_commit(project)
    changes = git(project, "diff", "--no-ext-diff", "HEAD", "--", ".") if commit else None
    digest = hashlib.sha256((commit or "").encode() + (changes or b""))
    for script in sorted(scripts):  # which git may not track
        with contextlib.suppress(OSError), open(script, "rb") as file:
            digest.update(file.read(1 << 24))
    return Code(digest.hexdigest(), commit, None if changes is None else bool(changes))


def head_commit(folder: str) -> Optional[str]:
    return (git(folder, "rev-parse", "--verify", "HEAD") or b"").decode().strip() or None


def git(folder: str, *arguments: str) -> Optional[bytes]:
    try:
        done = subprocess.run(["git", "--no-optional-locks", "-C", folder, *arguments], capture_output=True)
    except OSError:
        return None
    return done.stdout if done.returncode == 0 else None
