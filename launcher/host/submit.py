"""Claim runs and hand them to their executor, on the machine that holds their results folder."""

import itertools
import os
import time
from dataclasses import replace
from typing import Any, Callable, Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.base.locks import folder_lock
from launcher.executors import registry
from launcher.executors.interface import Submission, Task
from launcher.host.advance import advance
from launcher.host.code_changes import to_record
from launcher.host.decide import decide
from launcher.host.decision import LAUNCHING, Action, Decision, Intent
from launcher.host.lineage import descendants
from launcher.host.query import kill_lost
from launcher.runs import states
from launcher.runs.folder import RECORDS, SET_ASIDE, Budget, Code, Launch, Owner, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus, code_fields, read_status
from launcher.runs.sweep import Member, Sweep, SweepFolder
from launcher.transport.calls import call
from launcher.worker.command.prepare import as_launched


@dataclass(frozen=True)
class Rendered:
    """What the checks showed to the executor. Just that is submitted."""

    members: list[Member]  # the submissions' members are indices into this
    submissions: list[Submission]


@dataclass(frozen=True)
class Order:
    """One batch of runs to launch. They share a results folder, an executor and their code."""

    runs: list[RunSpec]
    code: Code
    rendered: Rendered
    rerun: bool
    halt_after: Optional[int]
    budget: Optional[float]  # what is left of it
    ledger: Optional[str] = None  # where its stages spend from the same amount
    rerun_stale: bool = False


Dispatch = Callable[[Order], list[Decision]]


def dispatch(executor: Optional[str], order: Order) -> list[Decision]:
    """Have the machine that holds the results folder submit to that executor, or else to the runs' own."""
    first = order.runs[0]
    return call(first.tunnel, submit, executor or first.cluster.executor, order)


def submit(executor: str, order: Order) -> list[Decision]:
    """Claim the order's runs, record their sweep, and hand them to the executor.

    Each run is decided again, since another command may have been quicker.
    """
    runs, results_dir = order.runs, order.runs[0].results_dir
    sweep = SweepFolder(results_dir, os.urandom(8).hex())
    budget = None if order.budget is None else Budget(order.budget, order.ledger or sweep.file("spent"))
    os.makedirs(f"{results_dir}/{RECORDS}", exist_ok=True)
    with folder_lock(f"{results_dir}/{RECORDS}"):
        decisions, places = _still_due(order)
        tasks = dict(zip(places, as_tasks([(runs[i], decisions[i]) for i in places.values()], order.code)))
        if not tasks:
            return decisions
        sweep.create(Sweep(executor, order.halt_after, order.budget), [order.rendered.members[i] for i in tasks])

        def claim(member: int, owner: Owner) -> bool:
            index, task = places[member], tasks[member]
            code = to_record(order.code, task.spec, decisions[index])
            launch = _launch(task.spec, decisions[index], code=code, owner=owner, budget=budget, sweep=sweep.token)
            decisions[index] = _claim(decisions[index], launch, executor)
            return decisions[index].action in LAUNCHING

        queued = dict(registry.executor(executor).submit(order.rendered.submissions, tasks, sweep, claim))
    advance(sweep)  # its first runs may have ended before the last were claimed
    for member, index in places.items():
        status = decisions[index].status
        if queued.get(member):
            decisions[index] = replace(decisions[index], status=replace(status, job_id=queued[member]))
        elif member not in queued:
            decisions[index] = replace(decisions[index], status=read_status(results_dir, status.id, registry.presence))
    return decisions


def submit_due(
    executor: str, specs: list[RunSpec], decisions: list[Decision], intent: Intent, budget: Optional[Budget]
) -> list[Decision]:
    """Render and submit runs that have become due since their command's checks. Raises OSError if they must wait."""
    launching = [pair for pair in zip(specs, decisions) if pair[1].action in LAUNCHING and not pair[1].problem]
    tasks = as_tasks(launching, intent.code)
    submissions = registry.executor(executor).render(tasks)
    if why := registry.executor(executor).why_not_now(submissions):  # before claiming, which would leave dead launches
        raise OSError(why)
    rendered = Rendered([Member(task.id, task.launch) for task in tasks], submissions)
    left, ledger = (budget.left, budget.ledger) if budget else (None, None)
    return submit(executor, Order(specs, intent.code, rendered, intent.rerun, None, left, ledger, intent.rerun_stale))


def as_tasks(launching: list[tuple[RunSpec, Decision]], code: Code) -> list[Task]:
    examples = {spec.program.workdir: spec for spec, _ in launching}
    workdirs = {given: as_launched(spec, code).program.workdir for given, spec in examples.items()}
    tasks = []
    for spec, decision in launching:
        # A job.source is checked out only once the job has started.
        workdir = spec.results_dir if spec.source else workdirs[spec.program.workdir]
        tasks.append(Task(spec, decision.status.id, _next_launch(decision), workdir))
    return tasks


