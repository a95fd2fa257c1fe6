"""Plan the children of the `stages` group, so that all are checked before anything starts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.base.codec import altered
from launcher.base.problems import Problem
from launcher.config import schema
from launcher.config.assemble import Assembled
from launcher.config.hydra.overrides import Setting
from launcher.config.resolve.interpolate import Resolver
from launcher.config.stages import read_stages
from launcher.plan.planner import Planner
from launcher.plan.stages.drafting import Awaited, Request, RunConfig, Staged, first_draft, plan_stage
from launcher.plan.stages.mixture_study import check_study
from launcher.runs.pending import SCORER, Drafts, Node, Pending, PlannedChild
from launcher.runs.plan import Plan
from launcher.runs.spec import Objective, Origin


def with_stages(plan: Plan, planner: Planner, first: Assembled, settings: list[Sequence[Setting]]) -> Plan:
    """The plan with the children of its stages. `first` is its first run's config, and `settings` are each run's."""
    are_runs_sound = not plan.problems  # their children would only repeat their mistakes
    stages = read_stages(first.stages, Resolver(first.tree, planner.context), plan.problems)
    if not (stages and are_runs_sound):
        return plan
    keys = [spec.run_name or f"{spec.name}/{spec.hash}" for spec in plan.runs]
    staged = _plan_stages(planner, stages, list(map(RunConfig, keys, settings, plan.runs)))
    for child in staged.children:
        if stages[child.pending.stage.name].after is None and not staged.report.problems:
            check_study(staged.report, child, plan.runs)
    plan.problems.extend(staged.report.problems)
    notes = list(dict.fromkeys([*plan.notes, *staged.report.notes]))
    return replace(plan, notes=notes, children=staged.children, child_needs=staged.needs, keys=keys)


def _plan_stages(planner: Planner, stages: dict[str, schema.Stage], runs: list[RunConfig]) -> Staged:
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
    own = first_draft(child).reporting.objective if child else None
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


def _origin(child: PlannedChild) -> Origin:
    origin = first_draft(child).origin
    assert origin
    return origin


def _keeping(child: PlannedChild) -> PlannedChild:
    """With its checkpoints kept after it has completed, since a later stage takes one of them."""
    origin = replace(_origin(child), keeps_checkpoint=True)
    drafts = {key: replace(one, spec=altered(one.spec, origin=origin)) for key, one in child.drafts.by_parent.items()}
    return replace(child, drafts=Drafts(drafts))
