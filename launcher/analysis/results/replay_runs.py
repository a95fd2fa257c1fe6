"""--replay-stop: the rule as typed, and the histories of each experiment's runs."""

from collections import defaultdict
from collections.abc import Sequence

from launcher.analysis.results import sources
from launcher.analysis.results.replay import History, Replay, median_length, replay
from launcher.analysis.results.sources import Found
from launcher.analysis.results.table import Order, Table, is_not_finite, is_number
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, some
from launcher.config import schema
from launcher.config.check import check
from launcher.config.hydra import overrides
from launcher.host.stages.best import setting_of
from launcher.plan.report import Report
from launcher.plan.sections.early_stop import build_rule
from launcher.runs.pending import digest
from launcher.runs.spec import Objective, Reporting, StopRule
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.worker.metrics.curves import ALL_POINTS, UNSTEPPED, Curve
from launcher.worker.metrics.steps import STEP_NAMES, step_of

FLAG = "--replay-stop"


@dataclass(frozen=True)
class Experiment:
    name: str
    rule: StopRule
    runs: list[History]
    replay: Replay


def replay_experiments(table: Table, found: Sequence[Found], order: Order | None, words: list[str]) -> list[Experiment]:
    """Replay each experiment under the rule that the words give. `order` names a metric in place of the objective."""
    given = _typed_rule(words)
    if order and order.kind != "metric":
        raise Refused(Problem("--sort", f"{order.key} is no metric. With {FLAG}, it names the metric to compare by."))
    by_sort = order and order.objective
    experiments = defaultdict(list)
    for one in (found[row.key] for row in table.rows):
        if not (one.run.origin and one.run.origin.stage):
            experiments[one.run.name].append(one)
    if not experiments:
        raise Refused(Problem(FLAG, "early stopping does not compare the runs of stages. Name their parents."))
    replayed, problems = [], list[Problem]()
    for name, members in experiments.items():
        try:
            replayed.append(_replayed(name, members, given, by_sort or _objective(name, members)))
        except Refused as refused:
            problems += refused.problems
    if problems:
        raise Refused(*problems)
    return replayed


def _typed_rule(words: Sequence[str]) -> schema.EarlyStop:
    keys, problems = {}, list[Problem]()
    for axis in map(overrides.parse, words):
        if axis.swept:
            problems.append(Problem(axis.key, "a replay takes one value. Write a list in brackets, as [100,300]."))
        else:
            keys[axis.key.removeprefix("early_stop.")] = axis.values[0]
    given = check(schema.EarlyStop, keys, "early_stop", problems)
    if problems:
        raise Refused(*problems)
    return given


def _objective(name: str, members: Sequence[Found]) -> Objective:
    goals = {one.spec.reporting.objective for one in members if one.spec} - {None}
    if len(goals) == 1 and (goal := goals.pop()):
        return goal
    cause = "differ in their job.objective" if goals else "have no job.objective to be compared by"
    fix = "Set it and repeat the launch command, or give --sort METRIC (-METRIC if higher is better)."
    raise Refused(Problem(FLAG, f"the runs of {name} {cause}. {fix}"))


def _replayed(name: str, members: Sequence[Found], given: schema.EarlyStop, objective: Objective) -> Experiment:
    if unfinished := [f"{one.run.id} ({one.run.state})" for one in members if not _has_finished(one.run)]:
        fix = "Let them finish, without early_stop.steps, or leave them out with --where state=completed,failed."
        raise Refused(Problem(FLAG, f"needs whole curves, but these runs are unfinished: {some(unfinished)}. {fix}"))
    curves = _curves(name, members, objective.metric)
    reported = sorted({step for curve in curves if curve for step in curve.steps})
    runs = [_history(one, curve, objective.metric, reported) for one, curve in zip(members, curves, strict=True)]
    report, length = Report(), median_length(runs) if given.steps is None else given.steps
    rule = build_rule(report, given, Reporting(objective=objective), length)
    if report.problems or not rule:
        raise Refused(*report.problems)
    return Experiment(name, rule, runs, replay(rule, runs))


def _has_finished(run: RunStatus) -> bool:
    return run.state in (State.COMPLETED, State.FAILED, State.CANCELLED) or run.cause == "diverged"


def _curves(name: str, members: Sequence[Found], metric: str) -> list[Curve | None]:
    read, problems = sources.read_curves(members, [metric], ALL_POINTS)
    if problems:
        raise Refused(Problem(FLAG, f"cannot read the curves of {name}: {problems[0].rstrip('.')}."))
    curves = [found[0] if found else None for found in read]
    if any(curve and curve.along == UNSTEPPED for curve in curves):
        fix = f"Have the job report one beside it, named {' or '.join(STEP_NAMES[:2])}."
        raise Refused(Problem(FLAG, f"the runs of {name} report {metric} without a step. {fix}"))
    pairs = zip(members, curves, strict=True)
    lacking = [one.run.id for one, curve in pairs if not curve and is_number(one.run.metrics.get(metric))]
    if lacking or not any(curves):
        fix = "Name runs that have reported it step by step, or another metric with --sort."
        raise Refused(Problem(FLAG, f"found no curve of {metric} for {some(lacking or [name])}. {fix}"))
    return curves


def _history(one: Found, curve: Curve | None, metric: str, reported: Sequence[float]) -> History:
    """A run as a replay takes it. `reported` has the steps at which any of the experiment's runs has a value."""
    run, steps, values = one.run, curve.steps if curve else [], curve.values if curve else []
    last, value = steps[-1] if steps else 0, run.metrics.get(metric)
    counter = run.metrics.get("epoch") if curve and curve.along == "epoch" else step_of(run.metrics)
    length = max(last, counter if isinstance(counter, int | float) else 0)
    setting = digest(setting_of(one.spec)) if one.spec else run.id
    if is_not_finite(value):  # a curve holds only finite values, so it diverged where the next one was due
        diverged_at = min(length, next((step for step in reported if step > last), length))
        return History(run.id, setting, steps, values, length, None, diverged_at)
    result = (value if is_number(value) else values[-1]) if values and run.state == State.COMPLETED else None
    return History(run.id, setting, steps, values, length, result)
