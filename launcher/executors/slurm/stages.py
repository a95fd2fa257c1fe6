"""What Slurm means for the children of stages, which their parents' jobs submit."""

import contextlib
import os
from typing import Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.executors.slurm import commands, queue, submit
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.script import request_of
from launcher.executors.slurm.site.facts import parse_fields
from launcher.executors.slurm.submission import SENT, TASKS, Array, Sent, folder_of
from launcher.hardware.facts import Machine
from launcher.runs.folder import RunFolder
from launcher.runs.pending import commands_of, open_pending, waiters
from launcher.runs.spec import RunSpec
from launcher.runs.sweep import SweepFolder

_MOST_RETURNS = 30  # an hour, at Slurm's usual pause before a requeued job


@dataclass(frozen=True)
class _Keeper:
    """The one job of a command that comes back to try again."""

    job_id: str
    returns: int


def launch_notes(children: list[RunSpec], machine: Optional[Machine]) -> list[str]:
    """What to know before leaving these children to the nodes."""
    notes = []
    if any(request_of(spec).max_parallel for spec in children):
        notes.append("cluster.max_parallel bounds only those runs of a stage that become due together.")
    facts = (machine.scheduler if machine else None) or {}
    routed = [facts.get("gpu_route" if spec.resources.gpus else "plain_route") for spec in children]
    named = (request_of(spec).flags.get("partition") or route or "" for spec, route in zip(children, routed))
    with contextlib.suppress(SlurmError):
        if closed := _closed_to_nodes(set(",".join(named).split(",")), request_of(children[0]).cluster):
            cause = f"Nodes may not submit to partition {', '.join(closed)} (AllocNodes)"
            notes.append(f"{cause}, so the sweep advances only while `launcher wait` runs.")
    return notes


def _closed_to_nodes(names: set[str], cluster: Optional[str]) -> list[str]:
    """Those of the partitions that take jobs from no compute node."""
    listing = commands.run(["scontrol", "--all", "--oneliner", "show", "partition"], cluster=commands.sibling(cluster))
    partitions = [fields for fields in map(parse_fields, listing.splitlines()) if "PartitionName" in fields]
    limited = [each for each in partitions if each["PartitionName"] in names and each.get("AllocNodes", "ALL") != "ALL"]
    if not limited:
        return []
    nodes = _hosts(",".join(each["Nodes"] for each in partitions if each.get("Nodes", "(null)") != "(null)"))
    return [each["PartitionName"] for each in limited if not nodes & _hosts(each["AllocNodes"])]


def _hosts(hostlist: str) -> set[str]:
    return set(commands.run(["scontrol", "show", "hostnames", hostlist]).split())


def keep_place(results_dir: str, command: str, job_id: str) -> None:
    """Requeue this job, whose run has ended, if children wait for room and no other job is left to send them.

    The job counts towards the submit limit until it has gone, and nothing of ours runs after that.
    """
    path = SweepFolder(results_dir, command).file("keeper.json")
    keeper = records.read(path, _Keeper)
    returns = keeper.returns if keeper and keeper.job_id == job_id else 0
    if returns:
        os.unlink(path)  # before looking: whoever saw it has left their children to us
    if returns >= _MOST_RETURNS or not _waits_for_room(results_dir, command):
        return
    jobs = {place: job for place, job in queue.list_jobs(os.getuid()).items() if job.active}
    if not any(job.id == job_id and job.is_running for job in jobs.values()):
        return  # it is being cancelled, or is requeued already
    if any(_will_advance(results_dir, token, job, command) for (token, _), job in jobs.items()):
        return
    if not records.create(path, _Keeper(job_id, returns + 1)):
        keeper = records.read(path, _Keeper)
        if keeper and any(job.id == keeper.job_id for job in jobs.values()):
            return
        records.write(path, _Keeper(job_id, returns + 1))
    commands.run(["scontrol", "requeue", job_id])


def _waits_for_room(results_dir: str, command: str) -> bool:
    put_off = filter(None, (open_pending(results_dir, one) for one in waiters(results_dir, command)))
    return any(submit.is_passing(SlurmError(records.read_text(each.own("put-off")))) for each in put_off)


def _will_advance(results_dir: str, token: str, job: queue.Job, command: str) -> bool:
    """Whether the job has a run of that command still to end."""
    submission = folder_of(results_dir, token)
    array, sent = records.read(f"{submission}/{TASKS}", Array), records.read(f"{submission}/{SENT}", Sent)
    if not array:
        return False
    task = array.tasks[(sent or Sent(0.0)).index_of(job.id)]
    folder = RunFolder(f"{results_dir}/{task.id}")
    launch, last = folder.launch(task.launch), folder.last_attempt()
    has_ended = last and last.has_ended_launch(task.launch)
    return bool(launch and not has_ended and command in commands_of(results_dir, launch))
