"""Send a checkpoint to a store while its trainer may overwrite or delete it."""

import itertools
import os
import posixpath
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Callable, Optional

from launcher.base.frozen import dataclass
from launcher.storage import manifests, transfer
from launcher.storage.checkpoints import completeness, layouts, naming, pointers
from launcher.storage.checkpoints.pins import is_pinned
from launcher.storage.checkpoints.stored_checkpoints import (
    Copy,
    Stored,
    commits,
    copies_in,
    damaged_copies,
    delete_checkpoints,
    keys_of,
    name_of,
)
from launcher.storage.manifests import Entry
from launcher.storage.stores.common import checked, each, folder_key, join, sha256_of, stamp
from launcher.storage.stores.protocol import Damaged, Progress, Store, StoreError
from launcher.storage.stores.retry import retrying

_busy: set[tuple[str, str]] = set()  # keys that an upload of this process is writing to


class Superseded(Exception):
    """The trainer got to the checkpoint first, or a newer one is to go instead."""


@dataclass(frozen=True)
class Along:
    """What goes with a checkpoint: on the Hub, in its commit."""

    notes: dict[str, Any] = field(default_factory=dict)
    pruned: Sequence[Stored] = ()
    small: Callable[[], Mapping[str, bytes]] = dict  # asked for once the checkpoint's files are in
    pins: frozenset[str] = frozenset()  # a pinned version stays when a newer one of its name arrives


def push_checkpoint(
    store: Store,
    prefix: str,
    checkpoint: layouts.Checkpoint,
    *,
    staging: str,
    metrics: Optional[dict[str, Any]] = None,
    progress: Optional[Progress] = None,
    known: Optional[dict[str, Copy]] = None,
    along: Optional[Along] = None,
) -> Optional[Stored]:
    """Upload a checkpoint; None if it is incomplete, or changed or went too early. Put `staging` on its disk.

    `known` is what the prefix holds, by key. It saves listing the store, and is kept up to date.
    """
    if not checkpoint.complete:
        return None
    prefix, extras = folder_key(prefix), along or Along()
    copies = {copy.stored.key: copy for copy in copies_in(store, prefix)} if known is None else known
    os.makedirs(staging, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="push-", dir=staging) as held:
        try:
            files, notes = _stage(checkpoint, held)
            notes.update(extras.notes, metrics=metrics or {})
            stamps = {file: stamp(file) for file in files.values()}
            if checkpoint.step is not None and max(at for _, at in stamps.values()) != checkpoint.modified_ns:
                return None
            return retrying(
                lambda: _push(store, prefix, files, stamps, notes, progress, copies, extras),
                lambda error: isinstance(error, Damaged),
                transfer.TRIES,
            )
        except Superseded:
            return None


def _stage(checkpoint: layouts.Checkpoint, held: str) -> tuple[dict[str, str], dict[str, Any]]:
    """Put its files out of the trainer's reach. A checkpoint that is one file has it under the name ""."""
    path, is_loose = checkpoint.path, bool(checkpoint.others) or "/" in checkpoint.name

    def look() -> dict[str, tuple[str, tuple[int, int]]]:
        if is_loose:
            files = transfer.local_files(checkpoint.directory, checkpoint.members)
        else:
            files = transfer.local_files(path) if os.path.isdir(path) else {"": path}
        return {name: (file, stamp(file)) for name, file in files.items() if not naming.is_temporary(name)}

    try:
        before = look()
        if not before or max(at for _, (_, at) in before.values()) != checkpoint.modified_ns:
            raise Superseded
        layout = completeness.folder_layout(path) if os.path.isdir(path) else "file"
        files = {name: os.path.join(held, str(number)) for number, name in enumerate(before)}
        for name, (file, (size, at)) in before.items():
            # A link outlasts deletion only. What has no step in its name is going to be overwritten.
            if checkpoint.step is None or not transfer.try_link(file, files[name]):
                transfer.require_space(held, size)
                shutil.copyfile(file, files[name])
                os.utime(files[name], ns=(at, at))
        # A folder that is newer than its files may have lost some since it was found complete.
        thinned = layout != "file" and os.stat(path).st_mtime_ns > checkpoint.modified_ns
        rules = "folder" if checkpoint.kind == "folder" else layout
        if look() != before or (thinned and completeness.flaw(path, rules, [file for file, _ in before.values()])):
            raise Superseded
        notes = pointers.pointers_to(checkpoint)
    except FileNotFoundError:
        raise Superseded from None
    notes.update(name=checkpoint.name, step=checkpoint.step, modified_ns=checkpoint.modified_ns, layout=layout)
    notes.update(role=checkpoint.role, best=pointers.named_best(checkpoint))
    return files, {**notes, "members": checkpoint.members} if is_loose else notes


