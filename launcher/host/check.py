"""The checks of a batch of runs, made on the machine that holds their results folder. Nothing is written."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import field, replace
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.grouping import indices_by
from launcher.base.problems import Problem, Refused, some
from launcher.executors import registry
from launcher.executors.interface import Executor
from launcher.hardware.facts import Machine
from launcher.host import needs as checks
from launcher.host import sharing
from launcher.host.decide import decide
from launcher.host.decision import LAUNCHING, Action, Decision, Intent
from launcher.host.lineage import descendants
from launcher.host.submit import Rendered, as_tasks
from launcher.runs import states
from launcher.runs.folder import Code
from launcher.runs.needs import Need
from launcher.runs.spec import RunSpec
from launcher.runs.sweep import Member
from launcher.worker.command.prepare import missing_variables
from launcher.worker.command.values import unset_node_variables

_NEEDS_TORCH = ("launcher.jobs.pretrain", "launcher.jobs.evaluate", "launcher.jobs.convert")
FIT_MIXTURE = "launcher.analysis.mixture.job"
_SearchPaths = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Needed:
    need: Need
    runs: list[int]


@dataclass(frozen=True)
class BatchToCheck:
    runs: list[RunSpec]
    needs: list[Needed]
    code: Code
    machine: Optional[Machine]
    rerun: bool
    with_commands: bool
    sound: bool
    rerun_stale: bool = False


@dataclass(frozen=True)
class CheckedBatch:
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    rendered: Rendered = field(default_factory=lambda: Rendered([], []))


def check_batch(asked: BatchToCheck) -> CheckedBatch:
    runs, executor = asked.runs, registry.executor(asked.runs[0].cluster.executor)
    needs = {needed.need: needed.runs for needed in asked.needs}
    fit = executor.check_fit(runs, asked.machine)
    problems = [*_results_problems(runs), *_variable_problems(runs, executor), *_need_problems(runs, needs, executor)]
    found = CheckedBatch([*problems, *fit.problems], fit.notes)
    intent = Intent(asked.code, asked.rerun, asked.rerun_stale)
    try:
        found.decisions.extend(decide(runs, intent, with_commands=asked.with_commands))
    except Refused as refusal:
        found.problems.extend(refusal.problems)
    except OSError as error:
        found.problems.append(Problem("results_dir", f"cannot read {error.filename}: {error.strerror}."))
    for index, decision in enumerate(found.decisions):
        if decision.problem:
            found.problems.append(Problem(decision.problem[0], decision.problem[1], index))
        elif decision.action in LAUNCHING and decision.status.launch and not sharing.is_open(decision.status.dir):
            cause = f"{decision.status.id} is a run of {sharing.owner_of(decision.status.dir)}, and closed to you."
            found.problems.append(Problem("name", f"{cause} Have them continue it, or choose another name.", index))
    found.problems.extend(_live_children(runs[0].results_dir, found.decisions))
    found.problems.extend(_source_problems(runs, found.decisions))
    if asked.sound:
        _render_and_check(asked, executor, found)
    return found


def _render_and_check(asked: BatchToCheck, executor: Executor, found: CheckedBatch) -> None:
    chosen = [index for index, decision in enumerate(found.decisions) if decision.action in LAUNCHING]
    tasks = as_tasks([(asked.runs[index], found.decisions[index]) for index in chosen], asked.code)
    found.rendered.members.extend(Member(task.id, task.launch) for task in tasks)
    found.rendered.submissions.extend(executor.render(tasks))
    verdict = executor.check(found.rendered.submissions)
    found.notes.extend([*verdict.notes, *executor.advice([task.spec for task in tasks], asked.machine)])
    found.problems.extend(replace(problem, run=chosen[problem.run or 0]) for problem in verdict.problems)


def _live_children(results_dir: str, decisions: list[Decision]) -> Iterator[Problem]:
    afresh = {one.status.uid: index for index, one in enumerate(decisions) if one.action == Action.RERUN}
    for uid, children in descendants(results_dir, set(afresh)).items():
        if live := [run.id for run in children if run.state in states.LIVE]:
            parent = decisions[afresh[uid]]
            message = f"{some(live)} was made from {parent.status.id}, and is live. Cancel it first."
            yield Problem("--rerun-stale" if parent.is_stale else "--rerun", message, afresh[uid])


def _source_problems(runs: list[RunSpec], decisions: list[Decision]) -> Iterator[Problem]:
    verdicts: dict[tuple[str, Optional[str]], Optional[str]] = {}
    for index, (spec, decision) in enumerate(zip(runs, decisions)):
        sources = {f"job.inputs.{name}": uri for name, uri in spec.files.inputs.items()}
        for key, uri in {**sources, "job.init_from": spec.files.init_from or ""}.items():
            if "://" in uri and decision.action in LAUNCHING:
                from launcher.storage.inputs.fetching import check_source
                from launcher.worker.starting_point import endpoint_for

                source = uri, endpoint_for(spec, uri)
                if source not in verdicts:
                    verdicts[source] = check_source(*source)
                if message := verdicts[source]:
                    yield Problem(key, message, index)


def _results_problems(runs: list[RunSpec]) -> Iterator[Problem]:
    for (results_dir, name), indices in indices_by(runs, lambda spec: (spec.results_dir, spec.name)).items():
        experiment = f"{results_dir}/{name}"
        message = checks.check_results_dir(results_dir, len(indices)) or sharing.closed_to_us(results_dir)
        if not message and not runs[indices[0]].run_name:
            message = checks.check_results_dir(experiment, len(indices))
        if message:
            yield from (Problem("results_dir", message, index) for index in indices)


def _variable_problems(runs: list[RunSpec], executor: Executor) -> Iterator[Problem]:
    for index, spec in enumerate(runs):
        for name in missing_variables(spec):
            state = "is empty" if name in os.environ else "is not set"
            yield Problem("cluster.required_env_vars", f"{name} {state}. Run: export {name}=...", index)
        for name in () if executor.traits.is_scheduler else unset_node_variables(spec):
            yield Problem(f"${{run:env.{name}}}", f"{name} is not set. Run: export {name}=...", index)


def _need_problems(runs: list[RunSpec], planned: dict[Need, list[int]], executor: Executor) -> Iterator[Problem]:
    needs = dict(planned)
    for need in filter(lambda need: (need.kind, need.value) == ("module", FIT_MIXTURE), planned):
        # Unlike the jobs that travel with the worker, this one needs libraries.
        fix = 'Install launcher with its analysis extra for that Python: pip install ".[analysis]" in a clone of it.'
        if runs[0].tunnel:
            fix += " It is not sent along. Or run the sweep alone, and then `launcher mixture fit` here."
        indices = needs.pop(need)
        needs.update({replace(need, value=name, fix=fix): indices for name in (FIT_MIXTURE, "numpy", "scipy")})
    for (python, built_in), indices in indices_by(runs, lambda spec: _torch_user(spec, executor)).items():
        if python:
            extra = built_in and python == sys.executable
            fix = 'Install the torch extra: pip install ".[torch]" in a clone of launcher.' if extra else ""
            key = "job.module" if built_in else "job.distributed"
            needs[Need("module", key, "torch", python=python, fix=fix)] = indices
    by_search_paths: dict[_SearchPaths, dict[Need, list[int]]] = defaultdict(lambda: defaultdict(list))
    for need, indices in needs.items():
        if need.kind in ("module", "program"):
            for index in indices:
                values = runs[index].environment.values
                own = tuple((name, values[name]) for name in ("PATH", "PYTHONPATH") if name in values)
                by_search_paths[own][need].append(index)
        else:
            by_search_paths[()][need] = indices
    for search_paths, group in by_search_paths.items():
        for need, message in zip(group, checks.check_needs(list(group), dict(search_paths))):
            if message:
                yield from (Problem(need.key, message, index) for index in group[need])


def _torch_user(spec: RunSpec, executor: Executor) -> tuple[Optional[str], bool]:
    program = spec.program
    built_in = program.kind == "module" and program.target[0] in _NEEDS_TORCH and not program.params.get("converter")
    starts_own_ranks = not executor.traits.starts_ranks or executor.terms(spec).is_packed
    by_torchrun = program.distributed == "torchrun" or (program.distributed == "ranks" and starts_own_ranks)
    uses_torch = built_in or (by_torchrun and max(1, spec.resources.gpus) * spec.resources.nodes > 1)
    is_set_up_later = spec.container or spec.requirements or executor.terms(spec).has_setup
    return program.python if uses_torch and not is_set_up_later else None, built_in
