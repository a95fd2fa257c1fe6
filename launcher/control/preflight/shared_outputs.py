"""Notice runs that are told to write to one place."""

import os
from collections import defaultdict
from collections.abc import Iterator

from launcher.base.paths import is_below
from launcher.runs.outputs import named_outputs
from launcher.runs.spec import RunSpec
from launcher.snapshots.copies import Manifest

_COMPARED = 200  # runs; a path that a sweep shares shows among its first


def shared_outputs(runs: list[RunSpec], snapshot: Manifest | None) -> Iterator[str]:
    """A note for each place that several runs write to. A relative path is a run's own only within a snapshot."""
    linked = [link.path for link in (*snapshot.links, *snapshot.symlinks)] if snapshot else []
    users: dict[tuple[str, str, str], list[RunSpec]] = defaultdict(list)
    for spec in runs[:_COMPARED] if len(runs) > 1 else ():
        for name, path in dict.fromkeys(named_outputs(spec.program)):
            if "${" not in path and "://" not in path:
                users[name, path, os.path.normpath(os.path.join(spec.program.workdir, path))].append(spec)
    for (name, path, place), specs in users.items():
        inside = os.path.relpath(place, specs[0].project or "/")
        is_copied = snapshot and not any(is_below(inside, link) for link in ("..", *linked))
        if len(specs) > 1 and (os.path.isabs(path) or not is_copied):
            fix = f"For a place of each run's own, set it to ${{run:dir}}/{os.path.basename(place)}."
            yield f"several runs have {name} {path}, and may overwrite each other's files in {place}. {fix}"
