"""The batch step of a Slurm job: run one attempt, then requeue if the run is to go on."""

import contextlib
import json
import os
import sys
from dataclasses import replace
from typing import Optional

from launcher.executors.slurm import commands, queue, setup
from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.job import ThisJob
from launcher.executors.slurm.submission import ENDINGS, SENT, TASKS, Sent, Tasks, folder_of, results_dir_of
from launcher.executors.slurm.watchdog import watched
from launcher.hardware.gpus import find_gpus
from launcher.runs import process, records, states
from launcher.runs.folder import Attempt, RunFolder
from launcher.runs.spec import Limits, RunSpec
from launcher.worker.attempt import complain, run_attempt, settle_lost
from launcher.worker.job import Placement

TUNER = "launcher.tune.driver"  # runs once, on the first node, and spreads its trials itself
_SPARE_S = 5  # to record the ending and requeue before Slurm's own limit


def main() -> int:
    try:
        return _carry_out(sys.argv[1])
    except OSError as error:
        complain(error)
        return 1


def _carry_out(submission: str) -> int:
    prepared = setup.outcome(submission)
    job, results_dir = ThisJob(), results_dir_of(submission)
    tasks = records.read(f"{submission}/{TASKS}", Tasks)
    if not tasks:
        sys.exit(f"launcher: cannot read {submission}/{TASKS}")
    task = tasks.tasks[job.index]
    folder = RunFolder(f"{results_dir}/{task.id}")
    launch = folder.launch(task.launch)
    if not launch:
        sys.exit(f"launcher: cannot read {folder.of_launch(task.launch)}")
    if not (launch.owner and launch.owner.slurm and launch.owner.slurm.token == os.path.basename(submission)):
        sys.exit(f"launcher: {task.id} was removed and launched again, so it is another job's")
    spec = launch.spec()
    attempt = _previous(folder, spec, launch.number, job)
    if attempt is None or attempt.retry:
        assert spec.slurm
        job.watch_for_preemption(spec.slurm.silent_grace_s)
        if prepared.failure and job.interruption(set(), True):  # Slurm ended the script, and has its own plans for it
            return 1
        spec = replace(setup.after_setup(spec), limits=_within(spec.limits, job.seconds_left()))
        placement = replace(_placement(spec, job), remarks=prepared.remarks, failure=prepared.failure)
        with watched():
            attempt = run_attempt(folder, launch, spec, placement)
    if attempt is None or attempt.state == states.RUNNING:
        print(f"launcher: {task.id} is complete, cancelled, removed, or in another job's hands")
        return 0
    print(f"launcher: {task.id} {attempt.state}; its log is {folder.of_attempt(attempt.number, 'log')}", flush=True)
    if attempt.retry:
        try:
            job.go_on(submission, tasks.flags)
        except SlurmError as error:
            stuck = replace(attempt, retry=False, detail=f"it could not be queued again: {error}")
            records.write(folder.of_attempt(attempt.number), stuck)
    else:
        with contextlib.suppress(OSError):
            _halt_if_hopeless(results_dir, tasks, attempt)
        job.withdraw(cancelled=attempt.state == states.CANCELLED)
    return 0 if attempt.state == states.COMPLETED else attempt.exit_code or 1


def _previous(folder: RunFolder, spec: RunSpec, launch: int, job: ThisJob) -> Optional[Attempt]:
    """This launch's last attempt. Slurm requeues by itself after a node failure, whatever retries are left."""
    last = folder.attempt(folder.look().attempt)
    if last and last.state == states.RUNNING:
        # Slurm runs a job once at a time, and a newer launch exists only because the older one's job had ended.
        twin = last.launch == launch and last.slurm_job_id != job.id
        if last.launch <= launch and not (twin and process.is_alive(last.worker, folder.of_attempt(last.number))):
            last = settle_lost(folder, spec, last)
    return last if last and last.launch == launch else None


