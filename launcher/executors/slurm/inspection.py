"""Describe a Slurm cluster. A login node's GPUs and memory say nothing about the nodes, so they are not looked at."""

import os
import subprocess
from dataclasses import asdict

from launcher.executors.slurm.site.reading import read_slurm
from launcher.hardware.facts import Machine
from launcher.hardware.limits import usable_cpus
from launcher.hardware.machine import find_runtimes

_SRUN_TIMEOUT_S = 10


def inspect(flags: dict[str, str]) -> Machine:
    slurm = read_slurm(os.environ, flags)
    runtimes = find_runtimes() + (("pyxis",) if not (slurm.missing or slurm.error) and _has_pyxis() else ())
    return Machine(
        os.uname().nodename, os.path.expanduser("~"), usable_cpus(), runtimes=runtimes, scheduler=asdict(slurm)
    )


def _has_pyxis() -> bool:
    """Whether srun takes --container-image. Pyxis is a plugin of srun, with no program of its own."""
    try:
        done = subprocess.run(
            ["srun", "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SRUN_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"--container-image" in done.stdout
