"""A sweep's results as one HTML page."""

from collections import Counter
from collections.abc import Mapping, Sequence

from launcher.analysis.html import document
from launcher.analysis.html.markdown import one_line
from launcher.analysis.results import branches, export, plots, sources
from launcher.analysis.results.groups import Group
from launcher.analysis.results.relatives import Relatives
from launcher.analysis.results.scores import Score
from launcher.analysis.results.table import Order, Row, Table, is_number, objective_order, sort_rows
from launcher.analysis.usage import figure as usage_figure
from launcher.base.frozen import dataclass
from launcher.base.problems import some
from launcher.runs.states import State
from launcher.worker.metrics import curves

Cells = Sequence[Sequence[document.Cell]]
_MOST_CURVES = 20  # of a run
_PAGE_POINTS, _FEWEST_POINTS = 60_000, 24


@dataclass(frozen=True)
class Grouped:
    groups: Sequence[Group]
    cells: Cells
    about: str


@dataclass(frozen=True)
class Runs:
    shown: Sequence[sources.Found]  # by Row.key
    relatives: Relatives
    scores: Mapping[str, Sequence[Score]]  # by uid


def render(
    runs: Runs,
    table: Table,
    order: Order | None,
    cells: Cells,
    grouped: Grouped | None,
    tally: str,
    remarks: Sequence[str],
) -> tuple[str, list[str]]:
    """The page, and warnings. `cells` are the table's rows under their headings. `remarks` follow the headline."""
    goal = _goal(table, order)
    ranked = sort_rows(table, goal).rows
    winner = _best_group(grouped.groups, goal) if grouped and goal else None
    best = _best_row([row for row in ranked if not winner or row.run.id in winner.runs], goal)
    experiments = list(dict.fromkeys(row.run.name for row in table.rows))
    names = {row.key: _name(row, table) if len(experiments) == 1 else row.run.id for row in ranked}
    first = [*([goal.key] if goal else []), *(objective.metric for objective in table.objectives)]
    scored = [score.column for row in ranked for score in row.scores if is_number(score.value)]
    wanted = [
        name for name in dict.fromkeys([*curves.loss_like(table.metrics, first), *scored]) if name in table.metrics
    ]
    metrics = wanted[:_MOST_CURVES]
    read, warnings = _curves(runs, metrics)

    headline = _of_group(table, goal, winner, best) if goal and winner else _of_run(table, goal, best)
    parts = [document.definitions([*headline, ("Runs", tally)]), *map(document.warning, [*remarks, *warnings])]
    if grouped:
        of_groups = document.table(grouped.cells, _group_kinds(grouped, goal, winner), sortable=True)
        parts += [document.heading("Groups"), of_groups, document.note(grouped.about)]
    kinds = ["best" if row is best else "bad" if row.is_bad else "faint" if row.note else "" for row in table.rows]
    parts += [document.heading("Runs"), document.table(cells, kinds, sortable=True)]
    parts.append(document.note("Click a heading to sort. Green: best. Red: failed, or not finite. Grey: see the note."))
    parts.append(document.heading("Curves"))
    drawn = plots.curves(ranked, read, metrics, names, best)
    parts += drawn or [document.note("No run has reported its objective, or a loss, more than once.")]
    if wanted[_MOST_CURVES:]:
        parts.append(document.note(f"Not drawn: {', '.join(wanted[_MOST_CURVES:])}. Name one with --sort to draw it."))
    against = goal.key if goal else next(iter(metrics), None)
    if against and (figures := plots.swept_keys(table, against, names, best)):
        parts += [document.heading(f"{against} by swept key"), *figures]
    elif table.params and not against:
        parts.append(document.note("To plot the swept keys against a metric, set job.objective or give --sort METRIC."))
    scorers = [scorer for one in runs.shown for scorer in runs.relatives.scorers.get(one.run.uid, ())]
    parts += usage_figure.section([one.run for one in {one.place: one for one in (*runs.shown, *scorers)}.values()])
    title = ", ".join(experiments) if len(experiments) <= 4 else f"{len(experiments)} experiments"
    return document.page(f"Results of {title}", *parts), warnings


