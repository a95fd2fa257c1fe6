"""Advisory locks, which the kernel releases when the last holder dies."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

_TURN_PATIENCE_S, _TURN_STALE_S = 30.0, 300.0


def try_lock(fd: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(fd: int, *, required: bool = False) -> None:
    """Wait for an exclusive lock. Many shared file systems have none, which is an OSError only if it is `required`."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError:
        if required:
            raise


@contextlib.contextmanager
def file_lock(path: str, *, required: bool = False) -> Iterator[int]:
    """Wait for a lock on a file, which is created if need be, and yield its descriptor."""
    with open(path, "a") as file:
        wait_for_lock(file.fileno(), required=required)
        yield file.fileno()


@contextlib.contextmanager
def folder_lock(path: str) -> Iterator[int]:
    """Wait for a lock on a folder, and yield its descriptor. It only backs up exclusive creation."""
    fd = os.open(path, os.O_RDONLY)
    try:
        wait_for_lock(fd)
        yield fd
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # also for children that inherited it
    finally:
        os.close(fd)


@contextlib.contextmanager
def turn(path: str) -> Iterator[None]:
    """A lock that holds across machines, by an exclusive create. Raises TimeoutError if its holder takes long."""
    give_up = time.monotonic() + _TURN_PATIENCE_S
    while True:
        try:
            os.mkdir(path)
            break
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                if time.time() - os.stat(path).st_mtime > _TURN_STALE_S:  # its holder was killed
                    os.rmdir(path)
        if time.monotonic() > give_up:
            raise TimeoutError(f"another process holds {path}")
        time.sleep(0.1)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(path)
