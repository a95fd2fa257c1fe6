"""Look at the machine that we are on."""

import os
import shutil
import subprocess
from typing import Optional

from launcher.hardware.facts import Machine
from launcher.hardware.gpus import find_gpus, visible_devices
from launcher.hardware.limits import shm_size, usable_cpus, usable_memory
from launcher.hardware.platform import find_platform

_RUNTIMES = ("apptainer", "singularity", "podman", "docker")
_SRUN_TIMEOUT_S = 10


def describe(executor: str, sbatch: Optional[dict[str, str]] = None) -> Machine:
    """A login node's GPUs and memory say nothing about the nodes, so for Slurm they are not looked at."""
    if executor != "slurm":
        return this_machine()
    from launcher.hardware.slurm_site import read_slurm  # every worker imports this module, and few get here

    slurm = read_slurm(os.environ, sbatch)
    runtimes = find_runtimes() + (("pyxis",) if not (slurm.missing or slurm.error) and _has_pyxis() else ())
    return Machine(os.uname().nodename, os.path.expanduser("~"), usable_cpus(), runtimes=runtimes, slurm=slurm)


def this_machine() -> Machine:
    driver, gpus = find_gpus(os.environ)
    return Machine(
        host=os.uname().nodename,
        home=os.path.expanduser("~"),
        cpus=usable_cpus(),
        memory_bytes=usable_memory(),
        shm_bytes=shm_size(),
        gpus=gpus,
        driver=driver,
        runtimes=find_runtimes(),
        visible=visible_devices(os.environ),
        platform=find_platform(os.environ),
    )


def find_runtimes() -> tuple[str, ...]:
    return tuple(name for name in _RUNTIMES if shutil.which(name))


def _has_pyxis() -> bool:
    """Pyxis is a plugin of srun, with no program of its own."""
    try:
        done = subprocess.run(
            ["srun", "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SRUN_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return b"--container-image" in done.stdout