def _within(limits: Limits, left_s: Optional[int]) -> Limits:
    """`setup` has used some of the job's time, and an administrator may have changed its limit."""
    if left_s is None:
        return limits
    runtime_s = max(1.0, min(limits.max_runtime_s or left_s, left_s - _SPARE_S))
    return replace(
        limits, max_runtime_s=runtime_s, grace_s=limits.grace_s if limits.grace_s < runtime_s else runtime_s / 2
    )


def spreading(spec: RunSpec) -> tuple[str, tuple[str, ...]]:
    """The master's address, and the command that starts a task on each node or for each rank, if there are several."""
    env, need = os.environ, spec.resources
    per_node = max(1, need.gpus) if spec.program.distributed == "ranks" else 1
    master_addr = _first_node() if need.nodes > 1 else "127.0.0.1"
    own = spec.slurm.srun_args if spec.slurm else ()
    if (need.nodes * per_node == 1 and not own) or TUNER in spec.program.target:
        return master_addr, ()
    # Slurm 22.05's srun does not inherit --cpus-per-task.
    cpus = [f"--cpus-per-task={env['SLURM_CPUS_PER_TASK']}"] if "SLURM_CPUS_PER_TASK" in env else []
    shape = [f"--nodes={need.nodes}", f"--ntasks={need.nodes * per_node}", f"--ntasks-per-node={per_node}", *cpus]
    task = [sys.executable, sys.argv[0], "launcher.worker.task"]
    return master_addr, ("srun", *shape, "--kill-on-bad-exit=1", "--wait=0", *own, "--export=ALL", "--input=all", *task)


def _first_node() -> str:
    """Rank 0's node. The batch step, and so this worker, may be on another."""
    with contextlib.suppress(SlurmError, KeyError, IndexError):
        return commands.run(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]).split()[0]
    return os.environ.get("SLURMD_NODENAME", os.uname().nodename)


def _placement(spec: RunSpec, job: ThisJob) -> Placement:
    gpus = find_gpus(os.environ)[1] if spec.resources.gpus else ()
    master_addr, spread = spreading(spec)
    return Placement(
        devices=tuple(gpu.id for gpu in gpus),
        gpu_name=gpus[0].name if gpus else None,
        threads=int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or None,
        slurm_job_id=job.id,
        master_addr=master_addr,
        spread=spread,
        interruption=job.interruption,
    )


def _halt_if_hopeless(results_dir: str, tasks: Tasks, attempt: Attempt) -> None:
    if not tasks.halt_after or attempt.state == states.CANCELLED:
        return
    with open(f"{folder_of(results_dir, tasks.sweep[0])}/{ENDINGS}", "a+") as file:
        file.write(json.dumps([attempt.state, attempt.cause, attempt.exit_code]) + "\n")
        file.seek(0)
        try:
            endings = [tuple(json.loads(line)) for line, _ in zip(file, range(tasks.halt_after))]
        except ValueError:
            return  # appends from several nodes can garble a line; then the sweep simply goes on
    reason = states.halt_reason(endings, tasks.halt_after)
    if reason:
        queue.cancel([job_id for token in tasks.sweep for job_id in _withdraw_unstarted(results_dir, token, reason)])


def _withdraw_unstarted(results_dir: str, token: str, reason: str) -> list[str]:
    submission = folder_of(results_dir, token)
    tasks, sent = records.read(f"{submission}/{TASKS}", Tasks), records.read(f"{submission}/{SENT}", Sent)
    job_ids = []
    for index, task in enumerate(tasks.tasks if tasks else ()):
        folder = RunFolder(f"{results_dir}/{task.id}")
        listing = folder.look()
        last = folder.attempt(listing.attempt)
        unstarted = not listing.attempt or (last and last.launch < task.launch)
        if listing.launch == task.launch and unstarted and not listing.marked("cancel"):
            folder.mark(task.launch, "cancel", reason)
            job_ids += [sent.job_ids[str(index)]] if sent and str(index) in sent.job_ids else []
    return job_ids
