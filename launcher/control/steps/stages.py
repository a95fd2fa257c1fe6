"""A launch's pending children: check their drafts, record them, and start those that are due."""

import os
from collections.abc import Iterator
from dataclasses import field, replace

from launcher.base.codec import altered
from launcher.base.frozen import dataclass
from launcher.host.decision import Action, Decision
from launcher.host.stages import record
from launcher.host.stages.advance import as_parent
from launcher.runs.folder import Budget, Code
from launcher.runs.pending import Draft, Drafts, Each, Node, PlannedChild, digest
from launcher.runs.plan import Plan
from launcher.runs.spec import RunSpec
from launcher.runs.sweep import SweepFolder
from launcher.transport.calls import call


@dataclass(frozen=True)
class Children:
    planned: list[PlannedChild]
    command: str = field(default_factory=lambda: os.urandom(8).hex())

    @property
    def first(self) -> RunSpec:
        return next(drafts_of(self.planned))[1].spec

    @property
    def ledger(self) -> str:
        return SweepFolder(self.first.results_dir, self.command).file("spent")

    def write(self, budget: float | None) -> list[str]:
        """Record them. Returns the pending children of earlier commands that they replace."""
        shared = None if budget is None else Budget(budget, self.ledger)
        planned = [replace(child, pending=replace(child.pending, budget=shared)) for child in self.planned]
        return call(self.first.tunnel, record.record, self.first.results_dir, planned)

    def begin(self, replaced: list[str]) -> list[Decision]:
        """Start those that are due, now that their parents are claimed."""
        first, ids = self.first, [child.pending.id for child in self.planned]
        return call(first.tunnel, record.begin, first.results_dir, self.command, ids, replaced)


def drafts_of(children: list[PlannedChild]) -> Iterator[tuple[PlannedChild, Draft]]:
    return ((child, draft) for child in children for draft in child.drafts.by_parent.values())


def draft_plan(plan: Plan) -> Plan:
    """The drafts as runs that can be checked. Each gets a hash that nothing stored has."""
    specs = [
        altered(draft.spec, hash=digest(child.pending.id, draft.key), earlier_hash=None)
        for child, draft in drafts_of(plan.children)
    ]
    return Plan(specs, plan.child_needs, plan.problems)


def settled(plan: Plan, decisions: list[Decision], codes: list[Code], *, rerun: bool, rerun_stale: bool) -> Children:
    """The plan's children, with their parents' ids and the code of each draft."""
    ids = dict(zip(plan.keys, (decision.status.id for decision in decisions), strict=True))
    children, code = Children([]), iter(codes)
    for child in plan.children:
        parents = tuple(Node(ids.get(node.id, node.id), node.key) for node in child.parents)
        drafts = Drafts({key: replace(draft, code=next(code)) for key, draft in child.drafts.by_parent.items()})
        parent = child.pending.parent and parents[0]
        pending = replace(child.pending, parent=parent, command=children.command, rerun=rerun, rerun_stale=rerun_stale)
        children.planned.append(replace(child, pending=pending, drafts=drafts, parents=parents))
    return children


def previewed(
    children: Children, runs: list[RunSpec], decisions: list[Decision], commands: list[tuple[str, ...]]
) -> Iterator[tuple[RunSpec, Decision]]:
    """What would become of the children, each with a spec to price it by. `commands` are the drafts'."""
    first = children.first
    known = {
        decision.status.id: as_parent(spec if decision.status.uid or decision.uid else None, decision)
        for spec, decision in zip(runs, decisions, strict=True)
    }
    found = call(first.tunnel, record.preview, first.results_dir, children.planned, known)
    examples = {
        child.pending.id: (child.pending.stage, draft.spec, command)
        for (child, draft), command in reversed(list(zip(drafts_of(children.planned), commands, strict=True)))
    }
    for decision in found.decisions:
        if decision.action != Action.WAIT:
            yield found.specs[decision.status.id], decision
            continue
        stage, spec, command = examples[decision.status.id]
        if stage.each == Each.CHECKPOINT and stage.step is None:  # how many there will be is not known
            spec = altered(spec, tune=None, limits=replace(spec.limits, max_runtime_s=None))
        count = (stage.best or 1) if stage.each == Each.RUN else 1
        yield spec, replace(decision, status=replace(decision.status, command=command), count=count)
