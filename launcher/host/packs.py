"""Read the allocations of packs, and their idle slots, on the machine that holds the results folder."""

import contextlib
import time
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.executors import registry
from launcher.executors.interface import PackJob
from launcher.runs.packs import PackFolder, Slice
from launcher.runs.shares import Amount


@dataclass(frozen=True)
class LiveAllocation:
    job: PackJob
    stay: Optional[Slice] = None  # None while it is queued, or in cluster.setup
    up_s: float = 0.0
    mean_share: float = 0.0


def _live_jobs(pack: PackFolder, since: float) -> list[PackJob]:
    """As `Executor.jobs_of_pack`, of whichever executor has the pack."""
    return [job for name in registry.PACKAGES for job in registry.executor(name).jobs_of_pack(pack, since)]


def why_in_use(pack: PackFolder, since: float) -> Optional[str]:
    try:
        return next((f"its job {job.id} is live" for job in _live_jobs(pack, since)), None)
    except OSError as error:
        return f"its jobs may be live: {error}"


def allocations(packs: list[PackFolder]) -> list[LiveAllocation]:
    found, since = list[LiveAllocation](), time.monotonic()
    for pack in packs:
        with contextlib.suppress(OSError):  # its live runs are unknown, and say why
            jobs = _live_jobs(pack, since)
            latest = {each.job_id: each for each in pack.slices()} if jobs else {}
            found += [_as_of_now(job, latest.get(job.id)) for job in jobs]
    return found


def _as_of_now(job: PackJob, stay: Optional[Slice]) -> LiveAllocation:
    if not (job.is_running and stay) or stay.has_ended:
        return LiveAllocation(job)
    now = max(time.time(), stay.seen)
    up_s, idle_s = now - stay.started, stay.idle_s + (now - stay.seen) * (1 - stay.share_used)
    return LiveAllocation(job, stay, up_s, 1 - idle_s / up_s if up_s else 0.0)


def idle_per_run(packs: list[PackFolder]) -> list[Amount]:
    """For each pack, what its idle slots have taken, divided by the number of its runs."""
    return [_idle_per_run(pack) for pack in packs]


def _idle_per_run(pack: PackFolder) -> Amount:
    """An idle slot counts as many hours and GPU-hours as a run in it would, so that the two can be compared."""
    listed, idle = pack.listed(), Amount()
    if not listed:
        return idle
    slots, jobs_per_gpu = 1 / (listed[0].run_share or 1), max(each.jobs_per_gpu for each in listed)
    for stay in pack.slices():
        idle += Amount(slots, stay.gpus * jobs_per_gpu, stay.hourly).times(stay.idle_s / 3600)
    return idle.times(1 / sum(each.runs for each in listed))
