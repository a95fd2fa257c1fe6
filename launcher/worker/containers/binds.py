"""What a container sees of the host's files."""

import os
from collections.abc import Iterator
from typing import Optional

from launcher.base.paths import is_below
from launcher.runs.spec import Mount, RunSpec


def binds(spec: RunSpec, run_dir: str, snapshot: Optional[str], read_only: list[str]) -> list[Mount]:
    """The job's mounts, and what it needs at its own path. Parents come before what lies in them."""
    found = {mount.target: mount for mount in spec.environment.mounts}
    code = [snapshot, *sorted(_link_targets(snapshot))] if snapshot else [spec.project]
    for path in filter(None, code):
        if not _is_at_own_path(found, path):
            found.setdefault(path, Mount(path, path))
    found[run_dir] = Mount(run_dir, run_dir)
    workdir = spec.program.workdir
    if not _covering_mount(found, workdir) and workdir != "/" and os.path.isdir(workdir):
        found[workdir] = Mount(workdir, workdir)
    for path in read_only:
        if path.startswith("/") and not _is_at_own_path(found, path):
            found[path] = Mount(path, path, read_only=True)
    return [found[target] for target in sorted(found)]


def _covering_mount(mounts: dict[str, Mount], path: str) -> Optional[Mount]:
    above = [target for target in mounts if is_below(path, target)]
    return mounts[max(above, key=len)] if above else None


def _is_at_own_path(mounts: dict[str, Mount], path: str) -> bool:
    holder = _covering_mount(mounts, path)
    return bool(holder and holder.source == holder.target)


def _link_targets(folder: str) -> Iterator[str]:
    """Where a snapshot's absolute links lead, which is to what it left in the live project."""
    for parent, folders, files in os.walk(folder):
        for path in (f"{parent}/{name}" for name in (*folders, *files)):
            if os.path.islink(path) and os.path.isabs(target := os.readlink(path)) and os.path.exists(target):
                yield target
