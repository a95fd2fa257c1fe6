"""Versioned JSON files that a reader never sees half written."""

import contextlib
import errno
import json
import os
from typing import Any, Optional, TypeVar

from launcher.base import codec
from launcher.base.problems import Problem, Refused

T = TypeVar("T")
FORMAT = 1
# A record that an earlier release would misread has format 2, and lists under `uses` what a reader must know.
_FEATURES = {"stages", "init_args", "pack"}
_CHUNK = 1 << 14
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK)


def read(path: str, kind: type[T]) -> Optional[T]:
    """The record in a file, or None if it is missing or damaged. Not being able to look is an OSError."""
    return parse(_content(path), kind, path)


def parse(content: Optional[bytes], kind: type[T], where: str) -> Optional[T]:
    data = _fields(content, where)
    if data is None:
        return None
    del data["format"]
    try:
        return codec.decode(kind, data)
    except (TypeError, AttributeError):
        return None


def encoded(record: Any) -> bytes:
    return _encoded(vars(record))


def write(path: str, record: Any, *, keep_unknown: bool = False, squeeze: bool = False) -> None:
    """Write a record atomically. `keep_unknown` keeps the keys that another release may have written.

    With `squeeze`, a disk too full for a draft gets the record in the blocks of the old one, which is not atomic.
    """
    data = _encoded({**((keep_unknown and _fields(_content(path), path)) or {}), **vars(record)})
    try:
        write_bytes(path, data)
    except OSError as error:
        if not (squeeze and error.errno in (errno.ENOSPC, errno.EDQUOT) and os.path.exists(path)):
            raise
        with open(path, "r+b") as file:
            file.write(data.ljust(os.path.getsize(path)))


def write_bytes(path: str, data: bytes) -> None:
    os.replace(_draft(path, data), path)


def create(path: str, record: Any) -> bool:
    """Write a record that must not exist yet. Of several racing callers, exactly one gets True."""
    draft = _draft(path, _encoded(vars(record)))
    try:
        return publish(draft, path)
    finally:
        remove(draft)


def publish(draft: str, path: str) -> bool:
    """Give a draft a name, unless that is taken. The draft may be left for the caller to remove."""
    try:
        try:
            os.link(draft, path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:  # mounted buckets and drives
                raise
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
            os.replace(draft, path)
    except FileExistsError:
        return False
    return True


def read_text(path: str, errors: str = "surrogateescape") -> str:
    """A file's text; empty if it cannot be read."""
    try:
        with open(path, encoding="utf-8", errors=errors) as file:
            return file.read()
    except OSError:
        return ""


def listing(folder: str) -> list[str]:
    """The names in a folder, in order; none if it is absent. Not being able to look is an OSError."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))


def remove(path: str) -> None:
    """Remove a file, unless it is gone already."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _content(path: str) -> Optional[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY)  # a file object doubles the system calls, and status reads thousands
    except FileNotFoundError:
        return None
    try:
        content = os.read(fd, _CHUNK)
        while more := os.read(fd, max(_CHUNK, len(content))):
            content += more
        return content
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def _fields(content: Optional[bytes], path: str) -> Optional[dict[str, Any]]:
    try:
        data = json.loads(content or b"")
    except ValueError:
        return None
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        return None
    if data["format"] > FORMAT and not (data["format"] == 2 and _FEATURES.issuperset(data.get("uses") or [""])):
        raise Refused(Problem(path, f"has format {data['format']}, as a later release writes it. Upgrade launcher."))
    return data


def _encoded(fields: dict[str, Any]) -> bytes:
    return codec.dumps({"format": FORMAT, **fields, **({"format": 2} if fields.get("uses") else {})}).encode()


def _draft(path: str, data: bytes) -> str:
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "wb") as file:
            file.write(data)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    return draft
