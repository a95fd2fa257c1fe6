"""Find the checkpoint that an attempt starts from."""

import os
from typing import TYPE_CHECKING, Optional

from launcher.base.problems import some
from launcher.runs.folder import RunFolder
from launcher.runs.spec import Checkpoints, RunSpec
from launcher.storage.checkpoints.layouts import Checkpoint, Memory, find_checkpoints, resume_order
from launcher.storage.checkpoints.naming import counts_epochs, is_logged, is_result
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.sync.other_files import other_files

if TYPE_CHECKING:
    from launcher.storage.checkpoints.stored_checkpoints import Stored

_SMALL_FALL = 5


def checkpoints_on_disk(
    spec: RunSpec, folder: RunFolder, *, settled: bool = True, memory: Optional[Memory] = None
) -> list[Checkpoint]:
    """The run's checkpoints, complete or not, oldest first."""
    how = spec.reporting.checkpoints or Checkpoints()
    return find_checkpoints(checkpoint_dir(spec, folder), how.pattern, how.layout, settled=settled, memory=memory)


def newest_checkpoint(spec: RunSpec, folder: RunFolder) -> tuple[Optional[Checkpoint], list[Checkpoint]]:
    """The newest complete checkpoint, and the torn ones that are newer."""
    found = checkpoints_on_disk(spec, folder)
    chosen = next((one for one in resume_order(found) if one.complete), None)
    passed = (one for one in reversed(found) if not one.complete)
    return chosen, [one for one in passed if not chosen or one.role < chosen.role or is_newer(one, chosen)]


def why_not_resumed(spec: RunSpec, folder: RunFolder) -> Optional[str]:
    """What to tell the user of a job that has saved files, but no checkpoint to resume from."""
    directory = checkpoint_dir(spec, folder)
    torn = newest_checkpoint(spec, folder)[1]
    if torn:
        fix = "If it is whole, set job.checkpoints.layout, such as to folder"
        return f"nothing can be resumed: {torn[0].name} is unfinished ({torn[0].why}). {fix}"
    saved = [name for name in other_files(directory)[0] if not (is_result(os.path.basename(name)) or is_logged(name))]
    if saved:
        fix = "Set job.checkpoints.pattern, .dir or .layout to say which is one"
        return f"nothing can be resumed: no checkpoint is recognised in {some(saved)}. {fix}"
    return None


def restart_warning(first: Optional[float], stopped: Optional[float], resumed: Optional[Checkpoint]) -> Optional[str]:
    """What to tell the user if a job began far below where it stopped, and below its checkpoint."""
    saved = resumed.step if resumed and not counts_epochs(resumed.name) else None
    expected = min((step for step in (stopped, saved) if step is not None), default=0)
    if first is None or first >= expected / 2 or expected - first < _SMALL_FALL:
        return None
    fix = "Check that it loads its checkpoint (job.resume_args, job.checkpoints)"
    return f"the job had reached step {stopped or saved:.0f}, but went on from step {first:.0f}. {fix}"


def is_newer(after: "Checkpoint | Stored | None", before: Optional[Checkpoint]) -> bool:
    """Whether it has the higher step, or was saved later if either has none."""
    if after is None or before is None:
        return after is not None
    if after.step is not None and before.step is not None:
        return after.step > before.step
    return after.modified_ns > before.modified_ns
