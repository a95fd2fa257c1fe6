"""Bring what a job reads, its inputs and the checkpoint it starts from, into a verified cache."""

import contextlib
import hashlib
import os
import posixpath
import re
import sys
import tempfile
from collections.abc import Sequence
from typing import Callable, Optional, TypeVar

from launcher.base.frozen import dataclass
from launcher.runs import spec
from launcher.storage import manifests
from launcher.storage.checkpoints.completeness import TRACKERS, flaw, folder_layout
from launcher.storage.checkpoints.layouts import Checkpoint, find_checkpoints, resume_order
from launcher.storage.checkpoints.stored_checkpoints import Stored, list_checkpoints, pull_checkpoint
from launcher.storage.inputs.input_cache import cached, files_below, remove
from launcher.storage.stores import open_store
from launcher.storage.stores.common import chunks
from launcher.storage.stores.partial import kept_bytes
from launcher.storage.stores.protocol import Damaged, Item, Store, StoreError
from launcher.storage.transfer import TRIES, require_space

T = TypeVar("T")
_SCHEMES = ("s3://", "hf://")
_ROOT = r"s3://[^/]*|hf://(?:datasets/)?[^/]+/[^/@]+(?:@refs/(?:pr|convert)/[^/]+|@[^/]+)?"
_ONE_CHECKPOINT = r"(?i).*(?:step|iter|iteration|epoch|checkpoint|ckpt)[=_-]?\d+"


@dataclass(frozen=True)
class _Source:
    store: Store
    key: str
    name: str  # of the file or folder
    origin: str  # its URI and endpoint

    def child(self, name: str) -> "_Source":
        return _Source(self.store, posixpath.join(self.key, name), name, f"{self.origin}/{name}")

    def local(self, item: Item) -> str:
        """Where an item goes, starting with the source's own name."""
        path = posixpath.join(self.name, item.key[len(self.key) :].lstrip("/")).rstrip("/")
        if {"", ".", ".."} & set(path.split("/")):
            raise StoreError(f"{self.store.uri} holds {item.key!r}, which would land outside its folder")
        return path


def check_source(uri: str, endpoint_url: Optional[str] = None) -> Optional[str]:
    """What is wrong with a source and how to fix it, or None. Writes nothing."""
    try:
        if uri.startswith(_SCHEMES):
            source = _open(uri, endpoint_url)
            if not source.store.children(source.key):
                _listed(source, uri)
        else:
            _local(uri)
    except OSError as error:
        return str(error)
    return None


def fetch_input(uri: str, cache_dir: str, endpoint_url: Optional[str] = None) -> str:
    """The path of a file or folder, under its own name. A local path is returned as it is."""
    return _fetch(_open(uri, endpoint_url), uri, cache_dir) if uri.startswith(_SCHEMES) else _local(uri)


def fetch_init(uri: str, cache_dir: str, endpoint_url: Optional[str], how: spec.Checkpoints) -> str:
    """The path of the checkpoint that the URI names, or of the newest complete one in the folder that it names."""
    remote = uri.startswith(_SCHEMES)
    uri = uri.rstrip("/") if remote else os.path.normpath(_local(uri))
    source = _open(uri, endpoint_url)
    items = _listed(source, uri)
    if ours := _our_checkpoints(source, items, uri, endpoint_url):
        return _fetch_ours(*ours, uri, source.origin, cache_dir)
    if not remote:
        return _newest(uri, uri, how, lambda name: os.path.join(uri, name).rstrip("/"))

    # Empty files of the same names show which checkpoints there are. Only the one being tried is fetched.
    with tempfile.TemporaryDirectory() as outline:
        root = os.path.join(outline, source.name)
        for item in items:
            path = os.path.join(outline, source.local(item))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                if os.path.dirname(path) == root and os.path.basename(path) in TRACKERS.values():
                    file.write(source.store.read(item.key) or b"")
            os.utime(path, (0, 0))

        def bring(name: str) -> str:
            fetched = _with_its_step(source, uri, root, name, how, cache_dir)
            fetched = fetched or _fetch(source.child(name) if name else source, f"{uri}/{name}".rstrip("/"), cache_dir)
            stand_in = os.path.join(root, name).rstrip("/")
            remove(stand_in)
            os.symlink(fetched, stand_in)
            return fetched

        return _newest(uri, root, how, bring)


