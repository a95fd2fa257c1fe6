"""Draft a stage's children, one for every parent that they may get."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import field, replace
from typing import Any

from launcher.base.codec import altered
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.base.secrets import masked
from launcher.config import schema
from launcher.config.hydra.overrides import Setting, as_override
from launcher.config.resolve.context import After
from launcher.executors import registry
from launcher.plan.planner import Planner
from launcher.plan.points import PointLabeller, Points, expand, safe_label
from launcher.plan.report import Report
from launcher.runs.needs import Need
from launcher.runs.pending import PENDING, Draft, Drafts, Each, Node, Pending, PlannedChild, Stage, digest
from launcher.runs.spec import Objective, Origin, RunSpec

PARENTS_CHECKPOINT = "${run:after.checkpoint}"
_NEVER_INHERITED = ("name", "run_name", "zip", "stages", *schema.SAMPLING)
_OF_THE_JOB = re.compile(r"(job|mixture)\b.*|hardware\.(gpus|nodes|cpus|memory)")


@dataclass(frozen=True)
class RunConfig:
    """A run, or one of the runs that a pending child may start."""

    key: str
    settings: Sequence[Setting]
    spec: RunSpec
    trainer: "RunConfig | None" = None  # the run whose checkpoint it is given, if it saves none itself


@dataclass(frozen=True)
class Awaited:
    node: Node
    configs: list[RunConfig]
    title: str


@dataclass(frozen=True)
class Request:
    """One stage, as the group file or a command gives it."""

    name: str
    given: schema.Stage
    family: str | None = None  # as in Origin
    step: int | None = None
    unswept: Sequence[Setting] = ()  # what the command says of all its runs

    @property
    def prefix(self) -> str:
        return f"stages.{self.name}." if self.family else "--"


@dataclass
class Staged:
    children: list[PlannedChild] = field(default_factory=list)
    needs: dict[Need, list[int]] = field(default_factory=lambda: defaultdict(list))
    report: Report = field(default_factory=Report)
    draft_count: int = 0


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
            drafting = _Drafting(planner, request, own, *describe(own), staged, report)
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


@dataclass(frozen=True)
class _Drafting:
    """One point of a stage's `set`."""

    planner: Planner
    request: Request
    own: Sequence[Setting]
    point: dict[str, object]
    label: str
    staged: Staged
    report: Report

    @property
    def has_own_job(self) -> bool:
        return any(setting.key == "job" for setting in self.own)

    def pending_child(self, group: list[Awaited], title: str) -> Awaited:
        request, given = self.request, self.request.given
        parents = [config for parent in group for config in parent.configs]
        # A stage of the group is known by its name, so that a changed one replaces it. A typed one has no name.
        typed = [replace(given, allow_failed=0), request.step]  # allowing failures goes on with the same child
        rule = digest(request.name, self.point, None if request.family else typed)
        drafted = {
            "" if given.each == "sweep" else parent.key: self._draft(parent, digest(rule, parent.key))
            for parent in (parents[:1] if given.each == "sweep" else parents)
        }
        configs, uses = [config for config, _ in drafted.values()], set().union(*(used for _, used in drafted.values()))
        needs_checkpoint = given.fork or given.each == "checkpoint" or "checkpoint" in uses
        stage = Stage(
            request.name, Each(given.each), given.every, given.best, given.allow_failed, request.step, needs_checkpoint,
            needs_checkpoint and parents[0].trainer is not None, self._objective(parents[0], configs[0].spec),
        )  # fmt: skip
        spec, nodes = configs[0].spec, tuple(parent.node for parent in group)
        label = "_".join(filter(None, [request.name, self.label])) if len(parents) > 1 else spec.label
        pending = Pending(
            f"{spec.name}/{PENDING}/{safe_label(label)}-{digest(rule, sorted(node.id for node in nodes))}", spec.name,
            stage, rule, _awaited(stage, title, group), spec.cluster.executor, None if stage.awaits_all else nodes[0],
            request.family, spec.program.params if len(configs) == 1 else {},
        )  # fmt: skip
        drafts = Drafts({key: Draft(config.key, config.spec) for key, (config, _) in drafted.items()})
        self.staged.children.append(PlannedChild(pending, drafts, nodes))
        return Awaited(Node(pending.id), configs, f"{spec.name}/{label}")

    def _draft(self, parent: RunConfig, key: str) -> tuple[RunConfig, set[str]]:
        """The child of one parent, and the `${after:}` names that it uses."""
        request, given, context, report = self.request, self.request.given, self.planner.context, Report()
        source = parent.trainer if given.fork and parent.trainer else parent
        settings = [*self._inherited(source), Setting("++", "run_name", None)]
        settings += [Setting("++", "name", f"{request.family or parent.spec.name}-{request.name}"), *self.own]
        is_single = given.each != "sweep"
        point = {**(source.spec.point if is_single else {}), **self.point}
        label = "_".join(filter(None, [source.spec.label if is_single else "", self.label])) or request.name
        context.after = after = After(parent.spec.program.params if is_single else None)
        try:
            spec = self.planner.plan(settings, point, label[-100:], report)
        finally:
            context.after = None
        is_bound = bool(given.fork or self.has_own_job or given.like_command or after.used) or given.each != "run"
        is_scorer = is_bound and is_single and not given.fork
        origin = Origin(
            request.name, request.family, (), None, given.fork, is_bound, is_scorer, keeps_checkpoint=given.fork
        )
        folders = [word for word in self.planner.composition.typed if word.startswith(("--config-dir=", "hydra"))]
        typed = (masked(as_override(each)) for each in settings if each.key not in schema.SAMPLING)
        spec = altered(spec, origin=origin, typed=(*folders, *typed))
        if given.fork:
            spec = altered(spec, files=replace(spec.files, init_from=PARENTS_CHECKPOINT))
        report.problems += self._problems(parent, spec)
        if given.fork and not (source.spec.reporting.checkpoints or source.spec.program.resume_args) and request.family:
            report.notes.append(f"{request.prefix}fork: {source.spec.name} has no job.checkpoints, and must save one.")
        self.report.problems += report.problems
        self.report.notes += report.notes
        for need in dict.fromkeys(report.needs):
            self.staged.needs[need].append(self.staged.draft_count)
        self.staged.draft_count += 1
        lends = given.each == "checkpoint" and not (spec.reporting.checkpoints or given.fork)
        return RunConfig(key, settings, spec, parent if lends else None), after.used

    def _objective(self, parent: RunConfig, child: RunSpec) -> Objective | None:
        """What ranks the parents. `fork --best` may say so, since it has no other way."""
        is_typed = not (self.request.family or self.has_own_job) and any("objective" in each.keys for each in self.own)
        return (child if is_typed else parent.spec).reporting.objective

    def _inherited(self, parent: RunConfig) -> Iterator[Setting]:
        """The parent's settings that hold for the child. A group that the stage chooses starts from its file."""
        chosen = {setting.key for setting in self.own if self.planner.composition.loader.is_choice(setting)}
        for setting in self.request.unswept if self.request.given.like_command else parent.settings:
            is_of_job = _OF_THE_JOB.fullmatch(setting.key) and (setting.key, setting.value) != ("hardware.gpus", 0)
            if not (setting.keys[0] in (*_NEVER_INHERITED, *chosen) or (self.has_own_job and is_of_job)):
                yield setting

    def _problems(self, parent: RunConfig, spec: RunSpec) -> Iterator[Problem]:
        request, given, of_parent = self.request, self.request.given, parent.spec
        if given.best and not self._objective(parent, spec):
            fix = "Set job.objective.metric, and its mode if higher is better."
            yield Problem(f"{request.prefix}best", f"{of_parent.name} has no job.objective to rank its runs by. {fix}")
        if given.each == "checkpoint" and request.family and not of_parent.reporting.checkpoints:
            fix = "Say where it saves, such as job.checkpoints.dir=checkpoints."
            yield Problem(f"{request.prefix}each", f"is checkpoint, but {of_parent.name} has no job.checkpoints. {fix}")
        if given.each == "sweep" and not (self.has_own_job or given.like_command):
            fix = "Give it a job, or set like_command." if request.family else "Add job=NAME."
            yield Problem(
                f"{request.prefix}each", f"is sweep, so there is no one parent whose config it could take. {fix}"
            )
        if request.family and (why := why_apart(of_parent, spec)):
            yield Problem("cluster", f"{why} Run it once they have ended, with `launcher after`.")


def first_draft(child: PlannedChild) -> RunSpec:
    """One of the child's drafts, to read what they all have in common."""
    return next(iter(child.drafts.by_parent.values())).spec


def why_apart(parent: RunSpec, child: RunSpec) -> str | None:
    """Why the parent's worker could not start this child."""
    if (parent.tunnel, parent.results_dir) != (child.tunnel, child.results_dir):
        return "a stage that waits for its parents must share their results folder."
    traits = [registry.executor(spec.cluster.executor).traits for spec in (parent, child)]
    if traits[0].is_scheduler and not traits[1].is_scheduler:
        return f"a {traits[0].job_noun} cannot start a run of the {child.cluster.executor} executor."
    return None


def _awaited(stage: Stage, title: str, group: list[Awaited]) -> str:
    if stage.awaits_all:
        return f"all runs of {title} to end" + (f", to take the best {stage.best}" if stage.best else "")
    if stage.each == Each.CHECKPOINT:
        return f"{'the checkpoints' if stage.step is None else f'step {stage.step}'} of {group[0].title}"
    return f"{group[0].title} to complete"
