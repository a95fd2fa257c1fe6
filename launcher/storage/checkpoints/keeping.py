"""Which of a run's checkpoints `keep` spares."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Optional

from launcher.base.grouping import grouped
from launcher.runs.spec import Objective
from launcher.storage.checkpoints import naming

if TYPE_CHECKING:
    from launcher.storage.checkpoints.stored_checkpoints import Stored


def spared(stored: list[Stored], keep: int, objective: Optional[Objective]) -> list[Stored]:
    """The newest `keep` steps of each series, the last one known to be whole, and the best. All are oldest first."""
    complete = list({one.name + str(one.step): one for one in stored if one.complete}.values())  # a name's newest copy
    by_series = grouped(complete, lambda one: naming.series(one.name))
    chosen = []
    for series in by_series.values():
        saves = list(dict.fromkeys(map(_save_key, series)))[-max(keep, 1) :]
        chosen += [one for one in series if _save_key(one) in saves]
        if len(series) > 1 and series[-1].shape < series[-2].shape:
            chosen.append(series[-2])
    named = {one.best for one in chosen}
    chosen += [one for one in complete if one.name in named]
    if objective is not None:
        scored = [one for one in complete if _is_number(one.metrics.get(objective.metric))]
        # best.pt and last.pt stay anyway, and must not take the place of the best step.
        scored = [one for one in scored if len(by_series[naming.series(one.name)]) > 1 or one.step is not None]
        if scored:  # of equals the first: later ones may only repeat its evaluation
            chosen.append(min(scored, key=lambda one: objective.sign * one.metrics[objective.metric]))
    wanted = set(map(_save_key, chosen))
    return [one for one in complete if _save_key(one) in wanted]


def _save_key(one: Stored) -> object:
    """What the files of one save share, so that they count as one even where they were stored one by one."""
    return one.name if one.step is None else one.step


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not math.isnan(value)
