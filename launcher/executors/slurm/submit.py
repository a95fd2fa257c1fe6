"""Send arrays to sbatch, so that a failure halfway loses nothing and sends nothing twice."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from typing import Optional

from launcher.base import codec, process, records
from launcher.base.problems import Problem
from launcher.executors.interface import CheckResult, Claim, Submission
from launcher.executors.slurm import commands, queue
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.script import array_flag
from launcher.executors.slurm.submission import BACKLOG, SCRIPT, SENT, TASKS, Array, Backlog, Sent, folder_of
from launcher.runs.folder import Owner, SlurmTask
from launcher.runs.sweep import SweepFolder
from launcher.transport import bundle

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit|Resource temporarily unavailable", re.IGNORECASE)
_NO_ANSWER = re.compile(r"timed out|Unable to contact|Zero Bytes|Connection re|communication", re.IGNORECASE)
_NO_NODES = re.compile(r"configuration is not avail|node not avail|nodes are busy|not available now", re.IGNORECASE)
_IN_SERVICE = ("idle", "mixed", "allocated", "completing")
_NOT_THE_REQUEST = ("array", "output", "chdir")
_LOOKS_AFTER_TIMEOUT = 3


def try_out(submissions: list[Submission]) -> CheckResult:
    """Show each distinct request to `sbatch --test-only`."""
    found, refusals = CheckResult(), dict[str, Optional[str]]()
    for submission in submissions:
        array = codec.decode(Array, submission.details)
        request = repr([pair for pair in array.flags.items() if pair[0] not in _NOT_THE_REQUEST])
        if request not in refusals:
            refusals[request] = _refusal(array, submission.text, found.notes)
        if message := refusals[request]:
            found.problems.extend(Problem("cluster", message, member) for member in submission.members)
    return found


def _refusal(array: Array, script: str, notes: list[str]) -> Optional[str]:
    """Why Slurm would not take the jobs, and the fix. A full queue or a drained node is no mistake of the user's."""
    try:
        _test(array, script)
    except SlurmError as error:
        if _NO_ANSWER.search(str(error)):
            return f"Slurm does not answer: {error}. Repeat the command once it does."
        if _NO_NODES.search(str(error)) and (resting := _out_of_service(array)):
            notes.append(f"No node can take the runs just now. They wait for those out of service: {resting}.")
        elif not _SUBMIT_LIMIT.search(str(error)):
            keys = "cluster.partition, .account, .qos, .sbatch, job.max_runtime and hardware.*"
            return f"sbatch --test-only refuses the job: {error}. Check {keys}."
    return None


def why_not_now(submission: Submission) -> Optional[str]:
    """Why sbatch would not take even one of its jobs from this machine just now."""
    array = codec.decode(Array, submission.details)
    try:
        _test(array, submission.text)
    except SlurmError as error:
        if _NO_NODES.search(str(error)) and _out_of_service(array):
            return None
        if is_passing(error) or "SLURMD_NODENAME" not in os.environ:
            return str(error)
        return f"a node may not submit, so the sweep advances only while `launcher wait` runs: {error}"
    return None


def _test(array: Array, script: str) -> None:
    one = ["--array=0"] if "array" in array.flags else []
    commands.run(["sbatch", "--test-only", *one], stdin=script, flags=array.flags)


def _out_of_service(array: Array) -> str:
    """The nodes that --test-only leaves out of account, although sbatch itself counts on them."""
    where = [f"--partition={array.flags['partition']}"] if "partition" in array.flags else []
    listing = ["sinfo", "--noheader", "--format=%a %T %N", *where]
    with contextlib.suppress(SlurmError):
        lines = map(str.split, commands.run(listing, cluster=array.flags.get("clusters")).splitlines())
        resting = (line[2] for line in lines if len(line) == 3 and (line[0] != "up" or line[1] not in _IN_SERVICE))
        return ",".join(dict.fromkeys(resting))
    return ""


def submit(submissions: list[Submission], sweep: SweepFolder, claim: Claim) -> dict[int, str]:
    """Claims every member, then submits. Returns the job id of each member that Slurm took."""
    arrays = [codec.decode(Array, submission.details) for submission in submissions]
    try:
        bundle.install(sweep.results_dir)
        claimed = [
            _claim(submission, array, sweep.results_dir, claim) for submission, array in zip(submissions, arrays)
        ]
        sent = _send_all(arrays, claimed, sweep)
    except BaseException:
        # Or the claimed runs would be "being submitted" for as long as this process lives. An empty file always fits.
        for array in arrays:
            with contextlib.suppress(OSError):
                records.touch(f"{folder_of(sweep.results_dir, array.token)}/{SENT}")
        raise
    return {each.members[index]: job_id for each, ids in zip(submissions, sent) for index, job_id in ids.items()}


