"""Mean and spread over repeats of one setting."""

import contextlib
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from launcher.analysis.results.table import (
    PARENT,
    Column,
    Order,
    Row,
    Table,
    canonical,
    is_not_finite,
    is_number,
    is_numeric,
    ordered,
)
from launcher.base.frozen import dataclass
from launcher.base.problems import some
from launcher.runs.seeds import is_seed
from launcher.runs.states import State


@dataclass(frozen=True)
class Spread:
    mean: float | None
    std: float | None  # of the sample; None below two values
    n: int


@dataclass(frozen=True)
class Group:
    params: dict[str, Any]
    runs: tuple[str, ...]
    metrics: dict[str, Spread]
    note: str
    name: str  # of its experiment
    code: tuple[str, ...]  # each version that its runs have
    previous: bool

    def mean(self, metric: str) -> float | None:
        return self.metrics[metric].mean if metric in self.metrics else None

    def value(self, column: Column) -> Any:
        """A param or a field. For a metric, see `metrics`."""
        if column.kind == "param":
            return self.params[column.key]
        own = {"runs": len(self.runs), "code": ",".join(self.code), "name": self.name, "previous": self.previous}
        return {**own, "note": self.note}.get(column.key, self.params.get(_label(column)))


def group_keys(table: Table, named: Sequence[Column]) -> tuple[Column, ...]:
    """The columns that tell groups apart. A seed is averaged over, since nobody compares seeds; others are kept."""
    seeds = [column for column in named if is_seed(column.key)]
    kept = [column for column in named if column not in seeds]
    params = [Column(name, "param") for name in table.params]
    return tuple(dict.fromkeys(kept or [column for column in params if column not in seeds]))


def summarise(table: Table, keys: Sequence[Column], order: Order | None, *, over_seeds: bool = False) -> list[Group]:
    """A group for each value of the keys. With `over_seeds`, parents that differ only in their seeds count as one.

    Runs that were set aside form groups of their own, one for each version of the code.
    """
    members: dict[str, list[Row]] = {}
    for row in table.rows:
        values = [row.descent if over_seeds and row.descent and key.key == PARENT else row.value(key) for key in keys]
        era = [row.run.code] if row.run.previous else None
        members.setdefault(canonical([row.run.name, era, *values]), []).append(row)
    metrics = [name for name in table.metrics if any(is_numeric(row.metrics.get(name)) for row in table.rows)]
    groups = [_group(rows, keys, metrics) for rows in members.values()]
    if order and order.kind == "metric":
        return ordered(groups, [group.mean(order.key) for group in groups], order.descending)
    return groups


def _group(rows: Sequence[Row], keys: Sequence[Column], metrics: Sequence[str]) -> Group:
    done = [row for row in rows if row.run.state == State.COMPLETED]
    notes = Counter(str(row.run.state) for row in rows if row.run.state != State.COMPLETED)
    for name in metrics:
        values = [row.metrics.get(name) for row in done]
        notes.update(f"with {name} {value}" for value in values if is_not_finite(value))
        if any(map(is_number, values)):
            notes.update(f"without {name}" for value in values if not is_numeric(value))
    params = {_label(key): rows[0].value(key) for key in keys}
    if PARENT in params and rows[0].descent:
        params[PARENT] = some(list(dict.fromkeys(str(row.params.get(PARENT)) for row in rows)), 1)
    codes, is_previous = tuple(sorted({row.run.code for row in rows if row.run.code})), rows[0].run.previous
    remarks = (
        "previous" if is_previous else "",
        "mixes code" if len(codes) > 1 else "",
        "left out: " + ", ".join(f"{number} {why}" for why, number in notes.items()) if notes else "",
    )
    return Group(
        params=params,
        runs=tuple(row.run.id for row in rows),
        metrics={name: _spread([row.metrics.get(name) for row in done]) for name in metrics},
        note="; ".join(filter(None, remarks)),
        name=rows[0].run.name,
        code=codes,
        previous=is_previous,
    )


def _label(key: Column) -> str:
    return f"run.{key.key}" if key.kind == "run" else key.key


def _spread(values: Sequence[Any]) -> Spread:
    numbers = [value for value in values if is_number(value)]
    mean = statistics.mean(numbers) if numbers else None
    std = None
    with contextlib.suppress(OverflowError):
        std = statistics.stdev(numbers) if len(numbers) > 1 else None
    return Spread(mean, std, len(numbers))
