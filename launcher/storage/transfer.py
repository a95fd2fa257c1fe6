"""Copy any folder to or from a store, verified, redoing only what differs by content.

For a progress bar, pass `total`: it is called once, before anything moves, with the bytes that `progress` will add up
to. Neither direction deletes files, and manifests themselves are never copied.
"""

import os
import posixpath
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, Optional

from launcher.base.frozen import dataclass
from launcher.storage import drafts, manifests
from launcher.storage.manifests import Entry, Manifest
from launcher.storage.stores.common import checked, each, folder_key, join, sha256_of
from launcher.storage.stores.partial import kept_bytes
from launcher.storage.stores.protocol import Damaged, Item, Progress, Store, StoreError
from launcher.storage.stores.retry import pause

MANIFEST = manifests.NAME
TRIES = 3


@dataclass(frozen=True)
class Moved:
    files: int
    bytes: int
    skipped: int  # files that were there already


def push_folder(
    store: Store,
    prefix: str,
    path: str,
    *,
    only: Optional[Sequence[str]] = None,
    progress: Optional[Progress] = None,
    total: Optional[Progress] = None,
) -> Moved:
    """Upload a folder, or `only` these paths in it. What was pushed before stays, in the manifest too."""
    prefix = folder_key(prefix)
    local = local_files(path, only)
    key = join(prefix, MANIFEST)
    there = items_below(store, prefix)
    try:
        old = (manifests.read(store, key) if MANIFEST in there else None) or Manifest({})
    except Damaged:
        old = Manifest({})
    known = {name: Entry(item.size, item.sha256) for name, item in there.items() if item.sha256 and name in local}
    known.update({name: entry for name, entry in old.files.items() if entry.fits(there.get(name))})
    same = _already_there({name: known[name] for name in local if name in known}, local.__getitem__)
    sizes = {name: os.path.getsize(file) for name, file in local.items() if name not in same}
    kept = {name: entry for name, entry in known.items() if name not in sizes}
    notes = {name: value for name, value in old.notes.items() if name != "unfinished"}
    if total:
        total(sum(sizes.values()))
    if not sizes and kept == old.files and notes == old.notes:
        return Moved(0, 0, len(same))
    if sizes.keys() & old.files.keys():  # if we stop half way, it must not vouch for files that were replaced
        store.write({key: manifests.encode(kept, {**notes, "unfinished": True})})
    sent: dict[str, Entry] = {}

    def seal(digests: dict[str, str]) -> dict[str, bytes]:
        for name, size in sizes.items():
            if os.path.getsize(local[name]) != size:
                raise StoreError(f"{local[name]} changed while it was being sent")
            sent[name] = Entry(size, digests[join(prefix, name)])
        return {key: manifests.encode({**kept, **sent}, {**notes, "written": time.time()})}

    store.upload({join(prefix, name): local[name] for name in sizes}, seal, progress)
    return Moved(len(sizes), sum(sizes.values()), len(same))


def pull_folder(
    store: Store,
    prefix: str,
    path: str,
    *,
    only: Optional[Callable[[str], bool]] = None,
    unfinished_too: bool = False,
    progress: Optional[Progress] = None,
    total: Optional[Progress] = None,
) -> Moved:
    """Download a folder or a file into `path`, if it exists. `only` is asked about each path relative to `prefix`.

    Files that no manifest lists are checked by what the store knows of them, and fetched anew if that is only a size.
    """
    prefix = folder_key(prefix)
    listing = store.items(prefix)
    if [item.key for item in listing] == [prefix]:
        prefix = posixpath.dirname(prefix)
    there = _relative(listing, prefix)
    wanted = {name: Entry(item.size, item.sha256) for name, item in there.items() if not name.endswith(MANIFEST)}
    wanted.update(
        _vouched_for(store, prefix, [name for name in there if name.endswith(MANIFEST)], only, unfinished_too)
    )
    wanted = {checked(name): entry for name, entry in wanted.items() if only is None or only(name)}
    _require_inside(path, list(wanted))
    same = _already_there(wanted, lambda name: os.path.join(path, name))
    needed = {name: entry for name, entry in wanted.items() if name not in same}
    size = sum(entry.size for entry in needed.values())
    if total:
        total(size)
    if needed:
        with drafts.staging_in(path) as staging:
            fetch(store, prefix, needed, there, path, staging=staging, progress=progress)
    return Moved(len(needed), size, len(same))


