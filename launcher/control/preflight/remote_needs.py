"""Over ssh the project exists only as its snapshot, so what runs need from the project is looked up in that."""

import fnmatch
import os

from launcher.base.problems import Problem
from launcher.host.check import Needed
from launcher.host.needs import check_needs
from launcher.runs.needs import Need
from launcher.snapshots.copies import parents
from launcher.snapshots.selection import Tree


def settle(needs: list[Needed], project: str, tree: Tree) -> tuple[list[Needed], list[Problem]]:
    """Returns the needs that are left for the far side, and the problems of the others."""
    files = {entry.path for entry in tree.manifest.files} | {entry.path for entry in tree.manifest.symlinks}
    held = {".", *files}.union(*map(parents, files))
    remaining, problems = [], []
    for needed in needs:
        need = needed.need
        path = _in_project(need, project)
        if need.kind == "module":
            stem = os.path.normpath(os.path.join(path or ".", need.value.replace(".", "/")))
            if not (path and any(f"{stem}{suffix}" in held for suffix in ("", ".py"))):
                remaining.append(needed)
        elif path is None:
            remaining.append(needed)
        else:
            message = check_needs([need], {})[0]
            if not (message or path in held or fnmatch.filter(files, f"{path}*")):
                fix = "Put it on that machine and name it through a mount, or let git track it."
                message = f"{need.written or need.value} is not shipped, since it is ignored or holds results. {fix}"
            problems += [Problem(need.key, message, index) for index in needed.runs if message]
    return remaining, problems


def _in_project(need: Need, project: str) -> str | None:
    """The path from the project: of what is needed, or for a module of the folder that it is looked for in."""
    if need.kind == "program" and "/" not in need.value:
        return None
    path = need.workdir if need.kind == "module" else os.path.join(need.workdir or "", need.value)
    relative = os.path.relpath(path, project) if path and os.path.isabs(path) else ".."
    return None if relative.split("/")[0] == ".." else relative
