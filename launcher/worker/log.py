"""An attempt's log: the job's output with secrets masked, and our own remarks."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Optional

from launcher.base.secrets import masked

MASK = b"***"
_MOST_HELD = 1 << 16  # a secret such as "xxxxxx" overlaps itself for as long as the job repeats the letter


class Log:
    def __init__(self, fd: int, *, label: str = "") -> None:
        self._fd = fd
        self._label = f"[{label}] ".encode() if label else b""
        self._secrets: list[bytes] = []
        self._held = b""
        self._at_line_start = True

    @classmethod
    def open(cls, path: str) -> "Log":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666))

    def hide(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({*self._secrets, *map(os.fsencode, secrets)}, key=len, reverse=True)

    def write(self, data: bytes) -> bytes:
        """Mask and append output, and return what was written. What may start a secret waits for the next piece."""
        data = self._mask(data, final=False)
        self._append(data)
        return data

    def flush(self) -> bytes:
        data = self._mask(b"", final=True)
        self._append(data)
        return data

    def place_of_last(self, data: bytes) -> Optional[range]:
        """Where the output just written lies. None if it does not end the log, as after a remark or on a full disk."""
        with contextlib.suppress(OSError):
            end = os.lseek(self._fd, 0, os.SEEK_CUR)
            if self.read(place := range(end - len(data), end)) == data:
                return place
        return None

    def read(self, place: range) -> bytes:
        """What lies at a place, as far as it can be read."""
        try:
            return os.pread(self._fd, len(place), place.start)
        except OSError:
            return b""

    def remark(self, text: str) -> None:
        start = "" if self._at_line_start else "\n"
        self._append(os.fsencode(f"{start}[launcher {time.strftime('%H:%M:%S')}] {masked(text)}\n"))

    def close(self) -> None:
        os.close(self._fd)

    def _mask(self, data: bytes, *, final: bool) -> bytes:
        if not self._secrets:
            return data
        data = self._held + data
        # Cut before masking: a whole secret may be part of a longer one that is still arriving.
        cut = len(data) if final else min(_unfinished(data, secret) for secret in self._secrets)
        while (earlier := min(_straddling(data, secret, cut) for secret in self._secrets)) < cut:
            cut = earlier
            if len(data) - cut > _MOST_HELD:
                break
        data, self._held = data[:cut], data[cut:]
        for secret in self._secrets:
            if all(byte in data for byte in secret):  # looking for one byte is many times faster than for a word
                data = data.replace(secret, MASK)
        return data

    def _append(self, data: bytes) -> None:
        if data and self._label:
            start = self._label if self._at_line_start else b""
            data = start + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        if data:
            self._at_line_start = data.endswith(b"\n")
        # A full disk costs log lines. It must not cost the training, which may be writing elsewhere.
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._fd, data) :]


def read_tail(path: str, size: int) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read(size).decode(errors="replace")
    except FileNotFoundError:
        return ""


def _unfinished(data: bytes, secret: bytes) -> int:
    """Where the data ends in the start of the secret; else its length."""
    start = data.find(secret[:1], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[:1], start + 1)
    return len(data) if start < 0 else start


def _straddling(data: bytes, secret: bytes, cut: int) -> int:
    """Where an occurrence of the secret that lies across the cut begins; else the cut."""
    start = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
    return cut if start < 0 else start
