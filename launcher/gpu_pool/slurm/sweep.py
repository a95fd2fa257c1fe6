"""Run one batch of a Hydra sweep: list its jobs, submit the allocations, and wait for every job's ending."""

import itertools
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import submitit
from hydra.core.utils import JobReturn, filter_overrides
from hydra.types import HydraContext
from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
from omegaconf import DictConfig

from launcher.base.problems import Problem, Refused
from launcher.base.records import read_text
from launcher.executors.slurm import commands, queue, reasons
from launcher.gpu_pool.app import describe_app, request
from launcher.gpu_pool.live_job import Ending
from launcher.gpu_pool.slurm.allocation import serve
from launcher.gpu_pool.slurm.job_list import JobList
from launcher.gpu_pool.slurm.settings import Settings
from launcher.gpu_pool.sweep import begin_batch, result_of

log = logging.getLogger(__name__)

_POLL_S, _FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 2.0, 30.0
_GENERAL = vars(BaseQueueConf())  # submitit wants a prefix on all other keys
_SLURMS_OWN = ("srun:", "slurmstepd", "submitit ")

Allocations = dict[str, "submitit.Job[None]"]


def launch(
    settings: Settings, task: Any, context: HydraContext, config: DictConfig, batch: Sequence[Sequence[str]], first: int
) -> list[JobReturn]:
    sweep_dir = begin_batch(config)
    if "mode" in config.hydra.sweep:  # as the submitit launcher reads it
        sweep_dir.chmod(int(str(config.hydra.sweep.mode), 8))
    folder = Path(settings.folder or sweep_dir / ".submitit/%j").expanduser().absolute()
    common = Path(*itertools.takewhile(lambda part: "%" not in part, folder.parts))
    jobs, app = JobList(common / f"pool-{os.urandom(4).hex()}"), describe_app(task)
    allocations: Allocations = {}
    results: dict[int, JobReturn] = {}
    try:
        jobs.create()
        for number, overrides in enumerate(batch, first):
            jobs.add(number, request(app, task, context, config, overrides, number))
            log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
        _submit(jobs, settings, folder, math.ceil(len(batch) / settings.jobs_at_once), allocations)
        log.info(f"Launching {len(batch)} jobs in Slurm jobs {', '.join(allocations)}, with logs in {jobs.path}/logs")
        for number, ending in _endings(jobs, set(range(first, first + len(batch))), allocations):
            results[number] = result_of(number, batch[number - first], ending)
    finally:
        try:  # once all has ended, those on a node leave by themselves
            _cancel(list(allocations), only_queued=len(results) == len(batch))
        finally:
            jobs.clear()
    return [results[number] for number in sorted(results)]


def _submit(jobs: JobList, settings: Settings, folder: Path, useful: int, allocations: Allocations) -> None:
    """Add allocations one by one, so that Ctrl-C finds them, and a submit limit leaves those that Slurm took."""
    inherited = dict(os.environ)
    for name in inherited.keys() - commands.environment(inherited, ["signal"]).keys():
        del os.environ[name]  # submitit's sbatch would take them for options
    try:
        executor = submitit.AutoExecutor(folder, cluster="slurm", slurm_python=settings.python)
        given = settings.parameters.items()
        executor.update_parameters(**{key if key in _GENERAL else f"slurm_{key}": value for key, value in given})
        for _ in range(min(settings.allocations, useful)):
            allocation = executor.submit(serve, jobs, settings)
            allocations[allocation.job_id] = allocation
    except (RuntimeError, ValueError, OSError) as error:
        if not allocations:
            raise Refused(Problem("hydra/launcher", f"no allocation was submitted: {error}")) from None
        log.warning(f"Going on with {len(allocations)} allocations, as Slurm refused the next: {error}")
    finally:
        os.environ.update(inherited)


