"""Code snapshots, kept by content in a results folder.

    .launcher/blobs/ab/abcd...      each file's content, once and read-only; with `.x` where it is executable
    .launcher/snapshots/DIGEST/     a tree of hard links to blobs, which stands in for the project

A job can rewrite a file of its snapshot, and with it the blob. So nothing stored is trusted without being read again.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator
from functools import cached_property

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS

_NAME_DIGITS = 20
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@dataclass(frozen=True)
class File:
    path: str  # relative to the project
    digest: str  # SHA-256, in hex
    size: int
    executable: bool = False
    private: bool = False  # only its owner may read the copy, which may get another group than its source has


@dataclass(frozen=True)
class Link:
    path: str
    target: str


@dataclass(frozen=True)
class Manifest:
    files: tuple[File, ...] = ()
    symlinks: tuple[Link, ...] = ()  # the project's own
    links: tuple[Link, ...] = ()  # to what stays in the live project
    owner: str = ""  # set if a file is private, since two users cannot share such a snapshot

    @cached_property
    def digest(self) -> str:
        files = sorted((file.path, file.digest, file.executable) for file in self.files)
        links = sorted((link.path, link.target) for link in (*self.symlinks, *self.links))
        parts = [files, links, self.owner] if self.owner else [files, links]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def snapshot_dir(results_dir: str, manifest: Manifest) -> str:
    return os.path.join(results_dir, RECORDS, "snapshots", manifest.digest[:_NAME_DIGITS])


def missing_blobs(results_dir: str, manifest: Manifest) -> list[str]:
    """The digests that must be stored before `materialise`. Writes nothing."""
    _check(manifest)
    folder = snapshot_dir(results_dir, manifest)
    wanted = {file.digest for file in manifest.files if not _is_intact(f"{folder}/{file.path}", file)}
    return sorted(digest for digest in wanted if not _holds(_blob(results_dir, digest), digest))


def store_blobs(results_dir: str, blobs: dict[str, bytes]) -> None:
    for digest, content in blobs.items():
        if hashlib.sha256(content).hexdigest() != digest:
            raise ValueError(f"the content sent for {digest} has another digest")
    for digest, content in blobs.items():
        path = _blob(results_dir, digest)
        if not _holds(path, digest):
            with _replacing(path) as draft, open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
                file.write(content)


def materialise(results_dir: str, manifest: Manifest) -> str:
    """Build the snapshot from stored blobs, or put back what jobs have changed in it, and return its folder."""
    _check(manifest)
    folder = snapshot_dir(results_dir, manifest)
    _set_readers(results_dir, manifest)
    if not os.path.isdir(folder):
        draft = _draft(folder)
        os.makedirs(draft)
        try:
            _fill(results_dir, manifest, draft)
            os.rename(draft, folder)
            return folder
        except OSError:
            if not os.path.isdir(folder):  # else another launcher was first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    _fill(results_dir, manifest, folder)
    return folder


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def parents(path: str) -> Iterator[str]:
    """The folders above a relative path, innermost first."""
    while path := path.rpartition("/")[0]:
        yield path


def with_parents(paths: Collection[str]) -> frozenset[str]:
    """The relative paths, and the folders above them."""
    return frozenset(paths).union(*map(parents, paths))


def _paths(manifest: Manifest) -> list[str]:
    return [file.path for file in manifest.files] + [link.path for link in (*manifest.symlinks, *manifest.links)]


def _check(manifest: Manifest) -> None:
    paths = _paths(manifest)
    leaves = set(paths)
    if len(leaves) != len(paths):
        raise ValueError("the manifest names a path twice")
    for path in paths:
        if {"", ".", ".."} & set(path.split("/")) or not leaves.isdisjoint(parents(path)):
            raise ValueError(f"{path!r} would lie outside the snapshot")
    for file in manifest.files:
        if not re.fullmatch("[0-9a-f]{64}", file.digest):
            raise ValueError(f"{file.digest!r} is not a digest")


def _set_readers(results_dir: str, manifest: Manifest) -> None:
    """Open the blobs of what everyone may read, as far as their folder is open, and close the others."""
    public = {file.digest for file in manifest.files if not file.private}
    for digest in {file.digest for file in manifest.files}:
        blob = _blob(results_dir, digest)
        for path, is_executable in ((blob, False), (f"{blob}.x", True)):
            with contextlib.suppress(OSError):  # missing, or another user's
                found = os.lstat(path).st_mode
                if stat.S_ISREG(found) and bool(found & _OTHERS) != (digest in public):
                    readable = os.stat(os.path.dirname(blob)).st_mode & 0o444 if digest in public else 0o400
                    os.chmod(path, readable | readable >> 2 if is_executable else readable)


def _fill(results_dir: str, manifest: Manifest, folder: str) -> None:
    for parent in sorted({parent for path in _paths(manifest) for parent in parents(path)}):
        path = f"{folder}/{parent}"
        if os.path.islink(path) or os.path.isfile(path):  # left by a job; writing through it could go anywhere
            records.remove(path)
        os.makedirs(path, exist_ok=True)
    for file in manifest.files:
        path = f"{folder}/{file.path}"
        if not _is_intact(path, file):
            source = _source(results_dir, file)
            with _replacing(path) as draft:
                try:
                    os.link(source, draft)
                except OSError:
                    _copy(source, draft, os.stat(source).st_mode)
    for link in (*manifest.symlinks, *manifest.links):
        path = f"{folder}/{link.path}"
        if not (os.path.islink(path) and os.readlink(path) == link.target):
            with _replacing(path) as draft:
                os.symlink(link.target, draft)


def _source(results_dir: str, file: File) -> str:
    """The blob with this file's content and mode. Hard links share their mode, so executables have their own."""
    blob = _blob(results_dir, file.digest)
    source = f"{blob}.x" if file.executable else blob
    if file.private and os.stat(blob).st_mode & _OTHERS:  # another user has the same content, and open
        source += ".private"
    if not _is_intact(source, file):
        with _replacing(source) as draft:
            readable = 0o400 if file.private else os.stat(blob).st_mode & 0o444
            _copy(blob, draft, readable | readable >> 2 if file.executable else readable)
            if not _holds(draft, file.digest):
                raise OSError(f"the stored copy of {file.path} has changed. Repeat the command.")
    return source


def _copy(source: str, target: str, mode: int) -> None:
    """Copy a file. The copy has its mode before it has any content."""
    with open(source, "rb") as old, open(os.open(target, os.O_WRONLY | os.O_CREAT, stat.S_IMODE(mode)), "wb") as new:
        shutil.copyfileobj(old, new)


def _blob(results_dir: str, digest: str) -> str:
    return os.path.join(results_dir, RECORDS, "blobs", digest[:2], digest)


def _holds(path: str, digest: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode) and digest_of(path) == digest
    except OSError:
        return False


def _is_intact(path: str, file: File) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    runnable = bool(found.st_mode & stat.S_IXUSR) or not file.executable
    is_exposed = file.private and found.st_mode & _OTHERS
    return runnable and not is_exposed and found.st_size == file.size and _holds(path, file.digest)


def _draft(path: str) -> str:
    return f"{os.path.dirname(path)}/.draft-{os.urandom(16).hex()}"


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = _draft(path)
    try:
        yield draft
        if os.path.isdir(path) and not os.path.islink(path):  # a job's own, which may hold its output
            os.rename(path, f"{path}.{os.urandom(4).hex()}")
        os.replace(draft, path)
    finally:
        records.remove(draft)
