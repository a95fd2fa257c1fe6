"""Find the checkpoints in a folder, and put them in order."""

import os
import posixpath
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Optional, TypeVar

from launcher.base.frozen import dataclass
from launcher.base.grouping import grouped
from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.completeness import WEIGHTS, flaw, folder_layout
from launcher.storage.checkpoints.naming import MAIN, PART, SPARE, step_in

if TYPE_CHECKING:
    from launcher.storage.checkpoints.stored_checkpoints import Stored

T = TypeVar("T", "Checkpoint", "Stored")
LAYOUTS = ("auto", "file", "folder", "dcp", "hf", "lightning", "megatron", "accelerate", "deepspeed")
QUIET_S = 2.0
TOO_FRESH = "it may still be being written"

# Their writers leave no sign of having finished, or not from every rank.
_UNSIGNED = ("file", "folder", "accelerate")
_DEEPEST = 5
_OF_TRACKERS = ("wandb", "mlruns")
_NOT_SEARCHED = r"wandb|data(?:sets?)?|cache|samples?|src|code|venv|site-packages"


@dataclass(frozen=True)
class Checkpoint:
    path: str  # what a trainer is told to resume from
    name: str  # that path, from the checkpoint folder
    step: Optional[int]
    modified_ns: int  # its newest file's
    complete: bool
    why: str  # what it lacks; empty if it is complete
    others: tuple[str, ...] = ()  # the names of the files and folders that were saved with it
    role: int = MAIN
    kind: str = "file"
    shape: frozenset[str] = frozenset()

    @property
    def members(self) -> tuple[str, ...]:
        return (self.name, *self.others)

    @property
    def directory(self) -> str:
        return self.path[: -len(self.name) - 1]


Memory = dict[str, tuple[int, Checkpoint]]  # by name, with the time of its own entry


@dataclass(frozen=True)
class _Search:
    directory: str
    pattern: Optional[str]
    layout: str
    settled: bool
    memory: Memory


