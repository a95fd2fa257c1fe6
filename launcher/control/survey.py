"""The checks of a batch of runs, made on the machine that holds their results folder. Nothing is written."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Callable, Optional, TypeVar

from launcher.control import capacity, checks, sharing
from launcher.control.consult import source_problems
from launcher.control.decide import decide
from launcher.control.decision import LAUNCHING, Decision
from launcher.control.dispatch import slurm_arrays
from launcher.hardware.facts import Machine
from launcher.hardware.machine import this_machine
from launcher.runs import codec
from launcher.runs.folder import Code
from launcher.runs.needs import Need
from launcher.runs.problems import Problem, Refused
from launcher.runs.spec import RunSpec
from launcher.worker.job import missing_variables
from launcher.worker.values import unset_node_variables

K = TypeVar("K")
_NEEDS_TORCH = ("launcher.jobs.pretrain", "launcher.jobs.convert")
_SearchPaths = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Needed:
    need: Need
    runs: list[int]


@dataclass(frozen=True)
class Questions:
    runs: list[RunSpec]
    needs: list[Needed]
    code: Code
    machine: Optional[Machine]
    rerun: bool
    with_commands: bool
    sound: bool


@dataclass(frozen=True)
class Findings:
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)


def survey(asked: Questions) -> Findings:
    runs = asked.runs
    needs = {needed.need: needed.runs for needed in asked.needs}
    found = Findings([*_results_problems(runs), *_variable_problems(runs), *_need_problems(runs, needs)])
    if not runs[0].slurm:
        machine = asked.machine or this_machine()
        for (resources, cluster), indices in groups(runs, lambda spec: (spec.resources, spec.cluster)).items():
            found.notes.extend(capacity.cautions(resources, cluster, machine))
            for key, message in capacity.misfits(resources, cluster, machine):
                found.problems.extend(Problem(key, message, index) for index in indices)
    try:
        found.decisions.extend(decide(runs, asked.code, asked.rerun, asked.with_commands))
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
    found.problems.extend(source_problems(runs, found.decisions))
    if runs[0].slurm and asked.sound:
        _ask_sbatch(asked, found)
    return found


def groups(runs: list[RunSpec], key: Callable[[RunSpec], K]) -> dict[K, list[int]]:
    found = defaultdict(list)
    for index, spec in enumerate(runs):
        found[key(spec)].append(index)
    return found


def _ask_sbatch(asked: Questions, found: Findings) -> None:
    from launcher.executors.slurm.submit import Verdict, try_out

    chosen = [index for index, decision in enumerate(found.decisions) if decision.action in LAUNCHING]
    verdicts: dict[str, Verdict] = {}
    for array in slurm_arrays([asked.runs[i] for i in chosen], [found.decisions[i] for i in chosen], asked.code):
        request = codec.dumps(asked.runs[chosen[array.members[0]]].slurm)
        if request not in verdicts:
            verdicts[request] = try_out(array)
            found.notes.extend(filter(None, [verdicts[request].note]))
        if message := verdicts[request].refusal:
            found.problems.extend(Problem("cluster", message, chosen[member]) for member in array.members)
        found.scripts.append(array.script)


def _results_problems(runs: list[RunSpec]) -> Iterator[Problem]:
    for (results_dir, name), indices in groups(runs, lambda spec: (spec.results_dir, spec.name)).items():
        experiment = f"{results_dir}/{name}"
        message = checks.check_results_dir(results_dir, len(indices)) or sharing.closed_to_us(results_dir)
        if not message and not runs[indices[0]].run_name:
            message = checks.check_results_dir(experiment, len(indices))
        if message:
            yield from (Problem("results_dir", message, index) for index in indices)


def _variable_problems(runs: list[RunSpec]) -> Iterator[Problem]:
    for index, spec in enumerate(runs):
        for name in missing_variables(spec):
            state = "is empty" if name in os.environ else "is not set"
            yield Problem("cluster.required_env_vars", f"{name} {state}. Run: export {name}=...", index)
        for name in () if spec.slurm else unset_node_variables(spec):
            yield Problem(f"${{run:env.{name}}}", f"{name} is not set. Run: export {name}=...", index)


def _need_problems(runs: list[RunSpec], planned: dict[Need, list[int]]) -> Iterator[Problem]:
    needs = dict(planned)
    for (python, built_in), indices in groups(runs, _torch_user).items():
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


def _torch_user(spec: RunSpec) -> tuple[Optional[str], bool]:
    program = spec.program
    built_in = program.kind == "module" and program.target[0] in _NEEDS_TORCH and not program.params.get("converter")
    by_torchrun = program.distributed == "torchrun" or (program.distributed == "ranks" and not spec.slurm)
    uses_torch = built_in or (by_torchrun and max(1, spec.resources.gpus) * spec.resources.nodes > 1)
    is_set_up_later = spec.container or spec.requirements or (spec.slurm and spec.slurm.setup)
    return program.python if uses_torch and not is_set_up_later else None, built_in