def _curves(runs: Runs, metrics: list[str]) -> tuple[list[list[branches.Branch]], list[str]]:
    """Each shown run's curves, and warnings."""
    chains = [branches.forked_from(one, runs.relatives) for one in runs.shown]
    found = list({one.place: one for chain in chains for one in chain}.values())
    points = max(_FEWEST_POINTS, min(curves.MOST_POINTS, _PAGE_POINTS // max(1, sum(map(len, chains)) * len(metrics))))
    read, problems = sources.read_curves(found, metrics, points) if metrics else ([[] for _ in found], [])
    own = {
        one.place: [*branches.score_curves(runs.scores.get(one.run.uid, ()), metrics, points), *reported]
        for one, reported in zip(found, read, strict=True)
    }
    warnings = [
        f"The curves of {n} of {len(found)} runs are missing: {why}"
        for why, n in Counter(map(one_line, problems)).items()
    ]
    if orphans := list(dict.fromkeys(chain[-1].run.id for chain in chains if branches.is_fork(chain[-1].run))):
        warnings.append(f"The curves of {some(orphans)} lack their start: the run that was forked cannot be found.")
    return [branches.joined(chain, own) for chain in chains], warnings


def _goal(table: Table, order: Order | None) -> Order | None:
    """The metric that is sorted by, else the objective. Listing the objective worst first does not change the best."""
    goal = table.objective
    if order and order.kind == "metric" and not (goal and goal.metric == order.key):
        return order
    return objective_order(table)


def _best_row(ranked: Sequence[Row], goal: Order | None) -> Row | None:
    """The first completed run with a value. One that was set aside counts only where no other is shown."""
    rows = [row for row in ranked if not row.run.previous] or ranked
    done = (row for row in rows if row.run.state == State.COMPLETED)
    return next((row for row in done if goal and is_number(row.metrics.get(goal.key))), None)


def _best_group(groups: Sequence[Group], goal: Order) -> Group | None:
    current = [group for group in groups if not group.previous] or groups
    means = {index: mean for index, group in enumerate(current) if (mean := group.mean(goal.key)) is not None}
    return current[(max if goal.descending else min)(means, key=means.__getitem__)] if means else None


def _of_run(table: Table, goal: Order | None, best: Row | None) -> list[tuple[str, str]]:
    if not (goal and best):
        return []
    pairs = [
        (f"{'Highest' if goal.descending else 'Lowest'} {goal.key}", f"{best.metrics[goal.key]:.6g}"),
        ("Run", best.run.id + (" (previous)" if best.run.previous else "")),
        ("With", _settings(best, table, ", ")),
        ("Code", (best.run.code or "") if len(table.codes) > 1 else ""),
        ("Mixture", _mixture(best, table)),
    ]
    return [pair for pair in pairs if pair[1]]


def _of_group(table: Table, goal: Order, group: Group, best: Row | None) -> list[tuple[str, str]]:
    spread = group.metrics[goal.key]
    score = f"{spread.mean:.6g}" + ("" if spread.std is None else f" ± {spread.std:.3g}")
    keys = [key for key, value in group.params.items() if value is not None]
    settings = [
        f"{key}={export.param(group.params[key])}" for key in keys if not (best and best.only_spells_mixture(key))
    ]
    if not settings or any(row.run.name != group.name for row in table.rows):
        settings.insert(0, group.name)
    has_one_mixture = best and all(row.weights == best.weights for row in table.rows if row.run.id in group.runs)
    pairs = [
        (f"{'Highest' if goal.descending else 'Lowest'} mean {goal.key}", score),
        ("Group", ", ".join(settings)),
        ("Over", f"{spread.n} run{'s' if spread.n > 1 else ''}" + (f" ({group.note})" if group.note else "")),
        ("Code", ", ".join(group.code) if len(table.codes) > 1 else ""),
        ("Mixture", _mixture(best, table) if best and has_one_mixture else ""),
    ]
    return [pair for pair in pairs if pair[1]]


def _mixture(best: Row, table: Table) -> str:
    """The run's weights, if others have different ones."""
    differs = any(row.weights != best.weights for row in table.rows if row.weights)
    shares = sorted(best.weights.items(), key=lambda item: -item[1]) if differs else []
    return ", ".join(f"{domain} {weight:.3g}" for domain, weight in shares)


def _name(row: Row, table: Table) -> str:
    """What sets a run apart, if that is short; else its id."""
    name = _settings(row, table, " ")
    return name if 0 < len(name) <= 60 and not row.run.previous else row.run.id


def _settings(row: Row, table: Table, between: str) -> str:
    keys = [key for key in table.params if not row.only_spells_mixture(key)]
    values = ((key, row.params[key]) for key in keys if row.params.get(key) is not None)
    return between.join(f"{key}={export.param(v)}" for key, v in values)


def _group_kinds(grouped: Grouped, goal: Order | None, winner: Group | None) -> list[str]:
    return [
        "best" if group is winner else "faint" if group.previous or (goal and group.mean(goal.key) is None) else ""
        for group in grouped.groups
    ]
