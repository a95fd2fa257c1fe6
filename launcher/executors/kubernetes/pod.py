"""A pod's first process. It starts a worker for each attempt of its run, and passes the kubelet's TERM on.

A pod has no time limit, so a run that goes on keeps its pod, unless that is being taken away. On several nodes only
pod 0 has a worker, and the others serve it.
"""

import contextlib
import os
import signal
import sys
import time
from dataclasses import replace
from typing import Optional

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.base.problems import complain
from launcher.executors.allocated import carry_out
from launcher.executors.interface import Advance
from launcher.executors.kubernetes import meeting, spread
from launcher.executors.kubernetes.manifests import FAILURES
from launcher.executors.kubernetes.submission import AGAIN, FINAL, JOB, Batch, is_wanted
from launcher.hardware.gpus import find_gpus
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.spec import TUNER, RunSpec
from launcher.runs.states import MORE_MEMORY, State
from launcher.runs.sweep import Member
from launcher.worker.attempt import conclude
from launcher.worker.command.environment import reserve_port
from launcher.worker.command.prepare import Placement
from launcher.worker.outcome import EndingSigns

_MOST_KILLED_WORKERS = 10
_SILENT_S = 2.5 * process.HEARTBEAT_S


@dataclass(frozen=True)
class Life:
    """What a pod has noted of itself, for the one that replaces it."""

    failures: int  # of the pods before it
    was_told: bool = False  # to stop
    has_ended: bool = False


class ThisPod:
    """The Kubernetes executor's Allocation."""

    def __init__(self, job_id: str, folder: RunFolder, batch: Batch) -> None:
        self.job_id, self._folder, self._batch = job_id, folder, batch
        self.was_told = self.goes_on = False
        self._next_attempt = ""

    def place(self, spec: RunSpec) -> Optional[tuple[RunSpec, Placement]]:
        if self._batch.nodes > 1:
            self._await_the_others(spec.results_dir)
        if self.was_told:
            self.goes_on = True
            return None
        self._next_attempt = self._folder.attempt_dir(self._folder.look().attempt + 2)
        return on_this_pod(spec, Placement(job_id=self.job_id, review=_review if self._batch.nodes > 1 else None))

    def _await_the_others(self, results_dir: str) -> None:
        """Wait until all pods are there, so that the attempt's time counts only from then."""
        task, said = self._batch.tasks[0], list[int]()

        def go_on(missing: list[int]) -> bool:
            if missing != said:
                said[:] = missing
                self._folder.mark(task.launch, "waiting", f"waiting for node {missing[0]} to reach node 0 by its name")
            return not self.was_told and is_wanted(results_dir, task)

        for link in meeting.gather(go_on).values():
            link.close()
        for path in (self._folder.of_launch(task.launch, "waiting"), *map(meeting.trouble_file, meeting.TROUBLES)):
            records.remove(path)

    def seconds_left(self) -> Optional[int]:
        return None

    def stop_reason(self, caught: set[int], final: bool) -> Optional[str]:
        if not final and os.path.exists(self._next_attempt):  # our node was taken for dead, and the pod replaced
            return "lost"
        if self.was_told or signal.SIGTERM in caught:
            return "preempted"
        causes = (meeting.PREEMPTED, meeting.LOST) if self._batch.nodes > 1 else ()
        return next((cause for cause in causes if os.path.exists(meeting.trouble_file(cause))), None)

    def is_cancelled(self) -> bool:
        return False

    def keep_place(self, results_dir: str, command: str) -> None:
        """There is no submit limit to wait for."""

    def requeue(self) -> None:
        self.goes_on = True

    def release(self, *, cancelled: bool) -> None:
        """The pod's end is enough."""


def _review(ended: Attempt, signs: EndingSigns) -> Attempt:
    """The worker cannot see for itself that another node ran out of memory."""
    why = records.read_text(meeting.trouble_file(meeting.HOST_OOM)) if ended.cause == "crash" else ""
    return replace(ended, cause="host_oom", detail=why) if why else ended


def on_this_pod(spec: RunSpec, placement: Placement) -> tuple[RunSpec, Placement]:
    """With the GPUs that the device plugin has given us. torchrun starts the ranks."""
    gpus = find_gpus(os.environ)[1] if spec.resources.gpus else ()
    if spec.program.distributed == "ranks":
        spec = replace(spec, program=replace(spec.program, distributed="torchrun"))
    if spec.resources.nodes > 1 and TUNER not in spec.program.target:
        command = (sys.executable, sys.argv[0], spread.__name__)
        placement = replace(placement, master_addr=os.environ[meeting.ADDRESS], spread=command)
    devices, name = tuple(gpu.id for gpu in gpus), gpus[0].name if gpus else None
    return spec, replace(placement, devices=devices, gpu_name=name, threads=spec.resources.cpus)


