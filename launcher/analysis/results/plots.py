"""The plots of a results page: curves, and each swept key against the objective."""

import itertools
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.analysis.html import document
from launcher.analysis.html.plots import Dot, Line, Rule, chart
from launcher.analysis.html.scales import LARGEST, Axis, label, spans_decades
from launcher.analysis.html.style import COLOURS
from launcher.analysis.results import export
from launcher.analysis.results.branches import Branch
from launcher.analysis.results.table import Row, Table, canonical, is_number, is_numeric, rank
from launcher.runs.seeds import is_seed
from launcher.runs.states import State

MOST_KEYS = 40
_DOMAIN = "weight of "


def curves(
    rows: Sequence[Row],
    of_run: Sequence[list[Branch]],
    metrics: Sequence[str],
    names: Mapping[int, str],
    best: Row | None,
) -> list[str]:
    """A chart a metric, with the first rows in colour and the rest grey. `of_run` and `names` are by Row.key."""
    drawn = [row for row in rows if of_run[row.key]]
    coloured = drawn if len(drawn) <= len(COLOURS) else drawn[:5]
    colours = dict(zip((row.key for row in coloured if row is not best), COLOURS, strict=False))
    colours.update({best.key: "best"} if best else {})
    kinds = {}
    for row in drawn:
        colour = colours.get(row.key, "faint bad" if row.is_bad else "faint")
        kinds[row.key] = f"{colour} dashed" if row.note else colour
    charts: dict[tuple[str, str], list[tuple[Branch, Line]]] = {}
    stops: dict[tuple[str, str], list[Line]] = {}
    for row in reversed(drawn):  # the best on top
        for branch in of_run[row.key]:
            line = Line(branch.points, _hint(row, names), kinds[row.key])
            charts.setdefault((branch.metric, branch.along), []).append((branch, line))
            if row.run.state == State.STOPPED:
                hint = f"{names[row.key]} was stopped: {row.run.detail or row.run.cause}"
                stops.setdefault((branch.metric, branch.along), []).append(Line(branch.points[-1:], hint, line.kind))
    figures = [
        chart(
            metric,
            Axis(along),
            _value_axis([line for _, line in lines]),
            lines=[*_branched(lines), *stops.get((metric, along), ())],
        )
        for (metric, along), lines in sorted(charts.items(), key=lambda item: metrics.index(item[0][0]))
        if any(len(line.points) > 1 for _, line in lines)
    ]
    if not figures:
        return []
    entries = [(kinds[row.key], names[row.key]) for row in coloured]
    if len(drawn) > len(coloured):
        entries.append(("faint", f"{len(drawn) - len(coloured):,} more"))
    about = (
        "Point at a line for its run. Dashed: unfinished, previous or not finite. What blew up leaves through the top."
    )
    about += " A dot ends a run that was stopped early." * bool(stops)
    if any(branch.inherited for row in drawn for branch in of_run[row.key]):
        about += " A fork leaves its parent at a ring; the pale band before it is what it inherited."
    return [document.legend(entries), document.grid(figures), document.note(about)]


def _branched(lines: Sequence[tuple[Branch, Line]]) -> list[Line]:
    """Split each fork's line where it leaves its parent's. What it inherited is drawn beneath the rest."""
    forks = [(branch.inherited, line) for branch, line in lines if branch.inherited]
    return [
        *(Line(points, f"before {line.hint}", f"{line.kind} inherited") for points, line in forks if len(points) > 1),
        *(replace(line, points=branch.inherited[-1:] + branch.own) for branch, line in lines if branch.own),
        *(Line(points[-1:], f"start of {line.hint}", f"{line.kind} hollow") for points, line in forks),
    ]


def swept_keys(table: Table, metric: str, names: Mapping[int, str], best: Row | None) -> list[str]:
    rows = table.rows
    if not any(_is_plottable(row.metrics.get(metric)) for row in rows):
        return []
    keys = list(_keys(table))
    figures = [_against(key, values, rows, metric, names, best) for key, values in keys[:MOST_KEYS]]
    about = "Green: the best run. Hollow: unfinished or previous."
    about += f" Dashed red: {metric} is not finite there, or off the scale."
    if any("<polyline" in figure for figure in figures):
        about += " Line: the median of completed runs."
    if len(keys) > MOST_KEYS:
        about += f" {len(keys) - MOST_KEYS} more keys are only in the table."
    return [document.grid(figures, small=len(figures) not in (1, 2, 4)), document.note(about)] if figures else []


