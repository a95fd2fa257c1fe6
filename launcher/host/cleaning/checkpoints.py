"""The checkpoints that a run can lose: in its folder, and among the copies that were held for its children."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence

from launcher.base.paths import is_below
from launcher.base.problems import some
from launcher.host.cleaning.disk import Entry, files_at, names_in
from launcher.host.cleaning.known import Known
from launcher.runs.folder import RunFolder
from launcher.runs.pending import is_pending
from launcher.runs.spec import Checkpoints, RunSpec
from launcher.runs.states import State
from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.held import HeldFolder
from launcher.storage.checkpoints.layouts import Checkpoint, find_checkpoints
from launcher.storage.checkpoints.pointers import named_best
from launcher.storage.checkpoints.unwrapped import ADAPTER, MODEL, TOKENIZER
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.command.working_folder import WORKING_FOLDER
from launcher.worker.metrics.collect import result_files
from launcher.worker.resume import newest_checkpoint


def is_final(name: str) -> bool:
    """Whether something that looks like a checkpoint is named as a job's finished model, such as best.pt."""
    is_named_so = naming.has_word(name.lower(), "final|export(?:ed)?|merged")
    return is_named_so or (naming.role(name) == naming.SPARE and naming.step_in(name) is None)


def converted_among(names: Collection[str]) -> list[str]:
    """Those of the names in a checkpoint that make up its converted model."""
    return [name for name in (MODEL, ADAPTER, TOKENIZER) if name in names] if MODEL in names or ADAPTER in names else []


def resume_reason(run: Known) -> str:
    return f"the run is {run.state}, and may resume from it. Add --state {run.state} to remove that too"


def in_folder(run: Known, forked: Collection[int], may_restart: bool) -> Iterator[Entry]:
    """The checkpoints that go, and those that stay. `may_restart` lets an unfinished run lose its last one."""
    folder = RunFolder(run.place)
    launch = folder.last_launch()
    if not launch:
        yield Entry("checkpoints", run.id, kept="its record is damaged, so they cannot be told from its outputs")
        return
    spec, root = launch.spec(), os.path.realpath(run.place)
    how, directory = spec.reporting.checkpoints or Checkpoints(), os.path.realpath(checkpoint_dir(spec, folder))
    if not is_below(directory, root):
        yield Entry("checkpoints", run.id, kept=f"they lie outside its folder, in {directory}")
        return
    found, outputs = find_checkpoints(directory, how.pattern, how.layout), _outputs(spec, root)
    resumes = run.state != State.COMPLETED and not may_restart
    needed = _to_resume(spec, folder, found) if resumes else []
    going = [] if resumes or not names_in(folder.own("kept")) else [folder.own("kept")]
    kept: dict[str, list[str]] = {}
    for one in found:
        members = [f"{directory}/{name}" for name in one.members]
        spared = [path for path in outputs if any(is_below(path, member) for member in members)]
        spared += [f"{one.path}/{name}" for name in converted_among(names_in(one.path))]
        if one.name in needed:
            why = resume_reason(run)
        elif one.step in forked:
            why = "a fork starts from it"
        elif is_final(one.name) or any(is_below(one.path, path) for path in outputs):
            why = "it is a final output"
        elif not all(is_below(os.path.realpath(member), root) for member in members):
            why = "it is a link out of the run's folder"
        else:
            files = (path for member in members for path, _ in files_at(member))
            going += [path for path in files if not any(is_below(path, s) for s in spared)] if spared else members
            continue
        kept.setdefault(why, []).append(one.name)
    if going:
        names = [os.path.relpath(path, directory if is_below(path, directory) else root) for path in going]
        yield Entry("checkpoints", run.id, tuple(going), note=some(names), version=run.version)
    elif not kept and names_in(directory) and not found and directory != root:
        kept["no checkpoint is recognised there"] = [os.path.relpath(directory, root)]
    yield from (Entry("checkpoints", run.id, kept=f"{some(names)}: {why}") for why, names in kept.items())


def unused_copies(held: HeldFolder, children: Sequence[Known]) -> list[str]:
    """The held copies that none of these children needs, and drafts. Each step's record stays, as after a release."""
    unfinished = (one for one in children if one.state != State.COMPLETED or is_pending(one.id))
    if any(not one.origin or one.origin.step is None for one in unfinished):  # it may take any of them
        return []
    used = {
        str(one.origin.step)
        for one in children
        if one.origin and (one.state != State.COMPLETED or one.origin.keeps_checkpoint or one.is_fork)
    }
    steps = {name: name.removesuffix(".users") for name in names_in(held.path)}
    going = (name for name, step in steps.items() if name.startswith(".draft-") or step.isdecimal())
    return [f"{held.path}/{name}" for name in going if steps[name] not in used]


def _to_resume(spec: RunSpec, folder: RunFolder, found: list[Checkpoint]) -> list[str]:
    """The names of what a run would resume from, and of the later ones, which may only look torn."""
    newest, later = newest_checkpoint(spec, folder)
    if not newest:
        return [one.name for one in found]
    return [named_best(newest) or "", *(one.name for one in (newest, *later))]


def _outputs(spec: RunSpec, root: str) -> list[str]:
    """What job.outputs names, and the files that its results are read from."""
    when, tops = spec.reporting.complete_when, (glob.escape(root), glob.escape(f"{root}/{WORKING_FOLDER}"))
    patterns = [*spec.files.outputs, *([when.file] if when and when.file else [])]
    named = [path for top in tops for one in patterns for path in glob.glob(os.path.join(top, one), recursive=True)]
    return [os.path.realpath(path) for path in (*named, *result_files(spec.reporting, root))]
