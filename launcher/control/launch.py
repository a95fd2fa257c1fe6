"""The one way in which runs are launched: plan, check, submit. The command line and the Python API only show it."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import field, replace
from functools import partial
from typing import TYPE_CHECKING

from launcher.base.frozen import dataclass
from launcher.base.problems import Refused
from launcher.base.process import counted_interrupts
from launcher.control import places
from launcher.control.follow import advance_waiting, wait_for
from launcher.control.machines import Machines
from launcher.control.preflight import Batch, Checked, preflight, through
from launcher.control.search.study import Study
from launcher.host.decision import LAUNCHING, Action, Decision
from launcher.host.sharing import open_to_group
from launcher.host.submit import Dispatch, Order, dispatch
from launcher.runs.plan import Plan
from launcher.runs.spec import Tunnel
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.snapshots import copies, kept_code, reservations
from launcher.snapshots.selection import Tree, blob_batches
from launcher.transport.calls import call

if TYPE_CHECKING:
    from launcher.config.hydra.compose import Composition
    from launcher.control.steps.notify import Notice

_EVENTS = ("failed", "done")


@dataclass(frozen=True)
class Request:
    composition: "Composition | None" = None  # a retry has none, and so does without Hydra
    plan: Plan | None = None  # where the overrides alone do not say what to run
    machines: Machines = field(default_factory=Machines)
    rerun: bool = False
    dry_run: bool = False
    detach: bool = False
    study: Study = field(default_factory=Study)  # filled in if a sweeper picks points from results
    rerun_stale: bool = False


@dataclass(frozen=True)
class Launched:
    checked: Checked
    decisions: list[Decision]
    runs: list[RunStatus]  # whoever follows them keeps this list up to date
    interrupts: int = 0  # Ctrl-C does not cut a submission short. The caller deals with it
    is_awaited: bool = False  # a sweeper needs the results
    notice: "Notice | None" = None


def launch(request: Request) -> Iterator[Launched]:
    """Yields each plan once it is submitted: one, unless a sweeper picks further points. Raises Refused."""
    if not request.composition:
        assert request.plan
        yield _launch_plan(request.plan, request, partial(dispatch, None))
        return
    from launcher.control.search.session import Session  # Hydra is slow to import

    session = Session(request.composition, request.machines, request.plan, request.study)
    for plan in session.plans(dry_run=request.dry_run, detach=request.detach):
        try:
            plan, hydra_launcher = session.launcher_for(_with_comparison_notes(plan))
            events = _events_of_next_batch(request.study) if session.needs_results else _EVENTS
            launched = replace(_launch_plan(plan, request, hydra_launcher, events), is_awaited=session.needs_results)
        except Refused as refusal:
            session.tell(refusal)
            continue
        yield launched
        if launched.is_awaited:
            wait_for(launched.runs)
        session.tell(launched.runs)
    # A search is done only after its last batch.
    if request.study.runs and (notice := _leave_notice(launched.checked, request.study.runs.values(), ["done"])):
        notice.begin(has_news=True)


def _launch_plan(plan: Plan, request: Request, send: Dispatch, events: Collection[str] = _EVENTS) -> Launched:
    """Check a plan, which has the executor render it, and `send` it.

    `send` is a Hydra launcher's `submit`, which calls `host.submit.dispatch` with the executor that it stands for.
    """
    checked = preflight(
        plan, request.machines.only, rerun=request.rerun, rerun_stale=request.rerun_stale, with_commands=request.dry_run
    )
    if request.dry_run:
        return _dry_run(checked)
    decisions = checked.decisions  # the steps below keep them up to date
    # A sweep that has a completed run is not hopeless, and its failures must not keep the rest from ever starting.
    has_hope = not request.rerun and any(one.status.state == State.COMPLETED and not one.is_stale for one in decisions)
    with counted_interrupts() as interrupts:
        replaced = _record_children(checked)
        notice = _leave_notice(checked, (one.status for one in decisions), events)
        with _compared(checked):
            for batch in checked.batches:
                _submit(checked, batch, request, None if has_hope else plan.halt_after, send)
        advance_waiting([decision.status for decision in decisions if decision.action not in LAUNCHING])
        if any(decision.reread or decision.backfill for decision in decisions):
            from launcher.control.steps.completed import catch_up

            catch_up(checked)  # no run waits for it, but a stage may need the metrics that it reads
        if checked.children:
            decisions = decisions + through(checked.children.first.tunnel, checked.children.begin(replaced))
        if notice:
            notice.begin(has_news=any(one.action not in (Action.SKIP, Action.ADOPT) for one in decisions))
    return Launched(checked, decisions, [decision.status for decision in decisions], len(interrupts), notice=notice)


def _dry_run(checked: Checked) -> Launched:
    if any(one.status.cause == "outranked" for one in checked.decisions):
        from launcher.control.steps.contests import foresee

        foresee(checked)
    decisions = checked.decisions + checked.foreseen
    return Launched(checked, decisions, [decision.status for decision in decisions])


def _events_of_next_batch(study: Study) -> Collection[str]:
    """What a search's next batch may notify of: a failure, if it would be the first."""
    has_failed = any(run.state in (State.FAILED, State.INTERRUPTED) for run in study.runs.values())
    return () if has_failed else ("failed",)