def _with_its_step(
    source: _Source, uri: str, outline: str, name: str, how: spec.Checkpoints, cache_dir: str
) -> Optional[str]:
    """Fetch all the files of a step that has several, and return where the named one lies."""
    found = find_checkpoints(outline, how.pattern, how.layout) if name else []
    members = next((one.members for one in found if one.name == name and one.others), None)
    return os.path.join(_fetch(source, uri, cache_dir, members), name) if members else None


def _our_checkpoints(
    source: _Source, items: Sequence[Item], uri: str, endpoint_url: Optional[str]
) -> Optional[tuple[Store, list[Stored]]]:
    """The checkpoints that the URI stands for, oldest first, if we wrote them."""
    keys = {item.key for item in items}
    if keys == {source.key} or posixpath.join(source.key, manifests.NAME) in keys:
        seal = source.name + ("" if keys == {source.key} else "/") + manifests.NAME
        if not re.fullmatch(_ROOT, uri):
            parent = open_store(posixpath.dirname(uri), endpoint_url)
            if _seals_checkpoint(parent, seal):
                return parent, [one for one in list_checkpoints(parent, "") if one.key == source.name]
    for prefix in (posixpath.join(source.key, "checkpoints"), source.key):
        seals = re.escape(prefix and prefix + "/") + "[^/]+/?" + re.escape(manifests.NAME)
        if any(_seals_checkpoint(source.store, key) for key in sorted(keys) if re.fullmatch(seals, key)):
            return source.store, list_checkpoints(source.store, prefix)
    return None


def _seals_checkpoint(store: Store, key: str) -> bool:
    """Whether a manifest is a checkpoint's. Any folder that we pushed has one, but only those name a layout."""
    try:
        manifest = manifests.read(store, key)
    except Damaged:
        return True
    return manifest is not None and "layout" in manifest.notes


def _fetch_ours(store: Store, stored: Sequence[Stored], uri: str, origin: str, cache_dir: str) -> str:
    def bring(one: Stored) -> str:
        def fill(folder: str) -> dict[str, str]:
            pull_checkpoint(store, one, folder, staging=folder)
            return {}

        if not one.complete:
            raise Damaged("its upload did not finish")
        return os.path.join(cached(cache_dir, [origin, one.key, one.created, one.size], fill), one.name)

    candidates = [(one.name, one) for one in resume_order(stored) or stored[::-1]]
    return _first_whole(uri, candidates, bring, "its manifest is damaged")


def _newest(uri: str, root: str, how: spec.Checkpoints, bring: Callable[[str], str]) -> str:
    """The path of the newest complete checkpoint. `bring` fetches a name in `root` ("": all), and returns its path."""

    def bring_whole(name: str) -> str:
        path = bring(name)
        why = _flaw(os.path.join(root, name).rstrip("/"), how.layout)
        # One that was asked for by name needs no tracker beside it to vouch for it.
        if why and (name or not why.startswith(tuple(f"{tracker} " for tracker in TRACKERS.values()))):
            raise Damaged(why)
        return path

    inside = find_checkpoints(root, how.pattern, how.layout) if os.path.isdir(root) else []
    names = [""] if _is_checkpoint(root, inside, how) else [one.name for one in resume_order(inside)]
    candidates = [(name or os.path.basename(root), name) for name in names]
    return _first_whole(uri, candidates, bring_whole, "name the checkpoint itself, or set job.checkpoints.pattern")


def _first_whole(uri: str, candidates: Sequence[tuple[str, T]], bring: Callable[[T], str], if_none: str) -> str:
    """The path of the first of these named checkpoints for which `bring` does not raise Damaged."""
    flaws = []
    for name, candidate in candidates:
        try:
            path = bring(candidate)
        except Damaged as error:
            flaws.append(f"{name}: {error}")
            continue
        for why in flaws:
            print(f"launcher: in {uri}, passing over {why}", file=sys.stderr, flush=True)
        return path
    raise StoreError(f"no complete checkpoint in {uri}: {'; '.join(flaws) or if_none}")


def _is_checkpoint(root: str, inside: Sequence[Checkpoint], how: spec.Checkpoints) -> bool:
    if not os.path.isdir(root) or folder_layout(root) != "folder":
        return True
    if re.fullmatch(how.pattern or _ONE_CHECKPOINT, os.path.basename(root)):
        return not (how.pattern and inside)
    exported = any(name.endswith(("config.json", ".index.json")) for name in os.listdir(root))
    weights = any(re.search(r"model.*\.(?:safetensors|bin)$", name) for name in os.listdir(root))
    return exported and weights and all(one.step is None for one in inside)