def _still_due(order: Order) -> tuple[list[Decision], dict[int, int]]:
    """Fresh decisions, and for each rendered member that is still to be launched, the index of its run."""
    members = {member.id: (place, member.launch) for place, member in enumerate(order.rendered.members)}
    fresh = decide(order.runs, Intent(order.code, order.rerun, order.rerun_stale))
    decisions, places = [], {}
    children = descendants(order.runs[0].results_dir, {one.status.uid for one in fresh if one.action == Action.RERUN})
    for index, (spec, decision) in enumerate(zip(order.runs, fresh)):
        place, launch = members.get(decision.status.id, (0, None))
        if decision.action in LAUNCHING and not decision.problem and launch != _next_launch(decision):
            decision = Decision(Action.SKIP, decision.status, ("another command has just had it; repeat this one",))
        if decision.action == Action.RERUN and not decision.problem and decision.status.uid in children:
            for child in children[decision.status.uid]:
                if child.state not in states.LIVE and os.path.isdir(child.dir):
                    _set_aside(child)
            decision = replace(decision, notes=(*decision.notes, "the runs that were made from it are set aside too"))
        decisions.append(_prepare(spec, decision))
        if decisions[-1].action in LAUNCHING:
            places[place] = index
    return decisions, places


def _launch(spec: RunSpec, decision: Decision, **fields: Any) -> Launch:
    status = decision.status
    pack = fields["owner"].pack if "owner" in fields else None
    features = {"stages": spec.origin, "init_args": spec.program.init_args, "pack": pack}
    uses = tuple(name for name, value in features.items() if value is not None)
    return Launch(
        _next_launch(decision), status.id, time.time(), vars(spec), generation=decision.generation,
        uid=decision.uid or status.uid or os.urandom(8).hex(), uses=uses,
        packs=(*status.packs, pack) if pack else status.packs, **fields,
    )  # fmt: skip


def _next_launch(decision: Decision) -> int:
    return 1 if decision.action == Action.RERUN else decision.status.launch + 1


def _prepare(spec: RunSpec, decision: Decision) -> Decision:
    status = decision.status
    if decision.problem:
        action = Action.LIVE if status.state in states.LIVE else Action.SKIP
        return replace(decision, action=action, notes=decision.problem[1:])
    if decision.action in (Action.CONTINUE, Action.RERUN):
        # Now, not at its turn: what is left of it may hold the device that an earlier run of the queue waits for.
        kill_lost(status)
    if decision.action == Action.ADOPT:
        from launcher.worker.metrics.collect import result_metrics

        folder = RunFolder(status.dir)
        metrics = status.metrics or result_metrics(spec.reporting, status.dir)
        if folder.claim(_launch(spec, decision, adopted=metrics, code=decision.code)):
            records.touch(folder.own("completed"))
        return replace(decision, status=read_status(status.results_dir, status.id, registry.presence))
    if decision.action == Action.RERUN:
        place = _set_aside(status) if os.path.lexists(status.dir) else None
        note = f"the old run is now in {place}" if place else "the old run stays in the store"
        fresh = replace(status, launch=0, attempt_count=0, metrics={}, command=(), uid="", packs=(), is_packed=False)
        return replace(decision, status=fresh, notes=(*decision.notes, note))
    return decision


def _set_aside(run: RunStatus) -> str:
    """Move a run's folder out of the way. Returns the folder in which it now lies."""
    parent, name = os.path.split(run.dir)
    places = (f"{parent}/{SET_ASIDE}/{name}.{number}" for number in itertools.count(1))
    os.makedirs(f"{parent}/{SET_ASIDE}", exist_ok=True)
    os.rename(run.dir, next(path for path in places if not os.path.lexists(path)))
    return f"{parent}/{SET_ASIDE}"


def _claim(decision: Decision, launch: Launch, executor: str) -> Decision:
    status = decision.status
    if not RunFolder(status.dir).claim(launch):
        return Decision(Action.LIVE, read_status(status.results_dir, status.id, registry.presence))
    pending = replace(status, state=State.PENDING, launch=launch.number, executor=executor, uid=launch.uid)
    if launch.packs:
        pending = replace(pending, packs=launch.packs, is_packed=bool(launch.owner and launch.owner.pack))
    if launch.code:
        pending = replace(pending, **code_fields([*launch.code.earlier, launch.code.id]))
    if decision.action in (Action.CONTINUE, Action.RERUN):
        pending = replace(pending, cause=None, detail=None, exit_code=None, started=None, ended=None, devices=())
        pending = replace(pending, job_id=None)
    return replace(decision, status=pending)
