"""Mixtures and their losses from two CSV tables."""

import math
from collections.abc import Sequence

import numpy as np

from launcher.analysis.mixture.likelihood import Array
from launcher.analysis.mixture.observations import Observations, choose_metrics
from launcher.analysis.mixture.sheets import Row, Sheet, read_sheet
from launcher.base.problems import Problem, Refused, did_you_mean, some

ROUNDING = 0.03  # how far from 1 a row of rounded weights may sum


def from_tables(mixtures_path: str, losses_path: str, asked: Sequence[str], index: str | None) -> Observations:
    mixtures, losses = read_sheet(mixtures_path, index), read_sheet(losses_path, index)
    mixture_rows, loss_rows = _by_index(mixtures), _by_index(losses)
    keys = sorted(mixture_rows.keys() & loss_rows.keys(), key=lambda key: (len(key), key))
    if not keys:
        theirs, ours = some(list(mixture_rows)), some(list(loss_rows))
        message = f"shares no index with {mixtures.path}: {ours} against {theirs}. Name the column with --index."
        raise Refused(Problem(losses.path, message))
    if not asked and len(losses.columns) != 1:
        raise Refused(Problem("--metric", f"is needed. {losses.path} has: {some(losses.columns, 20)}."))
    metrics = choose_metrics(asked or losses.columns, losses.columns, losses.path)
    domains = tuple(column for column in mixtures.columns if not mixtures.is_text(column))
    weights = _weights(mixtures, [mixture_rows[key] for key in keys], domains)
    values = _numbers(losses, [loss_rows[key] for key in keys], list(metrics))
    usable = np.asarray(np.isfinite(values).all(axis=1))

    warnings = [*_unmatched(mixtures, loss_rows, losses.path), *_unmatched(losses, mixture_rows, mixtures.path)]
    if texts := [column for column in mixtures.columns if column not in domains]:
        warnings.append(f"{mixtures.path}: columns without numbers are not taken as domains: {some(texts, 20)}.")
    if gaps := [
        f"row {loss_rows[key].number}, column {list(metrics)[int(np.argmin(np.isfinite(row)))]}"
        for key, row, is_usable in zip(keys, values, usable, strict=True)
        if not is_usable
    ]:
        warnings.append(f"{losses.path}: left out {len(gaps):,} with a blank or NaN value: {some(gaps, 5)}.")
    return Observations(
        source=f"{mixtures.path} and {losses.path}",
        domains=domains,
        ids=tuple(mixture_rows[key].index for key, is_usable in zip(keys, usable, strict=True) if is_usable),
        weights=weights[usable],
        metrics=metrics,
        values=values[usable],
        mode=None,
        left_out=len(mixture_rows.keys() | loss_rows.keys()) - int(usable.sum()),
        warnings=tuple(warnings),
        mixture={},
    )


def read_candidates(path: str, domains: Sequence[str], index: str | None) -> tuple[list[str], Array]:
    """Indexes and weights of mixtures to predict, in the file's order."""
    sheet = read_sheet(path, index)
    extra = [column for column in sheet.columns if column not in domains]
    problems = [
        Problem(path, f"has no column for the domain {name}.{did_you_mean(name, extra) or ' Add one, if only of 0s.'}")
        for name in domains
        if name not in sheet.columns
    ]
    problems += [
        Problem(f"{path}, column {name}", f"is not one of the fit's domains, {some(domains, 20)}. Rename or remove it.")
        for name in extra
        if not sheet.is_text(name)
    ]
    if problems:
        raise Refused(*problems)
    return [row.index for row in sheet.rows], _weights(sheet, sheet.rows, domains)


def _by_index(sheet: Sheet) -> dict[str, Row]:
    if not sheet.has_index:
        raise Refused(Problem(sheet.path, "has no index column to join on. Call it index, or name it with --index."))
    rows: dict[str, Row] = {}
    problems = []
    for row in sheet.rows:
        if not row.index:
            problems.append(sheet.problem(row, None, "has no index. Give it one, or remove the row."))
        elif (first := rows.setdefault(row.key, row)) is not row:
            message = f"the index {row.index} is a duplicate of row {first.number}'s. Give each run its own."
            problems.append(sheet.problem(row, None, message))
    if problems:
        raise Refused(*problems)
    return rows


def _unmatched(sheet: Sheet, others: dict[str, Row], other_path: str) -> list[str]:
    alone = [f"{row.index} (row {row.number})" for row in sheet.rows if row.key not in others]
    message = f"{sheet.path}: left out {len(alone):,} whose index is not in {other_path}: {some(alone, 5)}."
    return [message] if alone else []


def _numbers(sheet: Sheet, rows: Sequence[Row], columns: Sequence[str]) -> Array:
    numbers = np.zeros((len(rows), len(columns)))
    problems: list[Problem] = []
    for place, row in enumerate(rows):
        for across, column in enumerate(columns):
            try:
                numbers[place, across] = sheet.value(row, column)
            except Refused as refused:
                problems += refused.problems
    if problems:
        raise Refused(*problems)
    return numbers


def _weights(sheet: Sheet, rows: Sequence[Row], domains: Sequence[str]) -> Array:
    weights = _numbers(sheet, rows, domains)
    problems = []
    for row, numbers in zip(rows, weights, strict=True):
        wrong = [name for name, weight in zip(domains, numbers, strict=True) if not 0 <= weight < math.inf]
        for name in wrong:
            cell = row.cells[name]
            cause = f"{cell} is {'negative' if sheet.value(row, name) < 0 else 'no weight'}" if cell else "is blank"
            problems.append(sheet.problem(row, name, f"{cause}. Write 0 to leave the domain out."))
        if not wrong and min(abs(numbers.sum() / whole - 1) for whole in (1, 100)) > ROUNDING:
            fix = "Look for a missing domain or a column that is no domain, or divide the row by its sum."
            problems.append(sheet.problem(row, None, f"the weights sum to {numbers.sum():.4g}, not 1 or 100. {fix}"))
    if problems:
        raise Refused(*problems)
    normalised: Array = weights / weights.sum(axis=1, keepdims=True)
    return normalised