def find_checkpoints(
    directory: str,
    pattern: Optional[str] = None,
    layout: str = "auto",
    *,
    settled: bool = True,
    memory: Optional[Memory] = None,
) -> list[Checkpoint]:
    """The checkpoints in a folder, or else in folders below it, complete or not, oldest first.

    `pattern` must match a whole name or path, and its first group is the step. `settled` says that no writer is alive.
    Calls that share a `memory` do not look into old checkpoints again. Raises OSError if the folder cannot be read.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"unknown checkpoint layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    search = _Search(directory, pattern, layout, settled, {} if memory is None else memory)
    found = _with_gaps_marked(oldest_first(_found_in(search, "")))
    for one in found:
        if one in found[-2:] or one.step is None or not one.complete:  # these may still change
            for name in one.members:
                search.memory.pop(name, None)
    return found


def resume_order(found: Sequence[T]) -> list[T]:
    """Reorder what is oldest first: the newest first, and a best-only or exported model only after all others."""
    return sorted((one for one in reversed(found) if one.role != PART), key=lambda one: one.role)


def _found_in(search: _Search, below: str) -> list[Checkpoint]:
    try:
        names = [posixpath.join(below, name) for name in sorted(os.listdir(os.path.join(search.directory, below)))]
    except (FileNotFoundError, PermissionError) as error:
        if isinstance(error, PermissionError) and not below:
            raise
        return []
    found, beside = [], []
    for name in names:
        base, path = posixpath.basename(name), os.path.join(search.directory, name)
        if naming.is_never_one(base) or (naming.is_tracker(base) and not os.path.isdir(path)):
            continue
        if os.path.islink(path) and (step_in(base) is None or _points_at_sibling(path)):
            continue
        if naming.is_logged(name) and "/" not in (search.pattern or ""):
            continue
        try:
            one = None if base in _OF_TRACKERS else _candidate(search, name)
        except FileNotFoundError:  # the trainer has just rotated it away
            continue
        if one:
            found.append(one)
        else:
            beside.append(name)
    if search.pattern is None and any(one.kind not in ("file", "folder") for one in found):
        # Beside a framework's folders, a loose model.safetensors is the exported model, and nothing to resume from.
        found = [one for one in found if one.kind != "file" or one.step is not None or naming.says_resumable(one.name)]
    found = _grouped(search, found, beside)
    if below.count("/") < _DEEPEST and not any(one.role == MAIN and _is_save_name(one.name) for one in found):
        for name in beside:
            base = posixpath.basename(name)
            is_step = naming.spells_step(base) and not base.isdecimal()  # its files are no checkpoints of their own
            is_asked_for = "/" in (search.pattern or "")
            if os.path.isdir(os.path.join(search.directory, name)) and (
                is_asked_for or not (is_step or re.fullmatch(_NOT_SEARCHED, base))
            ):
                found += _found_in(search, name)
    return found


def _is_save_name(name: str) -> bool:
    folder, base = posixpath.split(name)
    in_its_place = naming.has_word(posixpath.basename(folder), "weights|checkpoints?|ckpts?")
    return in_its_place or naming.says_resumable(base) or (naming.spells_step(base) and not base.isdecimal())


def _candidate(search: _Search, name: str) -> Optional[Checkpoint]:
    """The file or folder of this name, if it could be a checkpoint."""
    base, path, layout = posixpath.basename(name), os.path.join(search.directory, name), search.layout
    if name in search.memory and search.memory[name][0] == os.stat(path).st_mtime_ns:
        return search.memory[name][1]
    step, role, asked = step_in(base), naming.role(name), search.pattern is not None
    if search.pattern is not None:
        match = re.fullmatch(search.pattern, name) or re.fullmatch(search.pattern, base)
        if match is None:
            return None
        step = int(match[1]) if match.lastindex and (match[1] or "").isdecimal() else None
        role = min(role, SPARE)
    elif naming.is_companion(base) or ("/" in name and not _is_save_name(name) and not naming.has_word(base, "best")):
        return None

    named = asked or step is not None or base.endswith(WEIGHTS)
    if os.path.isfile(path) and layout in ("auto", "file", "lightning"):
        is_model = base.endswith(".zip") and naming.has_word(base, "model|agent|last|latest|best|checkpoint|ckpt")
        return _inspected(search, name, step, role, "file") if named or is_model else None
    if not os.path.isdir(path) or layout == "file" or not (named or os.access(path, os.R_OK)):  # such as lost+found
        return None
    seen = folder_layout(path)
    if seen == "folder" and not asked and not naming.spells_step(base):
        if not (named or layout == "folder" or role == PART or naming.has_word(base, "last|latest|best")):
            return None
        holds_others = layout != "folder" and any(one.step is not None for one in _found_in(search, name))
        if holds_others or all(naming.is_result(os.path.basename(file)) for file in _files(path)):
            return None
    return _inspected(search, name, step, role, seen if layout in ("auto", "lightning") else layout)


def _inspected(search: _Search, name: str, step: Optional[int], role: int, kind: str) -> Checkpoint:
    path = os.path.join(search.directory, name)
    entry_ns = os.stat(path).st_mtime_ns
    files = _files(path)
    inside = {file: file[len(path) + 1 :] for file in files}
    lasting = [file for file in files if not naming.is_temporary(inside[file])]
    modified_ns = max(os.stat(file).st_mtime_ns for file in lasting or [path])
    why = flaw(path, kind, files)
    # Either way from now, since a file server's clock may be ahead of ours.
    if not why and not search.settled and kind in _UNSIGNED and abs(time.time() - modified_ns / 1e9) < QUIET_S:
        why = TOO_FRESH
    shape = naming.shape((inside[file] or posixpath.basename(name) for file in lasting), step)
    one = Checkpoint(path, name, step, modified_ns, not why, why, (), role, kind, shape)
    search.memory[name] = entry_ns, one
    return one


def _grouped(search: _Search, found: list[Checkpoint], beside: list[str]) -> list[Checkpoint]:
    """Make one checkpoint of the files of one step. Without steps, the optimizer's file joins the model's."""
    unnumbered = [one for one in found if one.step is None and not naming.has_word(one.name, "best")]
    lead = min(unnumbered, key=_precedence, default=None)

    def key(name: str, step: Optional[int]) -> object:
        if step is not None:
            base = posixpath.basename(name)
            return step, naming.other_numbers(base, step), naming.has_word(base, "best")
        if lead and (naming.role(name) == PART or name == os.path.splitext(lead.name)[0] + ".json"):
            return lead.name
        return name

    groups = grouped(found, lambda one: key(one.name, one.step))
    for name in beside:
        base = posixpath.basename(name)
        group = groups.get(key(name, step_in(base)))
        if group and not naming.is_result(base) and os.path.isfile(os.path.join(search.directory, name)):
            try:
                group.append(_inspected(search, name, group[0].step, PART, "beside"))
            except FileNotFoundError:
                continue
    return [_joined(sorted(group, key=_precedence)) for group in groups.values()]


def _precedence(one: Checkpoint) -> tuple[object, ...]:
    """Which of the files of one step is resumed from: of ranks the first, and of Lightning's versions the last."""
    base = posixpath.basename(one.name)
    version = re.search(r"-v(\d+)\.", base)
    weights_only = base.endswith(".safetensors") or naming.has_word(base, "weights")
    is_model = naming.has_word(base, "model") or one.kind != "file"
    newest_first = -int(version[1] if version else 0)
    return one.role, weights_only, not naming.says_resumable(base), not is_model, newest_first, base


