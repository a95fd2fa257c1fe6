"""A prefix of a bucket, on AWS or any compatible server."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, Optional

from launcher.storage.stores.common import each, folder_key, stamp, workers
from launcher.storage.stores.protocol import Item, Progress, StoreError
from launcher.storage.stores.retry import pause
from launcher.storage.stores.s3_bucket import S3Bucket, get_directly, largest_whole, put_directly
from launcher.storage.stores.s3_client import answer_of, is_absent

_PAGE = 1000


class S3Store(S3Bucket):
    pace_s = 0.0

    def check(self, *, write: bool) -> None:
        # Somebody is waiting for the answer, so a wrong endpoint gets few tries.
        self._ask(lambda: self._send("list_objects_v2", Prefix=self._folder(""), MaxKeys=1), attempts=3)
        if write:  # takes the same permission as writing, and leaves no object
            key = self._key(".launcher-check")
            self._abort(key, self._call("create_multipart_upload", Key=key)["UploadId"])

    def children(self, prefix: str) -> list[str]:
        folder = self._folder(prefix)
        names: set[str] = set()
        for page in self._pages(Prefix=folder, Delimiter="/"):
            names.update(entry["Key"][len(folder) :] for entry in page.get("Contents", ()))
            names.update(entry["Prefix"][len(folder) : -1] for entry in page.get("CommonPrefixes", ()))
        return sorted(names - {""})

    def items(self, prefix: str) -> list[Item]:
        entries = [entry for page in self._pages(Prefix=self._folder(prefix)) for entry in page.get("Contents", ())]
        if prefix and not entries:
            key = self._key(folder_key(prefix))
            first = self._call("list_objects_v2", Prefix=key, MaxKeys=1).get("Contents", ())
            entries = [entry for entry in first if entry["Key"] == key]
        start = len(self._folder(""))
        return [
            Item(entry["Key"][start:], entry["Size"], entry.get("ETag", ""))
            for entry in entries
            if not entry["Key"].endswith("/")  # how consoles mark a folder
        ]

    def read(self, key: str) -> Optional[bytes]:
        def attempt() -> Optional[bytes]:
            if (body := self._open(self._key(key))) is None:
                return None
            with contextlib.closing(body):
                return bytes(body.read())

        return self._ask(attempt)

    def create(self, key: str, data: bytes) -> bool:
        if self.read(key) is not None:  # some servers ignore the condition
            return False
        try:
            self._call("put_object", Key=self._key(key), Body=data, IfNoneMatch="*")
        except StoreError as error:
            status, code = answer_of(error.__cause__)
            if status == 501 or code in ("NotImplemented", "InvalidArgument", "InvalidRequest"):
                # The best that such a server allows: the last writer wins, and the others wait long enough to see it.
                if self.read(key) is not None:
                    return False
                self.write({key: data})
                pause(2)
            elif status != 412:
                raise
        return self.read(key) == data  # after a lost answer, the file that was in the way is our own

    def write(self, small: Mapping[str, bytes]) -> None:
        for key, data in small.items():
            self._call("put_object", Key=self._key(key), Body=data)

    def upload(
        self,
        files: Mapping[str, str],
        seal: Callable[[dict[str, str]], Mapping[str, bytes]],
        progress: Optional[Progress] = None,
        *,
        delete: Sequence[str] = (),
    ) -> None:
        keys = [self._key(key) for key in files]
        stamps = {path: self._ask(functools.partial(stamp, path)) for path in files.values()}
        whole = largest_whole([size for size, _ in stamps.values()])
        unfinished: dict[str, str] = {}
        moves = [(key, path, stamps[path][0]) for key, path in zip(keys, files.values())]
        try:
            quick = self._directly(moves, put_directly, progress)
            with workers(progress) as (pool, report):
                waits: dict[str, Callable[[], str]] = {}
                for key, path, size in (move for move in moves if move not in quick):
                    if size <= whole:
                        waits[key] = pool.submit(self._put, key, path, size, report).result
                    else:
                        waits[key] = self._put_parts(key, path, size, report, pool, unfinished)
                digests = {name: quick.get(move) or waits[move[0]]() for name, move in zip(files, moves)}
        finally:
            for key, upload in unfinished.items():  # their parts are billed until then
                self._abort(key, upload)
        self._ask(lambda: _require_unchanged(stamps))
        small = seal(digests)
        self.write(small)
        self.delete([key for key in delete if key not in files and key not in small])

    def download(
        self, items: Sequence[Item], paths: Sequence[str], progress: Optional[Progress] = None
    ) -> list[Optional[str]]:
        keys = [self._key(item.key) for item in items]
        whole = largest_whole([item.size for item in items])
        for folder in {os.path.dirname(os.path.abspath(path)) for path in paths}:
            os.makedirs(folder, exist_ok=True)
        moves = [(key, path, item.size) for key, item, path in zip(keys, items, paths)]
        quick = self._directly(moves, get_directly, progress)
        with workers(progress) as (pool, report):
            waits = {
                (key, path, size): pool.submit(self._get, key, path, report).result
                if size <= whole
                else self._get_parts(key, path, size, report, pool)
                for key, path, size in moves
                if (key, path, size) not in quick
            }
            return [quick.get(move) or waits[move]() for move in moves]

    def delete(self, keys: Sequence[str]) -> None:
        # One by one: compatible servers disagree on which checksum a bulk delete must carry.
        def remove(key: str) -> None:
            try:
                self._call("delete_object", Key=key)
            except StoreError as error:
                if not is_absent(error.__cause__):
                    raise

        each(remove, [self._key(key) for key in keys])

    def _pages(self, **arguments: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self._call("list_objects_v2", MaxKeys=_PAGE, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]


def _require_unchanged(stamps: Mapping[str, tuple[int, int]]) -> None:
    for path, before in stamps.items():
        if stamp(path) != before:
            raise StoreError(f"{path} changed while it was being sent")
