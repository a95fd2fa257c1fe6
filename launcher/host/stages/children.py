"""Turn a pending child's drafts into the runs that are due."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Any, Optional

from launcher.base import codec
from launcher.base.frozen import dataclass
from launcher.base.problems import did_you_mean, some
from launcher.host.stages.best import best_of, scorers_by_parent
from launcher.host.stages.checkpoints import Source, checkpoints_of
from launcher.host.stages.outlook import Graph, Outlook, finished_name, first_step, note_name
from launcher.runs import states
from launcher.runs.folder import HASH_DIGITS, RECORDS, find_ids, ids_by_hash
from launcher.runs.pending import Draft, Each, Node, ParentRun, PendingFolder, Stage, digest
from launcher.runs.spec import Objective, Parent, RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.worker.command.values import fill, references

_NO_CHECKPOINT = Source(None)


class Unstartable(Exception):
    """The parents have ended without what the child needs."""


@dataclass(frozen=True)
class Child:
    pending: PendingFolder
    draft: Draft
    spec: RunSpec
    note: str  # the mark that says that it was started
    parents: list[RunStatus]
    source: Source


@dataclass(frozen=True)
class Due:
    children: list[Child] = field(default_factory=list)
    finished: list[str] = field(default_factory=list)  # the marks to set once those have been started
    failures: list[str] = field(default_factory=list)


def due_children(graph: Graph, pending: PendingFolder, found: Outlook) -> Due:
    stage, drafts, marks, graph = pending.record.stage, pending.drafts(), pending.marks(), graph.of(pending)
    parents, due = [(node, graph.parent(node.id)) for node in found.parents], Due()
    if stage.best and parents:
        parents = _best(graph, stage, parents, due)
    if stage.each == Each.SWEEP:
        runs = [parent for _, parent in parents]
        if runs:
            due.children.append(_child(pending, drafts[""], "all.child", runs, None, _NO_CHECKPOINT))
        return due
    for node, parent in parents:
        try:
            steps = list(_steps(graph, stage, parent))
            for step, source in (each for each in steps if note_name(node, each[0]) not in marks):
                child = _child(pending, drafts[node.key], note_name(node, step), [parent], step, source)
                if step is None or source.place or _exists(child.spec):
                    due.children.append(child)
                else:  # it was held for another stage, and has been rotated away since
                    due.finished.append(child.note)
        except Unstartable as error:
            due.failures.append(str(error))
            continue
        if parent.status.state in (State.COMPLETED, State.STOPPED) or (stage.step is not None and steps):
            due.finished.append(finished_name(node))
    return due


def _exists(spec: RunSpec) -> bool:
    return spec.hash[:HASH_DIGITS] in ids_by_hash(spec.results_dir, spec.name)


def _best(graph: Graph, stage: Stage, parents: list[tuple[Node, ParentRun]], due: Due) -> list[tuple[Node, ParentRun]]:
    runs = [judged_by(stage.objective, parent) for _, parent in parents]
    is_scored_by_others = not any(run.status.objective in run.status.metrics for run in runs)
    everything = map(graph.status, find_ids(graph.results_dir)) if is_scored_by_others else ()
    winners = best_of(runs, stage.best or 0, scorers_by_parent(everything))
    if not winners:
        first = runs[0].status
        reported = some(list(first.metrics), 8) or "none"
        hint = did_you_mean(first.objective or "", first.metrics) or f" They have {reported}"
        due.failures.append(f"no parent has a finite {first.objective}, the job.objective.metric.{hint}".rstrip("."))
    by_id = {parent.status.id: (node, parent) for node, parent in parents}
    return [by_id[winner.status.id] for winner in winners]


def judged_by(objective: Optional[Objective], parent: ParentRun) -> ParentRun:
    """The parent with this objective in place of its own."""
    if not (objective and parent.spec):
        return parent
    spec = replace(parent.spec, reporting=replace(parent.spec.reporting, objective=objective))
    return replace(parent, status=replace(parent.status, objective=objective.metric), spec=spec)


def _steps(graph: Graph, stage: Stage, parent: ParentRun) -> Iterator[tuple[Optional[int], Source]]:
    """The step and the checkpoint of each child that this parent has so far."""
    run = parent.status
    if stage.borrows_checkpoint and run.origin:
        trainer, borrowed = graph.parent(run.origin.parents[0].id), run.origin.step or 0
        source = checkpoints_of(graph.results_dir, trainer).get(borrowed, _NO_CHECKPOINT)
        if not source.place:
            raise Unstartable(f"the checkpoint that {run.id} was given is gone")
        yield borrowed, source
        return
    saves = bool(parent.spec and parent.spec.reporting.checkpoints) or stage.needs_checkpoint
    with_store = saves and (run.state not in states.LIVE or stage.step is not None)
    found = checkpoints_of(graph.results_dir, parent, with_store=with_store)
    newest = max((step for step, source in found.items() if source.place), default=None)
    steps: Sequence[Optional[int]] = [newest]
    if stage.each == Each.CHECKPOINT:
        # A fork's folder may hold the checkpoint that it was given.
        own = [step for step in found if not (first_step(run) == step > 0 and stage.step is None)]
        steps = stage.chosen_steps(own, first_step(run))
        if not steps and run.state == State.COMPLETED:
            steps = [newest if stage.step is None else None]  # a run shorter than `every` still gets one
    for step in steps:
        if step is None and stage.needs_checkpoint:
            wanted = "" if stage.step is None else f" of step {stage.step}"
            raise Unstartable(f"{run.id} has no complete checkpoint{wanted}")
        yield step, _NO_CHECKPOINT if step is None else found[step]


def _child(
    pending: PendingFolder, draft: Draft, note: str, parents: list[ParentRun], step: Optional[int], source: Source
) -> Child:
    spec, record, first = draft.spec, pending.record, parents[0].status
    assert spec.origin
    named = tuple(Parent(one.status.id, _hash_of(one), one.status.uid) for one in parents)
    is_single = record.stage.each != Each.SWEEP
    origin = replace(
        spec.origin, parents=named, step=step, dir=first.dir if is_single and not first.elsewhere else None,
        checkpoint=source.place, is_stored=source.is_stored, command=record.command, user=digest(record.id),
    )  # fmt: skip
    if record.stage.borrows_checkpoint and origin.is_fork and first.origin:  # it goes on from the run that was scored
        origin = replace(origin, parents=first.origin.parents, dir=first.origin.dir)
    if origin.is_bound:
        counts = origin.is_fork or record.stage.each == Each.CHECKPOINT
        after = {"parents": sorted(one.hash[:HASH_DIGITS] for one in origin.parents), "step": step if counts else None}
        after.update({"fork": True} if origin.is_fork else {})
        text = spec.hash + json.dumps(after, sort_keys=True)
        label = f"{spec.label}_step-{step}" if counts else spec.label
        spec = replace(
            spec, hash=hashlib.sha256(text.encode()).hexdigest(), identity={**spec.identity, "after": after},
            label=label, earlier_hash=None,
        )  # fmt: skip
    origin = replace(origin, runs_file=f"{spec.results_dir}/{RECORDS}/parents/{digest(spec.name, spec.hash)}.json")
    spec = _filled(replace(spec, origin=origin), first)
    return Child(pending, draft, spec, note, [one.status for one in parents], source)


def _hash_of(parent: ParentRun) -> str:
    """Where its record is damaged, its folder's name still ends with all of the hash that a child's identity holds."""
    return parent.spec.hash if parent.spec else parent.status.id[-HASH_DIGITS:]


def _filled(spec: RunSpec, parent: RunStatus) -> RunSpec:
    """Fill in the parent's id, step and metrics. Paths are left to the worker, so that params hold none."""
    assert spec.origin
    values: dict[str, Any] = {f"after.metrics.{name}": value for name, value in parent.metrics.items()}
    used = references(repr((spec.program, spec.environment.values, spec.mixture)))
    if missing := [name for name in used if name.startswith("after.metrics.") and name not in values]:
        name = missing[0].removeprefix("after.metrics.")
        raise Unstartable(f"{parent.id} has no metric {name}, only {some(list(parent.metrics), 8) or 'none'}")
    values.update({"after.id": parent.id, "after.step": spec.origin.step})
    # Only params and the mixture have types. Everywhere else, a value that stands alone is still text.
    texts = {name: "" if value is None else str(value) for name, value in values.items()}
    filled = codec.decode(RunSpec, fill(json.loads(codec.dumps(spec)), texts))
    params, overrides, mixture = fill([spec.program.params, spec.program.overrides, spec.mixture], values)
    program = replace(filled.program, params=params, overrides=overrides)
    return replace(filled, program=program, mixture=mixture, identity=spec.identity)
