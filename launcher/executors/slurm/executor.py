"""The Slurm executor: runs that ask for the same become a job array, or share a pack's allocations."""

import functools
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Optional

from launcher.base import records
from launcher.base.problems import Problem
from launcher.executors.interface import CheckResult, Claim, Executor, PackJob, Submission, Task, Terms, Traits
from launcher.executors.slurm import backlog, commands, queue, script, setup, submit
from launcher.executors.slurm.allocation import cpus_on_node, spreading
from launcher.executors.slurm.pack import submit as packing
from launcher.executors.slurm.pack.sizes import price_share
from launcher.executors.slurm.submission import TASKS
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.packs import PackFolder
from launcher.runs.spec import TUNER, RunSpec
from launcher.runs.status import Presence, RunStatus
from launcher.runs.sweep import SweepFolder
from launcher.transport import bundle

if TYPE_CHECKING:
    from launcher.hardware.facts import Machine
    from launcher.worker.command.prepare import Placement
    from launcher.worker.shell.request import Shell


class SlurmExecutor(Executor):
    def __init__(self) -> None:
        self.traits = Traits(is_scheduler=True, starts_ranks=True, job_noun="Slurm job")
        self._poller = functools.cache(queue.Poller)
        if bundle.running_from():  # over ssh, or on a node
            commands.find_as_at_login()

    def terms(self, spec: RunSpec) -> Terms:
        request = script.request_of(spec)
        paid = price_share(spec, request.pack) if request.pack and _is_packed(spec) else 1.0
        return Terms(request.python, bool(request.setup), request.max_parallel, _is_packed(spec), paid)

    def inspect(self, question: dict[str, str]) -> "Machine":
        from launcher.executors.slurm.inspection import inspect

        return inspect(question)

    def check_fit(self, specs: list[RunSpec], machine: "Optional[Machine]") -> CheckResult:
        """Checks the syntax of cluster.setup. Planning has held the runs against the partitions."""
        found, syntax_error = CheckResult(), functools.cache(setup.syntax_error)
        for index, spec in enumerate(specs):
            if (lines := script.request_of(spec).setup) and (error := syntax_error(lines)):
                found.problems.append(Problem("cluster.setup", f"bash cannot read it: {error}. Correct it.", index))
        if children := [spec for spec in specs if spec.origin]:
            from launcher.executors.slurm.stages import launch_notes

            found.notes.extend(launch_notes(children, machine))
        return found

    def render(self, tasks: list[Task]) -> list[Submission]:
        """The batch scripts. The checks (host/check.py) ask for them, and `submit` is later given the same."""
        packed = {index: task for index, task in enumerate(tasks) if _is_packed(task.spec)}
        arrays = script.render_arrays({index: task for index, task in enumerate(tasks) if index not in packed})
        return [*arrays, *(packing.render(packed) if packed else ())]

    def check(self, submissions: list[Submission]) -> CheckResult:
        return submit.try_out([packing.as_array(each) for each in submissions])

    def advice(self, specs: list[RunSpec], machine: "Optional[Machine]") -> list[str]:
        if len(specs) < 2 or not (machine and machine.scheduler):
            return []
        from launcher.executors.slurm.pack.suggestion import suggest_packing

        return suggest_packing(specs, machine.scheduler)

    def why_not_now(self, submissions: list[Submission]) -> Optional[str]:
        scripted = [each for each in submissions if each.text]  # the others join the allocation that we are in
        return submit.why_not_now(packing.as_array(scripted[0])) if scripted else None

    def submit(
        self, submissions: list[Submission], tasks: dict[int, Task], sweep: SweepFolder, claim: Claim
    ) -> Iterator[tuple[int, Optional[str]]]:
        if arrays := [each for each in submissions if not packing.is_packed(each)]:
            yield from submit.submit(
                arrays, sweep, lambda member, owner: member in tasks and claim(member, owner)
            ).items()
        for each in filter(packing.is_packed, submissions):
            yield from ((member, None) for member in packing.send(each, tasks, sweep, claim))

    def send_backlog(self, sweep: SweepFolder, ending: Optional[Attempt]) -> None:
        backlog.send(sweep, ending)

    def presence(self, results_dir: str, launch: Launch) -> Presence:
        task = launch.owner.slurm if launch.owner else None
        return self._poller(task.uid, task.cluster).presence(results_dir, launch) if task else Presence(False)

    def jobs_of_pack(self, pack: PackFolder, since: float) -> list[PackJob]:
        tasks = f"{pack.path}/{TASKS}"
        packed = records.read(tasks, packing.Packed)
        return self._poller(os.stat(tasks).st_uid, packed.array.cluster).live_jobs(pack.token, since) if packed else []

    def cancel(self, runs: list[RunStatus]) -> None:
        by_cluster: dict[Optional[str], list[str]] = defaultdict(list)  # a job id means another job on another cluster
        packs = set()
        for run in runs:
            launch = RunFolder(run.dir).launch(run.launch)
            owner = launch.owner if launch else None
            if owner and owner.pack:  # its job has other runs too, and its worker looks for the marks
                packs.add(PackFolder(run.results_dir, owner.pack))
            elif run.job_id:
                by_cluster[owner.slurm.cluster if owner and owner.slurm else None].append(run.job_id)
        for pack in packs:
            packing.withdraw(pack)
        for cluster, job_ids in by_cluster.items():
            queue.cancel(job_ids, cluster)

    def nested(self, spec: RunSpec, placement: "Placement") -> "tuple[RunSpec, Placement]":
        spec = setup.after_setup(spec)
        return replace(spec, resources=replace(spec.resources, cpus=cpus_on_node())), spreading(spec, placement)

    def render_shell(self, shell: "Shell", spec: RunSpec) -> str:
        from launcher.executors.slurm.shell import srun_command

        return shlex.join(srun_command(shell, spec))

    def open_shell(self, shell: "Shell", spec: RunSpec) -> int:
        from launcher.executors.slurm.shell import open_shell

        return open_shell(shell, spec)


def _is_packed(spec: RunSpec) -> bool:
    return bool(script.request_of(spec).pack) and TUNER not in spec.program.target


def make(name: str) -> Executor:
    return SlurmExecutor()
