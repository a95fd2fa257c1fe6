"""Look at the machine that we are on."""

import os
import shutil

from launcher.hardware.facts import Machine
from launcher.hardware.gpus import find_gpus, visible_devices
from launcher.hardware.limits import shm_size, usable_cpus, usable_memory
from launcher.hardware.platform import find_platform

_RUNTIMES = ("apptainer", "singularity", "podman", "docker")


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
