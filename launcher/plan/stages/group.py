"""Plan the children of each stage, so that all are checked before anything starts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.base.codec import altered
from launcher.base.problems import Problem, Refused
from launcher.base.secrets import masked
from launcher.config import schema
from launcher.plan.planner import Planner
from launcher.plan.points import PointLabeller, Points, expand
from launcher.plan.report import Report
from launcher.plan.stages.drafting import Awaited, Config, Drafting, Request, Staged
from launcher.runs.pending import SCORER, Drafts, Node, Pending, PlannedChild
from launcher.runs.spec import Objective, Origin


def plan_stages(planner: Planner, stages: dict[str, schema.Stage], runs: list[Config]) -> Staged:
    """Plan the `stages` group, which lists each stage after the one that it follows."""
    staged, family = Staged(), runs[0].spec.name
    unswept = [setting for setting in runs[0].settings if setting.key not in runs[0].spec.point]
    planned: dict[str | None, list[Awaited]] = {
        None: [Awaited(Node(run.key, run.key), [run], run.spec.label) for run in runs]
    }
    for name, given in stages.items():
        title = f"{family}-{given.after}" if given.after else family
        planned[name] = plan_stage(
            planner, Request(name, given, family, None, unswept), planned[given.after], title, staged
        )
    scoring = [child.pending for child in staged.children if child.pending.parent and _origin(child).is_scorer]
    lenders = {stages[one.pending.stage.name].after for one in staged.children if one.pending.stage.borrows_checkpoint}
    for index, child in enumerate(staged.children):
        stage = child.pending.stage
        if stage.best:  # the runs that score its parents may hold the objective, so it waits for them
            child = replace(child, scorers=tuple(_below(stages[stage.name].after, stages, scoring)))
        staged.children[index] = _keeping(child) if stage.name in lenders else child
    objective = runs[0].spec.reporting.objective
    if objective and runs[0].spec.early_stop and objective.metric not in runs[0].spec.reporting.metrics:
        for name in (name for name in stages if objective.metric.startswith(f"{name}.")):
            cause = f"cannot compare by {objective.metric}, a score of the stage {name}."
            staged.report.refuse("early_stop.steps", f"{cause} Make job.objective a metric of the job's own.")
    if objective and any(given.best for given in stages.values()):
        staged.report.problems += _score_problems(objective, staged.children)
    return staged


def _score_problems(objective: Objective, children: list[PlannedChild]) -> Iterator[Problem]:
    """What is wrong with ranking by this objective, if it is a stage's score."""
    name, _, metric = objective.metric.partition(".")
    child = next((child for child in children if child.pending.stage.name == name), None)
    own = next(iter(child.drafts.by_parent.values())).spec.reporting.objective if child else None
    if child and metric.endswith("]"):
        fix = f"Write {objective.metric.partition('[')[0]} for their mean, or give this setting a stage of its own."
        yield Problem("job.objective.metric", f"`best` cannot rank by one of a stage's settings. {fix}")
    if own and own.metric == metric and own.mode != objective.mode:
        cause = f"is {objective.mode}, but for the job of {name} the best {metric} is the {own.mode}."
        yield Problem("job.objective.mode", f"{cause} Set job.objective.mode={own.mode}.")


def _below(name: str | None, stages: dict[str, schema.Stage], scoring: list[Pending]) -> Iterator[Node]:
    """The pending children that score this stage's runs, and those that score them."""
    own = [pending for pending in scoring if stages[pending.stage.name].after == name]
    yield from (Node(pending.id, SCORER) for pending in own)
    for stage in dict.fromkeys(pending.stage.name for pending in own):
        yield from _below(stage, stages, scoring)


def plan_stage(planner: Planner, request: Request, parents: list[Awaited], title: str, staged: Staged) -> list[Awaited]:
    """Add a stage's pending children to `staged`, and return them."""
    given, report, planned = request.given, Report(), []
    try:
        points = _points(planner, given)
    except Refused as refused:
        points = Points([], (), ())
        report.problems += refused.problems
    report.notes += points.notes
    describe = PointLabeller(points)
    groups = [parents] if given.best or given.each == "sweep" else [[parent] for parent in parents]
    for own in points.settings:
        for group in filter(None, groups):
            drafting = Drafting(planner, request, own, *describe(own), staged, report)
            planned.append(drafting.pending_child(group, title))
    where = f"stages.{request.name}: " if request.family else ""
    for problem in dict.fromkeys(report.problems):
        key = problem.key if problem.key.startswith(request.prefix) else where + problem.key
        staged.report.refuse(masked(key), masked(problem.message))
    staged.report.notes += map(masked, dict.fromkeys(report.notes))
    return planned


def _points(planner: Planner, given: schema.Stage) -> Points:
    job = [f"job={given.job}"] if given.job else []
    axes, of_hydra = planner.composition.loader.read([*job, *given.set], multirun=True)
    for key in (*(text.partition("=")[0] for text in of_hydra), *(axis.key for axis in axes)):
        if key.lstrip("+~").startswith(("hydra", "stages", "run_name", "budget", "halt_after", "notify", "early_stop")):
            raise Refused(Problem(key, "is for a whole launch, and cannot be set for its children. Remove it."))
    zipped: Any = next((axis.values[0] for axis in axes if axis.key == "zip"), [])
    return expand([axis for axis in axes if axis.key != "zip"], zipped if isinstance(zipped, list) else [zipped])


def _origin(child: PlannedChild) -> Origin:
    origin = next(iter(child.drafts.by_parent.values())).spec.origin
    assert origin
    return origin


def _keeping(child: PlannedChild) -> PlannedChild:
    """With its checkpoints kept after it has completed, since a later stage takes one of them."""
    origin = replace(_origin(child), keeps_checkpoint=True)
    drafts = {key: replace(one, spec=altered(one.spec, origin=origin)) for key, one in child.drafts.by_parent.items()}
    return replace(child, drafts=Drafts(drafts))
