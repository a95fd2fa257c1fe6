"""Group runs into job arrays, and render their scripts."""

import hashlib
import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Optional

from launcher.executors.slurm import setup
from launcher.executors.slurm.submission import Task, folder_of
from launcher.runs import codec
from launcher.runs.spec import RunSpec, Slurm
from launcher.transport import bundle


@dataclass(frozen=True)
class Array:
    token: str
    members: tuple[int, ...]  # indices into the runs that it was planned from
    tasks: tuple[Task, ...]
    flags: dict[str, Any]
    script: str
    throttle: Optional[int]
    after: Optional[int]  # the array that must end first, where there are more arrays than max_parallel
    cluster: Optional[str]


def plan_arrays(runs: list[RunSpec], tasks: list[Task], workdirs: list[str]) -> list[Array]:
    """`runs` share a results folder. Equal arguments give equal scripts, so a dry run shows the very ones."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, spec in enumerate(runs):
        groups[codec.dumps(spec.slurm), workdirs[index]].append(index)
    chunks = []
    for members in groups.values():
        size = max(1, _request(runs[members[0]]).max_array_size)
        chunks += [members[start : start + size] for start in range(0, len(members), size)]
    limit = min(filter(None, (_request(spec).max_parallel for spec in runs)), default=None)
    arrays = []
    for number, (members, throttle) in enumerate(zip(chunks, share(limit, [len(chunk) for chunk in chunks]))):
        spec, own = runs[members[0]], tuple(tasks[index] for index in members)
        token = hashlib.sha256(codec.dumps([spec.results_dir, spec.slurm, own]).encode()).hexdigest()[:16]
        flags = _flags(spec, token, workdirs[members[0]], len(members), throttle)
        after = number - limit if limit and number >= limit else None
        script = _render(spec, token, flags)
        arrays.append(Array(token, tuple(members), own, flags, script, throttle, after, _request(spec).cluster))
    return arrays


def share(limit: Optional[int], sizes: list[int]) -> list[Optional[int]]:
    """Split max_parallel among arrays by their size. Each gets at least one."""
    if limit is None or limit >= sum(sizes):
        return [None] * len(sizes)
    shares = [1] * len(sizes)
    for _ in range(limit - len(sizes)):
        shares[max(range(len(sizes)), key=lambda index: sizes[index] / shares[index])] += 1
    return list(shares)


def array_flag(indices: list[int], throttle: Optional[int]) -> str:
    whole = len(indices) > 1 and indices[-1] - indices[0] == len(indices) - 1
    return (f"{indices[0]}-{indices[-1]}" if whole else ",".join(map(str, indices))) + f"%{throttle}" * bool(throttle)


def _request(spec: RunSpec) -> Slurm:
    assert spec.slurm
    return spec.slurm


def _flags(spec: RunSpec, token: str, workdir: str, size: int, throttle: Optional[int]) -> dict[str, Any]:
    logs = folder_of(spec.results_dir, token).replace("%", "%%")
    flags: dict[str, Any] = {
        "chdir": workdir,
        "export": "ALL",  # secrets travel in the environment
        "open-mode": "append",
        "output": f"{logs}/%A_%a.log" if size > 1 else f"{logs}/%j.log",
        "signal": "B:URG@10",  # a backstop behind the worker's own deadline
    }
    if size > 1:
        flags["array"] = array_flag(list(range(size)), throttle)
    return {**flags, **_request(spec).flags}


def _render(spec: RunSpec, token: str, flags: dict[str, Any]) -> str:
    """The worker is the batch step itself, with no srun between it and Slurm's signals."""
    request, folder = _request(spec), folder_of(spec.results_dir, token)
    worker = shlex.join([request.python, bundle.path_in(spec.results_dir), "launcher.executors.slurm.batch", folder])
    options = [
        f"#SBATCH --{flag}" if value is True else f"#SBATCH --{flag}={shlex.quote(str(value))}"
        for flag, value in sorted(flags.items())
        if value is not None
    ]
    return "\n".join(["#!/bin/bash", *options, "", *setup.script_lines(spec, folder, worker), f"exec {worker}", ""])
