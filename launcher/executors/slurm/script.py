"""Group runs into job arrays, and render their scripts."""

import hashlib
import json
import shlex
from typing import Any, Optional

from launcher.base import codec
from launcher.base.grouping import grouped
from launcher.executors.interface import Submission, Task, share
from launcher.executors.slurm import setup
from launcher.executors.slurm.submission import Array, folder_of
from launcher.runs.spec import RunSpec, Slurm
from launcher.runs.sweep import Member
from launcher.transport import bundle

_BATCH_STEP = "launcher.executors.slurm.batch"


def render_arrays(tasks: dict[int, Task]) -> list[Submission]:
    """Group the tasks into arrays. Each submission's text is its script, and its details are an Array."""
    groups = grouped(tasks, lambda index: (codec.dumps(tasks[index].spec.slurm), tasks[index].workdir))
    chunks = []
    for members in groups.values():
        size = max(1, request_of(tasks[members[0]].spec).max_array_size)
        chunks += [members[start : start + size] for start in range(0, len(members), size)]
    limit = min(filter(None, (request_of(task.spec).max_parallel for task in tasks.values())), default=None)
    submissions: list[Submission] = []
    for members, throttle in zip(chunks, share(limit, [len(chunk) for chunk in chunks])):
        first, own = tasks[members[0]], tuple(Member(tasks[index].id, tasks[index].launch) for index in members)
        spec = first.spec
        token = hashlib.sha256(codec.dumps([spec.results_dir, spec.slurm, own]).encode()).hexdigest()[:16]
        folder = folder_of(spec.results_dir, token)
        flags = {**own_flags(folder, first.workdir, len(members), throttle), **request_of(spec).flags}
        after = submissions[-limit].details["token"] if limit and len(submissions) >= limit else None
        array = Array(token, own, flags, throttle, after, request_of(spec).cluster)
        text = batch_script(spec, folder, flags, _BATCH_STEP)
        submissions.append(Submission(tuple(members), text, json.loads(codec.dumps(array))))
    return submissions


def array_flag(indices: list[int], throttle: Optional[int]) -> str:
    whole = len(indices) > 1 and indices[-1] - indices[0] == len(indices) - 1
    return (f"{indices[0]}-{indices[-1]}" if whole else ",".join(map(str, indices))) + f"%{throttle}" * bool(throttle)


def request_of(spec: RunSpec) -> Slurm:
    assert spec.slurm
    return spec.slurm


def own_flags(folder: str, workdir: str, size: int = 1, throttle: Optional[int] = None) -> dict[str, Any]:
    """What the script adds to a run's request."""
    logs = folder.replace("%", "%%")
    flags: dict[str, Any] = {
        "chdir": workdir,
        "export": "ALL",  # secrets travel in the environment
        "open-mode": "append",
        "output": f"{logs}/%A_%a.log" if size > 1 else f"{logs}/%j.log",
        "signal": "B:URG@10",  # a backstop behind the worker's own deadline
    }
    if size > 1:
        flags["array"] = array_flag(list(range(size)), throttle)
    return flags


def batch_script(spec: RunSpec, folder: str, flags: dict[str, Any], step: str) -> str:
    """The batch script. The module `step` is the batch step itself, with no srun between it and Slurm's signals."""
    worker = shlex.join([request_of(spec).python, bundle.path_in(spec.results_dir), "launcher.host.work", step, folder])
    options = [
        f"#SBATCH --{flag}" if value is True else f"#SBATCH --{flag}={shlex.quote(str(value))}"
        for flag, value in sorted(flags.items())
        if value is not None
    ]
    return "\n".join(["#!/bin/bash", *options, "", *setup.script_lines(spec, folder, worker), ""])