def _keys(table: Table) -> Iterator[tuple[str, list[Any]]]:
    """Each swept key with its values. A mixture shows as each domain's weight, in whatever form the job takes it."""
    rows = table.rows
    domains = dict.fromkeys(domain for row in rows for domain in row.weights)
    weights = {domain: [row.weights.get(domain, 0.0) if row.weights else None for row in rows] for domain in domains}
    varied = {_DOMAIN + domain: values for domain, values in weights.items() if len({*values} - {None}) > 1}
    yield from varied.items()
    for key in sorted(table.params, key=is_seed):
        if not (varied and (key == "mixture.draw" or any(row.only_spells_mixture(key) for row in rows))):
            yield key, [row.params.get(key) for row in rows]


def _against(
    key: str, values: list[Any], rows: Sequence[Row], metric: str, names: Mapping[int, str], best: Row | None
) -> str:
    given = [value for value in values if value is not None]
    numeric = all(map(_is_plottable, given)) and len(set(given)) > 1 and not is_seed(key)
    numeric = numeric and (len(given) == len(values) or key.startswith(_DOMAIN) or len(set(given)) > 8)
    if numeric:
        levels, places = sorted(set(given)), values
        log = not key.startswith(_DOMAIN) and (spans_decades(levels) or _is_geometric(levels))
        axis = Axis(log=log, ticks=levels if len(levels) <= 6 and not key.startswith(_DOMAIN) else ())
    else:
        kinds = {canonical(value): value for value in sorted(values, key=rank)}
        positions = {text: index for index, text in enumerate(kinds)}
        places = [positions[canonical(value)] for value in values]
        texts = ["unset" if value is None else export.cell(value) for value in kinds.values()]
        axis = Axis(names=_without_shared_start(texts))
    dots, broken, done, seen = [], Counter[float](), dict[float, list[float]](), Counter[float]()
    finite = [row.metrics[metric] for row in rows if _is_plottable(row.metrics.get(metric))]
    limit = _limit(finite, best.metrics[metric] if best else -math.inf, 1000)
    for row, place in zip(rows, places, strict=True):
        score: Any = row.metrics.get(metric)
        if place is not None and _is_plottable(score) and score <= limit:
            completed = row.run.state == State.COMPLETED and not row.run.previous
            beside = 0 if numeric else (seen[place] * 0.618 + 0.5) % 1 * 0.4 - 0.2  # so that none hides another
            seen[place] += 1
            hint = f"{_hint(row, names)}\n{metric} = {label(score, 6)}"
            dots.append(Dot(place + beside, score, hint, "best" if row is best else "" if completed else "hollow"))
            if completed:
                done.setdefault(place, []).append(score)
        elif place is not None and is_numeric(score):
            broken[place] += 1
    rules = [Rule(place, f"{number} not finite, or off the scale") for place, number in broken.items()]
    medians = [(place, statistics.median(scores)) for place, scores in sorted(done.items())]
    lines = [Line(medians, "median")] if numeric and 1 < len(medians) <= 12 and not key.startswith(_DOMAIN) else []
    scores = Axis(metric, log=spans_decades([dot.y for dot in dots]))
    return chart(key, axis, scores, dots=dots, lines=lines, rules=rules)


def _value_axis(lines: Sequence[Line]) -> Axis:
    """The axis of the curves' values, cut off below a run that blew up. The last line is the best run's."""
    peaks = [max(value for _, value in line.points) for line in lines]
    limit = _limit(peaks, peaks[-1], 20)
    top = max(peak for peak in peaks if peak <= limit) if max(peaks) > limit else None
    return Axis(log=spans_decades([value for line in lines for _, value in line.points if value <= limit]), top=top)


def _limit(values: Sequence[float], kept: float, ratio: float) -> float:
    """The greatest value to plot. One above it would flatten all the others."""
    usual = max(kept, statistics.median_low(values))
    return usual * ratio if usual > 0 else math.inf


def _is_geometric(levels: Sequence[float]) -> bool:
    """Whether each level is about twice the one before, or more, as in 16, 32, 64."""
    return len(levels) > 2 and levels[0] > 0 and all(b >= 1.9 * a for a, b in itertools.pairwise(levels))


def _is_plottable(value: Any) -> bool:
    return is_number(value) and abs(value) < LARGEST


def _without_shared_start(names: list[str]) -> list[str]:
    """Long names, such as paths, without the start that they share."""
    shared = max(map(os.path.commonprefix(names).rfind, "/_- "))  # noqa: RUF071 (they need not be paths)
    return [f"…{name[shared:]}" for name in names] if shared > 8 and len(names) > 1 else names


def _hint(row: Row, names: Mapping[int, str]) -> str:
    return f"{names[row.key]} ({row.note})" if row.note else names[row.key]
