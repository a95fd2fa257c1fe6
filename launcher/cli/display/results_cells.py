"""The cells of `launcher results`: exact for CSV, and rounded for people."""

from collections.abc import Sequence
from typing import Any

from launcher.analysis import columns
from launcher.analysis.html.document import Number
from launcher.analysis.results import export, groups, table
from launcher.cli.display import text

_OWN_COLUMNS = ("run", "runs", "name", "state", "note")
Cells = list[list[Any]]  # the headings, then the rows


def for_page(cells: Cells) -> Cells:
    """The cells for an HTML table, without empty columns."""
    shown = [[each if isinstance(each, Number) else _param(each) for each in row] for row in cells]
    return list(map(list, columns.without_empty(shown)))


def run_cells(results: table.Table, exact: bool) -> Cells:
    params, metrics = _headings(results.params, results.metrics)
    cells: Cells = [["run", "state", *params, *metrics, "note"]]
    for row in results.rows:
        values = [row.metrics.get(name) for name in results.metrics]
        state = row.run.state if exact else text.state_of(row.run)
        shown = values if exact else map(_rounded, values)
        cells.append([row.run.id, state, *map(row.params.get, results.params), *shown, row.note])
    return cells


def group_cells(results: table.Table, summary: Sequence[groups.Group], exact: bool) -> Cells:
    params, metrics = _headings(list(summary[0].params), list(summary[0].metrics))
    if exact:
        metrics = [f"{name}_{part}" for name in metrics for part in ("mean", "std", "n")]
    experiments = {row.run.id: row.run.name for row in results.rows}
    cells: Cells = [["name", *params, "runs", *metrics, "note"]]
    for group in summary:
        spreads = [(each.mean, each.std, each.n) for each in group.metrics.values()]
        values: list[Any] = [part for each in spreads for part in each]
        if not exact:
            values = [_mean_and_spread(each) for each in group.metrics.values()]
        cells.append([experiments[group.runs[0]], *group.params.values(), len(group.runs), *values, group.note])
    return cells


def _headings(params: Sequence[str], metrics: Sequence[str]) -> tuple[list[str], list[str]]:
    """Unique headings for the params and the metrics. Jobs often report a param such as lr as a metric too."""
    return (
        [f"params.{name}" if name in (*metrics, *_OWN_COLUMNS) else name for name in params],
        [f"metrics.{name}" if name in _OWN_COLUMNS else name for name in metrics],
    )


def _rounded(value: Any) -> Number | str:
    shown = text.value(value) if isinstance(value, float) else export.cell(value)
    return Number(shown, value) if table.is_number(value) else shown


def _param(value: Any) -> Number | str:
    return Number(export.param(value), value) if table.is_number(value) else export.param(value)


def _mean_and_spread(spread: groups.Spread) -> Number | str:
    parts = (text.value(part) for part in (spread.mean, spread.std) if part is not None)
    return "" if spread.mean is None else Number(" ± ".join(parts), spread.mean)
