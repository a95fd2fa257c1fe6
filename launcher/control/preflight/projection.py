"""What a sweep will take in hours and money, and whether its budget allows that."""

import functools
import math
from collections.abc import Iterator, Sequence

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem
from launcher.executors import registry
from launcher.host.decision import LAUNCHING, Action, Decision
from launcher.runs import cost, tuned
from launcher.runs.cost import money
from launcher.runs.spec import RunSpec


@dataclass(frozen=True)
class Projection:
    """The hours and cost of the runs to be launched, without the `unknown` ones: no measurement, no time limit."""

    measured: int = 0
    by_limit: int = 0
    unknown: int = 0
    hours: float = 0.0
    slices: int = 0
    too_few_retries: int = 0  # runs that need more slices than job.retries.timeout gives them
    cost: float | None = 0.0
    spent: float = 0.0  # by the sweep so far

    @property
    def basis(self) -> str:
        return " and ".join(["measured speed"] * bool(self.measured) + ["time limits"] * bool(self.by_limit))


def project(runs: Sequence[RunSpec], decisions: Sequence[Decision], spent: float = 0.0) -> Projection:
    measurement = functools.cache(tuned.load)
    measured = by_limit = unknown = slices = short = 0
    hours, amount, priced = 0.0, 0.0, True
    for spec, decision in zip(runs, decisions, strict=False):
        spent += 0.0 if decision.action == Action.RERUN else decision.status.cost or 0.0
        if decision.action not in (*LAUNCHING, Action.WAIT):
            continue
        limit, tune, gpus = spec.limits.max_runtime_s, spec.tune, spec.resources.gpus * spec.resources.nodes
        allowed = 1 + spec.limits.retries.get("timeout", 0)
        found = measurement(spec.project, tune.job, tune.device) if tune and tune.total_samples else None
        if tune and tune.total_samples and found and found.gpus == gpus:
            done = decision.status.gpu_hours * 3600 / gpus if gpus and decision.action != Action.RERUN else 0.0
            seconds = max(0.0, tune.total_samples / found.samples_per_s - done)
            needed = max(1, math.ceil(seconds / (limit - spec.limits.grace_s))) if limit else 1
            measured, short = measured + 1, short + (needed > allowed)
        elif limit:
            seconds, needed, by_limit = limit * allowed, allowed, by_limit + 1
        else:
            unknown += 1
            continue
        rate = cost.hourly(spec.resources)
        rate = rate and rate * registry.executor(spec.cluster.executor).terms(spec).price_share
        hours, slices = hours + seconds / 3600, slices + needed
        amount, priced = amount + seconds / 3600 * (rate or 0.0), priced and rate is not None
    return Projection(measured, by_limit, unknown, hours, slices, short, amount if priced else None, spent)


def budget_problems(runs: Sequence[RunSpec], projection: Projection, *, launching: bool) -> Iterator[Problem]:
    budget = min(filter(None, (spec.budget for spec in runs)), default=None)  # a retry may mix several
    if budget is None or not launching:
        return
    unpriced = [index for index, spec in enumerate(runs) if spec.budget and spec.resources.price_per_hour is None]
    for index in unpriced:
        yield Problem("budget", "the hardware has no price. Set hardware.price_per_hour.", index)
    total = projection.spent + (projection.cost or 0.0)
    if projection.spent >= budget:
        yield Problem(
            "budget", f"{budget:g} is used up: the sweep has cost {money(projection.spent)}. Raise it to go on."
        )
    elif total > budget and not unpriced:
        so_far = f", with the {money(projection.spent)} already spent" if projection.spent else ""
        fix = "Raise it, run fewer points, or " + ("shorten job.max_runtime." if projection.by_limit else "train less.")
        yield Problem(
            "budget", f"{budget:g} is less than the {money(total)} projected from {projection.basis}{so_far}. {fix}"
        )
