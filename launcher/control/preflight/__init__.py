"""Every check of every run, before anything starts."""

from collections import defaultdict
from dataclasses import field, replace
from typing import TYPE_CHECKING

from launcher.base.frozen import dataclass
from launcher.base.grouping import indices_by
from launcher.base.problems import Problem, Refused
from launcher.control import places, query
from launcher.control.preflight import remote_needs
from launcher.control.preflight.old_code import old_verdicts
from launcher.control.preflight.projection import Projection, budget_problems, project
from launcher.control.preflight.shared_outputs import shared_outputs
from launcher.hardware.facts import Machine
from launcher.host.check import BatchToCheck, CheckedBatch, Needed, check_batch
from launcher.host.decision import LAUNCHING, Action, Decision
from launcher.host.submit import Rendered
from launcher.runs.folder import Code
from launcher.runs.needs import Need
from launcher.runs.plan import Plan
from launcher.runs.spec import RunSpec, Tunnel
from launcher.snapshots.copies import snapshot_dir
from launcher.snapshots.fingerprint import describe_code
from launcher.snapshots.git_history import with_history
from launcher.snapshots.selection import Tree, survey_tree
from launcher.snapshots.versions import Version, Versions, with_ids
from launcher.transport import calls

if TYPE_CHECKING:
    from launcher.control.steps.stages import Children


@dataclass(frozen=True)
class Batch:
    """Runs that share a results folder, a scheduler and their code, and so are handed over together."""

    indices: list[int]
    code: Code
    tree: Tree | None
    rendered: Rendered
    versions: dict[str, Version]  # by entry


@dataclass(frozen=True)
class Checked:
    runs: list[RunSpec]
    decisions: list[Decision] = field(default_factory=list)  # of each run. A launch replaces them with what was done
    batches: list[Batch] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    projection: Projection = field(default_factory=Projection)
    drafts: "Checked | None" = None  # of the children of its stages
    children: "Children | None" = None
    foreseen: list[Decision] = field(default_factory=list)  # about those, with a budget or in a dry run


def preflight(
    plan: Plan, machine: Machine | None, *, rerun: bool = False, rerun_stale: bool = False, with_commands: bool = False
) -> Checked:
    """Check every run of a plan. Raises Refused with all problems, the plan's own among them.

    `machine` is the one that planning has looked at.
    """
    checked = _check_runs(plan, machine, rerun, with_commands, rerun_stale)
    if plan.children:
        checked = _with_children(checked, plan, machine, rerun, with_commands, rerun_stale)
    checked = _with_projection(checked, plan.spent, with_commands)
    if checked.problems:
        raise Refused(*checked.problems, total_runs=plan.total)
    return checked


def _with_projection(checked: Checked, spent: float, is_asked_for: bool) -> Checked:
    """Add what the runs and their children will take, if that is asked for or a budget depends on it."""
    runs, decisions = list(checked.runs), list(checked.decisions)
    priced = [*runs, *(checked.drafts.runs if checked.drafts else ())]
    budgeted = any(spec.budget for spec in priced)
    if len(decisions) < len(runs) or not (is_asked_for or budgeted):  # a batch with problems may lack decisions
        return checked
    if checked.children and checked.drafts:
        from launcher.control.steps.stages import previewed

        commands = [decision.status.command for decision in checked.drafts.decisions]
        for spec, decision in previewed(checked.children, checked.runs, checked.decisions, commands):
            checked.foreseen.extend(through(spec.tunnel, [decision]))
            runs += [spec] * decision.count
            decisions += [decision] * decision.count
    idle_cost = query.idle_cost(one.status for one in decisions if one.action != Action.RERUN)
    projection = project(runs, decisions, spent + idle_cost)
    launching = any(decision.action in (*LAUNCHING, Action.WAIT) for decision in decisions)
    checked.problems.extend(budget_problems(priced, projection, launching=launching))
    if budgeted and projection.unknown:
        checked.notes.append(
            "with no measurement or time limit the cost is not known beforehand; the budget will stop runs."
        )
    return replace(checked, projection=projection)


def _with_children(
    checked: Checked, plan: Plan, machine: Machine | None, rerun: bool, with_commands: bool, rerun_stale: bool
) -> Checked:
    """Add the checks of the stages' drafts and, if all have passed, the pending children."""
    from launcher.control.steps import stages

    drafts = _check_runs(stages.draft_plan(plan), machine, False, with_commands)
    checked.notes.extend(note for note in drafts.notes if note not in checked.notes)
    of_runs = {(problem.key, problem.message) for problem in checked.problems}
    for problem in drafts.problems:
        origin = None if problem.run is None else drafts.runs[problem.run].origin
        where = f"stages.{origin.stage}: " if origin and origin.family else ""
        if (problem.key, problem.message) not in of_runs:
            checked.problems.append(Problem(where + problem.key, problem.message))
    if checked.problems:
        return replace(checked, drafts=drafts)
    code_of = {index: batch.code for batch in drafts.batches for index in batch.indices}
    codes = [code_of[index] for index in sorted(code_of)]
    children = stages.settled(plan, checked.decisions, codes, rerun=rerun, rerun_stale=rerun_stale)
    return replace(checked, drafts=drafts, children=children)


