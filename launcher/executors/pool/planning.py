"""The executors `local` and `pool` at planning: the machine's own GPUs answer for what is unset."""

from collections import Counter
from typing import Any

from launcher.base.frozen import dataclass
from launcher.config import schema
from launcher.config.units import size_text
from launcher.config.values import Tree
from launcher.executors.requests import Requests, Target
from launcher.hardware.facts import Gpu, Machine
from launcher.plan.report import Report
from launcher.plan.sections.resources import build_resources, count_of, least_gpu, usable_gpus
from launcher.runs.spec import Cluster, Resources

_KEYS = ("devices", "jobs_per_gpu", "slots", "rented")


@dataclass(frozen=True)
class PoolRequests(Requests):
    name: str

    def own_keys(self) -> tuple[str, ...]:
        return _KEYS

    def target(self, report: Report, section: schema.Cluster, machine: Machine, project: str) -> Target:
        return PoolTarget(_build_cluster(report, section, machine), machine)

    def runtime_objection(self, runtime: str) -> str | None:
        if runtime != "pyxis":
            return None
        return f"pyxis is a part of Slurm, but cluster.executor is {self.name}. Use cluster=slurm, or another runtime."


@dataclass(frozen=True)
class PoolTarget(Target):
    machine: Machine

    def with_facts(self, report: Report, hardware: Tree, asked: Tree) -> Tree:
        cluster, machine, gpus = self.cluster, self.machine, asked.get("gpus", "auto")
        count = self._gpu_count(gpus)
        usable = usable_gpus(cluster, machine) if count else []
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

    def resources(self, report: Report, hardware: schema.Hardware, distributed: str) -> Resources:
        if hardware.nodes != 1:
            cause = f"is {hardware.nodes}, but {self.cluster.executor} runs use one machine."
            report.refuse("hardware.nodes", f"{cause} Use 1, or cluster=slurm.")
        return build_resources(report, hardware, self._gpu_count(hardware.gpus), nodes=1)

    def _gpu_count(self, gpus: Any) -> Any:
        there = len(self.cluster.devices)
        return there if gpus == "all" else min(1, there) if gpus == "auto" else gpus


def _build_cluster(report: Report, cluster: schema.Cluster, machine: Machine) -> Cluster:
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
        jobs_per_gpu=count_of(report, "cluster.jobs_per_gpu", cluster.jobs_per_gpu, 1) or 1,
        slots=count_of(report, "cluster.slots", cluster.slots, 1),
    )


def make(name: str) -> Requests:
    return PoolRequests(name)
