"""Ask whoever owns a launch whether it is still being carried out."""

import functools

from launcher.executors import pool
from launcher.executors.slurm.queue import Poller
from launcher.runs.folder import Launch
from launcher.runs.status import Presence

_poller = functools.cache(Poller)


def ask_owner(results_dir: str, launch: Launch) -> Presence:
    owner = launch.owner
    if owner and owner.slurm:
        return _poller(owner.slurm.uid, owner.slurm.cluster).presence(results_dir, owner, owner.slurm)
    return pool.presence(owner) if owner else Presence(False)