def _claim(submission: Submission, array: Array, results_dir: str, claim: Claim) -> list[int]:
    """Writes the submission's folder. Returns the indices of the tasks that are now its to run."""
    folder, me = folder_of(results_dir, array.token), process.identify(os.getpid())
    tasks = f"{folder}/{TASKS}"
    os.makedirs(folder, exist_ok=True)
    won = []
    for index, member in enumerate(submission.members):
        if claim(member, Owner(me, tasks, SlurmTask(array.token, index, os.getuid(), array.cluster))):
            won.append(index)
            if len(won) == 1:  # not sooner: a command that won them all has the same folder
                records.remove(f"{folder}/{SENT}")  # left by the same runs before --rerun
                records.write_bytes(f"{folder}/{SCRIPT}", os.fsencode(submission.text))
                records.write(tasks, array)
    return won


def _send_all(arrays: list[Array], claimed: list[list[int]], sweep: SweepFolder) -> list[dict[int, str]]:
    """Submit the claimed tasks, and record the answers.

    What a submit limit holds back becomes the sweep's backlog, if any job is queued that can send it later.
    """
    sent: dict[str, dict[int, str]] = {}
    error = None
    for array, indices in zip(arrays, claimed):
        ids = sent[array.token] = {}
        if indices and not error:
            after = {job_id.partition("_")[0] for job_id in sent.get(array.after or "", {}).values()}
            error = _send(array, sweep.results_dir, indices, after, ids)
        unsent: tuple[int, ...] = ()
        if error and _SUBMIT_LIMIT.search(error) and any(sent.values()):
            unsent = tuple(index for index in indices if index not in ids)
            records.write(sweep.file(BACKLOG), Backlog(tuple(each.token for each in arrays)))
        if indices:
            record = Sent(time.time(), {str(index): job_id for index, job_id in ids.items()}, error, unsent)
            records.write(f"{folder_of(sweep.results_dir, array.token)}/{SENT}", record)
    return list(sent.values())


def _send(array: Array, results_dir: str, indices: list[int], after: set[str], ids: dict[int, str]) -> Optional[str]:
    """Submit as many of these tasks as Slurm takes.

    Fills `ids`, and returns why it stopped short. An array over a submit limit is refused whole, so it is halved.
    """
    size = len(indices)
    while indices:
        part = indices[:size]
        try:
            ids.update(sbatch(array, results_dir, part, after))
        except SlurmError as error:
            if _SUBMIT_LIMIT.search(str(error)) and len(part) > 1:
                size = (len(part) + 1) // 2
                continue
            return str(error) + "; Slurm may have queued it all the same" * bool(_NO_ANSWER.search(str(error)))
        indices = indices[len(part) :]
        if array.throttle:
            after = {ids[part[0]].partition("_")[0]}  # the parts take turns at the array's share of max_parallel
    return None


def sbatch(array: Array, results_dir: str, indices: list[int], after: Collection[str] = ()) -> dict[int, str]:
    """Submit these tasks of an array, to start after those jobs. Returns each one's job id."""
    options = [] if len(indices) == len(array.tasks) else [f"--array={array_flag(indices, array.throttle)}"]
    if after:
        conditions = filter(None, (array.flags.get("dependency"), "afterany:" + ":".join(sorted(after))))
        options.append(f"--dependency={','.join(conditions)}")
    try:
        job: Optional[str] = call_sbatch(f"{folder_of(results_dir, array.token)}/{SCRIPT}", array, options)
    except SlurmError as error:
        job = _arrived(array, indices) if _NO_ANSWER.search(str(error)) else None
        if not job:
            raise
    return {index: f"{job}_{index}" if "array" in array.flags else f"{job}" for index in indices}


def call_sbatch(script: str, array: Array, options: Collection[str] = ()) -> str:
    """Submit a script, and return the job's id."""
    answer = commands.run(["sbatch", "--parsable", *options, script], flags=array.flags)
    numbers: list[str] = re.findall(r"^(?:Submitted batch job )?(\d+)", answer, re.MULTILINE)  # sites add banners
    if not numbers:
        raise SlurmError(f"no job id in sbatch's answer, a fault of communication: {answer.strip()!r}")
    return numbers[-1]


def is_passing(error: SlurmError) -> bool:
    """Whether the same request may well be taken later."""
    return bool(_SUBMIT_LIMIT.search(str(error)) or _NO_ANSWER.search(str(error)))


def _arrived(array: Array, indices: list[int]) -> Optional[str]:
    """The id of these tasks' job, if it is in the queue. sbatch can time out and still have accepted the job."""
    for look in range(_LOOKS_AFTER_TIMEOUT):
        time.sleep(look)
        with contextlib.suppress(SlurmError):
            job = queue.list_jobs(os.getuid(), array.flags.get("clusters")).get((array.token, indices[0]))
            if job and job.active:
                return job.id.partition("_")[0]
    return None
