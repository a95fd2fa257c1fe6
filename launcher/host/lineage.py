"""The runs that were made from others, and so are out of date once those start afresh."""

import os
from collections import defaultdict
from typing import Optional

from launcher.executors import registry
from launcher.runs.folder import find_ids
from launcher.runs.pending import WAITERS
from launcher.runs.spec import Origin
from launcher.runs.status import RunStatus, read_status


def descendants(results_dir: str, uids: set[str]) -> dict[str, list[RunStatus]]:
    """For each of these runs that has any: its children, their children and so on."""
    if not (uids and os.path.isdir(f"{results_dir}/{WAITERS}")):
        return {}
    children = defaultdict(list)  # by a parent's uid, the runs whose identity holds it
    for run in (read_status(results_dir, run_id, registry.presence) for run_id in find_ids(results_dir)):
        for parent in run.origin.parents if run.origin and run.origin.is_bound else ():
            children[parent.uid].append(run)
    found = {}
    for uid in uids & children.keys():
        below = {run.id: run for run in children[uid]}
        turn = list(below.values())
        while turn:
            turn = [child for run in turn for child in children.get(run.uid, ()) if child.id not in below]
            below.update({run.id: run for run in turn})
        found[uid] = list(below.values())
    return found


def is_outdated(wanted: Optional[Origin], stored: Optional[Origin]) -> bool:
    """Whether a stored child was made from parents that have since been started afresh."""
    if not (wanted and stored and wanted.is_bound and wanted.command):
        return False
    unknown = {parent.id for parent in (*wanted.parents, *stored.parents) if not parent.uid}  # by a damaged record
    now, then = ({parent.uid for parent in origin.parents if parent.id not in unknown} for origin in (wanted, stored))
    return now != then