def _with_comparison_notes(plan: Plan) -> Plan:
    if plan.problems or not any(spec.early_stop for spec in plan.runs):
        return plan
    from launcher.plan.checks.comparison import comparison_notes

    return replace(plan, notes=[*plan.notes, *comparison_notes(plan.runs)])


def _compared(checked: Checked) -> contextlib.AbstractContextManager[None]:
    if not (any(spec.early_stop for spec in checked.runs) or any(one.status.is_compared for one in checked.decisions)):
        return contextlib.nullcontext()
    from launcher.control.steps.contests import entered

    return entered(checked)


def _leave_notice(checked: Checked, runs: Iterable[RunStatus], events: Collection[str]) -> "Notice | None":
    if not any(spec.notify for each in (checked, checked.drafts) if each for spec in each.runs[:1]):
        return None
    from launcher.control.steps.notify import leave_for

    return leave_for(checked, list(dict.fromkeys(run.id for run in runs)), events)


def _record_children(checked: Checked) -> list[str]:
    """Store the pending children and their code. Returns those of earlier commands that they replace."""
    if not (checked.children and checked.drafts):
        return []
    first, names = checked.children.first, {child.pending.name for child in checked.children.planned}
    places.remember(places.Place(first.results_dir, first.tunnel))
    call(first.tunnel, open_to_group, first.results_dir, sorted(names))
    for batch in checked.drafts.batches:
        _store_code(batch, first.results_dir, first.tunnel)
    return checked.children.write(first.budget and first.budget - checked.projection.spent)


def _submit(checked: Checked, batch: Batch, request: Request, halt_after: int | None, send: Dispatch) -> None:
    """Hand one batch to its executor, and replace its decisions with what was done."""
    first, decisions = checked.runs[batch.indices[0]], checked.decisions
    names = {decisions[index].status.id: checked.runs[index].name for index in batch.indices}
    places.remember(places.Place(first.results_dir, first.tunnel, names))
    indices = [index for index in batch.indices if decisions[index].action in (*LAUNCHING, Action.ADOPT)]
    call(first.tunnel, open_to_group, first.results_dir, sorted({os.path.dirname(run_id) for run_id in names} - {""}))
    if not indices:
        return
    if any(decisions[index].action in LAUNCHING for index in indices):
        _store_code(batch, first.results_dir, first.tunnel)
    # Without a ledger in common, batches cannot see each other's spending, so each gets its share.
    ledger = checked.children.ledger if checked.children else None
    share = 1 if ledger else len(batch.indices) / len(decisions)
    budget = first.budget and (first.budget - checked.projection.spent) * share
    specs = [checked.runs[index] for index in indices]
    order = Order(specs, batch.code, batch.rendered, request.rerun, halt_after, budget, ledger, request.rerun_stale)
    for index, done in zip(indices, through(first.tunnel, send(order)), strict=False):
        decisions[index] = Decision(done.action, done.status, done.notes or decisions[index].notes)


def _store_code(batch: Batch, results_dir: str, tunnel: Tunnel | None) -> None:
    """Store the batch's snapshot, and what `launcher diff` will need."""
    if batch.tree:
        _store_snapshot(batch.tree, results_dir, tunnel)
    for code_id, version in {version.id: version for version in batch.versions.values()}.items():
        with contextlib.suppress(OSError):  # no run needs it
            if not call(tunnel, kept_code.is_kept, results_dir, code_id):
                call(tunnel, kept_code.keep, results_dir, code_id, *kept_code.to_keep(version))


def _store_snapshot(tree: Tree, results_dir: str, tunnel: Tunnel | None) -> None:
    call(tunnel, reservations.reserve, results_dir, tree.manifest)
    for blobs in blob_batches(tree, call(tunnel, copies.missing_blobs, results_dir, tree.manifest)):
        call(tunnel, copies.store_blobs, results_dir, blobs)
    call(tunnel, copies.materialise, results_dir, tree.manifest)
