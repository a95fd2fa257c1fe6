"""Start the children that are due. Any number of processes may do so at once: each step is safe to repeat."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Optional

from launcher.base import records
from launcher.base.grouping import grouped
from launcher.base.problems import Refused
from launcher.executors import registry
from launcher.host.decide import decide
from launcher.host.decision import LAUNCHING, Action, Decision, Intent
from launcher.host.stages.checkpoints import pin_forked, secured
from launcher.host.stages.children import Child, Due, Unstartable, due_children
from launcher.host.stages.outlook import Graph, Outlook, outlook
from launcher.host.submit import submit_due
from launcher.runs import states
from launcher.runs.folder import Code, Launch, RunFolder, uid_of
from launcher.runs.pending import (
    Each,
    Node,
    ParentRun,
    PendingFolder,
    add_waiter,
    commands_of,
    digest,
    open_each,
    remove_waiter,
    waiters,
)
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import as_json, strict_json
from launcher.runs.sweep import SweepFolder
from launcher.storage.checkpoints.held import HeldFolder
from launcher.worker.command.prepare import missing_variables

Started = dict[str, tuple[RunSpec, Decision]]  # by id


def after_run(results_dir: str, launch: Launch) -> None:
    """Advance what waits for a run that has saved or ended, and what an earlier call could not submit."""
    graph, spec = Graph(results_dir, results_dir), launch.spec()
    origin = spec.origin
    is_completed = RunFolder(f"{results_dir}/{launch.id}").look().completed
    if origin and origin.step is not None and is_completed and not origin.keeps_checkpoint:
        HeldFolder(results_dir, origin.parents[0].uid).release(origin.step, origin.user)
    ids = waiters(results_dir, launch.id)
    commands = commands_of(results_dir, launch)
    if is_completed:  # a worker that was killed may have left drafts
        HeldFolder(results_dir, uid_of(launch.uid, spec.name, spec.hash, launch.generation)).clear_drafts()
    else:
        _after_unfinished(graph, launch.id, ids)
    if SweepFolder(results_dir, launch.sweep or "").has("backlog"):  # the queue is full, and those come first
        for command in commands:
            for pending_id in ids:
                add_waiter(results_dir, command, pending_id)
        return
    advance_pending(graph, ids)
    for command in commands:
        for pending_id in waiters(results_dir, command):
            remove_waiter(results_dir, command, pending_id)
            advance_pending(graph, [pending_id])
            if pending_id in waiters(results_dir, command):
                break  # there is still no room


def _after_unfinished(graph: Graph, run_id: str, waiting: list[str]) -> None:
    """Clear the drafts of a run that has stopped, and tell of its failure."""
    run = graph.status(run_id)
    if run.state not in states.LIVE:
        HeldFolder(graph.results_dir, run.uid).clear_drafts()
    for notice in (each for each in open_each(graph.results_dir, waiting) if each.record.notify):
        from launcher.host.stages.notices import tell_failure

        tell_failure(notice, run)


def advance_pending(graph: Graph, ids: Iterable[str]) -> Started:
    """Advance these pending children, and then those that wait for them. Returns what was decided about each run."""
    started: Started = {}
    turn = list(ids)
    while turn:
        looked = [each for pending in open_each(graph.root, dict.fromkeys(turn)) if (each := _look(graph, pending))]
        handed = _start(graph, [child for _, _, due in looked for child in due.children], started)
        turn = []
        for pending, found, due in looked:
            with contextlib.suppress(FileNotFoundError):  # a later command has taken over
                if _record(graph, pending, found, due, handed):
                    turn += waiters(graph.root, pending.record.id)
    return started


def _look(graph: Graph, pending: PendingFolder) -> Optional[tuple[PendingFolder, Outlook, Due]]:
    """What is due, if anything can be. What cannot be looked at now is put off."""
    record = pending.record
    if record.notify:
        from launcher.host.stages.notices import tell_end

        with contextlib.suppress(OSError):
            tell_end(graph, pending)
        return None
    is_ours = registry.executor(record.executor).traits.is_scheduler or not record.owner
    if not (is_ours or (record.owner and record.owner.host == os.uname().nodename)):
        return None  # its runs would start on this machine, which only shares the disk
    try:
        found = outlook(graph, pending, is_advancing=True)
        return (pending, found, due_children(graph, pending, found)) if found.is_due or found.parents else None
    except Unstartable as error:
        return pending, found, Due(failures=[str(error)])
    except OSError as error:
        _put_off(graph, pending, str(error))
        return None


def _record(graph: Graph, pending: PendingFolder, found: Outlook, due: Due, handed: dict[int, str]) -> bool:
    """Note what has been started. Returns whether anything has changed."""
    for child in due.children:
        if id(child) in handed:
            records.write(pending.own(child.note), Node(handed[id(child)], child.draft.key))
    if all(id(child) in handed for child in due.children):
        for mark in due.finished:
            records.touch(pending.own(mark))
        is_one_parent_left = pending.record.stage.step is not None and found.parents and not due.finished
        if due.failures and found.is_last:
            records.write_bytes(pending.own("failed"), "; ".join(due.failures).encode(errors="replace"))
        elif found.is_last and not is_one_parent_left:
            records.touch(pending.own("done"))
    return bool(due.children or due.finished or found.is_last)


def _put_off(graph: Graph, pending: PendingFolder, why: str) -> None:
    """Leave a pending child to the next of its command's runs that ends."""
    with contextlib.suppress(OSError):
        add_waiter(graph.root, pending.record.command, pending.record.id)
        records.write_bytes(pending.own("put-off"), why.encode(errors="replace"))


