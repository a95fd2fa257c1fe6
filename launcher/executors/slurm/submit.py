"""Send arrays to sbatch, so that a failure halfway loses nothing and sends nothing twice."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from typing import Callable, Optional

from launcher.executors.slurm import commands, queue
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.script import Array, array_flag
from launcher.executors.slurm.submission import ENDINGS, SCRIPT, SENT, TASKS, Sent, Tasks, folder_of
from launcher.runs import process, records
from launcher.runs.folder import Owner, SlurmTask
from launcher.transport import bundle

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit|Resource temporarily unavailable", re.IGNORECASE)
_NO_ANSWER = re.compile(r"timed out|Unable to contact|Zero Bytes|Connection re|communication", re.IGNORECASE)
_NO_NODES = re.compile(r"configuration is not avail|node not avail|nodes are busy|not available now", re.IGNORECASE)
_IN_SERVICE = ("idle", "mixed", "allocated", "completing")
_LOOKS_AFTER_TIMEOUT = 3


@dataclass(frozen=True)
class Verdict:
    refusal: Optional[str] = None  # why Slurm would not take the jobs, and the fix
    note: Optional[str] = None


def try_out(array: Array) -> Verdict:
    """Show the script to `sbatch --test-only`. A full queue or a drained node is no mistake of the user's."""
    one = ["--array=0"] if "array" in array.flags else []
    try:
        commands.run(["sbatch", "--test-only", *one], stdin=array.script, flags=array.flags)
    except SlurmError as error:
        if _NO_ANSWER.search(str(error)):
            return Verdict(f"Slurm does not answer: {error}. Repeat the command once it does.")
        if _NO_NODES.search(str(error)) and (resting := _out_of_service(array)):
            return Verdict(note=f"No node can take the runs just now. They wait for those out of service: {resting}.")
        if not _SUBMIT_LIMIT.search(str(error)):
            keys = "cluster.partition, .account, .qos, .sbatch, job.max_runtime and hardware.*"
            return Verdict(f"sbatch --test-only refuses the job: {error}. Check {keys}.")
    return Verdict()


def _out_of_service(array: Array) -> str:
    """The nodes that --test-only leaves out of account, although sbatch itself counts on them."""
    where = [f"--partition={array.flags['partition']}"] if "partition" in array.flags else []
    listing = ["sinfo", "--noheader", "--format=%a %T %N", *where]
    with contextlib.suppress(SlurmError):
        lines = map(str.split, commands.run(listing, cluster=array.flags.get("clusters")).splitlines())
        resting = (line[2] for line in lines if len(line) == 3 and (line[0] != "up" or line[1] not in _IN_SERVICE))
        return ",".join(dict.fromkeys(resting))
    return ""


def submit(
    arrays: list[Array], results_dir: str, halt_after: Optional[int], claim: Callable[[int, Owner], bool]
) -> dict[int, str]:
    """Claims every member, then submits. Returns the job id of each member that Slurm took."""
    try:
        return _submit(arrays, results_dir, halt_after, claim)
    except BaseException:
        # Or the claimed runs would be "being submitted" for as long as this process lives. An empty file always fits.
        for array in arrays:
            with contextlib.suppress(OSError):
                records.touch(f"{folder_of(results_dir, array.token)}/{SENT}")
        raise


def _submit(
    arrays: list[Array], results_dir: str, halt_after: Optional[int], claim: Callable[[int, Owner], bool]
) -> dict[int, str]:
    bundle.install(results_dir)
    me, sweep = process.identify(os.getpid()), tuple(array.token for array in arrays)
    claimed = []
    for array in arrays:
        folder = folder_of(results_dir, array.token)
        os.makedirs(folder, exist_ok=True)
        for name in (SENT, ENDINGS):  # left by the same runs before --rerun
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{folder}/{name}")
        records.write_bytes(f"{folder}/{SCRIPT}", os.fsencode(array.script))
        records.write(f"{folder}/{TASKS}", Tasks(array.tasks, tuple(array.flags), sweep, halt_after))
        places = (SlurmTask(array.token, i, os.getuid(), array.cluster) for i in range(len(array.tasks)))
        owners = (Owner(me, f"{folder}/{TASKS}", place) for place in places)
        claimed.append([i for i, owner in enumerate(owners) if claim(array.members[i], owner)])
    job_ids: dict[int, str] = {}
    parents: list[set[str]] = []
    error = None
    for array, indices in zip(arrays, claimed):
        ids: dict[int, str] = {}
        if not error:
            error = _send(array, results_dir, indices, set() if array.after is None else parents[array.after], ids)
        sent = Sent(time.time(), {str(index): job_id for index, job_id in ids.items()}, error)
        records.write(f"{folder_of(results_dir, array.token)}/{SENT}", sent)
        parents.append({job_id.partition("_")[0] for job_id in ids.values()})
        job_ids.update({array.members[index]: job_id for index, job_id in ids.items()})
    return job_ids


def _send(array: Array, results_dir: str, indices: list[int], after: set[str], ids: dict[int, str]) -> Optional[str]:
    """Fills `ids`, and returns why it stopped short. An array over a submit limit is refused whole, so it is halved."""
    size = len(indices)
    while indices:
        part = indices[:size]
        try:
            job = _sbatch(array, results_dir, part, after)
        except SlurmError as error:
            if _SUBMIT_LIMIT.search(str(error)) and len(part) > 1:
                size = (len(part) + 1) // 2
                continue
            found = _arrived(array, part) if _NO_ANSWER.search(str(error)) else None
            if not found:
                return (
                    f"{error}; Slurm may have queued it all the same" if _NO_ANSWER.search(str(error)) else str(error)
                )
            job = found
        ids.update({index: f"{job}_{index}" if "array" in array.flags else job for index in part})
        indices = indices[len(part) :]
        if array.throttle:
            after = {job}  # the parts take turns at the array's share of max_parallel
    return None


def _sbatch(array: Array, results_dir: str, indices: list[int], after: set[str]) -> str:
    options = [] if len(indices) == len(array.tasks) else [f"--array={array_flag(indices, array.throttle)}"]
    if after:
        conditions = filter(None, (array.flags.get("dependency"), "afterany:" + ":".join(sorted(after))))
        options.append(f"--dependency={','.join(conditions)}")
    script = f"{folder_of(results_dir, array.token)}/{SCRIPT}"
    answer = commands.run(["sbatch", "--parsable", *options, script], flags=array.flags)
    numbers: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)", answer, re.MULTILINE)  # sites add banners
    if not numbers:
        raise SlurmError(f"no job id in sbatch's answer, a fault of communication: {answer.strip()!r}")
    return numbers[-1]


def _arrived(array: Array, indices: list[int]) -> Optional[str]:
    """sbatch can time out and still have accepted the job."""
    for look in range(_LOOKS_AFTER_TIMEOUT):
        time.sleep(look)
        with contextlib.suppress(SlurmError):
            job = queue.list_jobs(os.getuid(), array.flags.get("clusters")).get((array.token, indices[0]))
            if job and job.active:
                return job.id.partition("_")[0]
    return None
