"""`job.tune`, checked against the job's params."""

import math
from typing import Any

from launcher.base.problems import did_you_mean
from launcher.config import schema
from launcher.config.check import check
from launcher.config.values import BROKEN, Tree, as_text, dotted, leaves, plain, shown
from launcher.plan.report import Report
from launcher.plan.sections.resources import at_least
from launcher.runs.spec import Resources, Tune

_KEY = "job.tune"
_PARAM_KEYS = ("batch_key", "workers_key", "accumulation_key")


def build_tune(
    report: Report, given: Any, params: Tree, pass_params: str, need: Resources, job: str, device: str
) -> Tune | None:
    before = len(report.problems)
    tune = check(schema.Tune, given, _KEY, report.problems)
    if not tune.batch_key:
        if given is not BROKEN and len(report.problems) == before:
            fix = "Name the param that holds the batch size: job.tune.batch_key=batch_size."
            report.refuse(f"{_KEY}.batch_key", f"is not set, so there is nothing to tune. {fix}")
        return None
    if pass_params == "none":
        fix = "Choose another job.pass_params, or set job.tune=null."
        report.refuse(_KEY, f"changes params, but job.pass_params is none, so they never reach the job. {fix}")
    known = {dotted(keys): value for keys, value in leaves(params)}
    named: dict[str, str] = {}
    for key in _PARAM_KEYS:
        if name := getattr(tune, key):
            _check_param(report, f"{_KEY}.{key}", name, known)
            if named.setdefault(name, key) != key:
                report.refuse(f"{_KEY}.{key}", f"{name} is also {_KEY}.{named[name]}. Name another param.")
    for_trials = {dotted(keys): plain(value) for keys, value in leaves(tune.params)}
    for name in for_trials:
        if named.get(name) in ("batch_key", "workers_key"):
            report.refuse(f"{_KEY}.params.{name}", f"is {_KEY}.{named[name]}, which each trial sets itself. Remove it.")
    return Tune(
        job=job,
        device=device,
        batch_key=tune.batch_key,
        workers_key=tune.workers_key or None,
        accumulation_key=tune.accumulation_key or None,
        metric=tune.metric or None,
        step_metric=tune.step_metric,
        total_samples=_total_samples(report, tune.total_samples, max(need.gpus, 1) * need.nodes),
        warmup_steps=at_least(report, f"{_KEY}.warmup_steps", tune.warmup_steps, 0) or 0,
        measure_steps=at_least(report, f"{_KEY}.measure_steps", tune.measure_steps, 1) or 1,
        params=for_trials,
    )


def tuned_params(given: Any, params: Tree) -> Tree:
    """Only the params that `given` names, where they are all there, so that a sweep over others builds it once."""
    names = [given[key] for key in _PARAM_KEYS if given.get(key)] if isinstance(given, dict) else []
    is_sound = all(isinstance(name, str) and type(params.get(name)) is int for name in names)
    return {name: params[name] for name in names} if is_sound else params


def _check_param(report: Report, key: str, name: str, known: Tree) -> None:
    if name not in known:
        bare = name.removeprefix("job.params.")
        hint = f" Did you mean {bare}?" if bare in known else did_you_mean(name, known)
        report.refuse(key, f"the job has no param {name}.{hint or f' Give it a value with +job.params.{bare}=N.'}")
    elif known[name] is not BROKEN and not as_text(plain(known[name])).isdecimal():
        fix = f"Set job.params.{name} to one, or name another param."
        report.refuse(key, f"the param {name} is {shown(known[name])}, not a whole number. {fix}")


def _total_samples(report: Report, factors: list[Any] | None, ranks: int) -> int | None:
    if not factors:
        return None
    numbers = [at_least(report, f"{_KEY}.total_samples", ranks if each == "ranks" else each, 0) for each in factors]
    return math.prod(number or 0 for number in numbers) or None