def _flaw(path: str, layout: str) -> str:
    if not os.path.isdir(path):
        return flaw(path, "file", [path])
    kind = folder_layout(path) if layout in ("auto", "lightning") else layout
    return flaw(path, kind, list(filter(os.path.isfile, files_below(path))))


def _local(path: str) -> str:
    if not os.path.isabs(path):
        raise StoreError(f"cannot read {path!r}: give an s3:// or hf:// URI, or an absolute path")
    if not os.access(path, os.R_OK):
        raise StoreError(f"{path} does not exist or cannot be read; check the path and its permissions")
    return path


def _open(uri: str, endpoint_url: Optional[str]) -> _Source:
    uri = uri.rstrip("/")
    parent, name = posixpath.split(uri)
    variable = "HF_ENDPOINT" if uri.startswith("hf://") else "AWS_ENDPOINT_URL"
    origin = f"{endpoint_url or os.environ.get(variable, '')} {uri}"
    if not uri.startswith("hf://") and not re.fullmatch(_ROOT, uri):
        return _Source(open_store(parent, endpoint_url), name, name, origin)
    if re.fullmatch(_ROOT, uri):
        name = name.partition("@")[0]
    return _Source(open_store(uri, endpoint_url), "", name, origin)


def _listed(source: _Source, uri: str) -> list[Item]:
    items = [item for item in source.store.items(source.key) if not item.key.endswith("/")]
    if not items:
        raise StoreError(f"there is nothing at {uri}; check the path")
    return sorted(items, key=lambda item: item.key)


def _fetch(source: _Source, uri: str, cache_dir: str, only: Sequence[str] = ()) -> str:
    """Fetch the source, or `only` these of its children, and return its path. Starts again if it changes meanwhile."""
    for _ in range(TRIES - 1):
        with contextlib.suppress(_Changed):
            return _fetch_version(source, uri, cache_dir, only)
    return _fetch_version(source, uri, cache_dir, only)


def _fetch_version(source: _Source, uri: str, cache_dir: str, only: Sequence[str]) -> str:
    def look() -> list[Item]:
        return [item for part in [*map(source.child, only)] or [source] for item in _listed(part, uri)]

    items = look()

    def fill(folder: str) -> dict[str, str]:
        require_space(folder, sum(one.size - kept_bytes(os.path.join(folder, source.local(one))) for one in items))
        vouched = _vouched_for(source, items, uri)
        hashes: dict[str, str] = {}
        left = items
        for attempt in range(TRIES):
            paths = [os.path.join(folder, source.local(item)) for item in left]
            for item, path, sha256 in zip(left, paths, source.store.download(left, paths, resume=not attempt)):
                agrees = vouched.get(item.key, sha256) == sha256
                if sha256 and agrees and _arrived_whole(item, path, sha256, git=uri.startswith("hf://")):
                    hashes[path] = sha256
            left = [item for item, path in zip(left, paths) if path not in hashes]
            if look() != items:
                remove(folder)
                raise _Changed(f"{uri} keeps changing while it is fetched; name a version that stays as it is")
            if not left:
                return hashes
        raise Damaged(f"{source.local(left[0])} from {uri} does not match its size or hash after {TRIES} tries")

    version = [[source.local(item), item.size, item.version] for item in items]
    return os.path.join(cached(cache_dir, [source.origin, version], fill), source.name)


class _Changed(StoreError):
    """The source is no longer the version that was listed."""


def _vouched_for(source: _Source, items: Sequence[Item], uri: str) -> dict[str, Optional[str]]:
    """The SHA-256s by key, if this is a folder that we pushed."""
    key = posixpath.join(source.key, manifests.NAME)
    keys = {item.key for item in items}
    manifest = manifests.read(source.store, key) if key in keys else None
    if manifest is None:
        return {}
    hashes = {posixpath.join(source.key, name): entry.sha256 for name, entry in manifest.files.items()}
    if manifest.notes.get("unfinished") or hashes.keys() - keys:
        raise Damaged(f"a push to {uri} has not finished; wait for it, or push again")
    return hashes


def _arrived_whole(item: Item, path: str, sha256: str, *, git: bool) -> bool:
    if os.path.getsize(path) != item.size:
        return False
    if item.sha256:
        return sha256 == item.sha256
    return not git or _git_hash(path) == item.version


def _git_hash(path: str) -> str:
    """What the Hub calls a file that is not in LFS."""
    digest = hashlib.sha1(b"blob %d\0" % os.path.getsize(path), usedforsecurity=False)
    for chunk in chunks(path):
        digest.update(chunk)
    return digest.hexdigest()
