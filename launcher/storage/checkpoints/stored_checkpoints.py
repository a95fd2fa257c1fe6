"""A run's checkpoints in a store.

A folder lies at `<prefix>/<name>/` with its manifest inside; a file at `<prefix>/<name>`, with its manifest at
`<prefix>/<name>.launcher-manifest.json`. Several files of one step, or a checkpoint from a nested folder, lie below
`<prefix>/<name>.files/` as they did below the checkpoint folder. Nothing sealed is ever overwritten: other content goes
to `<name>@2`.
"""

import contextlib
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.spec import Objective
from launcher.storage import drafts, manifests, transfer
from launcher.storage.checkpoints import completeness, keeping, layouts, naming
from launcher.storage.checkpoints.pointers import restore_pointers
from launcher.storage.manifests import Manifest
from launcher.storage.stores.common import checked, each, folder_key, join
from launcher.storage.stores.protocol import Damaged, Item, Progress, Store

# Copies that a pull found damaged. A listing cannot tell, and the same content must then be sent again.
damaged_copies: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Stored:
    name: str  # as the trainer called it
    key: str
    step: Optional[int]
    complete: bool
    size: int
    created: float = 0.0  # when it was sealed, in seconds since the epoch; 0 if it never was
    metrics: dict[str, Any] = field(default_factory=dict)
    modified_ns: int = 0
    others: tuple[str, ...] = ()  # the names of what was saved with it
    role: int = naming.MAIN
    shape: frozenset[str] = frozenset()
    best: Optional[str] = None  # the checkpoint that its trainer named as the best so far


@dataclass(frozen=True)
class Copy:
    stored: Stored
    items: dict[str, Item]  # by path relative to `folder`, as in the manifest
    folder: str
    manifest: Optional[Manifest]


def list_checkpoints(store: Store, prefix: str) -> list[Stored]:
    """The checkpoints below a prefix, oldest first. Complete means sealed, with every file there at its size."""
    return listed(copies_in(store, folder_key(prefix)))


def listed(copies: Sequence[Copy]) -> list[Stored]:
    """The copies' checkpoints, oldest first. Later manifests' scores win, as a step may be evaluated once sealed."""
    scores: dict[str, Any] = {}
    for copy in sorted(copies, key=lambda copy: copy.stored.created):
        scores.pop(copy.stored.name, None)
        scores.update(copy.manifest.notes.get("scores", {}) if copy.manifest else {})
    found = [copy.stored for copy in copies if copy.manifest or _looks_like_checkpoint(copy)]
    return oldest_first([replace(one, metrics=scores[one.name]) if one.name in scores else one for one in found])


def pull_checkpoint(
    store: Store,
    stored: Stored,
    directory: str,
    *,
    staging: str,
    progress: Optional[Progress] = None,
    pointed_at: bool = True,
) -> str:
    """Fetch to `directory/<name>` once all is verified, and return that. `progress` adds up to `stored.size`.

    With `pointed_at`, the tracker files beside it are made to name it.
    """
    prefix, slot = posixpath.split(stored.key)
    copy = next(iter(copies_in(store, prefix, slot)), None)
    if copy is None or copy.manifest is None or not copy.stored.complete:
        raise Damaged(f"{store.uri}/{stored.key} is not complete")
    target = os.path.join(directory, copy.stored.name)
    os.makedirs(directory, exist_ok=True)
    os.makedirs(staging, exist_ok=True)
    if os.stat(staging).st_dev != os.stat(directory).st_dev:  # a rename cannot cross disks
        staging = directory
    with drafts.staging_in(staging) as work:
        whole = os.path.join(work, "whole")
        try:
            transfer.fetch(store, copy.folder, copy.manifest.files, copy.items, whole, staging=work, progress=progress)
        except Damaged:
            damaged_copies.add((store.uri, stored.key))
            raise
        for name in copy.manifest.files:
            os.utime(os.path.join(whole, name), ns=(copy.stored.modified_ns,) * 2)
        arrivals = {copy.stored.name: whole if copy.folder == stored.key else os.path.join(whole, slot)}
        if "members" in copy.manifest.notes:  # what is resumed from comes last
            arrivals = {name: os.path.join(whole, name) for name in (*copy.stored.others, copy.stored.name)}
        for number, (name, arrived) in enumerate(arrivals.items()):
            place = os.path.join(directory, checked(name))
            os.makedirs(os.path.dirname(place), exist_ok=True)
            if os.path.lexists(place) and (os.path.isdir(place) or os.path.isdir(arrived)):
                os.rename(place, os.path.join(work, f"replaced-{number}"))
            os.replace(arrived, place)
    if pointed_at:
        restore_pointers(copy.manifest.notes, directory)
    _mark_complete(target, copy.manifest.notes.get("layout"))
    return target


def to_prune(stored: list[Stored], keep: int, objective: Optional[Objective]) -> list[Stored]:
    """What to delete of `stored`, which is oldest first. What follows the last complete one may be on its way."""
    last = max((at for at, one in enumerate(stored) if one.complete), default=0)
    spared = {one.key for one in keeping.spared(stored, keep, objective)}
    return [one for one in stored[:last] if one.key not in spared]


def delete_checkpoints(store: Store, stored: Sequence[Stored]) -> None:
    """Delete checkpoints, manifests first, so that what is half deleted is not complete."""
    keys = keys_of(store, stored)
    seals = [key for key in keys if key.endswith(manifests.NAME)]
    for batch in [keys] if commits(store) else [seals, [key for key in keys if not key.endswith(manifests.NAME)]]:
        if batch:
            store.delete(batch)


