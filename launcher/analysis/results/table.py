"""Runs as a table: what differs between them, and how each did."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any

from launcher.analysis.results.relatives import Relatives, only_parent
from launcher.analysis.results.scores import Score
from launcher.analysis.results.sources import as_shown
from launcher.base.frozen import dataclass
from launcher.config.values import flattened
from launcher.host.stages.best import objective_value, scorers_by_parent
from launcher.runs.seeds import is_seed
from launcher.runs.spec import Objective, RunSpec
from launcher.runs.states import PAUSED, State
from launcher.runs.status import RunStatus, as_json
from launcher.worker.metrics.numerals import portable
from launcher.worker.metrics.steps import step_of

NOT_FINITE = ("nan", "inf", "infinity")
PARENT, PARENT_STEP = "parent", "parent_step"
PARAMS = "job.params."
FIELDS = ("run", "state", "note", "previous", "name", "code", "stage", "cause", "detail", "exit_code", "attempt_count",
          "started", "ended", "gpu_hours", "cost", "host", "slurm_job_id")  # fmt: skip


@dataclass(frozen=True)
class Column:
    key: str
    kind: str  # metric, param or run


RUN, STATE, NOTE, CODE = (Column(name, "run") for name in ("run", "state", "note", "code"))


@dataclass(frozen=True)
class Row:
    run: RunStatus
    params: dict[str, Any]  # by column name, also those that all runs share
    metrics: dict[str, Any]
    key: int = 0  # its place among the runs that the table was built from
    weights: dict[str, float] = field(default_factory=dict)  # of its mixture
    from_mixture: tuple[str, ...] = ()  # the params, or their parents, that only spell out its mixture
    scores: Sequence[Score] = ()  # at every step; `metrics` has the last of each column
    descent: str = ""  # equal for runs whose ancestors differ only in their seeds
    goal: Objective | None = None  # under its column's name
    marks: tuple[str, ...] = ()  # more for the note

    def value(self, column: Column) -> Any:
        if column.kind != "run":
            return (self.metrics if column.kind == "metric" else self.params).get(column.key)
        if column == NOTE:
            return self.note
        name = "id" if column == RUN else column.key
        return getattr(self.run, name) if hasattr(self.run, name) else as_json(self.run)[name]

    @property
    def is_bad(self) -> bool:
        return self.run.state == State.FAILED or any(map(is_not_finite, self.metrics.values()))

    def only_spells_mixture(self, param: str) -> bool:
        return any(f"{param}.".startswith(f"{key}.") for key in self.from_mixture)

    @property
    def note(self) -> str:
        """Why this run's numbers should not be taken at face value."""
        broken = [f"{name} is {value}" for name, value in self.metrics.items() if is_not_finite(value)]
        short = "stopped early" if self.run.state == State.STOPPED else "unfinished"
        marks = {"previous": self.run.previous, short: self.run.state != State.COMPLETED}
        return "; ".join([*(mark for mark, applies in marks.items() if applies), *broken, *self.marks])


@dataclass(frozen=True)
class Table:
    params: tuple[str, ...]  # those that differ
    metrics: tuple[str, ...]
    rows: tuple[Row, ...]
    objectives: tuple[Objective, ...]  # the distinct ones

    @property
    def objective(self) -> Objective | None:
        return self.objectives[0] if len(self.objectives) == 1 else None

    @property
    def codes(self) -> set[str]:
        """The runs' versions of the code, as far as they are known."""
        return {row.run.code for row in self.rows if row.run.code}


@dataclass(frozen=True)
class Order:
    key: str
    kind: str  # metric, param or run
    descending: bool

    @property
    def objective(self) -> Objective | None:
        """The objective that sorting by a metric stands for."""
        return Objective(self.key, "max" if self.descending else "min") if self.kind == "metric" else None


def build(
    runs: Sequence[RunStatus],
    specs: Sequence[RunSpec | None],
    relatives: Relatives,
    scores: Mapping[str, Sequence[Score]],
) -> Table:
    """The table of these runs. `scores` are by uid."""
    own = [dict(flattened(run.params)) for run in runs]
    known = {name for each in own for name in each}
    # Where only some runs were launched by a sweep over a key, the identity still has the others' values.
    others = [
        {**_parentage(run), **(_beside_params(spec) if spec else {})} for run, spec in zip(runs, specs, strict=True)
    ]
    settings = [
        {**{f"{key} (swept)" if key in known else key: value for key, value in other.items()}, **params}
        for other, params in zip(others, own, strict=True)
    ]
    rows = tuple(map(_row, range(len(runs)), map(as_shown, runs), specs, settings))
    if relatives.by_uid:
        rows = tuple(_with_relatives(row, relatives, scores.get(row.run.uid, ())) for row in rows)
    goals = [spec.reporting.objective if spec else None for spec in specs]
    renamed = {goal: _as_column(goal, rows) for goal in dict.fromkeys(goals) if goal}
    rows = tuple(replace(row, goal=renamed[goal]) if goal else row for row, goal in zip(rows, goals, strict=True))
    return of_rows([_with_objective(row, list(renamed.values())) for row in rows])


def of_rows(rows: Sequence[Row]) -> Table:
    objectives = tuple(dict.fromkeys(row.goal for row in rows if row.goal))
    # Beside the runs that it sums up, a report would make each of their params differ.
    compared = [row for row in rows if not _is_report(row.run)] or rows
    recorded = [row.params for row in compared if row.params]
    names = dict.fromkeys(name for params in recorded for name in params)
    differing = tuple(name for name in names if len({canonical(params.get(name)) for params in recorded}) > 1)
    reported = dict.fromkeys(name for row in rows for name in row.metrics)
    first = [objective.metric for objective in objectives if objective.metric in reported]
    return Table(differing, tuple(dict.fromkeys([*first, *reported])), tuple(rows), objectives)


