"""Where downloads lie until they are verified. They outlast a failure, so that the same command continues them."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence

from launcher.base.locks import file_lock
from launcher.storage.stores.protocol import Damaged, Item

PREFIX = ".launcher-pull-"
_DRAFT, _LOCK = "draft-", "lock"


@contextlib.contextmanager
def staging_in(parent: str) -> Iterator[str]:
    """A folder for one download at a time. It is removed afterwards, unless it holds drafts that can be continued."""
    folder = os.path.join(parent, PREFIX + "partial")
    with _locked(folder):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            elif not entry.name.startswith((_DRAFT, _LOCK)):
                os.unlink(entry.path)
        is_spent = False
        try:
            yield folder
            is_spent = True
        except Damaged:
            is_spent = True
            raise
        finally:
            if is_spent or os.listdir(folder) == [_LOCK]:
                shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # NFS keeps a file while it is open
        os.rmdir(folder)


def paths_for(staging: str, uri: str, items: Sequence[Item]) -> list[str]:
    """A draft's path for each item, named by its version. Drafts of anything else are removed."""
    names = [_DRAFT + hashlib.sha256(repr((uri, item)).encode()).hexdigest()[:32] for item in items]
    wanted = set(names)
    for name in os.listdir(staging):
        if name.startswith(_DRAFT) and name.partition(".")[0] not in wanted:
            os.unlink(os.path.join(staging, name))
    return [os.path.join(staging, name) for name in names]


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    path = os.path.join(folder, _LOCK)
    while True:
        os.makedirs(folder, exist_ok=True)
        with file_lock(path) as lock:
            if os.path.exists(path) and os.path.samestat(os.fstat(lock), os.stat(path)):
                yield  # or else the one before us has removed the folder
                return
