"""A folder as a store: a lasting disk, a network file system or a mounted drive."""

import contextlib
import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Callable, Optional, TypeVar

from launcher.base.records import listing, publish, touch
from launcher.storage.stores.common import checked, chunks, folder_key, high_water, join, workers
from launcher.storage.stores.protocol import Item, Progress, Seal, Store, StoreError
from launcher.storage.stores.retry import retrying

T = TypeVar("T")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_TRANSIENT = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN)
_DRAFT = re.compile(r"\.launcher-[0-9a-f]{16}\.tmp")


class FolderStore(Store):
    def __init__(self, uri: str) -> None:
        path = uri.removeprefix("file://")
        if re.match(r"[a-z][a-z0-9+]*://", path):
            raise StoreError(f"{uri} is no kind of store that is known; use s3://, hf:// or a folder")
        self.uri = os.path.abspath(os.path.expanduser(path))

    def check(self, *, write: bool) -> None:
        nearest = self.uri
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        if not os.path.isdir(nearest):
            raise StoreError(f"{nearest} is not a folder; choose another place")
        if not os.access(nearest, os.R_OK | os.X_OK | (os.W_OK if write else 0)):
            verb = "written to" if write else "read"
            raise StoreError(f"{nearest} cannot be {verb}; change its permissions, or choose another place")

    def children(self, prefix: str) -> list[str]:
        path = os.path.join(self.uri, folder_key(prefix))
        return self._ask(lambda: _names(path))

    def items(self, prefix: str) -> list[Item]:
        key = folder_key(prefix)
        return self._ask(lambda: sorted(self._walk(key, ()), key=lambda item: item.key))

    def read(self, key: str) -> Optional[bytes]:
        def attempt() -> Optional[bytes]:
            try:
                with open(self._path(key), "rb") as file:
                    return file.read()
            except (*_ABSENT, IsADirectoryError):
                return None

        return self._ask(attempt)

    def create(self, key: str, data: bytes) -> bool:
        return self._ask(lambda: _create(self._path(key), data))

    def write(self, small: Mapping[str, bytes]) -> None:
        for key, data in small.items():
            self._ask(_replace, self._path(key), [data])

    def upload(
        self, files: Mapping[str, str], seal: Seal, progress: Optional[Progress] = None, *, delete: Sequence[str] = ()
    ) -> None:
        targets = [self._path(key) for key in files]
        with workers(progress) as (pool, report):

            def send(source: str, target: str) -> str:
                reached = high_water(report)
                return self._ask(lambda: _replace(target, chunks(source), reached))

            digests = dict(zip(files, pool.map(send, files.values(), targets)))
        small = seal(digests)
        self.write(small)
        self.delete([key for key in delete if key not in files and key not in small])

    def download(
        self, items: Sequence[Item], paths: Sequence[str], progress: Optional[Progress] = None, *, resume: bool = False
    ) -> list[Optional[str]]:
        sources = [self._path(item.key) for item in items]
        with workers(progress) as (pool, report):

            def fetch(source: str, target: str, reached: Progress) -> Optional[str]:
                try:
                    os.stat(source)
                except _ABSENT:
                    return None
                return _replace(os.path.abspath(target), chunks(source), reached, durable=False)

            return list(
                pool.map(lambda source, target: self._ask(fetch, source, target, high_water(report)), sources, paths)
            )

    def delete(self, keys: Sequence[str]) -> None:
        for path in [self._path(key) for key in keys]:
            self._ask(_remove, path)
            with contextlib.suppress(OSError):  # as in a bucket, a folder goes with its last file
                while (path := os.path.dirname(path)) != self.uri:
                    os.rmdir(path)

    def unfinished_uploads(self, prefix: str) -> list[int]:
        return self._ask(lambda: [os.path.getsize(path) for path in self._drafts(prefix)])

    def abort_uploads(self, prefix: str) -> None:
        for path in self._drafts(prefix):
            self._ask(_remove, path)

    def _drafts(self, prefix: str) -> Iterator[str]:
        for folder, _, names in os.walk(self._path(prefix)):
            yield from (os.path.join(folder, name) for name in filter(_DRAFT.fullmatch, names))

    def _path(self, key: str) -> str:
        return os.path.join(self.uri, checked(key))

    def _walk(self, key: str, above: tuple[tuple[int, int], ...]) -> Iterator[Item]:
        path = os.path.join(self.uri, key)
        try:
            status = os.stat(path)
        except _ABSENT:
            return
        identity = status.st_dev, status.st_ino
        if stat.S_ISREG(status.st_mode) and key:
            yield Item(key, status.st_size, f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}")
        elif stat.S_ISDIR(status.st_mode) and identity not in above:  # a link may lead back up
            for name in _names(path):
                yield from self._walk(join(key, name), (*above, identity))

    def _ask(self, action: Callable[..., T], *arguments: object) -> T:
        try:
            return retrying(lambda: action(*arguments), lambda error: getattr(error, "errno", None) in _TRANSIENT)
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"{self.uri}: {error}") from error


def _names(path: str) -> list[str]:
    return [name for name in listing(path) if not _DRAFT.fullmatch(name)]


def _remove(path: str) -> None:
    with contextlib.suppress(*_ABSENT, IsADirectoryError):
        os.unlink(path)


@contextlib.contextmanager
def _draft(path: str) -> Iterator[str]:
    """A new empty file beside a path, hidden from listings."""
    draft = os.path.join(os.path.dirname(path), f".launcher-{os.urandom(8).hex()}.tmp")

    def make() -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        touch(draft)

    retrying(make, lambda error: isinstance(error, FileNotFoundError), 3)  # a delete may just have taken the folder
    try:
        yield draft
    finally:
        _remove(draft)


def _replace(path: str, content: Iterable[bytes], reached: Optional[Progress] = None, durable: bool = True) -> str:
    digest = hashlib.sha256()
    with _draft(path) as draft:
        with open(draft, "wb") as file:
            for chunk in content:
                digest.update(chunk)
                file.write(chunk)
                if reached:
                    reached(file.tell())
            if durable:  # a manifest must not reach the disk before its files
                file.flush()
                _sync(file.fileno())
        os.replace(draft, path)
    return digest.hexdigest()


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


def _create(path: str, data: bytes) -> bool:
    with _draft(path) as draft:
        with open(draft, "wb") as file:
            file.write(data)
        return publish(draft, path)
