"""Mixtures and their metrics from an experiment's runs."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from launcher.analysis import conditions
from launcher.analysis.conditions import as_text
from launcher.analysis.mixture.observations import Observations, choose_metrics
from launcher.analysis.results.table import PARAMS, is_not_finite, is_number, is_numeric
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, did_you_mean, some
from launcher.config.mixture.sampling import bounds
from launcher.runs.seeds import may_be_seed
from launcher.runs.spec import Objective, RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus


@dataclass(frozen=True)
class _Run:
    status: RunStatus
    spec: RunSpec
    mixture: dict[str, Any]
    settings: dict[str, Any]  # all that decides its result but the weights


def from_runs(
    statuses: Sequence[RunStatus],
    specs: Sequence[RunSpec | None],
    asked: Sequence[str],
    where: Sequence[str],
    ignore: Sequence[str],
) -> Observations:
    runs, reasons = [], Counter[str]()
    for status, spec in zip(statuses, specs, strict=True):
        if spec and spec.mixture:
            runs.append(_Run(status, spec, spec.mixture, _settings(spec, spec.mixture)))
        else:
            reasons["without a mixture" if spec else "with a damaged record"] += 1
    if not runs:
        fix = "Sweep some first: launcher job=pretrain name=proxy -m 'mixture.draw=range(64)'"
        raise Refused(Problem("RUNS", f"no run of the {len(statuses):,} selected has a mixture. {fix}"))
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    ignored = {key for name in ignore for key in _keys_named("--ignore", name, keys)}
    for condition in where:
        runs = _narrowed(runs, condition, keys)
    source = some(list(dict.fromkeys(run.spec.name for run in runs)), 20)
    reasons.update(f"unfinished ({run.status.state})" for run in runs if run.status.state != State.COMPLETED)
    runs = [run for run in runs if run.status.state == State.COMPLETED]
    if not runs:
        raise Refused(Problem(source, f"no run has completed: {_tally(reasons)}. See launcher status."))

    reported = (pair for run in runs for pair in run.status.metrics.items())
    known = list(dict.fromkeys(name for name, value in reported if is_numeric(value)))
    objectives = {run.spec.reporting.objective for run in runs}
    objective = objectives.pop() if len(objectives) == 1 else None
    if not asked and not (objective and objective.metric in known):
        cause = f"no run reported the objective {objective.metric}" if objective else "there is no one job.objective"
        raise Refused(Problem("--metric", f"is needed, as {cause}. The runs report: {some(known, 20) or 'nothing'}."))
    metrics = choose_metrics(asked or [objective.metric if objective else ""], known, "these runs' metrics")
    reasons.update(filter(None, (_flaw(run, metrics) for run in runs)))
    runs = [run for run in runs if not _flaw(run, metrics)]
    if not runs:
        raise Refused(Problem(source, f"no run can be fitted: {_tally(reasons)}. Choose another --metric."))
    _refuse_differences(runs, [key for key in keys if key not in ignored])

    latest = max(runs, key=lambda run: (len(run.mixture["domains"]), bool(run.spec.typed), run.status.started or 0))
    domains = {name: domain for run in [latest, *runs] for name, domain in run.mixture["domains"].items()}
    mixture = {**latest.mixture, "domains": {**domains, **latest.mixture["domains"]}}
    weights = np.array([[float(run.mixture["weights"].get(name, 0)) for name in domains] for run in runs])
    warnings = [f"Left out {reasons.total():,} of the runs: {_tally(reasons)}."] if reasons else []
    if partial := [name for name in domains if any(name not in run.mixture["domains"] for run in runs)]:
        warnings.append(f"Some runs lack the domains {some(partial, 20)}, which count as weight 0 there.")
    elif any(bounds(run.mixture) != bounds(mixture) for run in runs):
        warnings.append(f"The runs' bounds differ. Those of the latest, {latest.status.id}, are used.")
    return Observations(
        source=source,
        domains=tuple(domains),
        ids=tuple(run.status.id for run in runs),
        weights=weights / weights.sum(axis=1, keepdims=True),
        metrics=metrics,
        values=np.array([[float(run.status.metrics[name]) for name in metrics] for run in runs]),
        mode=_mode(objective, metrics),
        left_out=reasons.total(),
        warnings=tuple(warnings),
        mixture=mixture,
        spec=latest.spec,
    )


def _mode(objective: Objective | None, metrics: dict[str, float]) -> str | None:
    """The objective's mode, if it covers all the metrics: accuracy covers accuracy/prose, but not a loss."""
    if objective and all(re.match(rf"{re.escape(objective.metric)}($|[/_.])", name) for name in metrics):
        return objective.mode
    return None