def fetch(
    store: Store,
    prefix: str,
    wanted: Mapping[str, Entry],
    there: Mapping[str, Item],
    path: str,
    *,
    staging: str,
    progress: Optional[Progress] = None,
) -> None:
    """Download into `staging`, and rename below `path` each file that proves to be what is wanted.

    What an earlier call left in `staging` is continued.
    """
    if missing := [name for name in wanted if name not in there]:
        raise Damaged(f"{store.uri}/{join(prefix, missing[0])} is in its manifest, but not in the store")
    draft_of = dict(zip(wanted, drafts.paths_for(staging, store.uri, [there[name] for name in wanted])))
    begun = {entry.path for entry in os.scandir(staging)}.intersection(draft_of.values())
    require_space(staging, sum(entry.size for entry in wanted.values()) - sum(map(kept_bytes, begun)))
    for folder in {posixpath.dirname(name) for name in wanted}:
        os.makedirs(os.path.join(path, folder), exist_ok=True)
    left = list(wanted)
    for attempt in range(TRIES):
        if attempt:
            pause(attempt)
        items, paths = [there[name] for name in left], [draft_of[name] for name in left]
        digests = store.download(items, paths, None if attempt else progress, resume=bool(begun) and not attempt)
        faults = {}
        for name, draft, digest in zip(left, paths, digests):
            if fault := _fault(wanted[name], draft, digest):
                faults[name] = fault
            else:
                os.replace(draft, os.path.join(path, name))
        left = list(faults)
        if not left:
            return
    others = f" (and {len(left) - 1} more)" if len(left) > 1 else ""
    raise Damaged(f"{store.uri}/{join(prefix, left[0])} {faults[left[0]]}, in {TRIES} tries{others}")


def require_space(folder: str, size: int) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and size > usage.free:  # some mounted drives report nothing
        raise StoreError(
            f"{folder} needs {size / 1e6:,.0f} MB of disk, and {usage.free / 1e6:,.0f} MB are free. "
            "Make room, or choose another disk."
        )


def try_link(file: str, link: str) -> bool:
    """Hard-link a file, so that it can be read even if it is deleted. False if that fails, as on another disk."""
    try:
        os.link(os.path.realpath(file), link)
    except OSError:
        return False
    return True


def items_below(store: Store, prefix: str) -> dict[str, Item]:
    """The items below a prefix, by their paths relative to it."""
    return _relative(store.items(prefix), prefix)


def local_files(path: str, only: Optional[Sequence[str]] = None) -> dict[str, str]:
    """The files at or below a path, by relative name. Links are followed."""
    if only is None:
        return dict(_walk(path, "", ())) if not os.path.isfile(path) else {os.path.basename(path): path}
    names = [posixpath.normpath(name) for name in only]
    return {
        name: file
        for top in names
        for name, file in _walk(os.path.join(path, top), "" if top == "." else checked(top), ())
    }


def _walk(path: str, name: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if os.path.isfile(path):
        yield name, path
    elif (real := os.path.realpath(path)) not in above:
        with os.scandir(path) as entries:
            found = sorted(entries, key=lambda entry: entry.name)
        for entry in found:
            if entry.name.endswith(MANIFEST) or entry.name.startswith(drafts.PREFIX):
                continue
            if entry.is_file():
                yield join(name, entry.name), entry.path
            elif entry.is_dir():
                yield from _walk(entry.path, join(name, entry.name), (*above, real))


def _relative(items: Sequence[Item], prefix: str) -> dict[str, Item]:
    start = prefix and prefix + "/"
    return {item.key[len(start) :]: item for item in items if item.key.startswith(start)}


def _vouched_for(
    store: Store, prefix: str, names: Sequence[str], only: Optional[Callable[[str], bool]], unfinished_too: bool
) -> dict[str, Entry]:
    """What the manifests at any depth list. Where two list a file, the later one counts."""
    found = []
    for name, manifest in zip(names, each(lambda name: manifests.read(store, join(prefix, name)), names)):
        if manifest is None:
            continue
        folder = posixpath.dirname(name)
        if manifest.notes.get("unfinished") and not unfinished_too and (not folder or only is None):
            raise Damaged(f"a push to {join(store.uri, prefix, folder)} has not finished; wait for it, or push again")
        written = manifest.notes.get("written")
        found.append((written if isinstance(written, (int, float)) else 0, folder, manifest))
    found.sort(key=lambda one: one[:2])
    return {join(folder, name): entry for _, folder, manifest in found for name, entry in manifest.files.items()}


def _already_there(entries: Mapping[str, Entry], path_of: Callable[[str], str]) -> set[str]:
    names = [
        name
        for name, entry in entries.items()
        if entry.sha256 and os.path.isfile(path_of(name)) and os.path.getsize(path_of(name)) == entry.size
    ]
    digests = each(sha256_of, [path_of(name) for name in names])
    return {name for name, digest in zip(names, digests) if digest == entries[name].sha256}


def _require_inside(path: str, names: Sequence[str]) -> None:
    root = os.path.realpath(path)
    for folder in {posixpath.dirname(name) for name in names}:
        if os.path.commonpath([root, os.path.realpath(os.path.join(root, folder))]) != root:
            raise StoreError(f"{os.path.join(path, folder)} is a link that leads out of {path}; nothing was written")


def _fault(entry: Entry, path: str, digest: Optional[str]) -> str:
    if digest is None:
        return "is missing"
    if (size := os.path.getsize(path)) != entry.size:
        return f"has {size} bytes instead of {entry.size}"
    return "" if entry.sha256 in (None, digest) else f"has SHA-256 {digest} instead of {entry.sha256}"
