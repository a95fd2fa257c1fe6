"""Where a pending child stands. That follows from its parents' states, so a parent that is retried revives it."""

import contextlib
import json
import os
from dataclasses import field, replace
from typing import Optional

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.base.problems import some
from launcher.executors import registry
from launcher.runs import states
from launcher.runs.pending import (
    ABOUT_TO_START,
    SCORER,
    Each,
    Node,
    ParentRun,
    PendingFolder,
    Stage,
    digest,
    has_given_way,
    is_pending,
    open_pending,
)
from launcher.runs.spec import Origin, Parent
from launcher.runs.states import State
from launcher.runs.status import RunStatus, read_run
from launcher.runs.sweep import SweepFolder
from launcher.storage.checkpoints.held import HeldFolder

READY = "ready"  # in the sweep's folder, once the command has claimed its own runs
UPSTREAM = "upstream"


@dataclass(frozen=True)
class Graph:
    """The runs and pending children of a results folder. A dry run keeps its records elsewhere, and knows better."""

    results_dir: str
    root: str
    known: dict[str, ParentRun] = field(default_factory=dict)

    @property
    def is_preview(self) -> bool:
        return self.root != self.results_dir

    def status(self, run_id: str) -> RunStatus:
        if run_id in self.known:
            return self.known[run_id].status
        status = read_run(self.results_dir, run_id, registry.presence)[0]
        return replace(status, state=State.CANCELLED) if status.state == State.PENDING and not status.launch else status

    def parent(self, run_id: str) -> ParentRun:
        if run_id in self.known:
            return self.known[run_id]
        status, launch, _ = read_run(self.results_dir, run_id, registry.presence)
        return ParentRun(status, launch.spec(), launch.generation) if launch else ParentRun(status)

    def of(self, pending: PendingFolder) -> "Graph":
        """The graph as one pending child sees it, with its parents from other places."""
        return replace(self, known={**self.known, **pending.record.elsewhere}) if pending.record.elsewhere else self


@dataclass(frozen=True)
class Outlook:
    state: State  # completed: it has started all its runs
    detail: Optional[str] = None
    cause: Optional[str] = None
    is_due: bool = False  # advancing it would do something
    parents: tuple[Node, ...] = ()  # those that may have something for it
    is_last: bool = False  # no other parents can follow


@dataclass(frozen=True)
class Cursor:
    """How far a list of parents is known to have ended, so that an ending need not read all of it."""

    offset: int = 0
    failed: tuple[Node, ...] = ()  # looked at again each time, as they may be retried
    has_objective: bool = False  # some parent has reported it itself
    has_completed: bool = False


@dataclass(frozen=True)
class _Group:
    """What a node has come to."""

    runs: list[tuple[Node, RunStatus]]
    is_live: bool
    failed: list[str]


def outlook(graph: Graph, pending: PendingFolder, *, is_advancing: bool = False) -> Outlook:
    marks, graph = pending.marks(), graph.of(pending)
    if "done" in marks:
        return Outlook(State.COMPLETED)
    if "cancel" in marks:
        return Outlook(State.CANCELLED)
    if "failed" in marks:
        return Outlook(State.FAILED, records.read_text(pending.own("failed")), UPSTREAM)
    if not (graph.is_preview or _is_ready(graph, pending)):
        return Outlook(State.PENDING, "being submitted")
    if pending.record.parent:
        return _of_one(graph, pending, pending.record.parent, marks)
    found = _of_all(graph, pending, records.read(pending.own("cursor"), Cursor) or Cursor(), is_advancing)
    return _of_all(graph, pending, Cursor(), True) if found.is_due and is_advancing else found


def pending_status(graph: Graph, pending_id: str) -> RunStatus:
    pending = open_pending(graph.root, pending_id)
    if not pending:
        return RunStatus(pending_id, graph.results_dir, State.CANCELLED, detail="its record is gone")
    record, found = pending.record, outlook(graph, pending)
    parents = (Parent(record.parent.id),) if record.parent else ()
    return RunStatus(
        pending_id, graph.results_dir, found.state, found.cause, found.detail, record.name, record.executor,
        params=record.params, origin=Origin(record.stage.name, record.family, parents, record.stage.step),
        is_due=found.is_due, started_runs=tuple(node.id for node in pending.started()),
    )  # fmt: skip


def note_name(parent: Node, step: Optional[int]) -> str:
    """The mark of the child that was started for this parent and step."""
    return f"{digest(parent.id)}.{step}.child"


def finished_name(parent: Node) -> str:
    return f"{digest(parent.id)}.finished"


def first_step(run: RunStatus) -> int:
    return (run.origin.step or 0) if run.origin and run.origin.is_fork else 0


def _why_due(pending: PendingFolder) -> str:
    why = records.read_text(pending.own("put-off"))
    return f"put off ({why}); if it does not start, `launcher wait` starts it" if why else ABOUT_TO_START


def _is_ready(graph: Graph, pending: PendingFolder) -> bool:
    """Whether its command is done with the parents. Until then, their records may be those of an earlier launch."""
    sweep, owner = SweepFolder(graph.results_dir, pending.record.command), pending.record.owner
    return sweep.has(READY) or not owner or process.is_alive(owner, sweep.file("")) is False


