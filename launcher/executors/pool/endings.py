"""What a dispatcher does when a worker has left without completing its run."""

import os
import time
from typing import Optional

from launcher.base import records
from launcher.base.problems import complain
from launcher.base.process import Process
from launcher.executors.interface import Advance
from launcher.executors.pool.workers import Run
from launcher.runs.folder import Attempt
from launcher.runs.states import State
from launcher.worker.attempt import settle_lost
from launcher.worker.processes.tree import kill_survivors

_MOST_FAILED_STARTS = 3


class Endings:
    def __init__(self, advance: Advance, log: str) -> None:
        self._advance, self._log = advance, log
        self._failed_starts: dict[str, int] = {}

    def settle(self, ended: list[tuple[Run, Process]]) -> list[Run]:
        """Record what these runs' workers could not. Returns the runs that are to have another attempt."""
        going_on = []
        for run, worker in ended:
            try:
                if self._goes_on(run, worker):
                    going_on.append(run)
            except OSError as error:
                complain(error)  # the run shows as lost once we are gone; the others go on
        return going_on

    def _goes_on(self, run: Run, worker: Process) -> bool:
        listing = run.folder.look()
        if listing.launch != run.launch.number or _is_replaced(run):
            return False
        attempt = run.folder.attempt(listing.attempt)
        if attempt is None or attempt.worker.pid != worker.pid:
            if listing.completed or listing.marked("cancel"):
                return False
            attempt = self._record_failed_start(run, worker, listing.attempt)
        elif attempt.state == State.RUNNING:
            attempt = settle_lost(run.folder, run.spec, attempt)
        elif not attempt.retry:
            return False  # its worker has advanced the sweep
        if attempt is None or attempt.retry:
            return True
        self._advance.sweep(run.sweep, attempt)
        return False

    def _record_failed_start(self, run: Run, worker: Process, last: int) -> Optional[Attempt]:
        """Count a worker that died without a readable record. Returns the failed attempt, or None to try again."""
        kill_survivors(worker)
        count = self._failed_starts[run.folder.path] = self._failed_starts.get(run.folder.path, 0) + 1
        if count < _MOST_FAILED_STARTS:
            return None
        detail = f"its worker could not start; see {self._log}"
        attempt = Attempt(last + 1, run.launch.number, worker, time.time(), State.FAILED, cause="crash", detail=detail)
        os.mkdir(run.folder.attempt_dir(attempt.number))
        records.write(run.folder.of_attempt(attempt.number), attempt)
        return attempt


def _is_replaced(run: Run) -> bool:
    launch = run.folder.launch(run.launch.number)
    return launch is not None and launch.owner != run.launch.owner
