"""Keep max_parallel when a command has more Jobs than that. The extra ones are created suspended, and resumed in turn.

They have their Secrets from the start, so whoever resumes one needs nothing of the launching shell.
The sweep's `backlog` file lists all of the command's Jobs.
"""

import os
from typing import Any

from launcher.base import records
from launcher.base.locks import turn
from launcher.executors.kubernetes import api
from launcher.executors.kubernetes.submission import HELD, QUEUE_LABEL, Batch, has_ended, of_results, read_batch
from launcher.runs.sweep import SweepFolder
from launcher.transport.kubectl import ApiError

_BACKLOG = "backlog"
_TRIES = 3


def note(sweep: SweepFolder, names: list[str]) -> None:
    with turn(sweep.file("sending")), open(sweep.file(_BACKLOG), "a") as file:
        file.writelines(f"{name}\n" for name in names)


def send(sweep: SweepFolder) -> None:
    """Resume held Jobs, in order, as far as there is room."""
    with turn(sweep.file("sending")):
        names = dict.fromkeys(records.read_text(sweep.file(_BACKLOG)).split())
        found = (read_batch(sweep.results_dir, name) for name in names)
        wanted = [each for each in found if each and each.is_wanted(sweep.results_dir)]
        jobs = {}
        for namespace in {batch.namespace for batch in wanted}:
            listed = api.request("GET", api.path_of(namespace, "jobs") + of_results(sweep.results_dir))["items"]
            jobs.update({job["metadata"]["name"]: job for job in listed if not has_ended(job)})
        live = [batch for batch in wanted if batch.name in jobs]
        held = [batch for batch in live if is_held(jobs[batch.name])]
        while held and len(live) - len(held) < int(jobs[held[0].name]["metadata"]["annotations"][HELD]):
            _resume(held.pop(0))
        if names and not held:
            os.unlink(sweep.file(_BACKLOG))


def is_held(job: Any) -> bool:
    return HELD in job["metadata"].get("annotations", {})


def _resume(batch: Batch) -> None:
    """Let the Job start, or hand it to Kueue, which then decides when."""
    path = api.path_of(batch.namespace, "jobs", batch.name)
    for left in reversed(range(_TRIES)):
        job = api.request("GET", path)
        notes = job["metadata"]["annotations"]
        del notes[HELD]
        if queue := notes.pop(f"{HELD}-queue", None):
            job["metadata"]["labels"][QUEUE_LABEL] = queue
        job["spec"]["suspend"] = bool(queue)
        try:
            api.request("PUT", path, job)
            return
        except ApiError as error:
            if error.reason != "Conflict" or not left:  # the controller has written to it meanwhile
                raise
