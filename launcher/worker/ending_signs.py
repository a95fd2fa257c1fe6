"""Gather what is known about how a job ended."""

import os
import signal
from typing import Optional

from launcher.hardware.limits import oom_kills
from launcher.hardware.oom import is_gpu_oom
from launcher.runs.folder import RunFolder
from launcher.runs.spec import RunSpec
from launcher.storage.checkpoints.layouts import Checkpoint
from launcher.storage.checkpoints.naming import is_logged
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.log import read_tail
from launcher.worker.metrics.collect import Metrics
from launcher.worker.outcome import file_says_complete
from launcher.worker.resume import is_newer, newest_checkpoint

_TAIL_BYTES = 64 << 10


def said_complete(spec: RunSpec, folder: RunFolder, metrics: Metrics) -> Optional[bool]:
    """Whether the job has said that it is complete. None if it has not, and has no job.complete_when either."""
    if metrics.latest.get("completed") is True or metrics.log_says_complete:
        return True
    when = spec.reporting.complete_when
    return file_says_complete(when, folder.path) if when else None


def made_progress(spec: RunSpec, folder: RunFolder, before: Optional[Checkpoint], started: float) -> Optional[bool]:
    """Whether the job has saved something newer than `before`. None if it declares no checkpoints."""
    if not spec.reporting.checkpoints:
        return None
    after, torn = newest_checkpoint(spec, folder)
    if after or torn:
        return is_newer(after, before)
    # The job may save under names that no layout knows, and find them again by itself.
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(checkpoint_dir(spec, folder)) for name in names)
    below = (path[len(folder.path) :] for path in paths)
    own = (name for name in below if "/.launcher/" not in name and not is_logged(name))
    return any(os.lstat(folder.path + name).st_mtime > started for name in own)


def out_of_memory(log: str, exit_code: int, kills_before: Optional[int]) -> tuple[bool, bool]:
    """Whether a GPU's memory ran out, and whether the host's did."""
    if exit_code == 0:
        return False, False
    tail = read_tail(log, _TAIL_BYTES)
    # The kernel may also have picked a loader worker, whose death the trainer then reports.
    killed = exit_code == 128 + signal.SIGKILL or "killed by signal: Killed" in tail
    counted = kills_before is not None and (oom_kills() or 0) > kills_before
    return is_gpu_oom(tail), killed and (counted or "oom-kill event" in tail or "oom_kill event" in tail)  # by Slurm