def _endings(jobs: JobList, left: set[int], allocations: Allocations) -> Iterator[tuple[int, Ending]]:
    """Each job's ending as it comes. Once no allocation is left, the remaining jobs fail."""
    watch = _Watch(jobs, allocations)
    while left:
        is_over = watch.all_have_ended()
        for number in left.intersection(jobs.numbers("ended")):
            left.remove(number)
            yield number, jobs.ending(number)
        if is_over:
            why = f"did not finish, and no allocation is left. {' '.join(watch.ended.values())}"
            yield from ((number, Ending(why=why)) for number in sorted(left))
            return
        time.sleep(_POLL_S if left else 0)


class _Watch:
    """Asks squeue less and less often, and returns the jobs of an allocation that has died to the list."""

    def __init__(self, jobs: JobList, allocations: Allocations) -> None:
        self._jobs, self._allocations = jobs, allocations
        self._began = self._asked = time.monotonic()
        self._suspect: set[str] = set()  # ended at the last look. A preempted job seems so just before its requeue
        self._said: set[str] = set()
        self.ended: dict[str, str] = {}  # and how, in words

    def all_have_ended(self) -> bool:
        now = time.monotonic()
        if now - self._asked > min(_LONGEST_PAUSE_S, max(_FIRST_PAUSE_S, (now - self._began) / 20)):
            try:
                self._look()
            except commands.SlurmError as error:
                self._say(f"Slurm does not answer, so the sweep waits for it or for the jobs: {error}")
            self._asked = time.monotonic()
        return len(self.ended) == len(self._allocations)

    def _look(self) -> None:
        shown = _own_jobs()
        before, self._suspect = self._suspect, set()
        for job_id in self._allocations.keys() - self.ended.keys():
            job = shown.get(job_id)
            # Slurm holds a job for good once its "launch failed".
            is_stuck = job and job.state == "PENDING" and (reasons.never_starts(job.reason) or "failed" in job.reason)
            if job and job.active and not is_stuck:
                if job.state == "PENDING" and job.reason != "None":
                    self._say(f"Slurm job {job_id} is waiting: {job.reason}")
            elif job_id not in before:
                self._suspect.add(job_id)
            elif job and is_stuck:
                _cancel([job_id])
                self._note_end(job_id, f"would never have started ({job.reason})")
            else:
                self._note_end(job_id, f"ended{f' as {job.state}' if job else ''}{self._last_words(job_id)}")

    def _note_end(self, job_id: str, how: str) -> None:
        self.ended[job_id] = f"Slurm job {job_id} {how}."
        os.utime(self._jobs.path / "ended")  # which makes NFS list it afresh
        for number in self._jobs.unfinished(job_id):
            log.warning(f"\t#{number} was lost: {self.ended[job_id]}")
            if self._jobs.count(f"loss-of-job-{number}") > 1:  # it may be what kills them
                self._jobs.end(number, job_id, Ending(why=f"was lost with two allocations. {self.ended[job_id]}"))
        self._jobs.give_back(job_id)

    def _last_words(self, job_id: str) -> str:
        paths = self._allocations[job_id].paths
        path = paths.stderr if paths.stderr.exists() else paths.stdout
        lines = [line for line in read_text(str(path)).splitlines() if line and not line.startswith(_SLURMS_OWN)]
        nothing = "" if path.exists() else " with no log, as when its node cannot reach hydra.launcher.submitit_folder"
        return f": {lines[-1]} ({path})" if lines else nothing

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info(message)


def _own_jobs() -> dict[str, queue.Job]:
    listing = ["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r"]
    rows = (line.split("|", 2) for line in commands.run(listing).splitlines())
    return {row[0]: queue.Job(*row) for row in rows if len(row) == 3}


def _cancel(job_ids: list[str], *, only_queued: bool = False) -> None:
    try:
        if job_ids and only_queued:  # `scancel --state` fails in silence when no job matches
            job_ids = [job.id for job in _own_jobs().values() if job.id in job_ids and job.state == "PENDING"]
        if job_ids:
            commands.run(["scancel", "--quiet", *job_ids])
    except commands.SlurmError as error:
        log.warning(f"Could not cancel Slurm jobs {' '.join(job_ids)}: {error}")
