"""The checkpoints that a parent can give to a child: held copies, those in its folder, and those in its store."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Optional, Union

from launcher.base.frozen import dataclass
from launcher.runs import states
from launcher.runs.folder import RunFolder
from launcher.runs.pending import ParentRun
from launcher.runs.spec import Checkpoints, Origin
from launcher.storage.checkpoints.held import Held, HeldFolder
from launcher.storage.checkpoints.layouts import Checkpoint, find_checkpoints, resume_order
from launcher.storage.checkpoints.naming import counts_epochs, step_in
from launcher.storage.checkpoints.pins import pin
from launcher.storage.checkpoints.stored_checkpoints import Stored, list_checkpoints
from launcher.storage.stored_runs import run_key
from launcher.storage.stores import open_store
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.metrics.collect import step_of

_Saved = Union[Checkpoint, Stored]
_ONE_SAVE_S = 20  # files that are written within this time may hold the same state


@dataclass(frozen=True)
class Source:
    place: Optional[str]  # a path or a URI. None: it was held once, and is gone
    is_stored: bool = False
    on_disk: Optional[Checkpoint] = None  # still within the trainer's reach
    held_for: Optional[str] = None  # if `place` is a held copy, the uid of the run that saved it


def checkpoints_of(results_dir: str, parent: ParentRun, *, with_store: bool = True) -> dict[int, Source]:
    """The parent's checkpoints by step. Raises OSError if a place cannot be looked at."""
    run, spec = parent.status, parent.spec
    if not spec or not run.uid:
        return {}
    held, is_live = HeldFolder(results_dir, run.uid), run.state in states.LIVE
    found = {step: Source(held.checkpoint(step), held_for=run.uid) for step in held.steps()}
    sightings = held.sightings()
    seen = {record.modified_ns: step for step in found if (record := held.record(step))}
    seen.update({sightings.unnumbered.modified_ns: sightings.step} if sightings.unnumbered else {})

    def add(saved: _Saved, source: Source, beside: Sequence[_Saved], is_newest: bool) -> None:
        step, stepped = saved.step, [one for one in beside if one.step is not None]
        if step is None and is_newest:
            step = seen.get(saved.modified_ns)
            if step is None and not is_live:  # while the job runs, only its worker can tell that step
                reported = step_of(run.metrics)
                last = max([sightings.step, *found, *(one.step or 0 for one in stepped)])
                step = int(reported) if reported else last + 1
            if step is not None and stepped and _repeats(saved, step, stepped[0], step_of(run.metrics) is not None):
                return
        if step is not None and not (step in found and found[step].place):
            found[step] = source
        elif step is not None and source.on_disk and seen.get(saved.modified_ns) == step and not found[step].on_disk:
            found[step] = replace(found[step], on_disk=source.on_disk)  # in case the copy goes before it is secured

    if not run.elsewhere:
        how, directory = spec.reporting.checkpoints or Checkpoints(), checkpoint_dir(spec, RunFolder(run.dir))
        listed = find_checkpoints(directory, how.pattern, how.layout, settled=not is_live)
        whole = (one for one in resume_order(listed) if one.complete)
        on_disk = [one for one in whole if Held(one.name, one.modified_ns) not in sightings.doubted]
        for one in on_disk:
            add(one, Source(one.path, on_disk=one), on_disk, one is on_disk[0] and not run.completed_elsewhere)
    if spec.storage.uri and with_store:
        store = open_store(spec.storage.uri, spec.storage.endpoint_url)
        prefix = f"{run_key(spec)}/{parent.generation}/checkpoints"
        sealed = (copy for copy in resume_order(list_checkpoints(store, prefix)) if copy.complete)
        stored = [copy for copy in sealed if Held(copy.name, copy.modified_ns) not in sightings.doubted]
        is_only_there = run.elsewhere or run.completed_elsewhere or not any(each.place for each in found.values())
        for copy in stored:
            add(copy, Source(f"{store.uri}/{copy.key}", True), stored, copy is stored[0] and is_only_there)
    return found


def _repeats(saved: _Saved, step: int, newest: _Saved, has_reports: bool) -> bool:
    """Whether a checkpoint such as last.pt only repeats the newest of those with a step in their names."""
    if has_reports and not counts_epochs(newest.name):
        return step <= (newest.step or 0)
    return step <= (newest.step or 0) or saved.modified_ns - newest.modified_ns < _ONE_SAVE_S * 1e9


def available_steps(results_dir: str, parent: ParentRun) -> list[int]:
    return sorted(step for step, source in checkpoints_of(results_dir, parent).items() if source.place)


def secured(results_dir: str, uid: str, step: int, source: Source, user: str) -> Source:
    """The checkpoint where nothing removes it until that user releases it. Raises OSError if it has just changed."""
    held = HeldFolder(results_dir, uid)
    if source.is_stored or not source.place:
        return source
    held.use(step, user)
    if not held.checkpoint(step) and source.on_disk and (draft := held.copy_aside(source.on_disk)):
        held.publish(draft, source.on_disk, step)
    if not (path := held.checkpoint(step)):
        raise OSError(f"{source.place} changed while it was being copied")
    return Source(path)


def pin_forked(results_dir: str, parent: ParentRun, origin: Origin) -> None:
    """Pin the fork's checkpoint. A store that we may only read, or cannot reach, does not hold up the fork."""
    spec = parent.spec
    if not (spec and spec.storage.uri and origin.step is not None):
        return
    prefix = f"{run_key(spec)}/{parent.generation}/checkpoints"
    with contextlib.suppress(OSError):
        store = open_store(spec.storage.uri, spec.storage.endpoint_url)
        versions: list[tuple[Optional[int], int]] = []
        if origin.is_stored:
            stored = (one for one in list_checkpoints(store, prefix) if f"{store.uri}/{one.key}" == origin.checkpoint)
            versions += [(one.step, one.modified_ns) for one in stored]
        elif held := HeldFolder(results_dir, origin.parents[0].uid).record(origin.step):
            versions.append((origin.step, held.modified_ns))
            if step_in(held.name) != origin.step:  # the store may know it by no step
                versions.append((None, held.modified_ns))
        for step, modified_ns in versions:
            pin(store, prefix, step, modified_ns)