def _joined(group: list[Checkpoint]) -> Checkpoint:
    first = group[0]
    if len(group) == 1:
        return first
    why = first.why or next((f"{one.name}: {one.why}" for one in group if one.why and one.why != "it is empty"), "")
    needed = [one for one in group if one is first or one.role != SPARE]
    return replace(
        first, modified_ns=max(one.modified_ns for one in group), complete=not why, why=why,
        others=tuple(sorted(one.name for one in group[1:])),
        shape=frozenset(path for one in needed for path in one.shape if not re.search(r"-v\d+\.", path)),
    )  # fmt: skip


def _with_gaps_marked(found: list[Checkpoint]) -> list[Checkpoint]:
    """Mark as unfinished each that has only some files of the one before it, unless a later one is just like it."""
    before: dict[str, Checkpoint] = {}
    lacking: dict[str, str] = {}
    for one in found:
        earlier = before.get(naming.series(one.name))
        if one.step is None or one.kind not in (*_UNSIGNED, "hf") or (earlier and not one.complete):
            continue  # an unfinished one shows what a save has only where no other does
        if earlier and earlier.shape == one.shape:
            lacking.pop(earlier.name, None)
        elif earlier and one.shape < earlier.shape and (missing := _missing(one, earlier)):
            lacking[one.name] = f"it lacks {missing}, which {earlier.name} has"
        # Any of a step's loose files may be the first to be written, and so give it its name.
        before.update(dict.fromkeys(map(naming.series, one.members), one))
    return [replace(one, complete=False, why=lacking[one.name]) if one.name in lacking else one for one in found]


def _missing(one: Checkpoint, earlier: Checkpoint) -> Optional[str]:
    """A file that only `earlier` has. Ranks' files and converted models are excused: runs shrink, and convert later."""
    per_rank = r"(?:random_states|rng_state)_\d" + ("|rank_?\\d|distcp" if one.kind == "hf" else "")
    has_more = any(not re.search(per_rank, path) for path in one.shape)
    gone = (path for path in earlier.shape - one.shape if not path.startswith("unwrapped_"))
    return min((path for path in gone if not (has_more and re.search(per_rank, path))), default=None)


def _points_at_sibling(link: str) -> bool:
    return os.path.dirname(os.path.realpath(link)) == os.path.realpath(os.path.dirname(link))


def _files(path: str) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    if not os.path.isdir(path):
        return [path]
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(path, onerror=fail) for name in names)
    return sorted(filter(os.path.isfile, paths))


def oldest_first(found: list[T]) -> list[T]:
    """Sort by step, which survives copying. One without a step goes after the highest written before it."""
    numbered = [(one.step, one.modified_ns) for one in found if one.step is not None]

    def place(one: T) -> tuple[int, bool, int, str]:
        step = one.step
        if step is None:
            step = max((step for step, written in numbered if written <= one.modified_ns), default=-1)
        return step, one.step is None, one.modified_ns, one.name

    ordered = sorted(found, key=place)
    # best.pt is often saved just after last.pt, and without the optimizer.
    if len(ordered) > 1 and ordered[-1].step is None and "best" in ordered[-1].name:
        ordered[-2:] = ordered[-1], ordered[-2]
    return ordered