def _check_runs(
    plan: Plan, machine: Machine | None, rerun: bool, with_commands: bool, rerun_stale: bool = False
) -> Checked:
    runs, needs = plan.runs, plan.needs
    sound = not plan.problems  # the executor would only echo what planning has found
    checked = Checked(runs, problems=list(plan.problems), notes=list(plan.notes))
    together = indices_by(
        runs,
        lambda spec: (spec.results_dir, spec.project, spec.snapshot, spec.cluster.executor, spec.tunnel, spec.budget),
    )
    results_dirs = sorted({spec.results_dir for spec in runs})
    needed = _by_batch(needs, list(together.values()))
    decided: dict[int, Decision] = {}
    for number, indices in enumerate(together.values()):
        specs = [runs[index] for index in indices]
        code, tree = _code(specs, results_dirs, checked.problems)
        versions = Versions(results_dirs).by_entry(specs)
        code = with_ids(code, versions)
        batch = BatchToCheck(specs, needed[number], code, machine, rerun, with_commands, sound, rerun_stale)
        result = _check(batch, tree)
        if verdicts := tuple(old_verdicts(specs, result.decisions, code, versions)):
            code = replace(code, old_verdicts=verdicts)
            result = _check(replace(batch, code=code), tree)
        checked.batches.append(Batch(indices, code, tree, result.rendered, versions))
        decided.update(zip(indices, result.decisions, strict=False))
        shared = shared_outputs(specs, tree.manifest if tree else None)
        notes = (*result.notes, *(tree.notes if tree else ()), *shared)
        checked.notes.extend(note for note in notes if note not in checked.notes)
        for problem in result.problems:
            checked.problems.append(problem if problem.run is None else replace(problem, run=indices[problem.run]))
    return replace(checked, decisions=[decided[index] for index in sorted(decided)])


def through(tunnel: Tunnel | None, decisions: list[Decision]) -> list[Decision]:
    """Note the tunnel in each decision's status. The far side does not know by which way it is reached."""
    return [replace(each, status=replace(each.status, tunnel=tunnel)) for each in decisions] if tunnel else decisions


def _check(batch: BatchToCheck, tree: Tree | None) -> CheckedBatch:
    """Have the machine that holds the results folder check the batch."""
    first = batch.runs[0]
    if not first.tunnel:
        return check_batch(batch)
    if tree is None:
        return CheckedBatch([])  # the snapshot was refused, and without it every path would seem to be missing
    needs, problems = remote_needs.settle(batch.needs, first.project, tree)
    for given in {id(spec.environment): spec.environment for spec in batch.runs}.values():
        calls.forward(first.tunnel, [*given.forwarded.values(), *given.required])
    try:
        result = calls.call(first.tunnel, check_batch, replace(batch, needs=needs))
    except OSError as error:
        return CheckedBatch([*problems, Problem("cluster" if first.tunnel.pod else "cluster.ssh_tunnel", f"{error}.")])
    decisions = through(first.tunnel, result.decisions)
    return replace(result, problems=problems + result.problems, decisions=decisions)


def _by_batch(needs: dict[Need, list[int]], batches: list[list[int]]) -> list[list[Needed]]:
    if len(batches) == 1:
        return [[Needed(*pair) for pair in needs.items()]]
    places = {index: (number, own) for number, indices in enumerate(batches) for own, index in enumerate(indices)}
    split: list[dict[Need, list[int]]] = [defaultdict(list) for _ in batches]
    for need, indices in needs.items():
        for number, own in map(places.__getitem__, indices):
            split[number][need].append(own)
    return [[Needed(*pair) for pair in batch.items()] for batch in split]


def _code(specs: list[RunSpec], results_dirs: list[str], problems: list[Problem]) -> tuple[Code, Tree | None]:
    first = specs[0]
    scripts = {spec.program.target[0] for spec in specs if spec.program.kind == "script"}
    code = describe_code(first.project, scripts)
    if first.snapshot is None:
        return code, None
    named = sorted(scripts.union(*{spec.program.config_files for spec in specs}))
    before = [place.results_dir for place in places.known() if not place.tunnel]
    try:
        tree = survey_tree(
            first.project, first.snapshot, results_dirs, always=named, links=not first.tunnel, used_before=before
        )
    except Refused as refusal:
        problems += refusal.problems
        return code, None
    tree = with_history(tree)
    return replace(code, dirty=tree.dirty, snapshot=snapshot_dir(first.results_dir, tree.manifest)), tree
