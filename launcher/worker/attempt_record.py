"""The record of a running attempt, as its worker keeps it up to date."""

import contextlib
import math
import time
from dataclasses import replace
from typing import Any, Optional

from launcher.base import records
from launcher.base.secrets import masked
from launcher.runs.folder import Attempt
from launcher.runs.states import State
from launcher.worker.hold import Hold
from launcher.worker.log import Log


class AttemptRecord:
    def __init__(self, attempt: Attempt, path: str, hold: Hold, log: Log) -> None:
        self.current, self._path, self._hold, self._log = attempt, path, hold, log
        self.warnings: list[str] = []
        self._saved_at = -math.inf

    @property
    def age_s(self) -> float:
        """The seconds since it was last saved. Each save is also the worker's heartbeat."""
        return time.monotonic() - self._saved_at

    def update(self, **fields: Any) -> None:
        self.current = replace(self.current, **fields)

    def save(self) -> None:
        self._hold.check()
        records.write(self._path, self._hold.timed(self.current))
        self._saved_at = time.monotonic()

    def try_save(self) -> None:
        with contextlib.suppress(OSError):
            self.save()

    def mention(self, text: str) -> None:
        """Say it in the log, and beside the run's state."""
        self._log.remark(text)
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
            self._log.remark(why)
        return replace(self.current, state=state, cause=cause, detail=why and why.strip().partition("\n")[0])