def main(advance: Advance) -> int:
    submission, index = sys.argv[1], int(os.environ["JOB_COMPLETION_INDEX"])
    results_dir, batch = submission.rsplit("/", 3)[0], records.read(f"{submission}/{JOB}", Batch)
    task = batch.tasks[index // batch.nodes] if batch else None
    folder = RunFolder(f"{results_dir}/{task.id if task else ''}")
    launch = folder.launch(task.launch) if task else None
    if not (batch and launch and launch.owner and launch.owner.job and launch.owner.job.name == batch.name):
        print(f"launcher: {submission} names no run of this Job; it was removed or launched again", flush=True)
        return FINAL
    pod, path = ThisPod(f"{batch.name}_{index}", folder, batch), f"{submission}/pod-{index}.json"
    if batch.nodes == 1:
        return _work(pod, path, results_dir, launch, advance)
    os.environ[meeting.MEETING] = f"{submission}/meeting.json"
    if index:
        return _serve(index, results_dir, batch.tasks[0])
    with reserve_port() as port:
        place = meeting.Meeting(f"{batch.name}-0.{batch.name}", port, os.urandom(16).hex(), batch.nodes)
        records.write(os.environ[meeting.MEETING], place)
        return _work(pod, path, results_dir, launch, advance)


def _serve(node: int, results_dir: str, task: Member) -> int:
    """Run this node's share of each attempt, until the records say that there will be no other."""
    folder, caught = RunFolder(f"{results_dir}/{task.id}"), list[int]()
    signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    while is_wanted(results_dir, task):
        if caught:
            return AGAIN
        if link := meeting.call(node):
            spread.serve(link, node, lambda: bool(caught))
        elif folder.is_marked(task.launch, "cancel"):  # pod 0 may be gone, and unable to record the ending
            break
        time.sleep(2 * meeting.POLL_S)
    return 0


def _work(pod: ThisPod, path: str, results_dir: str, launch: Launch, advance: Advance) -> int:
    """Start workers until the run has ended or the pod is taken away. `path` holds the pod's Life."""
    folder = RunFolder(f"{results_dir}/{launch.id}")
    life, before, workers = Life(int(os.environ.pop(FAILURES, "") or 0)), records.read(path, Life), list[int]()

    def pass_on(*_: object) -> None:
        pod.was_told = True
        with contextlib.suppress(OSError):
            for pid in workers:
                os.kill(pid, signal.SIGTERM)
        _note(path, replace(life, was_told=True))

    signal.signal(signal.SIGTERM, lambda *_: setattr(pod, "was_told", True))
    if before and not before.has_ended:
        _outlast(folder, launch, pod, was_killed=life.failures > before.failures and not before.was_told)
        if pod.was_told:
            return AGAIN
    _note(path, life)
    signal.signal(signal.SIGTERM, pass_on)
    code, killed = AGAIN, 0
    while code == AGAIN and not pod.was_told:
        workers[:] = [_fork_worker(pod, results_dir, launch, advance)]
        if pod.was_told:
            pass_on()
        while (ended := os.wait())[0] != workers[0]:  # orphans come to us
            pass
        killed += os.WIFSIGNALED(ended[1])
        code = os.WEXITSTATUS(ended[1]) if os.WIFEXITED(ended[1]) else AGAIN if killed < _MOST_KILLED_WORKERS else 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _note(path, replace(life, has_ended=True))
    return code


def _note(path: str, life: Life) -> None:
    with contextlib.suppress(OSError):  # the next pod then waits a little longer
        records.write(path, life)


def _outlast(folder: RunFolder, launch: Launch, pod: ThisPod, *, was_killed: bool) -> None:
    """Wait until the pod before this one is silent. It did not note its end, so its node may only be cut off.

    `was_killed`: it failed with no warning and no disruption. That is how the kubelet ends one that is OOMKilled.
    """
    last = folder.last_attempt()
    if not (last and last.launch == launch.number and last.state == State.RUNNING):
        return
    if was_killed:
        detail = f"its container was killed outright, as when it is OOMKilled; {MORE_MEMORY}"
        ended = replace(last, state=State.FAILED, cause="host_oom", detail=detail, ended=folder.last_seen(last))
        conclude(folder, launch.spec(), ended, keep_unknown=True)
        return
    while time.time() < os.path.getmtime(folder.of_attempt(last.number)) + _SILENT_S and not pod.was_told:
        time.sleep(0.5)


def _fork_worker(pod: ThisPod, results_dir: str, launch: Launch, advance: Advance) -> int:
    pid, code = os.fork(), 1
    if pid:
        return pid
    try:
        signal.signal(signal.SIGTERM, lambda *_: setattr(pod, "was_told", True))
        failed = carry_out(pod, results_dir, launch, advance)
        code = AGAIN if pod.goes_on else FINAL if failed else 0
    except BaseException as error:
        complain(error)
    finally:
        os._exit(code)
