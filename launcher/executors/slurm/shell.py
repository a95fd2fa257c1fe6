"""A shell in an interactive job. srun holds the job, so Slurm ends it whenever srun ends or dies."""

import glob
import itertools
import json
import math
import os
import shlex
import signal
import sys
from dataclasses import replace
from typing import Any

from launcher.base import codec, records
from launcher.executors.slurm import commands, setup
from launcher.executors.slurm.allocation import on_this_node, own_job_id
from launcher.executors.slurm.script import request_of
from launcher.executors.slurm.submission import SCRIPT
from launcher.runs.spec import RunSpec
from launcher.snapshots.relocate import relocated
from launcher.transport import bundle
from launcher.worker.shell.attached import exit_on_hangup, run_attached
from launcher.worker.shell.request import Shell, say, snapshot_of, spec_of
from launcher.worker.shell.session import attend

_DEFAULT_MINUTES = 60
# What srun lacks, and what would delay the shell or take its terminal away.
_FOR_BATCH_JOBS = (
    "requeue", "no-requeue", "output", "error", "input", "open-mode", "export-file", "get-user-env", "wait-all-nodes",
    "kill-on-invalid-dep", "ignore-pbs", "batch", "begin", "dependency", "hold", "deadline", "time-min", "mail-type",
    "mail-user", "signal", "array", "ntasks", "chdir",
)  # fmt: skip
_FROM_VARIABLES = ("account", "partition", "qos", "reservation", "constraint")  # sbatch reads them; srun would not
_SHORT = {"A": "account", "p": "partition", "q": "qos", "C": "constraint", "w": "nodelist", "x": "exclude"}
_INPUT_FD = 196  # keeps the terminal from cluster.setup, and for a worker that the script starts in the background


def srun_command(shell: Shell, spec: RunSpec) -> list[str]:
    flags = sorted((flag, value) for flag, value in _flags(shell, spec).items() if value is not None)
    options = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags]
    attached = ["--pty"] if os.isatty(0) else []
    return ["srun", *options, *request_of(spec).srun_args, *attached, "/bin/bash", f"{shell.own_dir}/{SCRIPT}"]


def open_shell(shell: Shell, spec: RunSpec) -> int:
    worker = [request_of(spec).python, bundle.install(shell.results_dir), __name__, codec.dumps(shell)]
    lines = setup.script_lines(spec, shell.own_dir, f"{shlex.join(worker)} <&{_INPUT_FD} {_INPUT_FD}<&-")
    script = f"{shell.own_dir}/{SCRIPT}"
    os.makedirs(shell.own_dir)
    try:
        records.write_bytes(script, os.fsencode("\n".join([f"exec {_INPUT_FD}<&0 </dev/null", *lines, ""])))
        say(f"waiting for Slurm to give a node for {_flags(shell, spec)['time']} min. Ctrl-C gives up.")
        return run_attached(srun_command(shell, spec), commands.environment(os.environ), is_relay=True)
    finally:
        for path in (script, *glob.glob(f"{glob.escape(shell.own_dir)}/setup-*")):  # a setup that was cut short
            records.remove(path)


def _flags(shell: Shell, spec: RunSpec) -> dict[str, Any]:
    """The run's request for one of its nodes, all of it given to one task."""
    inherited = {flag: os.environ.get(f"SBATCH_{flag.upper()}") for flag in _FROM_VARIABLES}
    given = {**request_of(spec).flags, **_directives(spec)}
    flags: dict[str, Any] = {"export": "ALL", **inherited, **given, **dict.fromkeys(_FOR_BATCH_JOBS)}
    for flag in ("cpus-per-task", "gpus-per-task"):
        if flags.get(flag):
            kind, colon, count = str(flags[flag]).rpartition(":")
            flags[flag] = f"{kind}{colon}{int(count) * int(flags.get('ntasks-per-node') or 1)}"
    if flags.get("gpus"):  # of all nodes
        flags["gpus"] = "".join([*str(flags["gpus"]).rpartition(":")[:2], str(spec.resources.gpus)])
    if spec.resources.nodes > 1:
        flags["nodelist"] = None
    snapshot = snapshot_of(shell)
    workdir = (relocated(spec, snapshot) if snapshot else spec).program.workdir  # where cluster.setup runs
    return {
        **flags,
        "job-name": f"{flags.get('job-name') or spec.name}-shell",
        "nodes": 1,
        "ntasks": 1,
        "ntasks-per-node": 1,
        "time": _minutes(shell, spec),
        "chdir": workdir if os.path.isdir(workdir) else shell.results_dir,
    }


def _directives(spec: RunSpec) -> dict[str, Any]:
    """The flags of the #SBATCH lines that cluster.setup starts with."""
    lines = (shlex.split(line.removeprefix("#SBATCH"), comments=True) for line in setup.directives(spec))
    words, flags = list(itertools.chain(*lines)), dict[str, Any]()
    for word, following in zip(words, [*words[1:], "-"]):
        name, _, value = word[2:].partition("=") if word.startswith("--") else (_SHORT.get(word[1:2], ""), "", word[2:])
        if word.startswith("-") and name:
            flags[name] = value or following.startswith("-") or following
    return flags


def _minutes(shell: Shell, spec: RunSpec) -> int:
    limit_s = spec.limits.max_runtime_s
    minutes = math.ceil(limit_s / 60) if limit_s else _DEFAULT_MINUTES
    return minutes if shell.time_s else min(minutes, _DEFAULT_MINUTES)


def main() -> int:
    """On the node, after cluster.setup."""
    exit_on_hangup()
    shell = codec.decode(Shell, json.loads(sys.argv[1]))
    prepared = setup.outcome(shell.own_dir)
    if prepared.failure:
        say(prepared.failure)
        if not os.isatty(0):  # a person can look into it, but a script would go on without its environment
            return 1
    try:
        spec = spec_of(replace(shell, time_s=60 * _minutes(shell, spec_of(shell))))
        placement = replace(on_this_node(spec), job_id=own_job_id(), remarks=prepared.remarks)
        return attend(shell, setup.after_setup(spec), placement)
    except OSError as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
