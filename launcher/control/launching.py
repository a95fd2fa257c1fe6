"""Start what a checked plan, or a retry, calls for."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Optional

from launcher.control import places, sharing, stored
from launcher.control.backfill import backfill
from launcher.control.decision import ADOPT, LAUNCHING, Decision
from launcher.control.dispatch import dispatch
from launcher.control.preflight import Checked, preflight, through
from launcher.control.reread import reread
from launcher.control.snapshot import Tree, blob_batches
from launcher.runs import states
from launcher.runs.folder import RECORDS, Budget
from launcher.runs.needs import Need
from launcher.runs.problems import Problem, Refused
from launcher.runs.spec import Tunnel
from launcher.runs.status import RunStatus
from launcher.storage import snapshots
from launcher.transport.calls import call


def launch(checked: Checked, *, rerun: bool = False, halt_after: Optional[int] = None) -> list[Decision]:
    decisions = [checked.decisions[index] for index in range(len(checked.runs))]
    # A sweep that has a completed run is not hopeless, and its failures must not keep the rest from ever starting.
    if not rerun and any(decision.status.state == states.COMPLETED for decision in decisions):
        halt_after = None
    token = os.urandom(8).hex()
    for batch in checked.batches:
        first = checked.runs[batch.indices[0]]
        launched = {decisions[index].status.id: checked.runs[index].name for index in batch.indices}
        places.remember(places.Place(first.results_dir, first.tunnel, launched))
        above_runs = sorted({os.path.dirname(run_id) for run_id in launched} - {""})
        call(first.tunnel, sharing.open_to_group, first.results_dir, above_runs)
        if batch.tree and any(decisions[index].action in LAUNCHING for index in batch.indices):
            _store(batch.tree, first.results_dir, first.tunnel)
        indices = [index for index in batch.indices if decisions[index].action in (*LAUNCHING, ADOPT)]
        if indices:
            specs = [checked.runs[index] for index in indices]
            ledger = f"{first.results_dir}/{RECORDS}/ledgers/{token}"
            # Batches cannot see each other's spending, so each gets its share.
            left = first.budget and (first.budget - checked.projection.spent) * len(batch.indices) / len(decisions)
            budget = None if left is None else Budget(left, ledger)
            done = through(first.tunnel, call(first.tunnel, dispatch, specs, batch.code, rerun, halt_after, budget))
            for index, decision in zip(indices, done):
                decisions[index] = Decision(decision.action, decision.status, decision.notes or decisions[index].notes)
    for batch in checked.batches:
        _reread(checked, [index for index in batch.indices if decisions[index].reread], decisions)
    for index, (spec, decision) in enumerate(zip(checked.runs, decisions)):
        if decision.backfill:  # last, so that no run waits for it
            notes = call(spec.tunnel, backfill, spec, replace(decision.status, tunnel=None))
            decisions[index] = replace(decision, notes=(*decision.notes, *notes))
    return decisions


def _reread(checked: Checked, indices: list[int], decisions: list[Decision]) -> None:
    """Replaces these decisions, which are of one batch, with ones that hold the newly read metrics."""
    if indices:
        specs = [checked.runs[index] for index in indices]
        asked = [replace(decisions[index], status=replace(decisions[index].status, tunnel=None)) for index in indices]
        for index, decision in zip(indices, through(specs[0].tunnel, call(specs[0].tunnel, reread, specs, asked))):
            decisions[index] = decision


def _store(tree: Tree, results_dir: str, tunnel: Optional[Tunnel]) -> None:
    for blobs in blob_batches(tree, call(tunnel, snapshots.missing_blobs, results_dir, tree.manifest)):
        call(tunnel, snapshots.store_blobs, results_dir, blobs)
    call(tunnel, snapshots.materialise, results_dir, tree.manifest)


def check_retry(runs: list[RunStatus], *, with_commands: bool = False) -> Checked:
    """Check stored runs as they were last launched."""
    specs = stored.specs(runs)
    damaged = [run.id for run, spec in zip(runs, specs) if spec is None]
    if damaged:
        raise Refused(*(Problem(run_id, "its record is damaged. Repeat the launch command.") for run_id in damaged))
    needs: dict[Need, list[int]] = defaultdict(list)
    for index, spec in enumerate(filter(None, specs)):
        needs[Need("dir", "job.workdir", spec.program.workdir)].append(index)
        if spec.program.kind == "script" and os.path.isabs(spec.program.target[0]):
            needs[Need("file", "job.script", spec.program.target[0])].append(index)
    budgeted = {(spec.results_dir, spec.name) for spec in specs if spec and spec.budget}
    retried = {run.dir for run in runs}
    others = [run for run in stored.select([]) if run.dir not in retried] if budgeted else []
    spent = sum(run.cost or 0.0 for run in others if (run.results_dir, run.name) in budgeted)
    return preflight(list(filter(None, specs)), needs, with_commands=with_commands, spent=spent)
