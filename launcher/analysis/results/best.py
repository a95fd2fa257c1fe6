"""--best: each run as it was when its objective was best."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from launcher.analysis.results.sources import Found, with_stored_curves
from launcher.analysis.results.table import Order, Row, Table, is_not_finite, is_number, is_numeric, of_rows
from launcher.base.problems import Problem, Refused
from launcher.control.curves import best_curves
from launcher.host.curves import Curves
from launcher.runs.spec import Objective
from launcher.worker.metrics import moment, stored_curves
from launcher.worker.metrics.moment import Aim, Moment
from launcher.worker.metrics.steps import STEP_NAMES, step_of


def at_best(table: Table, found: Sequence[Found], order: Order | None) -> tuple[Table, list[str]]:
    """The table with each run's values at its best moment, and warnings. `found` is by Row.key."""
    goals = [row.goal or table.objective or (order.objective if order else None) for row in table.rows]
    if not any(goals):
        fix = "Set job.objective and repeat the launch command, or give --sort METRIC (-METRIC if higher is better)."
        raise Refused(Problem("--best", f"these runs have no objective that says what is best. {fix}"))
    aims = {row.key: aim for row, goal in zip(table.rows, goals, strict=True) if goal and (aim := _aim(row, goal))}
    read = dict(zip(aims, _read([found[key] for key in aims], list(aims.values())), strict=True))
    rows = []
    for row, goal in zip(table.rows, goals, strict=True):
        if aim := aims.get(row.key):
            rows.append(_at(row, aim, moment.find(read[row.key].curves, aim)))
        else:
            rows.append(row if goal else replace(row, marks=("no objective: last values",)))
    problems = Counter(answer.problem for answer in read.values() if answer.problem)
    return of_rows(rows), [f"--best may be off for {n} of {len(rows)} runs: {why}" for why, n in problems.items()]


def _aim(row: Row, goal: Objective) -> Aim | None:
    """What to look for in the run's history. None if it has no value, or only a score of its end."""
    aim = Aim(list(row.run.metrics), goal.metric, goal.mode == "max")
    if goal.metric in row.run.metrics:
        return aim
    means = _score_by_step(row, goal.metric)
    return replace(aim, step=(max if aim.highest else min)(means, key=means.__getitem__)) if means else None


def _score_by_step(row: Row, name: str) -> dict[float, float]:
    """The score at each step. Where the name means several, their mean, which is what a stage's `best` goes by."""
    values = defaultdict[float, list[Any]](list)
    for score in row.scores:
        if score.is_named(name) and score.step is not None:
            values[score.step].append(score.value)
    return {step: statistics.mean(some) for step, some in values.items() if all(map(is_number, some))}


def _read(found: Sequence[Found], aims: Sequence[Aim]) -> list[Curves]:
    """What each run's history holds for its aim, from its folder or else from its store."""
    here = {index: aim for index, aim in enumerate(aims) if not found[index].store}
    answers = dict(zip(here, best_curves([found[i].run for i in here], list(here.values())), strict=True))
    return with_stored_curves(found, answers, lambda i, store, prefix: stored_curves.read_best(store, prefix, aims[i]))


def _at(row: Row, aim: Aim, then: Moment | None) -> Row:
    """The row with the values of that moment. One that was reported only later is None."""
    last: Any = row.metrics.get(aim.metric)
    if not then:
        return replace(row, marks=("no history: last values",)) if is_number(last) else row
    scored = _score_by_step(row, aim.metric) if aim.step is not None else {}
    best = scored[then.at] if scored else then.values[aim.metric]
    if is_number(last) and (last > best if aim.highest else last < best):  # such as a summary in a file of its own
        return row
    is_end = then.is_last and last == best
    own = {
        name: then.values.get(name, value if is_end or not is_numeric(value) else None)
        for name, value in row.run.metrics.items()
    }
    if then.along in (*STEP_NAMES, "epoch") and (then.along != "epoch" or own.get("epoch") is None):
        own[then.along] = then.at
    step = step_of(own)
    scores: dict[str, Any] = dict.fromkeys(name for name in row.metrics if name not in own)
    for score in row.scores:
        if is_end or (step is not None and score.step is not None and score.step <= step):
            scores[score.column] = score.value
    metrics = {**row.metrics, **scores, **own, aim.metric: best}
    metrics.pop("completed", None)
    marks = (f"{aim.metric} ended as {last}",) if is_not_finite(last) else ()
    return replace(row, run=replace(row.run, metrics=own), metrics=metrics, marks=marks)