def _group(graph: Graph, node: Node) -> _Group:
    nodes, is_live, failed = [node], False, []
    if is_pending(node.id):
        pending = open_pending(graph.root, node.id)
        found = outlook(graph, pending) if pending else Outlook(State.CANCELLED)
        nodes = pending.started() if pending else []
        # What would have scored a parent that failed is no second failure.
        is_counted = node.key == SCORER and (found.state, found.cause) == (State.CANCELLED, UPSTREAM)
        is_live, failed = found.state == State.PENDING, [node.id] * (found.state in states.RESUMABLE and not is_counted)
    runs = [(each, graph.status(each.id)) for each in nodes]
    is_live = is_live or any(run.state in states.MAYBE_LIVE for _, run in runs)
    return _Group(runs, is_live, [run.id for _, run in runs if run.state in states.RESUMABLE] + failed)


def _of_one(graph: Graph, pending: PendingFolder, node: Node, marks: list[str]) -> Outlook:
    stage, group = pending.record.stage, _group(graph, node)
    runs = [(each, run) for each, run in group.runs if finished_name(each) not in marks]
    parents = tuple(each for each, run in runs if stage.each == Each.CHECKPOINT or run.state == State.COMPLETED)
    has_all = stage.step is not None and bool(group.runs) and not runs
    is_last = has_all or stage.step is not None or not (group.is_live or group.failed)
    if has_all or not (group.is_live or group.failed) or any(_has_news(graph, stage, *each, marks) for each in runs):
        return Outlook(State.PENDING, _why_due(pending), is_due=True, parents=parents, is_last=is_last)
    if group.is_live:
        return Outlook(State.PENDING, f"waiting for {pending.record.awaited}", parents=parents, is_last=is_last)
    return Outlook(State.CANCELLED, f"{some(group.failed)} did not complete", UPSTREAM, False, parents, is_last)


def _has_news(graph: Graph, stage: Stage, node: Node, run: RunStatus, marks: list[str]) -> bool:
    if run.state == State.COMPLETED or stage.each != Each.CHECKPOINT or not run.uid:
        return run.state == State.COMPLETED
    steps = stage.chosen_steps(HeldFolder(graph.results_dir, run.uid).steps(), first_step(run))
    return any(note_name(node, step) not in marks for step in steps)


def _of_all(graph: Graph, pending: PendingFolder, cursor: Cursor, is_advancing: bool) -> Outlook:
    """Read on from the cursor, as far as the first parent that is live. From the start, it names the completed."""
    stage, completed, is_live, are_scorers = pending.record.stage, [], False, False
    again = [(node, _group(graph, node)) for node in cursor.failed]
    unsettled = [(node, group) for node, group in again if group.is_live or group.failed]
    cursor = replace(cursor, has_completed=True) if len(unsettled) < len(again) else cursor  # it was retried
    metric = stage.objective.metric if stage.objective else None
    offset, has_objective = cursor.offset, cursor.has_objective
    with open(f"{pending.path}/parents.jsonl", "rb") as lines:
        lines.seek(offset)
        for line in lines:
            if not line.strip() and (has_objective or not stage.best):
                break
            are_scorers = are_scorers or not line.strip()
            if line.strip():
                group = _group(graph, node := Node(*json.loads(line)))
                if is_live := group.is_live:
                    break
                if group.failed:
                    unsettled.append((node, group))
                done = [(each, run) for each, run in group.runs if run.state == State.COMPLETED and not are_scorers]
                completed += [each for each, _ in done]
                has_objective = has_objective or any(metric in run.metrics for _, run in done)
            offset += len(line)
    has_completed = cursor.has_completed or bool(completed)
    if is_advancing and offset != cursor.offset:
        moved = Cursor(offset, tuple(node for node, _ in unsettled), has_objective, has_completed)
        with contextlib.suppress(OSError):  # it only saves time
            records.write(pending.own("cursor"), moved)
    failed = [run_id for _, group in unsettled if not group.is_live for run_id in group.failed]
    is_live = is_live or any(group.is_live for _, group in unsettled)
    if len(failed) > stage.allow_failed or (failed and not (is_live or has_completed)):
        key = f"stages.{stage.name}.allow_failed=" if pending.record.family else "--allow-failed "
        has_others = is_live or has_completed
        fix = "retry it" + (f", or go on without by {key}{len(failed)}" if has_others else "")
        return Outlook(State.CANCELLED, f"{some(failed)} did not complete; {fix}", UPSTREAM)
    if is_live:
        return Outlook(State.PENDING, f"waiting for {pending.record.awaited}")
    return Outlook(State.PENDING, _why_due(pending), is_due=True, parents=tuple(dict.fromkeys(completed)), is_last=True)


def runs_awaited(graph: Graph, pending: PendingFolder) -> list[RunStatus]:
    """All that a child of a whole stage waits for, with the pending children that have not given way to runs."""
    nodes = [Node(run_id) for run_id in pending.parent_ids()]
    runs = [run for node in nodes for _, run in _group(graph, node).runs]
    waiting = [pending_status(graph, node.id) for node in nodes if is_pending(node.id)]
    return list({run.id: run for run in (*runs, *waiting) if not has_given_way(run)}.values())


def clear_marks(pending: PendingFolder) -> None:
    """Let a pending child that was cancelled, or that could not start, wait again."""
    for mark in {"cancel", "failed"}.intersection(pending.marks()):
        os.unlink(pending.own(mark))
