"""Find the moments at which a file that its trainer rewrites without a pause is whole."""

import fcntl
import os
import signal
import sys
import time
from dataclasses import replace

from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.layouts import QUIET_S, TOO_FRESH, Checkpoint


class RestlessSaves:
    """Single-file checkpoints that are replaced too often ever to lie quiet."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}  # by series: since when every look has found a lone file, too fresh

    def vouch(self, found: list[Checkpoint]) -> list[Checkpoint]:
        """Mark those as complete that are between two saves. A series with several files a step must come to rest."""
        now = time.monotonic()
        several = {naming.series(name) for one in found if one.others for name in one.members}
        rested = {naming.series(one.name) for one in found if one.complete}
        restless = {naming.series(one.name) for one in found if one.kind == "file"} - several - rested
        self._since = {series: self._since.get(series, now) for series in restless}

        def is_whole(one: Checkpoint) -> bool:
            waited_s = now - self._since.get(naming.series(one.name), now)
            return one.why == TOO_FRESH and waited_s > QUIET_S and is_closed(one.path)

        return [replace(one, complete=True, why="") if is_whole(one) else one for one in found]


def is_closed(path: str) -> bool:
    """Whether the file is known to have no writer. Linux grants a read lease on no other file."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a writer's arrival is signalled, and SIGIO would kill
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
