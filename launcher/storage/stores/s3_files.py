"""The two ways in which a file travels to and from a bucket: whole, or in parts.

Plain botocore calls run in one pool over all parts of all files, and stream from and to the disk, so memory does not
grow with size. Each request is signed with its body's SHA-256, which makes the server refuse what was damaged.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Callable, Optional

from launcher.storage.stores.common import CHUNK, THREADS, chunks, high_water
from launcher.storage.stores.partial import kept_bytes, mark, unmark, write_all, write_from
from launcher.storage.stores.protocol import Item, Progress, StoreError
from launcher.storage.stores.s3_bucket import S3Bucket
from launcher.storage.stores.s3_client import Slice, answer_of, is_absent
from launcher.storage.stores.s3_small import MANY, SMALL, File, Move, move_all, open_obstore

PART = 32 << 20
_MOST_PARTS = 10_000


class S3Files(S3Bucket):
    def _move_small(self, move: Move, files: Sequence[File], progress: Optional[Progress]) -> dict[File, str]:
        """Move the small files by the quick way, if they are many. Returns the SHA-256 of each that it moved."""

        def probe(key: str) -> None:
            try:
                self._call("head_object", Key=key)
            except StoreError as error:
                if not 400 <= answer_of(error.__cause__)[0] < 500:  # absent or refused, it has reached the bucket
                    raise

        small = [file for file in files if file[2] <= SMALL]
        if len(small) < MANY:
            return {}
        store = open_obstore(self._connection(1), self._bucket, self._key(".launcher-check"), probe)
        return move_all(store, move, small, progress, self._say_silent) if store else {}

    def _put(self, key: str, path: str, size: int, report: Progress) -> str:
        return self._send_slice("put_object", path, 0, size, report, Key=key)[0]

    def _put_parts(
        self, key: str, path: str, size: int, report: Progress, pool: Executor, unfinished: dict[str, str]
    ) -> Callable[[], str]:
        """Start sending a file in parts. Returns what waits for them, joins them, and gives the SHA-256."""
        with contextlib.suppress(StoreError):  # writing does not take the right to list uploads
            for earlier in self._uploads(key):
                if earlier[0] == key:
                    self._abort(*earlier)
        upload = unfinished[key] = self._call("create_multipart_upload", Key=key)["UploadId"]
        send = functools.partial(self._send_slice, "upload_part", path, report=report, Key=key, UploadId=upload)
        ranges = _ranges(size)
        parts = [pool.submit(send, *span, PartNumber=number) for number, span in enumerate(ranges, 1)]

        def finish() -> str:
            digest, listed = hashlib.sha256(), []
            for number, (span, part) in enumerate(zip(ranges, parts), 1):
                listed.append({"PartNumber": number, "ETag": part.result()[1]})
                for chunk in chunks(path, *span):  # still in the page cache
                    digest.update(chunk)
            try:
                self._call("complete_multipart_upload", Key=key, UploadId=upload, MultipartUpload={"Parts": listed})
            except StoreError as error:
                # After a lost answer the upload is gone, and the object is there.
                if answer_of(error.__cause__)[1] != "NoSuchUpload" or not self._is_made_of(key, listed):
                    raise
            del unfinished[key]
            return digest.hexdigest()

        return finish

    def _is_made_of(self, key: str, parts: Sequence[Mapping[str, Any]]) -> bool:
        try:
            tags = b"".join(bytes.fromhex(part["ETag"].strip('"')) for part in parts)
            found = self._call("head_object", Key=key)["ETag"].strip('"')
        except (ValueError, StoreError):
            return False
        return bool(found == f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(parts)}")

    def _send_slice(
        self, operation: str, path: str, start: int, size: int, report: Progress, **arguments: Any
    ) -> tuple[str, str]:
        """Send part of a file, and return its SHA-256 and its ETag."""
        reached = high_water(report)

        def attempt() -> tuple[str, str]:
            with Slice(path, start, size, reached) as body:
                return body.sha256, self._send(operation, Body=body, ContentLength=size, **arguments).get("ETag", "")

        return self._ask(attempt)

    def _uploads(self, start: str) -> list[tuple[str, str]]:
        """The key and id of each unfinished multipart upload whose key starts so."""
        pages = self._pages("list_multipart_uploads", "KeyMarker", "UploadIdMarker", Prefix=start)
        return [(one["Key"], one["UploadId"]) for page in pages for one in page.get("Uploads", ())]

    def _size_so_far(self, key: str, upload: str) -> int:
        pages = self._pages("list_parts", "PartNumberMarker", Key=key, UploadId=upload, PartNumberMarker=0)
        return sum(part["Size"] for page in pages for part in page.get("Parts", ()))

    def _abort(self, key: str, upload: str) -> None:
        with contextlib.suppress(StoreError):
            self._ask(lambda: self._send("abort_multipart_upload", Key=key, UploadId=upload), attempts=3)

    def _get(self, item: Item, path: str, kept: int, report: Progress) -> Optional[str]:
        """Fetch a file in one request, or what follows its first `kept` bytes."""
        key, reached = self._key(item.key), high_water(report)
        version = item.version if kept else None  # of the bytes on the disk

        def attempt() -> Optional[str]:
            nonlocal version
            start = kept_bytes(path) if version else 0
            if 0 < start == item.size and version == item.version:
                return write_from(path, start, (), reached)
            answer = self._open(key, Range=f"bytes={start}-") if start else None
            if answer and not (answer.get("ContentRange") and answer.get("ETag") == version):
                answer["Body"].close()
                answer = None
            if answer is None:
                start, answer = 0, self._open(key)
            if answer is None:
                return None
            version = answer.get("ETag")
            with contextlib.closing(answer["Body"]) as body:
                return write_from(path, start, body.iter_chunks(CHUNK), reached)

        return self._ask(attempt)

    def _get_parts(
        self, item: Item, path: str, kept: int, report: Progress, pool: Executor
    ) -> Callable[[], Optional[str]]:
        """Start fetching a file in parts. Returns what waits for them, and gives the SHA-256 or None."""

        def fetch(start: int, length: int) -> set[Optional[tuple[str, str]]]:
            """The ETag and size of the object behind each answer."""
            origins: set[Optional[tuple[str, str]]] = set()
            at, end = start, start + length

            def attempt() -> None:
                nonlocal at
                answer = self._open(self._key(item.key), Range=f"bytes={at}-{end - 1}")
                origins.add(answer and (answer.get("ETag", ""), answer.get("ContentRange", "").rpartition("/")[2]))
                if answer is None:
                    return
                with contextlib.closing(answer["Body"]) as body, open(path, "r+b", buffering=0) as file:
                    file.seek(at)
                    while at < end and (chunk := body.read(CHUNK)):
                        write_all(file, chunk)
                        at += len(chunk)
                        report(len(chunk))

            self._ask(attempt)
            return origins

        mark(path, kept)
        open(path, "ab" if kept else "wb").close()
        report(kept)
        ranges = _ranges(item.size, kept)
        parts = [pool.submit(fetch, *span) for span in ranges]

        def finish() -> Optional[str]:
            digest = hashlib.sha256()
            origins: set[Optional[tuple[str, str]]] = set()
            if kept:
                origins.add((item.version, str(item.size)))
            for chunk in chunks(path, 0, kept):
                digest.update(chunk)
            for (start, length), part in zip(ranges, parts):
                origins |= part.result()
                if origins == {(item.version, str(item.size))}:
                    mark(path, start + length)
                for chunk in chunks(path, start, length):
                    digest.update(chunk)
            if len(origins) == 1 and (origin := origins.pop()) and origin[1] == str(item.size):
                unmark(path)
                return digest.hexdigest()
            os.unlink(path)  # replaced or deleted since it was listed; one request cannot give a mix
            unmark(path)
            return self._get(item, path, 0, lambda count: report(0))

        return finish

    def _open(self, key: str, **arguments: str) -> Any:
        """The answer to a GET. None if the object is absent, or ends before the range."""
        try:
            return self._send("get_object", Key=key, **arguments)
        except Exception as error:
            if is_absent(error) or (arguments and answer_of(error)[0] == 416):
                return None
            raise


def largest_whole(sizes: Sequence[int]) -> int:
    """The largest size to move whole. Parts cost a second pass, which is spared when whole files fill the pool."""
    return 8 * PART if sum(size > PART for size in sizes) >= THREADS else PART


def _ranges(size: int, first: int = 0) -> list[tuple[int, int]]:
    part = max(PART, -(-size // _MOST_PARTS))
    return [(start, min(part, size - start)) for start in range(first, size, part)]
