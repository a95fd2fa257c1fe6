"""The Kubernetes executor. Its methods run in a pod that mounts the results folder."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Optional

from launcher.base import codec
from launcher.executors.interface import CheckResult, Claim, Executor, Submission, Task, Terms, Traits
from launcher.executors.kubernetes import api, backlog, manifests, stores, submit
from launcher.executors.kubernetes.submission import Batch, read_batch, request_of
from launcher.executors.kubernetes.watch import Poller
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.status import Presence, RunStatus
from launcher.runs.sweep import SweepFolder

if TYPE_CHECKING:
    from launcher.hardware.facts import Machine
    from launcher.worker.command.prepare import Placement
    from launcher.worker.shell.request import Shell

_HELD_BACK = "cluster.max_parallel holds back {runs} until others end."


class KubernetesExecutor(Executor):
    def __init__(self) -> None:
        self.traits = Traits(is_scheduler=True, runs_images=True, job_noun="Kubernetes Job", held_back=_HELD_BACK)
        self._poller = functools.cache(Poller)

    def terms(self, spec: RunSpec) -> Terms:
        request = request_of(spec)
        return Terms(request.python, max_parallel=request.max_parallel or manifests.MOST_PODS)

    def inspect(self, question: dict[str, str]) -> "Machine":
        """This pod says nothing of the nodes, and a user is rarely allowed to list them."""
        from launcher.hardware.facts import Machine

        return Machine(os.uname().nodename, os.path.expanduser("~"), cpus=1)

    def check_fit(self, specs: list[RunSpec], machine: "Optional[Machine]") -> CheckResult:
        found = CheckResult(list(stores.problems(specs)))
        for why in {request_of(spec).why_powerless for spec in specs if spec.origin or spec.early_stop} - {None}:
            found.notes.append(f"As {why}, the sweep advances only while `launcher wait` runs.")
        return found

    def render(self, tasks: list[Task]) -> list[Submission]:
        return manifests.render(tasks)

    def check(self, submissions: list[Submission]) -> CheckResult:
        return submit.try_out(submissions)

    def why_not_now(self, submissions: list[Submission]) -> Optional[str]:
        why = submit.why_refused(codec.decode(Batch, submissions[0].details), with_pod=False) if submissions else None
        is_powerless = why == api.NO_ACCOUNT or 'User "system:serviceaccount:' in (why or "")
        return f"{why}, so the sweep advances only while `launcher wait` runs" if is_powerless else why

    def submit(
        self, submissions: list[Submission], tasks: dict[int, Task], sweep: SweepFolder, claim: Claim
    ) -> Iterator[tuple[int, Optional[str]]]:
        return submit.submit(submissions, sweep, lambda member, owner: member in tasks and claim(member, owner))

    def send_backlog(self, sweep: SweepFolder, ending: Optional[Attempt]) -> None:
        backlog.send(sweep)

    def presence(self, results_dir: str, launch: Launch) -> Presence:
        if not (launch.owner and launch.owner.job):
            return Presence(False)
        return self._poller(launch.owner.job.namespace, results_dir).presence(launch.owner)

    def cancel(self, runs: list[RunStatus]) -> None:
        """Delete the Jobs that have no run left. In any other, a cancelled run's pod finds its mark and leaves."""
        jobs, sweeps = set(), set()
        for run in runs:
            launch = RunFolder(run.dir).launch(run.launch)
            if launch and launch.owner and launch.owner.job:
                sweeps.add(SweepFolder(run.results_dir, launch.sweep or ""))
                jobs.add((run.results_dir, launch.owner.job.name))
        for results_dir, name in jobs:
            batch = read_batch(results_dir, name)
            if batch and not batch.is_wanted(results_dir):
                with contextlib.suppress(OSError):  # its pods will find the marks
                    api.delete(batch.namespace, "jobs", name)
        for sweep in (each for each in sweeps if each.has("backlog")):  # no worker may be left to do it
            with contextlib.suppress(OSError):
                backlog.send(sweep)

    def nested(self, spec: RunSpec, placement: "Placement") -> "tuple[RunSpec, Placement]":
        from launcher.executors.kubernetes.pod import on_this_pod

        return on_this_pod(spec, placement)

    def render_shell(self, shell: "Shell", spec: RunSpec) -> str:
        from launcher.executors.kubernetes.shell import job_for

        return json.dumps(job_for(shell, spec))

    def open_shell(self, shell: "Shell", spec: RunSpec) -> int:
        """This is already the shell's own pod."""
        from launcher.worker.command.prepare import Placement
        from launcher.worker.shell.session import attend

        spec = replace(spec, resources=replace(spec.resources, nodes=1))
        return attend(shell, *self.nested(spec, Placement()), shell.time_s)


def make(name: str) -> Executor:
    return KubernetesExecutor()
