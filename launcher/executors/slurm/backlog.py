"""Send the runs that a site's submit limit held back. Each job of the sweep does so as it ends.

It still counts towards the limit then, so there may be no room. If no other job of the sweep is waiting either, it
keeps its place in the queue instead: it requeues itself, as the job of a run that is still unsent.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Optional

from launcher.base import records
from launcher.base.locks import turn
from launcher.executors.slurm import commands, queue, submit
from launcher.executors.slurm.allocation import own_job_id, restart_count
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.submission import BACKLOG, SENT, TASKS, Array, Sent, backlog_of, folder_of
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.states import State
from launcher.runs.sweep import SweepFolder
from launcher.worker.command.prepare import missing_variables

_MOST_RESTARTS = 5  # of a job that comes back only to try again


def send(sweep: SweepFolder, ending: Optional[Attempt]) -> None:
    with turn(sweep.file("sending")):
        found = [_Unsent.read(sweep.results_dir, token) for token in backlog_of(sweep)]
        arrays = {each.array.token: each for each in found if each}
        if not arrays:
            return
        jobs = queue.list_jobs(os.getuid(), commands.sibling(next(iter(arrays.values())).array.cluster))
        active = {place: job for place, job in jobs.items() if place[0] in arrays and job.active}
        mine = next((place for place, job in active.items() if job.id == own_job_id()), None)
        # A job can linger for minutes after its run, as in a slow epilog. It will send nothing more.
        others = {place: job for place, job in active.items() if place != mine and not arrays[place[0]].is_done(job)}
        if others and not mine:
            return  # they will do it, with the environment of the launch
        before = sum(len(each.sent.job_ids) for each in arrays.values())
        error = _fill(arrays, others, is_job=bool(mine))
        if not any(each.sent.unsent for each in arrays.values()):
            if all(found):  # else the launcher may be about to record what it could not send
                os.unlink(sweep.file(BACKLOG))
            return
        is_stuck = error and before == sum(len(each.sent.job_ids) for each in arrays.values())
        if not (mine and is_stuck and ending and ending.state != State.CANCELLED):
            return
        if not active[mine].is_running or any(job.state == "PENDING" for job in others.values()):
            return
        own, before_hand_over = arrays[mine[0]], arrays[mine[0]].sent
        if not own.hand_over(active[mine].id) and restart_count() >= _MOST_RESTARTS:
            return
        try:
            commands.run(["scontrol", "requeue", active[mine].id])
        except SlurmError:  # the site forbids that too
            own.save(before_hand_over)


def _fill(arrays: dict[str, "_Unsent"], active: queue.Jobs, *, is_job: bool) -> Optional[SlurmError]:
    """Sends in order, within max_parallel. Returns what Slurm said if it took no more."""
    for token, each in arrays.items():
        each.note_queued({index: job.id for (of, index), job in active.items() if of == token})
        array, running = each.array, sum(of == token for of, _ in active)
        earlier = arrays.get(array.after or "")
        if earlier and (earlier.has_just_sent or earlier.sent.unsent or any(of == array.after for of, _ in active)):
            continue
        try:
            each.send(array.throttle - running if array.throttle else len(array.tasks))
        except SlurmError as error:
            if not (is_job or submit.is_passing(error)):  # a node may simply not be allowed to submit
                each.save(replace(each.sent, unsent=(), error=str(error)))
            return error
    return None


class _Unsent:
    """One array, and which of its tasks still have no job."""

    def __init__(self, results_dir: str, array: Array, sent: Sent) -> None:
        self._results_dir, self.array, self.sent = results_dir, array, sent
        self.has_just_sent = False

    @classmethod
    def read(cls, results_dir: str, token: str) -> "Optional[_Unsent]":
        folder = folder_of(results_dir, token)
        array, sent = records.read(f"{folder}/{TASKS}", Array), records.read(f"{folder}/{SENT}", Sent)
        return cls(results_dir, array, sent) if array and sent else None

    def save(self, sent: Sent) -> None:
        self.sent = replace(sent, at=time.time())
        records.write(f"{folder_of(self._results_dir, self.array.token)}/{SENT}", self.sent)

    def note_queued(self, job_ids: dict[int, str]) -> None:
        new = {str(index): job_ids[index] for index in self.sent.unsent if index in job_ids}
        if new:
            unsent = tuple(index for index in self.sent.unsent if index not in job_ids)
            self.save(replace(self.sent, job_ids={**self.sent.job_ids, **new}, unsent=unsent))

    def is_done(self, job: queue.Job) -> bool:
        """Whether this job of the array has ended its run for good."""
        if job.state == "PENDING":
            return False
        task = self.array.tasks[self.sent.index_of(job.id)]
        last = RunFolder(f"{self._results_dir}/{task.id}").last_attempt()
        return bool(last and last.has_ended_launch(task.launch))

    def send(self, most: int) -> None:
        """Submit up to `most` unsent tasks.

        There is mostly room for just one, so it starts with that. Raises SlurmError once one is refused.
        """
        size = 1
        while most > 0 and (part := list(islice(self._wanted(), min(size, most)))):
            try:
                self.note_queued(submit.sbatch(self.array, self._results_dir, part))
            except SlurmError as error:
                if size == 1 or not submit.is_passing(error):
                    raise
                size = 1
            else:
                self.has_just_sent, most, size = True, most - len(part), size * 2

    def hand_over(self, job_id: str) -> bool:
        """Give an existing job of this array to an unsent task, if there is one."""
        index = next(self._wanted(), None)
        self.note_queued({} if index is None else {index: job_id})
        return index is not None

    def _wanted(self) -> Iterator[int]:
        """The unsent tasks, in order. Those that were cancelled or launched anew meanwhile are struck off."""
        for index in self.sent.unsent:
            task = self.array.tasks[index]
            folder = RunFolder(f"{self._results_dir}/{task.id}")
            listing, launch = folder.look(), folder.launch(task.launch)
            if not launch or listing.launch != task.launch or listing.completed or listing.marked("cancel"):
                with contextlib.suppress(OSError):
                    self.save(replace(self.sent, unsent=tuple(i for i in self.sent.unsent if i != index)))
            elif missing_variables(launch.spec()):  # this shell is not the launch's
                return
            else:
                yield index
