"""The record of a running attempt, as its worker keeps it up to date.

Records are found by path, and a path may come to mean another run's folder. So the folder is checked before each write.
"""

import contextlib
import math
import os
import time
from dataclasses import replace
from typing import Any, Optional

from launcher.base import process, records
from launcher.base.secrets import masked
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.states import State
from launcher.worker.log import Log

_CLOCK_JUMP_S = 2.0


class Gone(BaseException):
    """The launch's folder was removed or replaced. Nothing more may be written, so no handler of errors catches it."""


class AttemptRecord:
    def __init__(self, folder: RunFolder, launch: Launch, attempt: Attempt) -> None:
        self.current = attempt
        self.warnings: list[str] = []
        self._folder, self._launch, self._dir = folder, launch, folder.attempt_dir(attempt.number)
        self._fd = os.open(self._dir, os.O_RDONLY)  # while it is open, no new folder gets its inode
        self._ours = os.fstat(self._fd)
        self._began, self._saved_at = time.monotonic(), -math.inf
        self.log = Log.open(folder.of_attempt(attempt.number, "log"))  # closed apart, before the ending is written

    @property
    def age_s(self) -> float:
        """The seconds since it was last saved. Each save is also the worker's heartbeat."""
        return time.monotonic() - self._saved_at

    def update(self, **fields: Any) -> None:
        self.current = replace(self.current, **fields)

    def save(self) -> None:
        self.check_folder()
        records.write(self._folder.of_attempt(self.current.number), self.timed(self.current))
        self._saved_at = time.monotonic()

    def try_save(self) -> None:
        with contextlib.suppress(OSError):
            self.save()

    def beat(self) -> None:
        """Save it if a heartbeat is due."""
        if self.age_s > process.HEARTBEAT_S:
            self.try_save()

    def mention(self, text: str) -> None:
        """Say it in the log, and beside the run's state."""
        self.log.remark(text)
        self.update(detail="; ".join(filter(None, [self.current.detail, text])))

    def warn(self, warning: Optional[str]) -> None:
        """Mention a warning, unless it has been given before."""
        if warning and warning not in self.warnings:
            self.warnings.append(warning)
            self.mention(warning)

    def note_stop(self, reason: str) -> None:
        """Save why the job was told to stop: at once, since the scheduler may kill us before the job has saved."""
        self.update(warned=reason)
        self.try_save()

    def ended_early(self, state: State, cause: Optional[str], why: Optional[str]) -> Attempt:
        """The ending of an attempt that runs no job. The log gets all of `why`, and the record its first line."""
        why = why and masked(why)
        if why:
            self.log.remark(why)
        return replace(self.current, state=state, cause=cause, detail=why and why.strip().partition("\n")[0])

    def check_folder(self) -> None:
        """Raise Gone if the launch's folder was removed or replaced. Not being able to look is no proof of that."""
        try:
            if os.path.samestat(os.stat(self._dir), self._ours):
                return
        except OSError:
            pass
        try:  # some mounts change their inode numbers, so the launch's record decides
            found = self._folder.launch(self._launch.number)
        except OSError:
            return
        if not found or found.created != self._launch.created:
            raise Gone

    def with_uid(self, uid: str) -> Launch:
        """The launch under the uid that its store has, if any. Its record is told too, for status and for stages."""
        if uid and self._launch.uid not in ("", uid):
            self.check_folder()
            self._launch = replace(self._launch, uid=uid)
            records.write(self._folder.of_launch(self._launch.number), self._launch, keep_unknown=True)
        return replace(self._launch, uid=uid or self._launch.uid)

    def timed(self, record: Attempt) -> Attempt:
        """The record with its start moved by any jump of the clock, so that its length and cost stay true."""
        started = time.time() - (time.monotonic() - self._began)
        return replace(record, started=started) if abs(started - record.started) > _CLOCK_JUMP_S else record

    def close(self) -> None:
        os.close(self._fd)
