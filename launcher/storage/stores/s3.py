"""A prefix of a bucket, on AWS or any compatible server."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Optional

from launcher.storage.stores import s3_small
from launcher.storage.stores.common import each, folder_key, stamp, workers
from launcher.storage.stores.partial import kept_bytes
from launcher.storage.stores.protocol import Item, Progress, Seal, Store, StoreError
from launcher.storage.stores.retry import pause
from launcher.storage.stores.s3_client import answer_of, is_absent
from launcher.storage.stores.s3_files import S3Files, largest_whole

_PAGE = 1000


class S3Store(S3Files, Store):
    def check(self, *, write: bool) -> None:
        # Somebody is waiting for the answer, so a wrong endpoint gets few tries.
        self._ask(lambda: self._send("list_objects_v2", Prefix=self._folder(""), MaxKeys=1), attempts=3)
        if write:  # takes the same permission as writing, and leaves no object
            key = self._key(".launcher-check")
            self._abort(key, self._call("create_multipart_upload", Key=key)["UploadId"])

    def children(self, prefix: str) -> list[str]:
        folder = self._folder(prefix)
        names: set[str] = set()
        try:
            pages = list(self._objects(Prefix=folder, Delimiter="/"))
        except StoreError as refusal:
            self._unlisted_file(prefix, refusal)
            return []
        for page in pages:
            names.update(entry["Key"][len(folder) :] for entry in page.get("Contents", ()))
            names.update(entry["Prefix"][len(folder) : -1] for entry in page.get("CommonPrefixes", ()))
        return sorted(names - {""})

    def items(self, prefix: str) -> list[Item]:
        try:
            entries = [one for page in self._objects(Prefix=self._folder(prefix)) for one in page.get("Contents", ())]
        except StoreError as refusal:
            return [self._unlisted_file(prefix, refusal)]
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
            if (answer := self._open(self._key(key))) is None:
                return None
            with contextlib.closing(answer["Body"]) as body:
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
        self, files: Mapping[str, str], seal: Seal, progress: Optional[Progress] = None, *, delete: Sequence[str] = ()
    ) -> None:
        stamps = {path: self._ask(functools.partial(stamp, path)) for path in files.values()}
        named = {name: (self._key(name), path, stamps[path][0]) for name, path in files.items()}
        whole = largest_whole([size for size, _ in stamps.values()])
        sent = self._move_small(s3_small.put, list(named.values()), progress)
        unfinished: dict[str, str] = {}
        try:
            with workers(progress) as (pool, report):
                waits = {
                    file: pool.submit(self._put, *file, report).result
                    if file[2] <= whole
                    else self._put_parts(*file, report, pool, unfinished)
                    for file in named.values()
                    if file not in sent
                }
                digests = {name: sent.get(file) or waits[file]() for name, file in named.items()}
        finally:
            each(lambda one: self._abort(*one), list(unfinished.items()))  # their parts are billed until then
        self._ask(lambda: _require_unchanged(stamps))
        small = seal(digests)
        self.write(small)
        self.delete([key for key in delete if key not in files and key not in small])

    def download(
        self, items: Sequence[Item], paths: Sequence[str], progress: Optional[Progress] = None, *, resume: bool = False
    ) -> list[Optional[str]]:
        whole = largest_whole([item.size for item in items])
        for folder in set(map(os.path.dirname, paths)):
            os.makedirs(folder or ".", exist_ok=True)
        files = [(self._key(item.key), path, item.size) for item, path in zip(items, paths)]
        kept = {path: kept_bytes(path) if resume and item.version else 0 for item, path in zip(items, paths)}
        fetched = self._move_small(s3_small.get, [file for file in files if not kept[file[1]]], progress)
        with workers(progress) as (pool, report):
            waits = {
                file: pool.submit(self._get, item, path, kept[path], report).result
                if item.size - kept[path] <= whole
                else self._get_parts(item, path, kept[path], report, pool)
                for file, item, path in zip(files, items, paths)
                if file not in fetched
            }
            return [fetched.get(file) or waits[file]() for file in files]

    def delete(self, keys: Sequence[str]) -> None:
        # One by one: compatible servers disagree on which checksum a bulk delete must carry.
        def remove(key: str) -> None:
            try:
                self._call("delete_object", Key=key)
            except StoreError as error:
                if not is_absent(error.__cause__):
                    raise

        each(remove, [self._key(key) for key in keys])

    def unfinished_uploads(self, prefix: str) -> list[int]:
        return each(lambda one: self._size_so_far(*one), self._uploads_below(prefix))

    def abort_uploads(self, prefix: str) -> None:
        each(lambda one: self._abort(*one), self._uploads_below(prefix))

    def _uploads_below(self, prefix: str) -> list[tuple[str, str]]:
        folder = self._key(prefix) + "/"
        # MinIO takes a prefix for a whole key, and lists more than one key's uploads only when it is given none.
        return [one for one in self._uploads(folder) or self._uploads("") if one[0].startswith(folder)]

    def _unlisted_file(self, key: str, refusal: StoreError) -> Item:
        """The file of this key, in a bucket that serves files but no listing. Otherwise raises the refusal."""
        if key and answer_of(refusal.__cause__)[0] == 403:
            with contextlib.suppress(StoreError):
                found = self._call("head_object", Key=self._key(folder_key(key)))
                return Item(folder_key(key), found["ContentLength"], found.get("ETag", ""))
        raise refusal

    def _objects(self, **arguments: Any) -> Iterator[dict[str, Any]]:
        return self._pages("list_objects_v2", "ContinuationToken", MaxKeys=_PAGE, **arguments)


def _require_unchanged(stamps: Mapping[str, tuple[int, int]]) -> None:
    for path, before in stamps.items():
        if stamp(path) != before:
            raise StoreError(f"{path} changed while it was being sent")
