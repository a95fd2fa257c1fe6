"""Print the results in each format, and write their page."""

import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.analysis.html import markdown
from launcher.analysis.results import export, groups, sources, table
from launcher.analysis.results.relatives import Relatives
from launcher.analysis.results.scores import Score
from launcher.analysis.results.table import NOTE, RUN, Column
from launcher.base.frozen import dataclass
from launcher.base.problems import some
from launcher.cli.display import results_cells, results_fit, text
from launcher.cli.display.results_cells import Cells, as_text, for_page, for_reading
from launcher.cli.outcome import print_json
from launcher.cli.stores import stored_json
from launcher.runs.states import State
from launcher.runs.status import as_json

PIPE_WIDTH = 120


@dataclass(frozen=True)
class Report:
    results: table.Table  # sorted
    found: Sequence[sources.Found]  # by Row.key
    folded: Sequence[sources.Found]  # the scorers that have no row
    relatives: Relatives
    scores: dict[str, list[Score]]
    order: table.Order | None
    keys: Sequence[Column]  # of the groups
    groups: Sequence[groups.Group]
    columns: Sequence[Column]  # of the groups if there are any, else of the runs
    is_chosen: bool  # by --columns
    is_best: bool

    @property
    def first(self) -> list[str]:
        """The metrics that a reader looks for first."""
        sorted_by = [self.order.key] if self.order and self.order.kind == "metric" else []
        return list(dict.fromkeys([*(goal.metric for goal in self.results.objectives), *sorted_by]))

    def cells(self, shown: Sequence[Column], *, exact: bool = False) -> Cells:
        if self.groups:
            return results_cells.group_cells(self.groups, shown, exact)
        return results_cells.run_cells(self.results, shown, exact)


def print_report(report: Report, form: str, *, with_folded: bool) -> None:
    """Print it in a --format. `with_folded` adds the scorers that have no row to the JSON."""
    if form == "json":
        print_json(_json_objects(report, with_folded))
    elif form == "csv":
        sys.stdout.write(export.as_csv(report.cells(report.columns, exact=True)))
    elif form == "md":
        print(markdown.table(as_text(report.cells(_marked(report)))))
    else:
        _print_table(report)


def _json_objects(report: Report, with_folded: bool) -> list[dict[str, Any]]:
    if report.is_chosen:
        headings, *rows = report.cells(report.columns, exact=True)
        return [dict(zip(headings, row, strict=True)) for row in rows]
    if report.groups:
        return list(map(asdict, report.groups))
    folded = report.folded if with_folded else ()
    rest = table.build([one.run for one in folded], [one.spec for one in folded], report.relatives, report.scores).rows
    pairs = [*((row, report.found[row.key]) for row in report.results.rows), *zip(rest, folded, strict=True)]
    return [_as_json(*pair) for pair in pairs]


def _print_table(report: Report) -> None:
    width = shutil.get_terminal_size((PIPE_WIDTH, 24)).columns
    if report.is_chosen:
        fitted = results_fit.Fitted(list(map(tuple, as_text(report.cells(_marked(report))))))
    else:
        shown = for_reading(report.columns, report.first)
        fitted = results_fit.fit(as_text(report.cells(shown)), shown, report.results, report.first, width)
    print(*text.table(fitted.rows, sys.stdout), "", sep="\n")
    for line in filter(None, _footer(report, fitted)):
        print(textwrap.fill(text.plain(line), width, break_long_words=False, break_on_hyphens=False))


def write_page(report: Report, path: str, warnings: Sequence[str]) -> None:
    from launcher.analysis.results import page as results_page

    results, is_chosen = report.results, report.is_chosen and not report.groups
    shown = _marked(report) if is_chosen else for_reading(results_cells.run_columns(results), report.first[:1])
    cells = results_cells.run_cells(results, shown, exact=False)
    if RUN in shown:
        ids, _ = results_fit.short_ids([row.run for row in results.rows])
        for line, row, name in zip(cells[1:], results.rows, ids, strict=True):
            line[shown.index(RUN)] = row.run.id if row.run.previous else name
    grouped = None
    if report.groups:
        of_groups = for_page(report.cells(_marked(report)), keep_empty=report.is_chosen)
        grouped = results_page.Grouped(report.groups, of_groups, _spread(report))
    tally = ". ".join(filter(None, (text.tally(row.run for row in results.rows), _unlisted(report.folded))))
    runs = results_page.Runs(report.found, report.relatives, report.scores)
    remarks = [*warnings, *filter(None, (_codes(results), _best(report), _previous(results)))]
    page, missing = results_page.render(
        runs, results, report.order, for_page(cells, keep_empty=is_chosen), grouped, tally, remarks
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, encoding="utf-8")
    print(*map(text.plain, missing), f"Wrote {path}.", sep="\n", file=sys.stderr)


