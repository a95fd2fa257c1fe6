"""What has become of submitted runs: one squeue for all of them, asked less and less often. sacct is never needed."""

import math
import os
import time
from typing import Callable, Optional

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.executors.interface import PackJob
from launcher.executors.slurm import commands
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.reasons import in_words
from launcher.executors.slurm.site.facts import RUNNING
from launcher.executors.slurm.submission import SENT, Sent, backlog_of, folder_of, sent_to_pack, token_in
from launcher.runs import states
from launcher.runs.folder import Launch, SlurmTask
from launcher.runs.packs import PackFolder
from launcher.runs.states import State
from launcher.runs.status import Presence
from launcher.runs.sweep import SweepFolder
from launcher.worker.log import read_tail

_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_VERDICTS = {
    "CANCELLED": (State.CANCELLED, None),
    "TIMEOUT": (State.INTERRUPTED, "timeout"),
    "PREEMPTED": (State.INTERRUPTED, "preempted"),
    "OUT_OF_MEMORY": (State.FAILED, "host_oom"),
}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 30.0
_CLOCK_SKEW_S = 300
_IDS_A_COMMAND = 1000
_HIDDEN = "Slurm does not show other users' jobs; its owner can see it, and `launcher cancel` gives it up"


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str

    @property
    def active(self) -> bool:
        return self.state not in _ENDED

    @property
    def is_running(self) -> bool:
        return self.state in RUNNING

    @property
    def is_on_a_node(self) -> bool:
        return self.active and self.state != "PENDING" and not self.state.startswith("REQUEUE")


Jobs = dict[tuple[str, int], Job]  # by token and array index; a pack's by token and job id


def list_jobs(uid: int, cluster: Optional[str] = None) -> Jobs:
    listing = ["squeue", "--noheader", "--all", "--array", "--states=all", f"--user={uid}", "--format=%i|%T|%r|%o"]
    return parse_jobs(commands.run(listing, cluster=cluster))


def parse_jobs(text: str) -> Jobs:
    jobs: Jobs = {}
    ranks: dict[tuple[str, int], tuple[bool, int]] = {}
    for line in text.split("\n"):
        fields = line.split("|", 3)
        token = token_in(fields[3]) if len(fields) == 4 else None
        parent, _, index = fields[0].partition("_")
        if token and parent.isdecimal() and (not index or index.isdecimal()):
            is_packed = f"/packs/{token}/" in fields[3]
            key, job = (token, int(parent if is_packed else index or 0)), Job(*fields[:3])
            # A run that went on in a dependent job has several.
            if (job.active, int(parent)) >= ranks.get(key, (False, 0)):
                jobs[key], ranks[key] = job, (job.active, int(parent))
    return jobs


def cancel(job_ids: list[str], cluster: Optional[str] = None) -> None:
    for start in range(0, len(job_ids), _IDS_A_COMMAND):
        try:
            commands.run(["scancel", *job_ids[start : start + _IDS_A_COMMAND]], cluster=commands.sibling(cluster))
        except SlurmError:
            continue  # ended meanwhile, or out of reach: its worker will find the cancel mark and leave


