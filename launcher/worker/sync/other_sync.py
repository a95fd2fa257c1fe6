"""Upload the checkpoint folder's other files while the job runs, so that they outlast its machine."""

import contextlib
import os
import shutil
import tempfile
import time

from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.layouts import QUIET_S, Checkpoint
from launcher.storage.stores.common import stamp
from launcher.storage.stores.protocol import Progress, Store
from launcher.storage.transfer import push_folder, require_space
from launcher.worker.sync import other_files
from launcher.worker.sync.restless import is_closed

_SHORTEST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0
_WRITES_A_ROUND = 4
_LARGEST_RESULT = 16 << 20  # a growing log would cost more each time, so it waits for the attempt's end


class OtherSync:
    def __init__(self, store: Store, run_prefix: str, directory: str, staging: str) -> None:
        self._store, self._prefix = store, f"{run_prefix}/{other_files.FOLDER}"
        self._directory, self._staging = directory, staging
        self._sent: dict[str, tuple[int, int]] = {}
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST_PAUSE_S

    def send_if_due(self, found: list[Checkpoint], progress: Progress) -> list[str]:
        """Upload what has changed and is none of `found`. Returns the names that are new to this attempt."""
        began = time.monotonic()
        # Where writes are rationed, they go to the checkpoints if there are any.
        if began < self._due or (self._store.pace_s and any(one.role == naming.MAIN for one in found)):
            return []
        names = other_files.other_files(self._directory, {name for one in found for name in one.members})[0]
        os.makedirs(self._staging, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="push-", dir=self._staging) as copies:
            stamps = self._copy_changed(other_files.without_drafts(names), copies, progress)
            if stamps:
                push_folder(self._store, self._prefix, copies, only=list(stamps), progress=progress)
        new = sorted(stamps.keys() - self._sent.keys())
        self._sent.update(stamps)
        self._drop_rotated(new)
        now = time.monotonic()
        pause_s = min(max(_SHORTEST_PAUSE_S, (now - self._began) / 10), _LONGEST_PAUSE_S)
        self._due = now + max(pause_s, 5 * (now - began), _WRITES_A_ROUND * self._store.pace_s * bool(stamps))
        return new

    def send_all(self, names: list[str]) -> None:
        """Upload these files from where they lie. Call it once the job has ended."""
        push_folder(self._store, self._prefix, self._directory, only=names)
        self._drop_rotated(names)

    def _drop_rotated(self, stored: list[str]) -> None:
        """Delete from the store what the job has deleted, if one of `stored` has taken its place."""
        renewed = set(map(naming.series, stored))
        replaced = (name for name in self._sent if naming.series(name) in renewed)
        if gone := [name for name in replaced if not os.path.lexists(os.path.join(self._directory, name))]:
            self._store.delete([f"{self._prefix}/{name}" for name in gone])
            push_folder(self._store, self._prefix, self._directory, only=[])  # takes them off the manifest
            self._sent = {name: self._sent[name] for name in self._sent.keys() - set(gone)}

    def _copy_changed(self, names: list[str], copies: str, progress: Progress) -> dict[str, tuple[int, int]]:
        """Copy the changed files that are not being written, and return their stamps."""
        stamps = {}
        for name in names:
            progress(0)
            path, copy = os.path.join(self._directory, name), os.path.join(copies, name)
            with contextlib.suppress(FileNotFoundError):  # the job has just deleted it
                size, modified_ns = before = stamp(path)
                if before == self._sent.get(name) or not size or (naming.is_result(name) and size > _LARGEST_RESULT):
                    continue
                if abs(time.time() - modified_ns / 1e9) > QUIET_S or is_closed(path):
                    require_space(copies, size)
                    os.makedirs(os.path.dirname(copy), exist_ok=True)
                    shutil.copyfile(path, copy)
                    if stamp(path) == before:
                        stamps[name] = before
        return stamps
