"""The executor that runs on this machine: one run at a time as `local`, or as many as fit as `pool`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Optional

from launcher.base.problems import Problem
from launcher.executors.interface import CheckResult, Claim, Executor, Submission, Task, Traits
from launcher.executors.pool import queue
from launcher.runs.folder import Launch
from launcher.runs.spec import RunSpec
from launcher.runs.status import Presence, RunStatus
from launcher.runs.sweep import SweepFolder

if TYPE_CHECKING:
    from launcher.hardware.facts import Machine
    from launcher.worker.command.prepare import Placement
    from launcher.worker.shell.request import Shell


class PoolExecutor(Executor):
    def __init__(self, name: str) -> None:
        self.traits = Traits(is_serial=name == "local", shares_gpus=name == "pool")

    def warmed_up(self) -> AbstractContextManager[None]:
        return queue.spare_dispatcher()

    def inspect(self, question: dict[str, str]) -> "Machine":
        from launcher.hardware.machine import this_machine

        return this_machine()

    def check_fit(self, specs: list[RunSpec], machine: "Optional[Machine]") -> CheckResult:
        from launcher.executors.pool import capacity

        found, machine, alike = CheckResult(), machine or self.inspect({}), defaultdict(list)
        for index, spec in enumerate(specs):
            alike[spec.resources, spec.cluster].append(index)
        for (resources, cluster), indices in alike.items():
            found.notes.extend(capacity.cautions(resources, cluster, machine))
            for key, message in capacity.misfits(resources, cluster, machine):
                found.problems.extend(Problem(key, message, index) for index in indices)
        return found

    def render(self, tasks: list[Task]) -> list[Submission]:
        return [Submission(tuple(range(len(tasks))))]

    def submit(
        self, submissions: list[Submission], tasks: dict[int, Task], sweep: SweepFolder, claim: Claim
    ) -> Iterator[tuple[int, Optional[str]]]:
        with queue.open_queue(sweep.results_dir) as dispatcher:
            for member, task in tasks.items():
                # Announced before it is claimed, so that no claimed run is missing from the dispatcher's queue.
                dispatcher.add(f"{sweep.results_dir}/{task.id}", task.launch, queue.needs_only_cpus(task.spec))
                if claim(member, dispatcher.owner):
                    yield member, None

    def presence(self, results_dir: str, launch: Launch) -> Presence:
        return queue.presence(launch.owner) if launch.owner else Presence(False)

    def cancel(self, runs: list[RunStatus]) -> None:
        """The marks are enough: the dispatcher and its workers look for them."""

    def nested(self, spec: RunSpec, placement: "Placement") -> "tuple[RunSpec, Placement]":
        from launcher.hardware.gpus import CUDA, HIP, ORDER, ROCR

        leased = {name: os.environ[name] for name in (CUDA, HIP, ROCR, ORDER) if name in os.environ}
        return spec, replace(placement, variables=leased)  # a container would not inherit them

    def render_shell(self, shell: "Shell", spec: RunSpec) -> str:
        from launcher.executors.pool.shell import needs

        return f"{needs(spec)} on this machine"

    def open_shell(self, shell: "Shell", spec: RunSpec) -> int:
        from launcher.executors.pool.shell import open_shell

        return open_shell(shell, spec)


def make(name: str) -> Executor:
    return PoolExecutor(name)
