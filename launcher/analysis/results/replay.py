"""What a rule of early stopping would have done to finished curves."""

import statistics
from collections.abc import Mapping, Sequence

from launcher.base.frozen import dataclass
from launcher.base.grouping import grouped
from launcher.runs import stop_rule
from launcher.runs.spec import Objective, StopRule
from launcher.runs.stop_rule import Course


@dataclass(frozen=True)
class History:
    """One finished run."""

    id: str
    setting: str  # equal for runs that differ only in their seeds
    steps: Sequence[float]
    values: Sequence[float]  # of the objective, all finite
    length: float  # the steps that it took
    result: float | None  # None unless it completed, with a finite objective
    diverged_at: float | None = None


@dataclass(frozen=True)
class Replay:
    """The winner is the best run of the best setting that completes. Its fields are None if no setting does."""

    steps_share: float
    stopped: dict[str, float]  # by id, the step at which a run would have been stopped
    winner: str | None
    winner_rank: int | None  # among the settings
    objective_lost: float | None
    best: str | None  # the winner without early stopping


def median_length(runs: Sequence[History]) -> int:
    """The median length of the completed runs, or else of all: a crash does not say how long a run is meant to be."""
    return round(statistics.median([run.length for run in runs if run.result is not None] or [r.length for r in runs]))


def replay(rule: StopRule, runs: Sequence[History]) -> Replay:
    """Judge the runs as a live sweep would, if each paused exactly at the comparison steps."""
    settings = _by_setting(runs)
    courses = [stop_rule.of_seeds([_course(rule, run) for run in seeds]) for seeds in settings.values()]
    stopped = {}
    for seeds, verdict in zip(settings.values(), stop_rule.judge(rule, courses), strict=True):
        for run in seeds:
            ends = [run.diverged_at, None if verdict.lost_at is None else rule.at[verdict.lost_at]]
            if early := [end for end in ends if end is not None and end < run.length]:
                stopped[run.id] = min(early)
    return outcome(rule.objective, runs, stopped)


def outcome(objective: Objective, runs: Sequence[History], stopped: Mapping[str, float]) -> Replay:
    """What stopping these runs at these steps saves and loses."""
    total = sum(run.length for run in runs)
    share = sum(stopped.get(run.id, run.length) for run in runs) / total if total else 1.0
    ranking = []  # of each setting: its mean, and its completed runs from the best
    for seeds in _by_setting(runs).values():
        results = sorted((objective.sign * run.result, run.id) for run in seeds if run.result is not None)
        if results and all(run.diverged_at is None for run in seeds):
            ranking.append((statistics.fmean(value for value, _ in results), [run_id for _, run_id in results]))
    ranking.sort(key=lambda setting: setting[0])
    best = ranking[0][1][0] if ranking else None
    for mean, ids in ranking:
        if left := [run_id for run_id in ids if run_id not in stopped]:
            rank = 1 + sum(other < mean for other, _ in ranking)
            return Replay(share, dict(stopped), left[0], rank, mean - ranking[0][0], left[0] if rank == 1 else best)
    return Replay(share, dict(stopped), None, None, None, best)


def _by_setting(runs: Sequence[History]) -> dict[str, list[History]]:
    """The runs by setting, in the order in which a live sweep breaks ties."""
    return grouped(sorted(runs, key=lambda run: run.setting), lambda run: run.setting)


def _course(rule: StopRule, run: History) -> Course:
    """The run's scores. One that completed short keeps its last value, and one that broke off has no more."""
    if not run.steps:
        return Course(is_over=True)
    end = run.length if run.diverged_at is None else run.diverged_at
    reached = [at for at in rule.at if run.result is not None or at <= run.steps[-1] or at < end]
    return Course(tuple(stop_rule.score(rule, run.steps, run.values, at) for at in reached), is_over=True)