def _push(
    store: Store,
    prefix: str,
    files: Mapping[str, str],
    stamps: Mapping[str, tuple[int, int]],
    notes: Mapping[str, Any],
    progress: Optional[Progress],
    known: dict[str, Copy],
    along: Along,
) -> Stored:
    """Upload staged files to a free slot, unless an equal copy is there, and delete what that makes needless."""

    def require_unchanged() -> None:
        if any(stamp(file) != before for file, before in stamps.items()):
            raise Superseded

    def delete(going: Sequence[Stored]) -> None:
        for one in going:
            known.pop(one.key, None)
        delete_checkpoints(store, going)

    members = set(notes.get("members", [notes["name"]]))
    name = checked(notes["name"].replace("/", "--") + (".files" if "members" in notes else ""))
    copies = [
        copy
        for key, copy in list(known.items())
        if (name_of(posixpath.basename(key)) == name or {copy.stored.name, *copy.stored.others} <= members)
        and (store.uri, key) not in _busy
    ]
    sealed = [copy for copy in copies if copy.stored.complete]
    equal = _equal_copy(store, sealed, files, stamps)
    require_unchanged()
    if equal is not None:
        pruned = [one for one in along.pruned if one.key != equal.stored.key]
        delete(
            [*(copy.stored for copy in copies if copy is not equal and not is_pinned(copy.stored, along.pins)), *pruned]
        )
        return equal.stored
    delete([copy.stored for copy in copies if not copy.stored.complete])
    slots = (name if number == 1 and name_of(name) == name else f"{name}@{number}" for number in itertools.count(1))
    keys = (join(prefix, slot) for slot in slots)
    key = next(key for key in keys if key not in known and (store.uri, key) not in _busy)
    slot = posixpath.basename(key)
    outdated = (*(copy.stored for copy in sealed if not is_pinned(copy.stored, along.pins)), *along.pruned)
    going = list({one.key: one for one in outdated if one.key in known}.values())

    def seal(digests: dict[str, str]) -> dict[str, bytes]:
        require_unchanged()
        entries = {path or slot: Entry(stamps[file][0], digests[join(key, path)]) for path, file in files.items()}
        where = key + manifests.NAME if "" in files else join(key, manifests.NAME)
        return {where: manifests.encode(entries, {**notes, "written": time.time()}), **along.small()}

    sources = {join(key, path): file for path, file in files.items()}
    _busy.add((store.uri, key))
    try:
        if commits(store):  # all or nothing, so pruning need not wait for the check below
            store.upload(sources, seal, progress, delete=keys_of(store, going))
            for one in going:
                known.pop(one.key, None)
            going = []
        else:
            store.upload(sources, seal, progress)
    except (StoreError, Superseded):
        # Whatever has arrived is cleared away before this key is used again.
        known[key] = Copy(Stored(notes["name"], key, notes["step"], False, 0), {}, key, None)
        require_unchanged()
        raise
    finally:
        _busy.discard((store.uri, key))
    damaged_copies.discard((store.uri, key))
    arrived = copies_in(store, prefix, slot)
    known.update({copy.stored.key: copy for copy in arrived})
    if not arrived or not arrived[0].stored.complete:
        raise Damaged(f"{store.uri}/{key} does not hold what was sent to it")
    delete(going)
    return arrived[0].stored


def _equal_copy(
    store: Store, sealed: Sequence[Copy], files: Mapping[str, str], stamps: Mapping[str, tuple[int, int]]
) -> Optional[Copy]:
    digests: dict[str, str] = {}
    for copy in sealed:
        if copy.manifest is None or (store.uri, copy.stored.key) in damaged_copies:
            continue
        entries = copy.manifest.files
        if copy.folder != copy.stored.key:
            entries = {"": entries[posixpath.basename(copy.stored.key)]}
        if {path: entry.size for path, entry in entries.items()} == {path: stamps[files[path]][0] for path in files}:
            digests = digests or dict(zip(files, each(sha256_of, list(files.values()))))
            if all(entries[path].sha256 == digest for path, digest in digests.items()):
                return copy
    return None
