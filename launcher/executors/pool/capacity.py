"""Check that a run fits the machine of a local or pool executor."""

from collections.abc import Iterator

from launcher.hardware.facts import Machine
from launcher.hardware.gpus import interface, match_device
from launcher.runs.spec import Cluster, Resources

_GIB = 2**30


def misfits(need: Resources, cluster: Cluster, machine: Machine) -> Iterator[tuple[str, str]]:
    """Each key by which a run does not fit the machine, and what is wrong with it."""
    if machine.driver or machine.visible is not None:
        for device in cluster.devices:
            if not match_device(device, machine.gpus):
                known = ", ".join(gpu.id for gpu in machine.gpus) or "none"
                where = (
                    f"on {machine.host}" if machine.visible is None else f"in CUDA_VISIBLE_DEVICES={machine.visible}"
                )
                yield "cluster.devices", f"GPU {device} is not {where}. Choose from: {known}."
    have = len(cluster.devices)
    if need.gpus > have:
        pool = "the pool" if cluster.executor == "pool" else machine.host
        fix = f"Use hardware.gpus={have}." if have else "Use hardware=cpu, or name GPUs with cluster.devices=[0,1]."
        yield "hardware.gpus", f"a run needs {need.gpus}, but {pool} has {have or 'no'} GPU{'s' * (have != 1)}. {fix}"
    if need.cpus and need.cpus > machine.cpus:
        yield "hardware.cpus", f"{need.cpus} is more than the {machine.cpus} usable on {machine.host}. Ask for fewer."
    if need.memory_bytes and machine.memory_bytes and need.memory_bytes > machine.memory_bytes:
        sizes = f"{need.memory_bytes / _GIB:.1f} GiB is more than the {machine.memory_bytes / _GIB:.1f} GiB"
        yield "hardware.memory", f"{sizes} usable on {machine.host}. Ask for less."


def cautions(need: Resources, cluster: Cluster, machine: Machine) -> Iterator[str]:
    if not (need.gpus or machine.driver or machine.visible is not None) and interface() in ("nvidia", "wsl"):
        yield (
            f"{machine.host} seems to have GPUs, but no driver lists them, so runs get no lease and may meet on one. "
            "To lease them, and to use them in a container, name them: cluster.devices=[0,1] hardware.gpus=1."
        )
    if not (need.gpus and need.vram_bytes):
        return
    for gpu in filter(None, (match_device(device, machine.gpus) for device in cluster.devices)):
        if gpu.memory_bytes and gpu.memory_bytes < 0.85 * need.vram_bytes:  # cards report less than is advertised
            sizes = f"{gpu.memory_bytes / _GIB:.0f} GiB, less than hardware.vram ({need.vram_bytes / _GIB:.0f} GiB)"
            yield f"GPU {gpu.id} ({gpu.name}) has {sizes}."
