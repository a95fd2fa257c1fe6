"""Plan every point of a sweep, and check the points against each other."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from launcher.base.problems import Problem
from launcher.base.secrets import masked
from launcher.config import schema
from launcher.config.check import check
from launcher.config.hydra.compose import Composition
from launcher.config.resolve.interpolate import Resolver
from launcher.plan.planner import Planner
from launcher.plan.points import PointLabeller, Points, expand, read_points
from launcher.plan.report import Report
from launcher.plan.sections.storage import commit_limit_note
from launcher.plan.sites import Look
from launcher.runs.needs import Need
from launcher.runs.plan import Plan
from launcher.runs.spec import RunSpec


def plan_sweep(composition: Composition, *, look: Look, points: Sequence[Sequence[str]] | None = None) -> Plan:
    """Plan the grid, or else `points`, each a whole list of overrides.

    `look` describes the machine of a cluster section. Raises Refused only where nothing can be planned.
    """
    planner = Planner(composition, look)
    if points is not None:
        return plan_points(planner, read_points(composition, points))
    tree = planner.assembler.assemble(composition.first, []).tree
    resolver = Resolver(tree, composition.context)
    keys = {*tree, *(axis.key for axis in composition.axes)} if composition.multirun else ()
    sampling = {key: resolver.resolve(tree.get(key), (key,)) for key in schema.SAMPLING if key in keys}
    return plan_points(planner, expand(composition.axes, zipped_keys(resolver), sampling))


def zipped_keys(resolver: Resolver) -> list[str | list[str]]:
    """The `zip` of a point's config. What is wrong with it is reported when the point is planned."""
    return check(schema.Config, {"zip": resolver.resolve(resolver.tree.get("zip"), ("zip",))}, "", []).zip


def plan_points(planner: Planner, points: Points) -> Plan:
    runs: list[RunSpec] = []
    needs: dict[Need, list[int]] = defaultdict(list)
    problems: list[Problem] = []
    places: dict[tuple[str, str, str], int] = {}
    run_of_point: list[int] = []
    without_secrets: dict[Problem, tuple[str, str]] = {}
    notes = dict.fromkeys(points.notes)
    describe, settings_of = PointLabeller(points), []
    with _no_garbage_collection():
        for settings in points.settings:
            report = Report()
            spec = planner.plan(settings, *describe(settings), report)
            index = len(runs)
            place = (spec.results_dir, "", spec.run_name) if spec.run_name else (spec.results_dir, spec.name, spec.hash)
            # A broken run's hash means nothing.
            earlier = places.setdefault(place, index) if spec.run_name or not report.problems else index
            if earlier != index:
                if _is_repeat(runs[earlier], spec) and not report.problems:
                    run_of_point.append(earlier)
                    continue
                report.problems.append(_collision(runs[earlier], spec))
            runs.append(spec)
            settings_of.append(settings)
            notes.update(dict.fromkeys(report.notes))
            run_of_point.append(index)
            for need in dict.fromkeys(report.needs):
                needs[need].append(index)
            for problem in dict.fromkeys(report.problems):
                if problem not in without_secrets:
                    without_secrets[problem] = masked(problem.key), masked(problem.message)
                problems.append(Problem(*without_secrets[problem], index))
    problems += _nested_run_names(runs)
    if not problems and any(spec.early_stop for spec in runs):
        from launcher.plan.contests import into_contests

        problems += into_contests(runs)
    if len(executors := sorted({spec.cluster.executor for spec in runs})) > 1:
        message = f"the sweep mixes the executors {' and '.join(executors)}. Launch each with its own command."
        problems.append(Problem("cluster", message))
    if len({spec.budget for spec in runs}) > 1 and not any(problem.key == "budget" for problem in problems):
        problems.append(Problem("budget", "differs between runs, but is for the whole sweep. Give one amount."))
    total = len(points.settings)
    repeats = total - len(runs)
    if repeats:
        notes[f"{repeats} of {total} points repeat another; each is run once."] = None
    if not problems and (note := commit_limit_note(runs)):
        notes[note] = None
    # A path that holds a secret has been refused, and a message about it would show the secret.
    safe_needs = {need: indices for need, indices in needs.items() if not problems or masked(need.value) == need.value}
    plan = Plan(runs, safe_needs, problems, list(map(masked, notes)), total, planner.halt_after, run_of_point)
    assembled = planner.assembler.assemble(settings_of[0], []) if runs else None
    if not (assembled and assembled.stages is not None):
        return plan
    if swept := [key for key in points.swept if key.partition(".")[0] == "stages"]:
        problems.append(Problem(swept[0], "cannot be swept. Let a stage sweep, in its `set`."))
    from launcher.plan.stages.group import with_stages

    with _no_garbage_collection():
        return with_stages(plan, planner, assembled, settings_of)


def _is_repeat(first: RunSpec, second: RunSpec) -> bool:
    same = (first.point, first.label) == (second.point, second.label) or _is_same_draw(first, second)
    given = [(spec.hash, spec.program.args, spec.program.params) for spec in (first, second)]
    return same and given[0] == given[1]


def _differing_keys(first: RunSpec, second: RunSpec) -> list[str]:
    return [key for key in {**first.point, **second.point} if first.point.get(key) != second.point.get(key)]


def _is_same_draw(first: RunSpec, second: RunSpec) -> bool:
    """Whether two points differ only in draws that came out alike, as they may between tight bounds."""
    one, other = first.mixture or {}, second.mixture or {}
    keys = _differing_keys(first, second)
    is_sampled = "draw" in one and "draw" in other and all(key.startswith("mixture.") for key in keys)
    return bool(keys) and is_sampled and one["weights"] == other["weights"]


def _collision(first: RunSpec, second: RunSpec) -> Problem:
    keys = _differing_keys(first, second)
    if second.run_name:
        example = f", such as run_name='{second.run_name}/${{{keys[0]}}}'" if keys and "." in keys[0] else ""
        return Problem("run_name", f"{second.run_name} is the folder of several runs. Give each its own{example}.")
    if not keys:
        fix = "To pass them as text, quote them: \"'1.10'\"."
        return Problem("sweep", f"{first.label} and {second.label} are the same number, so they are one run. {fix}")
    fix = f"If they are different runs, add job.identity.include=[{','.join(keys)}]."
    return Problem(", ".join(keys), f"points that differ only in this have the same identity, so one folder. {fix}")


def _nested_run_names(runs: Sequence[RunSpec]) -> Iterator[Problem]:
    taken = {(spec.results_dir, spec.run_name) for spec in runs if spec.run_name}
    for index, spec in enumerate(runs if taken else ()):
        parent = spec.run_name or f"{spec.name}/"
        while parent := parent.rpartition("/")[0]:
            if (spec.results_dir, parent) in taken:
                message = f"{spec.run_name or spec.name} lies inside {parent}, the folder of another run. Rename one."
                yield Problem("run_name", masked(message), index)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector. Planning makes no cycles, and it would walk the growing plan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()
            gc.unfreeze()  # which puts the plan among the old objects without a walk through it
            gc.enable()
