"""What a command does about its pending children: record them, start those that are due, and list them all."""

import json
import os
import shutil
import tempfile
from dataclasses import replace

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.host.decision import Action, Decision
from launcher.host.stages.advance import Started, advance_pending
from launcher.host.stages.outlook import READY, Graph, clear_marks, pending_status
from launcher.runs.pending import ParentRun, PlannedChild, add_waiter, open_each, open_pending, pending_ids, waiters
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.sweep import SweepFolder
from launcher.worker.command.prepare import variables_of


@dataclass(frozen=True)
class Preview:
    decisions: list[Decision]
    specs: dict[str, RunSpec]  # by id, of the runs among them


def preview(results_dir: str, children: list[PlannedChild], known: dict[str, ParentRun]) -> Preview:
    """What would become of the children just now. It advances a copy of their records, and starts nothing."""
    with tempfile.TemporaryDirectory() as root:
        graph, ids = Graph(results_dir, root, known), [child.pending.id for child in children]
        for child in children:
            _write(root, child)
        started = advance_pending(graph, ids)
        return Preview(_listed(graph, ids, started), {run_id: spec for run_id, (spec, _) in started.items()})


def record(results_dir: str, children: list[PlannedChild]) -> list[str]:
    """Write the children's records, before their parents are launched. Returns the pending ones that they replace."""
    os.makedirs(SweepFolder(results_dir, children[0].pending.command).file(""), exist_ok=True)
    owner, replaced = process.identify(os.getpid()), []
    for child in children:
        _write(results_dir, replace(child, pending=replace(child.pending, owner=owner)))
        replaced += [] if child.pending.parent else _end_narrower(results_dir, child)
    return replaced


def begin(results_dir: str, command: str, ids: list[str], replaced: list[str]) -> list[Decision]:
    """Start what is due, now that the parents are claimed. Returns the children, with those that still wait."""
    records.touch(SweepFolder(results_dir, command).file(READY))
    graph = Graph(results_dir, results_dir)
    started = advance_pending(graph, [*ids, *(waiter for one in replaced for waiter in waiters(results_dir, one))])
    return _listed(graph, ids, started)


def open_notice(results_dir: str, command: str, notice_id: str, has_news: bool) -> None:
    """Let a notice be sent, now that the runs are claimed. A command that started and awaits nothing sends none."""
    if not has_news and (notice := open_pending(results_dir, notice_id)):
        records.touch(notice.own("done"))
    records.touch(SweepFolder(results_dir, command).file(READY))
    advance_pending(Graph(results_dir, results_dir), [notice_id])


def advance(results_dir: str, ids: list[str], revive: bool) -> None:
    """Mend a missed step. With `revive`, those that were cancelled or could not start wait again."""
    for pending in open_each(results_dir, ids) if revive else ():
        clear_marks(pending)
    advance_pending(Graph(results_dir, results_dir), ids)


def variables_needed(results_dir: str, ids: list[str]) -> list[str]:
    """The names of the variables that these pending children take from whoever starts them."""
    drafts = (draft for pending in open_each(results_dir, ids) for draft in pending.drafts().values())
    return sorted({name for draft in drafts for name in variables_of(draft.spec)})


def _write(root: str, child: PlannedChild) -> None:
    pending = child.pending
    folder = f"{root}/{pending.id}"
    os.makedirs(f"{folder}/{pending.command}")
    records.write(f"{folder}/drafts.json", child.drafts)
    if not pending.parent:
        parents, scorers = ([json.dumps([one.id, one.key]) for one in part] for part in (child.parents, child.scorers))
        records.write_bytes(f"{folder}/parents.jsonl", "\n".join([*parents, "", *scorers, ""]).encode())
    earlier = open_pending(root, pending.id)
    records.write(f"{folder}/pending.json", pending)
    if earlier:
        shutil.rmtree(earlier.own(""), ignore_errors=True)
    for node in (*child.parents, *child.scorers):
        add_waiter(root, node.id, pending.id)


def _end_narrower(root: str, child: PlannedChild) -> list[str]:
    """End what the same stage still owes to a part of these parents: a wider sweep has one winner, not two."""
    ours, ended = {node.id for node in child.parents}, []
    for other_id in pending_ids(root, child.pending.name):
        other = open_pending(root, other_id) if other_id != child.pending.id else None
        is_open = other and other.record.rule == child.pending.rule and not other.is_done()
        if other and is_open and (listed := other.parent_ids()) and ours.issuperset(listed):
            records.touch(other.own("done"))
            ended.append(other_id)
    return ended


def _listed(graph: Graph, ids: list[str], started: Started) -> list[Decision]:
    found: dict[str, Decision] = {}
    for pending_id in ids:
        status = pending_status(graph, pending_id)
        for run_id in status.started_runs:  # a parent's worker may have been quicker than we were
            found[run_id] = started[run_id][1] if run_id in started else Decision(Action.START, graph.status(run_id))
        if status.state != State.COMPLETED:
            found[pending_id] = Decision(Action.WAIT, status)
    return list(found.values())