def _start(graph: Graph, children: list[Child], started: Started) -> dict[int, str]:
    """Launch the children. Returns the id of the run that each now has, by the child's own id()."""
    batches = defaultdict(list)
    for child in children:
        record = child.pending.record
        if graph.is_preview or not missing_variables(child.spec):
            batches[child.draft.code, record.executor, record.rerun, record.rerun_stale, record.budget].append(child)
        else:
            _put_off(graph, child.pending, f"{', '.join(missing_variables(child.spec))} is not set here")
    handed: dict[int, str] = {}
    for batch in batches.values():
        same_run = grouped(batch, lambda child: (child.spec.name, child.spec.hash))
        try:
            outcomes = _launch(graph, list(same_run.values()))
        except (OSError, Refused) as error:
            for child in batch:
                _put_off(graph, child.pending, str(error))
            continue
        for twins, (spec, decision) in zip(same_run.values(), outcomes):
            run = decision.status
            for child in twins:
                if not (graph.is_preview or _is_submitted(decision)):
                    _put_off(graph, child.pending, run.detail or "not submitted")
                else:
                    handed[id(child)] = run.id
                    started.setdefault(run.id, (spec, decision))
    return handed


def _is_submitted(decision: Decision) -> bool:
    """Whether the run is in its executor's hands. Another process's claim does not tell: its submission may fail."""
    run = decision.status
    is_only_claimed = decision.action == Action.LIVE and run.detail == "being submitted"
    return not (is_only_claimed or (run.state == State.INTERRUPTED and not run.started))


def _launch(graph: Graph, children: list[list[Child]]) -> list[tuple[RunSpec, Decision]]:
    """Decide about the runs, and submit those that are missing. Each is given as the children that amount to it."""
    record, code = children[0][0].pending.record, children[0][0].draft.code or Code("")
    specs = [twins[0].spec for twins in children]
    intent = Intent(code, record.rerun, record.rerun_stale)
    decisions = decide(specs, intent, with_commands=graph.is_preview)
    for index, (twins, decision) in enumerate(zip(children, decisions)):
        if graph.is_preview:
            graph.known[decision.status.id] = as_parent(specs[index], decision)
            continue
        for child in twins:
            for waiter in waiters(graph.root, child.pending.record.id):
                add_waiter(graph.root, decision.status.id, waiter)
        specs[index] = _provided_for(graph, twins[0], specs[index], decision)
        for origin in (child.spec.origin for child in twins[1:]):  # the first holds the checkpoint for them all
            if origin and origin.step is not None and origin.user != digest(twins[0].pending.record.id):
                HeldFolder(graph.results_dir, origin.parents[0].uid).release(origin.step, origin.user)
    if not graph.is_preview:
        decisions = submit_due(record.executor, specs, decisions, intent, record.budget)
    return list(zip(specs, decisions))


def as_parent(spec: Optional[RunSpec], decision: Decision) -> ParentRun:
    """A run as its children would find it once the decision has been carried out."""
    status = replace(decision.status, uid=decision.uid or decision.status.uid)
    if decision.action in LAUNCHING:
        status = replace(status, state=State.PENDING, uid=status.uid if decision.action == Action.CONTINUE else "")
    return ParentRun(status, spec, decision.generation)


def _provided_for(graph: Graph, child: Child, spec: RunSpec, decision: Decision) -> RunSpec:
    """Secure a child's checkpoint and write its list of parents. Returns the spec that points at them."""
    origin, stage = spec.origin, child.pending.record.stage
    assert origin and origin.runs_file
    held = HeldFolder(graph.results_dir, origin.parents[0].uid)
    if decision.action not in LAUNCHING:
        if origin.step is not None and decision.status.state == State.COMPLETED and not origin.keeps_checkpoint:
            held.release(origin.step, origin.user)
        return spec
    needs_copy = origin.is_fork or (stage.each == Each.CHECKPOINT and not stage.borrows_checkpoint)
    # A copy that was made for another stage would go when that stage is done with it.
    if origin.step is not None and (needs_copy or child.source.held_for):
        source = secured(graph.results_dir, child.source.held_for or held.uid, origin.step, child.source, origin.user)
        spec = replace(spec, origin=replace(origin, checkpoint=source.place))
    if origin.is_fork:
        pin_forked(graph.results_dir, graph.of(child.pending).parent(origin.parents[0].id), origin)
    os.makedirs(os.path.dirname(origin.runs_file), exist_ok=True)
    listed = ",\n ".join(strict_json(as_json(parent)) for parent in child.parents)
    records.write_bytes(origin.runs_file, f"[{listed}]\n".encode())
    return spec
