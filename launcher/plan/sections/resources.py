"""What all executors share in reading the cluster and hardware sections."""

from launcher.config import schema
from launcher.config.units import size_bytes
from launcher.executors.registry import PACKAGES
from launcher.executors.requests import requests
from launcher.hardware.facts import Gpu, Machine
from launcher.plan.report import Report
from launcher.runs.spec import Cluster, Resources

_LARGEST_COUNT = 1_000_000
_UNSET = schema.Cluster()
# The cluster keys that mean the same for every executor.
_COMMON_KEYS = (
    "executor", "ssh_tunnel", "mounts", "env_vars", "required_env_vars",
    "containers", "container_runtime", "container_args",
)  # fmt: skip


def refuse_other_keys(report: Report, cluster: schema.Cluster) -> None:
    """Refuse the keys that are set, but belong to another executor. Over ssh, each needs cluster.python."""
    chosen = requests(cluster.executor)
    for key, value in vars(cluster).items():
        is_used = key in _COMMON_KEYS or key in chosen.own_keys() or (key == "python" and cluster.ssh_tunnel)
        if not is_used and value != getattr(_UNSET, key):
            owners = " or ".join(name for name in PACKAGES if key in requests(name).own_keys())
            cause = f"would do nothing, as cluster.executor is {cluster.executor}, not {owners}."
            report.refuse(f"cluster.{key}", f"{cause} {chosen.other_key_fix}")


def least_gpu(cluster: Cluster, machine: Machine) -> Gpu | None:
    """The usable card with the least memory. It decides, because a run may land on any."""
    return min(usable_gpus(cluster, machine), key=lambda each: each.memory_bytes or 0, default=None)


def usable_gpus(cluster: Cluster, machine: Machine) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if gpu.id in cluster.devices or gpu.uuid in cluster.devices]


def build_resources(report: Report, hardware: schema.Hardware, gpus: int, nodes: int) -> Resources:
    return Resources(
        gpus=count_of(report, "hardware.gpus", gpus, 0) or 0,
        nodes=nodes,
        cpus=count_of(report, "hardware.cpus", hardware.cpus, 1),
        memory_bytes=size_of(report, "hardware.memory", hardware.memory),
        gpu_name=hardware.gpu_name,
        vram_bytes=size_of(report, "hardware.vram", hardware.vram),
        gpu_type=hardware.gpu_type or None,
        price_per_hour=positive(report, "hardware.price_per_hour", hardware.price_per_hour),
    )


def at_least(report: Report, key: str, value: int | None, least: int) -> int | None:
    if value is None or value >= least:
        return value
    report.refuse(key, f"{value} is too low. Use {least} or more.")
    return None


def count_of(report: Report, key: str, value: int | None, least: int) -> int | None:
    if value is None or value <= _LARGEST_COUNT:
        return at_least(report, key, value, least)
    report.refuse(key, f"is over {_LARGEST_COUNT:,}, which no machine has room for. Use a smaller number.")
    return None


def positive(report: Report, key: str, value: float | None) -> float | None:
    if value is None or value > 0:
        return value
    report.refuse(key, f"{value:g} is too low. Use an amount above 0, or null for none.")
    return None


def size_of(report: Report, key: str, text: str | None) -> int | None:
    try:
        return None if text is None else size_bytes(text)
    except ValueError as error:
        report.refuse(key, str(error))
        return None