def _flaw(run: _Run, metrics: dict[str, float]) -> str | None:
    for name in metrics:
        if not is_number(value := run.status.metrics.get(name)):
            return f"with {name} {value}" if is_not_finite(value) else f"without {name}"
    return None


def _tally(reasons: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())


def _settings(spec: RunSpec, mixture: dict[str, Any]) -> dict[str, Any]:
    derived = tuple(f"{key}." for key in (*spec.mixture_keys, "include.mixture"))
    settings = {}
    for place, name, value in _leaves(spec.identity, "", ""):
        if not f"{place}.".startswith(derived):
            key = "hardware.gpus" if name == "gpus" else f"job.{name}"
            settings[key.removeprefix("job.include.")] = value
    return settings | {f"mixture.domains.{name}.path": each.get("path") for name, each in mixture["domains"].items()}


def _leaves(node: Any, place: str, name: str) -> Iterator[tuple[str, str, Any]]:
    """Dotted place, name and value. A word of a command is named after its flag, so that `--seed 3` is a seed."""
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _leaves(value, f"{place}.{key}".lstrip("."), f"{name}.{key}".lstrip("."))
    elif isinstance(node, list) and node:
        for index, value in enumerate(node):
            label, before = str(index), node[index - 1] if index else None
            if place in ("args", "command") and isinstance(value, str):
                if pair := re.fullmatch(r"[-+]*([\w.-]+)=(.*)", value):
                    label, value = f"{index}.{pair[1]}", pair[2]
                elif isinstance(before, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", before) and value[:2] != "--":
                    label = f"{index}.{before.lstrip('-')}"
            yield from _leaves(value, f"{place}.{index}", f"{name}.{label}")
    else:
        yield place, name, node


def _keys_named(flag: str, name: str, keys: Sequence[str]) -> list[str]:
    exact = [key for key in keys if key in (name, PARAMS + name)]
    found = exact or [key for key in keys if f".{name}." in f".{key}."]
    if not found:
        hint = did_you_mean(name, [key.removeprefix(PARAMS) for key in keys])
        raise Refused(Problem(flag, f"these runs have no setting {name}.{hint}"))
    return found


def _narrowed(runs: Sequence[_Run], text: str, keys: Sequence[str]) -> list[_Run]:
    condition = conditions.parse(text)
    name = condition.key
    key, *others = _keys_named("--where", name, keys)
    if others:
        raise Refused(Problem("--where", f"{name} could be {some([key, *others], 20)}. Name one in full."))
    values = [run.settings.get(key) for run in runs]
    kept = [run for run, holds in zip(runs, condition.holds_for(values), strict=True) if holds]
    if not kept:
        have = some(list(dict.fromkeys(map(as_text, values))), 20)
        raise Refused(Problem("--where", f"no run has {key}{condition.operator}{condition.wanted}. They have {have}."))
    return kept


def _refuse_differences(runs: Sequence[_Run], keys: Sequence[str]) -> None:
    problems = []
    for key in keys:
        is_path = key.startswith("mixture.")
        counts = Counter(as_text(run.settings.get(key)) for run in runs if key in run.settings or not is_path)
        if len(counts) > 1 and (is_path or not may_be_seed(key)):
            values = some([f"{value[:60]} in {count:,}" for value, count in counts.most_common()], 5)
            short = key.removeprefix(PARAMS)
            keep = shlex.quote(f"{short}={counts.most_common(1)[0][0]}")
            fix = f"Keep one value with --where {keep}, or add --ignore {shlex.quote(short)} if it changes no result."
            problems.append(Problem(key, f"differs between the runs ({values}), but only mixture and seed may. {fix}"))
    if problems:
        raise Refused(*problems)