def objective_order(table: Table) -> Order | None:
    goal = table.objective
    return Order(goal.metric, "metric", goal.mode == "max") if goal else None


def sort_rows(table: Table, order: Order | None) -> Table:
    """Sort the table. By a metric, completed runs come first: a loss from half a run does not compete with them."""
    rows = sorted(table.rows, key=lambda row: ([rank(row.params.get(name)) for name in table.params], row.run.previous))
    if order:
        rows = ordered(rows, [row.value(Column(order.key, order.kind)) for row in rows], order.descending)
    if order and order.kind == "metric":
        rows.sort(key=lambda row: (not is_usable(row.metrics.get(order.key)), *_shortfall(row.run)))
    return replace(table, rows=tuple(rows))


def _shortfall(run: RunStatus) -> tuple[int, float]:
    """A key to sort by: completed runs first, stopped and paused ones last, and of those the later losers first."""
    if run.state != State.STOPPED and run.cause != PAUSED:
        return int(run.state != State.COMPLETED), 0
    lost_at = re.search(r"at step ([\d,]+)", run.detail or "")  # a store does not keep it
    return 2, -(int(lost_at[1].replace(",", "")) if lost_at else step_of(run.metrics) or 0)


def ordered(items: Sequence[Any], values: Sequence[Any], descending: bool) -> list[Any]:
    """Sort items by their values. Those without a usable value come last in either direction."""
    pairs = sorted(zip(items, values, strict=True), key=lambda pair: rank(pair[1]), reverse=descending)
    return [item for item, _ in sorted(pairs, key=lambda pair: not is_usable(pair[1]))]


def rank(value: Any) -> tuple[int, float, str]:
    return (0, value, "") if is_number(value) else (1, 0, canonical(value))


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def is_not_finite(value: Any) -> bool:
    return isinstance(value, str | float) and str(value).lower().lstrip("+-") in NOT_FINITE


def is_numeric(value: Any) -> bool:
    """Whether it is a number, finite or not."""
    return is_number(value) or is_not_finite(value)


def is_usable(value: Any) -> bool:
    return value is not None and not is_not_finite(value)


def canonical(value: Any) -> str:
    """A value as text to compare by. Unlike ==, this tells 1 from true and finds NaN equal to itself."""
    return json.dumps(value, sort_keys=True)


def _row(key: int, run: RunStatus, spec: RunSpec | None, params: dict[str, Any]) -> Row:
    metrics = {name: portable(value) for name, value in run.metrics.items() if name != "completed"}
    if not (spec and spec.mixture):
        return Row(run, params, metrics, key)
    columns = (
        "job.args" if name.startswith("args.") else f"job.{name}".removeprefix(PARAMS) for name in spec.mixture_keys
    )
    return Row(run, params, metrics, key, spec.mixture.get("weights") or {}, tuple(columns))


def _parentage(run: RunStatus) -> dict[str, Any]:
    parent = only_parent(run)
    return {PARENT: parent.id, PARENT_STEP: run.origin.step} if parent and run.origin else {}


def _is_report(run: RunStatus) -> bool:
    return bool(run.origin and run.origin.is_bound and not only_parent(run))


def _with_relatives(row: Row, relatives: Relatives, scores: Sequence[Score]) -> Row:
    last = {score.column: score.value for score in scores}
    descent = [
        [one.run.name, {key: value for key, value in flattened(one.spec.identity) if _is_setting(key)}]
        for one in relatives.ancestors(row.run)
        if one.spec
    ]
    metrics = {**row.metrics, **{column: value for column, value in last.items() if column not in row.metrics}}
    return replace(row, metrics=metrics, scores=scores, descent=canonical(descent) if descent else "")


def _is_setting(key: str) -> bool:
    return not is_seed(key) and key != "after.parents"


def score_columns(rows: Sequence[Row], name: str) -> list[str]:
    return sorted({score.column for row in rows for score in row.scores if score.is_named(name)})


def _as_column(goal: Objective, rows: Sequence[Row]) -> Objective:
    """The objective under its column's name, where it means one score."""
    columns = score_columns(rows, goal.metric)
    is_score = len(columns) == 1 and not any(goal.metric in row.metrics for row in rows)
    return replace(goal, metric=columns[0]) if is_score else goal


def _with_objective(row: Row, objectives: Sequence[Objective]) -> Row:
    """Give an objective that could mean several scores a column of its own, with the value that `best` goes by."""
    name = row.run.objective
    if not row.scores or name in row.metrics or not any(goal.metric == name for goal in objectives):
        return row
    value = objective_value(
        row.run, scorers_by_parent({score.scorer.id: score.scorer for score in row.scores}.values())
    )
    return replace(row, metrics={**row.metrics, name: value}) if name and value is not None else row


def _beside_params(spec: RunSpec) -> dict[str, Any]:
    """Swept groups and keys, and the parts of the command, since those too make runs differ."""
    swept = {key: value for key, value in spec.point.items() if not f"{key}.".startswith(PARAMS)}
    swept.pop("run_name", None)
    parts = ["script", "module", "command", "args", "env"]
    if any(key.startswith("job.args.") for key in swept):
        parts.remove("args")
    return {**dict(flattened({"job": {part: spec.identity.get(part) for part in parts}})), **swept}
