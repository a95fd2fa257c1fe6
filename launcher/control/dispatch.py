"""Claim runs and hand them to their executor, on the machine that holds their results folder."""

import itertools
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Optional

from launcher.control.decide import decide
from launcher.control.decision import ADOPT, CONTINUE, LAUNCHING, LIVE, RERUN, SKIP, Decision
from launcher.control.folders import kill_lost
from launcher.executors import pool
from launcher.executors.owners import ask_owner
from launcher.executors.slurm.submission import Task
from launcher.runs import records, states
from launcher.runs.folder import RECORDS, SET_ASIDE, Budget, Code, Launch, Owner, RunFolder
from launcher.runs.locks import folder_lock
from launcher.runs.spec import RunSpec
from launcher.runs.status import read_status
from launcher.worker.job import as_launched
from launcher.worker.metrics import result_metrics

if TYPE_CHECKING:
    from launcher.executors.slurm.script import Array


def dispatch(
    runs: list[RunSpec], code: Code, rerun: bool, halt_after: Optional[int], budget: Optional[Budget] = None
) -> list[Decision]:
    """`runs` are one batch. Each is decided again, since another launcher may have been quicker."""
    results_dir = runs[0].results_dir
    os.makedirs(f"{results_dir}/{RECORDS}", exist_ok=True)
    with folder_lock(f"{results_dir}/{RECORDS}"):
        decisions = [_prepare(spec, decision) for spec, decision in zip(runs, decide(runs, code, rerun))]
        chosen = [index for index, decision in enumerate(decisions) if decision.action in LAUNCHING]

        def claim(member: int, owner: Owner) -> bool:
            index = chosen[member]
            decisions[index] = _claim(runs[index], decisions[index], code, owner, budget)
            return decisions[index].action in LAUNCHING

        if chosen and runs[0].slurm:
            from launcher.executors.slurm.submit import submit

            arrays = slurm_arrays([runs[index] for index in chosen], [decisions[index] for index in chosen], code)
            job_ids = submit(arrays, results_dir, halt_after, claim)
            for member, index in enumerate(chosen):
                status = replace(decisions[index].status, slurm_job_id=job_ids.get(member))
                status = status if member in job_ids else read_status(results_dir, status.id, ask_owner)
                decisions[index] = replace(decisions[index], status=status)
        elif chosen:
            with pool.open_queue(results_dir, halt_after) as queue:
                for member, index in enumerate(chosen):
                    # Announced before it is claimed, so that no claimed run is missing from the dispatcher's queue.
                    only_cpus = pool.needs_only_cpus(runs[index])
                    queue.add(decisions[index].status.dir, _next_launch(decisions[index]), only_cpus=only_cpus)
                    claim(member, queue.owner)
    return decisions


def slurm_arrays(runs: list[RunSpec], decisions: list[Decision], code: Code) -> "list[Array]":
    from launcher.executors.slurm.script import plan_arrays

    tasks = [Task(decision.status.id, _next_launch(decision)) for decision in decisions]
    examples = {spec.program.workdir: spec for spec in runs}
    workdirs = {given: as_launched(spec, code).program.workdir for given, spec in examples.items()}
    # A job.source is checked out only once the job has started.
    folders = [spec.results_dir if spec.source else workdirs[spec.program.workdir] for spec in runs]
    return plan_arrays(runs, tasks, folders)


def _next_launch(decision: Decision) -> int:
    return 1 if decision.action == RERUN else decision.status.launch + 1


def _prepare(spec: RunSpec, decision: Decision) -> Decision:
    status = decision.status
    if decision.problem:
        return replace(decision, action=LIVE if status.state in states.LIVE else SKIP, notes=decision.problem[1:])
    if decision.action in (CONTINUE, RERUN):
        # Now, not at its turn: what is left of it may hold the device that an earlier run of the queue waits for.
        kill_lost(status)
    if decision.action == ADOPT:
        folder = RunFolder(status.dir)
        metrics = status.metrics or result_metrics(spec.reporting, status.dir)
        if folder.claim(
            Launch(status.launch + 1, status.id, time.time(), vars(spec), None, None, decision.generation, metrics)
        ):
            records.touch(folder.own("completed"))
        return replace(decision, status=read_status(status.results_dir, status.id, ask_owner))
    if decision.action == RERUN:
        parent, name = os.path.split(status.dir)
        places = (f"{parent}/{SET_ASIDE}/{name}.{number}" for number in itertools.count(1))
        place = next(path for path in places if not os.path.lexists(path))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.rename(status.dir, place)
        fresh = replace(status, launch=0, attempt_count=0, metrics={}, command=())
        return replace(
            decision, status=fresh, notes=(*decision.notes, f"the old run is now in {os.path.dirname(place)}")
        )
    return decision


def _claim(spec: RunSpec, decision: Decision, code: Code, owner: Owner, budget: Optional[Budget]) -> Decision:
    status = decision.status
    launch = Launch(
        _next_launch(decision), status.id, time.time(), vars(spec), code, owner, decision.generation, None, budget
    )
    if not RunFolder(status.dir).claim(launch):
        return Decision(LIVE, read_status(status.results_dir, status.id, ask_owner))
    pending = replace(status, state=states.PENDING, launch=launch.number, executor=spec.cluster.executor)
    if decision.action in (CONTINUE, RERUN):
        pending = replace(pending, cause=None, detail=None, exit_code=None, started=None, ended=None, devices=())
        pending = replace(pending, slurm_job_id=None)
    return replace(decision, status=pending)
