"""What the tests on the rig's Slurm share. They run side by side, so each touches only its own jobs."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from pathlib import Path

from harness import until

SLURM = ("cluster=slurm", "hardware.gpus=0")
HELD = "cluster.sbatch.hold=true"
# Over half of a node's memory, so that a second such job fits only by preempting it.
PREEMPTIBLE = ("cluster.partition=low", "hardware.memory=17G")
TRUE = ("job=script", "job.command=[/bin/true]")
# Says that it is up, and then waits for the file `gate` in the project. It exits at TERM.
GATED = """
    echo "up in attempt $LAUNCHER_ATTEMPT"
    while [ ! -e "$GATE" ]; do sleep 0.2; done
    echo through
"""


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def field(job_id, name):
    return call("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={name}:200")


def final_state(job_id):
    """Slurm's state of a job, once it is neither queued nor running."""
    while (state := field(job_id, "State")) in ("PENDING", "RUNNING", "SIGNALING", "COMPLETING"):
        time.sleep(0.3)
    return state


def jobs_of(project):
    listing = call("squeue", "--noheader", "--array", "--states=all", "--format=%i %o")
    return [line.split()[0] for line in listing.splitlines() if f"{project.dir}/" in line]


@contextlib.contextmanager
def turn_to_preempt():
    with open(Path(os.environ["SLURM_CONF"]).with_name("preemption.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def preempt(run):
    node = call("scontrol", "show", "hostnames", field(run["slurm_job_id"], "NodeList")).split()[-1]
    call("sbatch", "--partition=high", f"--nodelist={node}", "--mem=17G", "--output=/dev/null", "--wrap=true")


def gated(project, **keys):
    project.env["GATE"] = str(project.dir / "gate")
    return project.job(GATED, suffix=".sh", **keys)


def log_of(run, attempt=1):
    path = Path(run["dir"], ".launcher", f"attempt-{attempt}", "log")
    return path.read_text() if path.exists() else ""


def until_logged(run, text, attempt=1):
    try:
        until(lambda: text in log_of(run, attempt), timeout=200)
    except AssertionError as error:
        logs = {path.parent.name: path.read_text()[-1000:] for path in Path(run["dir"]).glob(".launcher/attempt-*/log")}
        queue = call("squeue", "--format=%i %P %T %R %Z")
        raise AssertionError(f"attempt {attempt} never logged {text!r}\n{logs}\n{queue}") from error


def attempts(project, run):
    return project.json("show", run["id"])[0]["attempts"]


def endings(project, run):
    return [(attempt["state"], attempt["cause"]) for attempt in attempts(project, run)]


def wrapped(project, **scripts):
    """Variables that put shell lines in front of Slurm's commands. $REAL is the command, and $HERE is for notes."""
    folder = project.dir.parent / "wrappers"
    folder.mkdir()
    for name, lines in scripts.items():
        (folder / name).write_text(f'#!/bin/bash\nREAL={shutil.which(name)} HERE={folder}\n{lines}\nexec $REAL "$@"\n')
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{project.env['PATH']}", "WRAPPERS": str(folder)}


def always_signaling(project):
    """Slurm shows this in place of RUNNING until the node has answered a signal, as it does before a time limit."""
    lines = 'set -o pipefail; $REAL "$@" | sed s/RUNNING/SIGNALING/; exit'
    return wrapped(project, scontrol=lines, squeue=lines)