def commits(store: Store) -> bool:
    """Whether all that one call writes and deletes takes effect together."""
    return store.uri.startswith("hf://")


def keys_of(store: Store, stored: Sequence[Stored]) -> list[str]:
    """The keys of these checkpoints' files, manifests first."""
    keys = [item.key for one in stored for item in store.items(checked(one.key))]
    inside = {join(one.key, manifests.NAME) for one in stored}.intersection(keys)
    beside = [one.key + manifests.NAME for one in stored if join(one.key, manifests.NAME) not in inside]
    return [*inside, *beside, *(key for key in keys if key not in inside)]


def copies_in(store: Store, prefix: str, slot: Optional[str] = None) -> list[Copy]:
    """What lies below a prefix, or only in one slot of it: a copy for each slot, sealed or not."""
    if slot is None:
        items = transfer.items_below(store, prefix)
    else:
        key = join(prefix, slot)
        found = store.items(key)
        found += store.items(key + manifests.NAME) if all(item.key == key for item in found) else []
        items = {item.key[len(key) - len(slot) :]: item for item in found}
    slots: dict[str, dict[str, Item]] = {}
    for path, item in items.items():
        top = path.partition("/")[0].removesuffix(manifests.NAME)
        if top not in ("", ".", ".."):
            slots.setdefault(top, {})[path] = item
    return each(lambda top: _copy(store, prefix, top, slots[top]), sorted(slots))


def _copy(store: Store, prefix: str, slot: str, items: dict[str, Item]) -> Copy:
    key, name = join(prefix, slot), name_of(slot)
    folder, seal = prefix, slot + manifests.NAME
    if any("/" in path for path in items):
        folder, seal = key, manifests.NAME
        items = {path.partition("/")[2]: item for path, item in items.items() if "/" in path}
    manifest = None
    with contextlib.suppress(Damaged):
        manifest = manifests.read(store, join(folder, seal)) if seal in items else None
    if manifest is None:
        size = sum(item.size for item in items.values())
        return Copy(Stored(name, key, naming.step_in(name), False, size), items, folder, None)
    files, notes = manifest.files, manifest.notes

    def note(word: str, kind: Any, default: Any) -> Any:
        return notes[word] if isinstance(notes.get(word), kind) else default

    complete = bool(files) and all(entry.fits(items.get(path)) for path, entry in files.items())
    written = note("written", (int, float), 0.0)
    name, *others = note("members", list, None) or [name]
    step = note("step", (int, type(None)), None) if "step" in notes else naming.step_in(name)
    inside = list(files) if folder == key else [name]
    if "members" in notes:  # as on disk: from a member that is a folder, or else by the file's own name
        members = sorted([name, *others], key=len, reverse=True)
        inside = [
            next((p[len(m) + 1 :] for m in members if p.startswith(m + "/")), posixpath.basename(p)) for p in files
        ]
    stored = Stored(
        name=name,
        key=key,
        step=step,
        complete=complete and not notes.get("unfinished") and (folder == key or list(files) == [slot]),
        size=sum(entry.size for entry in files.values()),
        created=written,
        metrics=note("metrics", dict, {}),
        modified_ns=note("modified_ns", int, int(written * 1e9)),
        others=tuple(others),
        role=note("role", int, naming.role(name)),
        shape=naming.shape(inside, step),
        best=note("best", str, None),
    )
    return Copy(stored, items, folder, manifest)


def name_of(slot: str) -> str:
    name = re.sub(r"@\d+$", "", slot)
    return slot if name in ("", ".", "..") else name


def _looks_like_checkpoint(copy: Copy) -> bool:
    """Whether unsealed files could be a checkpoint. No others are ever offered for pruning."""
    name = copy.stored.name
    if not naming.could_be_checkpoint(name):
        return False
    signs = (*completeness.WEIGHTS, ".distcp", manifests.NAME)
    return copy.stored.step is not None or any(path.endswith(signs) for path in (name, *copy.items))


def oldest_first(found: list[Stored]) -> list[Stored]:
    """Sort as on a disk. An unsealed one has no time, and must not lend its step to those without one."""
    timed = [one for one in found if one.modified_ns or one.step is None]
    untimed = [one for one in found if not one.modified_ns and one.step is not None]
    ordered = layouts.oldest_first(sorted(timed, key=lambda one: one.created))
    for torn in sorted(untimed, key=lambda one: one.step or 0):
        later = (at for at, one in enumerate(ordered) if one.step is not None and one.step >= (torn.step or 0))
        ordered.insert(next(later, len(ordered)), torn)
    return ordered


def _mark_complete(path: str, layout: object) -> None:
    """Leave the signs beside a checkpoint that its framework, and we, go by."""
    for stem in (path, re.sub(r"\.(?:ckpt|nemo)$", "", path)):
        records.remove(stem + "-unfinished")
    if not isinstance(layout, str):
        layout = completeness.folder_layout(path) if os.path.isdir(path) else "file"
    directory, name = os.path.split(path)
    if layout in completeness.TRACKERS and completeness.unreached(path, completeness.TRACKERS[layout]):
        text = str(naming.step_in(name)) if layout == "megatron" else name
        records.write_bytes(os.path.join(directory, completeness.TRACKERS[layout]), text.encode())
