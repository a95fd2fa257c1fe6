"""Lease devices among all launchers on one machine, with no daemon.

A lease is a flock, which the job inherits, so a device is free exactly when nothing of its last run lives. Those who
must wait leave a ticket, and nobody takes a device that an older ticket names: a run that needs four GPUs is not
starved by runs that need one.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Callable, Optional

from launcher.base import codec, process, records
from launcher.base.frozen import dataclass
from launcher.base.locks import folder_lock, try_lock
from launcher.base.process import Process
from launcher.worker.processes.tree import kill_survivors

_DYING_S = 2.0


@dataclass(frozen=True)
class Lease:
    keys: tuple[str, ...] = ()
    seats: tuple[int, ...] = ()  # held exclusively; each names its holder until a clean release
    gates: tuple[int, ...] = ()  # shared with the other runs on the same device

    @property
    def fds(self) -> tuple[int, ...]:
        return self.seats + self.gates

    def sign(self, holder: Process) -> None:
        for fd in self.seats:
            with contextlib.suppress(OSError):  # on a full disk the lock itself still holds
                os.pwrite(fd, codec.dumps(holder).encode(), 0)

    def release(self) -> None:
        for fd in self.seats:
            os.ftruncate(fd, 0)
        for fd in self.fds:
            fcntl.flock(fd, fcntl.LOCK_UN)

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)


def lease_dir() -> str:
    # Not TMPDIR, which differs between users and between shells.
    return os.environ.get("LAUNCHER_LEASE_DIR") or "/tmp/launcher-leases"


class Leases:
    def __init__(self, folder: Optional[str] = None) -> None:
        self._dir = folder or lease_dir()
        self._ticket: Optional[tuple[str, int]] = None

    def acquire(
        self, keys: Sequence[str], count: int, shares: int = 1, busy: Callable[[str], bool] = lambda key: False
    ) -> Optional[Lease]:
        """Take `count` of `keys`, all or none. `busy` says whether an unleased device is in use all the same."""
        for path in (self._dir, f"{self._dir}/waiting"):
            if not os.path.isdir(path):
                os.makedirs(path, exist_ok=True)
                with contextlib.suppress(PermissionError):
                    os.chmod(path, 0o777)
        with folder_lock(self._dir):
            promised = self._promised()
            taken: dict[str, Lease] = {}
            foreign: set[str] = set()
            for seat in range(shares):  # every device's first seat before any second one
                for key in keys:
                    if len(taken) < count and key not in taken and key not in promised and key not in foreign:
                        lease = self._take(key, seat, shares, busy, foreign)
                        if lease:
                            taken[key] = lease
                if len(taken) == count:
                    break
            seats = tuple(fd for lease in taken.values() for fd in lease.seats)
            whole = Lease(tuple(taken), seats, tuple(fd for lease in taken.values() for fd in lease.gates))
            if len(taken) == count:
                self.stop_waiting()
                return whole
            whole.close()
            wanted = [key for key in keys if key not in foreign]
            self._wait_for(wanted if len(wanted) >= count else [])  # a stranger may hold a card for days
            return None

    def stop_waiting(self) -> None:
        if self._ticket:
            name, fd = self._ticket
            self._ticket = None
            records.remove(f"{self._dir}/waiting/{name}")
            os.close(fd)

    def disown_ticket(self) -> None:
        """Close a fork's copy of the ticket, which would keep it valid after its writer has died."""
        if self._ticket:
            os.close(self._ticket[1])
            self._ticket = None

    def _take(
        self, key: str, seat: int, shares: int, busy: Callable[[str], bool], foreign: set[str]
    ) -> Optional[Lease]:
        path = f"{self._dir}/{re.sub(r'[^A-Za-z0-9-]', '_', key)}"
        gate = _open(path)
        unleased = try_lock(gate)
        if unleased:
            _clear(gate)
            if busy(key):
                foreign.add(key)
            elif shares == 1:
                return Lease((key,), (gate,))
        if shares > 1 and key not in foreign and try_lock(gate, shared=True):
            fd = _open(f"{path}.{seat}")
            if try_lock(fd):
                _clear(fd)
                return Lease((key,), (fd,), (gate,))
            os.close(fd)
        os.close(gate)
        return None

    def _promised(self) -> set[str]:
        promised: set[str] = set()
        for name in sorted(os.listdir(f"{self._dir}/waiting")):
            if self._ticket and name == self._ticket[0]:
                break
            path = f"{self._dir}/waiting/{name}"
            with contextlib.suppress(FileNotFoundError), open(path) as file:
                if try_lock(file.fileno(), shared=True):
                    os.unlink(path)  # its writer is dead
                else:
                    promised.update(file.read().splitlines())
        return promised

    def _wait_for(self, keys: Sequence[str]) -> None:
        with contextlib.suppress(OSError):  # without a ticket we only lose our turn
            if not self._ticket:
                name = f"{time.time_ns():020}-{os.getpid()}"
                self._ticket = name, _open(f"{self._dir}/waiting/{name}")
                try_lock(self._ticket[1])
            text = "\n".join(keys).encode()
            if os.pread(self._ticket[1], len(text) + 1, 0) != text:
                os.ftruncate(self._ticket[1], os.pwrite(self._ticket[1], text, 0))


def _open(path: str) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with contextlib.suppress(PermissionError):
        os.fchmod(fd, 0o666)  # other users lease the same devices
    return fd


def _clear(fd: int) -> None:
    """Kill what is left of a free lock's last holder.

    A free lock that still bears a name was not released cleanly: its job may have closed the lock and live on.
    """
    name = os.pread(fd, 4096, 0)
    if name:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            holder = codec.decode(Process, json.loads(name))
            if process.is_here(holder) and _is_dead(holder):
                kill_survivors(holder)
        os.ftruncate(fd, 0)


def _is_dead(holder: Process) -> bool:
    """Whether the holder is dead, or soon is. A dying process gives up its locks a moment before it shows as dead."""
    give_up = time.monotonic() + _DYING_S
    while process.is_alive(holder, ""):
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True