class Poller:
    """Tells what has become of one user's submitted runs.

    An old answer may call a job alive for too long, which is harmless. It is never trusted to call one gone.
    """

    def __init__(self, uid: int, cluster: Optional[str]) -> None:
        self._uid, self._cluster = uid, cluster
        self._sibling: Optional[str] = None  # known once a job has been missed here
        self._jobs: Jobs = {}
        self._by_token: dict[str, list[Job]] = {}
        self._backlogs: dict[SweepFolder, tuple[str, ...]] = {}
        self._error: Optional[str] = None
        self._asked = -math.inf
        self._pause = _FIRST_PAUSE_S / 1.5
        # By the path of a Sent and its submitter: since when the submission is known to be over, and how it went.
        self._settled: dict[tuple[str, process.Process], tuple[float, Optional[Sent]]] = {}

    def presence(self, results_dir: str, launch: Launch) -> Presence:
        assert launch.owner and launch.owner.slurm
        owner, task = launch.owner, launch.owner.slurm
        sweep, folder = SweepFolder(results_dir, launch.sweep or ""), folder_of(results_dir, task.token)
        path = sent_to_pack(sweep, owner.pack) if owner.pack else f"{folder}/{SENT}"
        key = path, owner.process
        since, sent = self._settled.get(key, (0.0, None))
        if key not in self._settled or (sent and sent.unsent and time.monotonic() > since + self._pause):
            submitting = process.is_alive(owner.process, owner.heartbeat)
            is_over = os.path.exists(path)  # even if it is damaged: squeue knows the jobs
            sent = records.read(path, Sent) if is_over else None
            if not is_over and submitting is not False:
                return Presence(submitting, "being submitted")
            long_ago = sent and not sent.unsent and sent.at < time.time() - _CLOCK_SKEW_S
            since = -math.inf if long_ago else time.monotonic()
            self._settled[key] = since, sent
        if owner.pack:
            return self._in_pack(PackFolder(results_dir, owner.pack), since, sent)
        job = next(iter(self._current(since, lambda: self._jobs_of_task(task, sent))), None)
        job_id = job.id if job else sent.job_ids.get(str(task.index)) if sent else None
        if self._error:
            return Presence(None, f"Slurm cannot be asked: {self._error}", job_id)
        if job and job.active:
            queued = not job.is_running
            return Presence(True, self._why_waiting(job) if queued else None, job_id, queued)
        if sent and task.index in sent.unsent:
            return Presence(True, self._why_unsent(sweep), queued=True)
        if sent and str(task.index) not in sent.job_ids:
            return Presence(False, f"not submitted: {sent.error}")
        if not job and self._is_hidden():
            return Presence(None, _HIDDEN, job_id)
        return _gone(folder, job, job_id) if job_id else Presence(False, "not submitted: the launcher was stopped")

    def live_jobs(self, token: str, since: float) -> list[PackJob]:
        """A pack's live allocations. Raises SlurmError if Slurm cannot be asked, or may hide them from us."""
        jobs = self._jobs_of_pack(token, since)
        if self._error:
            raise SlurmError(self._error)
        if not jobs and self._is_hidden():
            raise SlurmError("Slurm does not show other users' jobs")
        return [
            PackJob(job.id, job.is_running, self._why_waiting(job) or job.state.lower())
            for job in sorted(jobs, key=lambda job: int(job.id))
            if job.active
        ]

    def _why_waiting(self, job: Job) -> Optional[str]:
        return in_words(job.id, job.state, job.reason, self._sibling)

    def _in_pack(self, pack: PackFolder, since: float, sent: Optional[Sent]) -> Presence:
        """A packed run is alive while any allocation is: one that loses it leaves it to the others."""
        jobs = {job.id: job for job in self._jobs_of_pack(pack.token, since)}
        if self._error:
            return Presence(None, f"Slurm cannot be asked: {self._error}")
        if active := [job for job in jobs.values() if job.active]:
            is_open = any(job.is_running for job in active)
            return Presence(True, "waiting for a slot" if is_open else self._why_waiting(active[0]), queued=True)
        if not jobs and self._is_hidden():
            return Presence(None, _HIDDEN)
        if sent and sent.error and not sent.job_ids:
            return Presence(False, f"not submitted: {sent.error}")
        # The last to have been on a node tells more than one that it cancelled in the queue.
        job_ids = [*(sent.job_ids if sent else ()), *jobs, *(each.job_id for each in pack.slices())]
        job_ids.sort(key=lambda job_id: os.path.exists(f"{pack.path}/{job_id}.log"))
        if not job_ids:
            return Presence(False, "not submitted: the launcher was stopped")
        return _gone(pack.path, jobs.get(job_ids[-1]), job_ids[-1])

    def _jobs_of_pack(self, token: str, since: float) -> list[Job]:
        return self._current(since, lambda: self._by_token.get(token, []))

    def _jobs_of_task(self, task: SlurmTask, sent: Optional[Sent]) -> list[Job]:
        """The task's one job, if squeue showed it. A task may have been handed the job of another index."""
        if own := self._jobs.get((task.token, task.index)):
            return [own]
        given = sent.job_ids.get(str(task.index), "") if sent else ""
        handed = self._jobs.get((task.token, int(given.partition("_")[2] or 0)))
        return [handed] if handed and handed.id == given else []

    def _current(self, since: float, find: Callable[[], list[Job]]) -> list[Job]:
        """The jobs that `find` picks from squeue's answer. One from before `since` is not trusted to call them gone."""
        is_doubted = self._asked < since and not any(job.active for job in find())
        if is_doubted or time.monotonic() > self._asked + self._pause:
            self._ask()
        if not (find() or self._error):
            self._look_further()
        return find()

    def _why_unsent(self, sweep: SweepFolder) -> str:
        if sweep not in self._backlogs:
            self._backlogs[sweep] = backlog_of(sweep)
        is_fed = any(job.active and token in self._backlogs[sweep] for (token, _), job in self._jobs.items())
        how = "" if is_fed else "; no job of its sweep is left to send it, so run `launcher wait` or the same command"
        return f"waiting for room under the site's submit limit{how}"

    def _ask(self) -> None:
        try:
            self._jobs, self._error = list_jobs(self._uid, self._sibling), None
        except SlurmError as error:
            self._error = f"it is on cluster {self._sibling}: {error}" if self._sibling else str(error)
        self._by_token = {}
        for (token, _), job in self._jobs.items():
            self._by_token.setdefault(token, []).append(job)
        self._asked = time.monotonic()
        self._pause = min(_LONGEST_PAUSE_S, self._pause * 1.5)

    def _look_further(self) -> None:
        """Ask the run's own cluster, if that is not this machine's.

        Clusters can share a disk, so a job that is missing here may be another's.
        """
        try:
            if not self._sibling and commands.sibling(self._cluster):
                self._sibling = self._cluster
                self._ask()
        except SlurmError as error:
            self._error = str(error)

    def _is_hidden(self) -> bool:
        try:
            return os.getuid() not in (0, self._uid) and "jobs" in commands.config(self._sibling).get("PrivateData", "")
        except SlurmError:
            return True


def _gone(folder: str, job: Optional[Job], job_id: str) -> Presence:
    if job and job.state in _VERDICTS:
        fix = f"; {states.MORE_MEMORY}" * (job.state == "OUT_OF_MEMORY")
        return Presence(False, f"Slurm says {job.state}{fix}", job_id, verdict=_VERDICTS[job.state], seen_to_end=True)
    log = f"{folder}/{job_id}.log"
    if not job and not os.path.exists(log):  # Slurm forgets a job minutes after its end; this one never began
        return Presence(False, "it left Slurm's queue without starting", job_id, verdict=(State.CANCELLED, None))
    if job and job.state in ("NODE_FAIL", "BOOT_FAIL"):
        return Presence(False, f"Slurm says {job.state}", job_id)
    last = read_tail(log, 2000).strip().rpartition("\n")[2]
    if not os.path.exists(log):
        last = "no log was written: do the nodes see the results folder?"
    detail = f"its Slurm job ended{': ' + last if last else ''} ({log})"
    return Presence(False, detail, job_id, crashed=True, seen_to_end=bool(job))