def _marked(report: Report) -> list[Column]:
    """The columns, with the note even if --columns lacks it, where a row would mislead a reader without."""
    rows: Sequence[table.Row | groups.Group] = report.groups or report.results.rows
    return [*report.columns, *([NOTE] if NOTE not in report.columns and any(row.note for row in rows) else [])]


def _as_json(row: table.Row, one: sources.Found) -> dict[str, Any]:
    by_step: dict[str, list[dict[str, Any]]] = {}
    for score in row.scores:
        by_step.setdefault(score.column, []).append({"step": score.step, "value": score.value, "run": score.scorer.id})
    metrics = {**{name: value for name, value in row.metrics.items() if row.scores}, **row.run.metrics}
    own = {"metrics": metrics, "scores": by_step, "note": row.note, "previous": row.run.previous}
    return {**(stored_json(one) if one.store else as_json(row.run)), **own}


def _footer(report: Report, fitted: results_fit.Fitted) -> list[str]:
    runs = [row.run for row in report.results.rows]
    lines = [f"{text.count(len(runs), 'run')}: {text.tally(runs)}.{_sorting(report.results, report.order)}"]
    lines += [_best(report), _spread(report), _previous(report.results), _codes(report.results)]
    if fitted.store:
        lines.append(f"URI stands for {fitted.store}")
    if report.folded:
        lines.append(f"{_unlisted(report.folded)}.")
    scorers = [one.run for run in runs for one in report.relatives.scorers.get(run.uid, ())]
    if lacking := [run for run in scorers if run.state != State.COMPLETED]:
        lines.append(f"Some scores are old or missing, as scorers are unfinished: {text.tally(lacking)}.")
    if fitted.left_out:
        lines.append(f"Left out to fit: {some(fitted.left_out, 6)}.")
        lines.append("Choose with --columns NAME,NAME, or get all with --columns '*' or --format csv.")
    return lines


def _sorting(results: table.Table, order: table.Order | None) -> str:
    if order and order.kind == "metric" and order.key not in results.metrics:
        return f" None has reported {order.key}."
    if order:
        return f" Sorted by {order.key}, {'highest' if order.descending else 'lowest'} first."
    return " Their objectives differ, so choose an order with --sort." if results.objectives else ""


def _best(report: Report) -> str:
    goals = [goal.metric for goal in report.results.objectives] or report.first
    return f"Each run's values are those at its best {' or '.join(dict.fromkeys(goals))}." if report.is_best else ""


def _spread(report: Report) -> str:
    over = ", ".join(name for name in report.results.params if Column(name, "param") not in report.keys)
    return f"Mean ± standard deviation of completed runs, over {over or 'each group'}." if report.groups else ""


def _previous(results: table.Table) -> str:
    number = sum(row.run.previous for row in results.rows)
    return f"Noted as previous: {text.count(number, 'run')} that --rerun has set aside." if number else ""


def _codes(results: table.Table) -> str:
    codes = Counter(row.run.code for row in results.rows if row.run.code and not row.run.previous)
    if len(codes) < 2:
        return ""
    counts = some([f"{code} ({text.count(number, 'run')})" for code, number in codes.most_common()], 5)
    return f"The runs' code differs: {counts}. To redo those of old code, repeat their launch with --rerun-stale."


def _unlisted(folded: Sequence[sources.Found]) -> str:
    if not folded:
        return ""
    names, tally = some(list(dict.fromkeys(one.run.name for one in folded))), text.tally(one.run for one in folded)
    return f"Shown as scores, not as rows: {text.count(len(folded), 'run')} of {names} ({tally})"
