"""Create Jobs, so that a failure halfway loses nothing."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, Optional

from launcher.base import codec, process, records
from launcher.base.problems import Problem
from launcher.executors.interface import CheckResult, Claim, Submission
from launcher.executors.kubernetes import api, backlog
from launcher.executors.kubernetes.submission import JOB, SENT, Batch, Sent, folder_of
from launcher.runs.folder import JobIndex, Owner
from launcher.runs.sweep import SweepFolder
from launcher.transport import bundle
from launcher.transport.kubectl import ApiError


def try_out(submissions: list[Submission]) -> CheckResult:
    """Show each distinct request to the server's own dry run."""
    found, refusals = CheckResult(), dict[str, Optional[str]]()
    for submission in submissions:
        batch = codec.decode(Batch, submission.details)
        request = repr(batch.job["spec"]["template"]).replace(batch.name, "")
        if request not in refusals:
            refusals[request] = why_refused(batch)
        if why := refusals[request]:
            message = f"the server's dry run refuses it: {why}. Check hardware.*, cluster.pod and .priority_class."
            found.problems.extend(Problem("cluster", message, member) for member in submission.members)
        if backlog.is_held(batch.job) and not batch.job["spec"]["template"]["spec"].get("automountServiceAccountToken"):
            found.notes[:] = [f"As {api.NO_ACCOUNT}, runs beyond max_parallel start only while `launcher wait` runs."]
    return found


def why_refused(batch: Batch, *, with_pod: bool = True) -> Optional[str]:
    """What the server has against the Job, or against its pod, which the Job's own check leaves to later."""
    pod = {"apiVersion": "v1", "kind": "Pod", **batch.job["spec"]["template"]}
    pod["metadata"] = {**pod["metadata"], "name": f"{batch.name}-trial"}
    for kind, manifest in [("jobs", batch.job), ("pods", pod)] if with_pod else [("jobs", batch.job)]:
        try:
            api.request("POST", f"{api.path_of(batch.namespace, kind)}?dryRun=All&fieldValidation=Strict", manifest)
        except ApiError as error:
            if error.reason != "AlreadyExists" and "exceeded quota" not in str(error):  # a full quota means waiting
                return str(error)
    return None


def submit(submissions: list[Submission], sweep: SweepFolder, claim: Claim) -> Iterator[tuple[int, Optional[str]]]:
    """Claim each Job's members and create it. Yields those that the server took, unless they are held."""
    results_dir, batches = sweep.results_dir, [codec.decode(Batch, each.details) for each in submissions]
    bundle.install(results_dir)
    me, error, names = process.identify(os.getpid()), None, [batch.name for batch in batches]
    for submission, batch in zip(submissions, batches):
        is_held = backlog.is_held(batch.job)
        if is_held and not sweep.has("backlog"):
            backlog.note(sweep, names)
        folder, won, sent = folder_of(results_dir, batch.name), [], Sent(time.time(), "the launcher was stopped")
        os.makedirs(folder, exist_ok=True)
        try:
            for index, member in enumerate(submission.members):
                if claim(member, Owner(me, f"{folder}/{JOB}", job=JobIndex(batch.namespace, batch.name, index))):
                    won.append(index)
                    if len(won) == 1:  # not sooner: a command that won them all has the same folder
                        for name in os.listdir(folder):  # left by the same runs before --rerun
                            os.unlink(f"{folder}/{name}")
                        records.write(f"{folder}/{JOB}", batch)
            error = error or (_create(batch) if won else None)
            sent = Sent(time.time(), error)
        finally:
            if won:
                records.write(f"{folder}/{SENT}", sent)
        if not (error or is_held):
            yield from ((submission.members[index], f"{batch.name}_{index}") for index in won)
    if batches and backlog.is_held(batches[-1].job):  # a worker that found nothing held yet has removed it
        backlog.note(sweep, names)


def _create(batch: Batch) -> Optional[str]:
    """Create the Job, and then what goes with it. Returns why that failed."""
    try:
        job = _create_afresh(batch.namespace, batch.job)
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": batch.name, "uid": job["metadata"]["uid"]}
        values = {name: os.environ[name] for name in batch.variables if name in os.environ}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": batch.name}, "stringData": values}
        for manifest in (secret, *batch.manifests[1:]) if batch.variables else batch.manifests[1:]:
            metadata = {**manifest["metadata"], "ownerReferences": [owner]}
            _create_afresh(batch.namespace, {**manifest, "metadata": metadata})
    except ApiError as error:
        with contextlib.suppress(ApiError):  # a request that got no answer may have been carried out
            api.delete(batch.namespace, "jobs", batch.name)
        return str(error)
    return None


def _create_afresh(namespace: str, manifest: dict[str, Any]) -> Any:
    """An object of the same name is left from the same runs before --rerun."""
    kind = f"{manifest['kind'].lower()}s"
    try:
        return api.request("POST", api.path_of(namespace, kind), manifest)
    except ApiError as error:
        if error.reason != "AlreadyExists":
            raise
    api.delete(namespace, kind, manifest["metadata"]["name"])
    return api.request("POST", api.path_of(namespace, kind), manifest)
