"""The cluster and hardware sections, read against the facts of a machine."""

from collections import Counter
from typing import Any

from launcher.config import schema
from launcher.config.units import size_bytes, size_text
from launcher.config.values import Tree
from launcher.hardware.facts import Gpu, Machine
from launcher.plan.report import Report
from launcher.runs.spec import Cluster, Resources

_LARGEST_COUNT = 1_000_000
_MACHINE_KEYS = ("devices", "jobs_per_gpu", "slots", "rented")
_SLURM_KEYS = (
    "account",
    "partition",
    "qos",
    "job_name_prefix",
    "timeouts",
    "max_parallel",
    "sbatch",
    "srun_args",
    "setup",
    "python",
)


def build_cluster(report: Report, cluster: schema.Cluster, machine: Machine) -> Cluster:
    is_slurm = cluster.executor == "slurm"
    for key in _MACHINE_KEYS if is_slurm else _SLURM_KEYS:
        if getattr(cluster, key) != schema.DEFAULTS["cluster"][key] and not (key == "python" and cluster.ssh_tunnel):
            fix = "Slurm places runs by hardware.*; remove it." if is_slurm else "Use cluster=slurm, or remove it."
            report.refuse(f"cluster.{key}", f"would do nothing, as cluster.executor is {cluster.executor}. {fix}")
    if is_slurm:
        return Cluster(executor="slurm")
    given = cluster.devices
    if given is None:
        devices = [gpu.id for gpu in machine.gpus]
    else:
        words = [word.strip() for item in ([given] if isinstance(given, str) else given) for word in item.split(",")]
        devices = [str(int(word)) if word.isdecimal() and len(word) < 10 else word for word in words if word]
    for device, count in Counter(devices).items():
        if count > 1:
            fix = "To put several runs on a GPU, set cluster.jobs_per_gpu."
            report.refuse("cluster.devices", f"{device} is listed {count} times. {fix}")
        elif given is not None and not (device.isdecimal() or device.startswith(("GPU-", "MIG-"))):
            report.refuse("cluster.devices", f"{device!r} is not a GPU's number or UUID. Write a list: [0,1].")
    return Cluster(
        executor=cluster.executor,
        devices=tuple(dict.fromkeys(devices)),
        jobs_per_gpu=_count(report, "cluster.jobs_per_gpu", cluster.jobs_per_gpu, 1) or 1,
        slots=_count(report, "cluster.slots", cluster.slots, 1),
    )


def with_facts(hardware: Tree, gpus: Any, cluster: Cluster, machine: Machine) -> Tree:
    """The hardware section as `${hardware.*}` sees it: the machine answers for what is unset."""
    count = _gpu_count(gpus, cluster)
    usable = _usable(cluster, machine) if count else []
    gpu = (least_gpu(cluster, machine) if count else None) or Gpu("")
    bf16 = {each.bf16 for each in usable}
    facts = {
        "cpus": machine.cpus,
        "memory": machine.memory_bytes and size_text(machine.memory_bytes),
        "gpu_name": gpu.name,
        "gpu_type": None,
        "vram": gpu.memory_bytes and size_text(gpu.memory_bytes),
        "precision": "bf16" if bf16 == {True} else "fp16" if False in bf16 else "fp32",
    }
    filled = {**facts, **{key: value for key, value in hardware.items() if value is not None or key not in facts}}
    return {**filled, "gpus": count} if gpus in ("auto", "all") else filled


def least_gpu(cluster: Cluster, machine: Machine) -> Gpu | None:
    """A run may land on any card, so the least of them decides."""
    return min(_usable(cluster, machine), key=lambda each: each.memory_bytes or 0, default=None)


def _usable(cluster: Cluster, machine: Machine) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if gpu.id in cluster.devices or gpu.uuid in cluster.devices]


def build_resources(report: Report, hardware: schema.Hardware, cluster: Cluster, distributed: str) -> Resources:
    nodes = 1
    if cluster.executor == "slurm":
        nodes = _count(report, "hardware.nodes", hardware.nodes, 1) or 1
        if nodes > 1 and distributed == "none":
            fix = "Set it to torchrun, ranks (a task a GPU) or nodes (the command once a node)."
            report.refuse("job.distributed", f"is none, so all but one of {nodes} nodes would idle. {fix}")
    elif hardware.nodes != 1:
        fix = "Use 1, or cluster=slurm."
        report.refuse("hardware.nodes", f"is {hardware.nodes}, but {cluster.executor} runs use one machine. {fix}")
    return Resources(
        gpus=_count(report, "hardware.gpus", _gpu_count(hardware.gpus, cluster), 0) or 0,
        nodes=nodes,
        cpus=_count(report, "hardware.cpus", hardware.cpus, 1),
        memory_bytes=_size(report, "hardware.memory", hardware.memory),
        gpu_name=hardware.gpu_name,
        vram_bytes=_size(report, "hardware.vram", hardware.vram),
        gpu_type=hardware.gpu_type or None,
        price_per_hour=positive(report, "hardware.price_per_hour", hardware.price_per_hour),
    )


def at_least(report: Report, key: str, value: int | None, least: int) -> int | None:
    if value is None or value >= least:
        return value
    report.refuse(key, f"{value} is too low. Use {least} or more.")
    return None


def _count(report: Report, key: str, value: int | None, least: int) -> int | None:
    if value is None or value <= _LARGEST_COUNT:
        return at_least(report, key, value, least)
    report.refuse(key, f"is over {_LARGEST_COUNT:,}, which no machine has room for. Use a smaller number.")
    return None


def positive(report: Report, key: str, value: float | None) -> float | None:
    if value is None or value > 0:
        return value
    report.refuse(key, f"{value:g} is too low. Use an amount above 0, or null for none.")
    return None


def _gpu_count(gpus: Any, cluster: Cluster) -> Any:
    return len(cluster.devices) if gpus == "all" else min(1, len(cluster.devices)) if gpus == "auto" else gpus


def _size(report: Report, key: str, text: str | None) -> int | None:
    try:
        return None if text is None else size_bytes(text)
    except ValueError as error:
        report.refuse(key, str(error))
        return None
