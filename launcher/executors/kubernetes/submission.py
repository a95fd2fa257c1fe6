"""The folder of one Job: `job.json`, `sent.json`, and what each index's pod has noted of its life."""

import hashlib
import os
from typing import Any, Optional
from urllib.parse import urlencode

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS, RunFolder
from launcher.runs.spec import Kubernetes, RunSpec
from launcher.runs.states import State
from launcher.runs.sweep import Member

JOB, SENT = "job.json", "sent.json"
RESULTS_LABEL, QUEUE_LABEL = "launcher/results", "kueue.x-k8s.io/queue-name"
MANAGED_BY_US = {"app.kubernetes.io/managed-by": "launcher"}
HELD = "launcher/held"  # annotates a suspended Job with the max_parallel that holds it back
# A pod's exit codes, besides 0. Any other is a fault of the pod's own, for which it is replaced a few times.
AGAIN, FINAL = 75, 70


@dataclass(frozen=True)
class Batch:
    """A submission's details, and its `job.json`."""

    name: str
    namespace: str
    tasks: tuple[Member, ...]  # by the Job's index; with several nodes, the one run
    nodes: int
    manifests: tuple[dict[str, Any], ...]  # the Job, and then what it owns
    variables: tuple[str, ...]  # those that its Secret holds, if they are set

    @property
    def job(self) -> dict[str, Any]:
        return self.manifests[0]

    def is_wanted(self, results_dir: str) -> bool:
        return any(is_wanted(results_dir, task) for task in self.tasks)


@dataclass(frozen=True)
class Sent:
    at: float
    error: Optional[str] = None  # why there is no Job
    is_hopeless: bool = False  # it was made, and deleted because its pods could never start


def request_of(spec: RunSpec) -> Kubernetes:
    assert spec.kubernetes
    return spec.kubernetes


def folder_of(results_dir: str, name: str) -> str:
    return f"{results_dir}/{RECORDS}/kubernetes/{name}"


def read_batch(results_dir: str, name: str) -> Optional[Batch]:
    return records.read(f"{folder_of(results_dir, name)}/{JOB}", Batch)


def is_wanted(results_dir: str, task: Member) -> bool:
    """Whether a run still needs its Job. One that is saving after a cancel does: deleting would cut its grace short."""
    folder = RunFolder(f"{results_dir}/{task.id}")
    listing = folder.look()
    last = folder.attempt(listing.attempt)
    own = last if last and last.launch == task.launch else None
    if listing.launch != task.launch or listing.completed:
        return False
    if own and own.state == State.RUNNING:
        return not listing.marked("kill")
    return not (listing.marked("cancel") or (own and not own.retry))


def results_label(results_dir: str) -> str:
    return hashlib.sha256(os.fsencode(results_dir)).hexdigest()[:16]


def of_results(results_dir: str) -> str:
    """The query that selects a results folder's Jobs or pods."""
    return "?" + urlencode({"labelSelector": f"{RESULTS_LABEL}={results_label(results_dir)}"})


def has_ended(job: Any) -> bool:
    return any(each["type"] in ("Complete", "Failed") for each in job["status"].get("conditions", ()))
