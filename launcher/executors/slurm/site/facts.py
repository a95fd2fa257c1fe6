"""What a Slurm cluster has and allows, and how to read that from its commands' answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import field
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.executors.slurm.site.limits import Cap, parse_time
from launcher.hardware.gres import parse_gres

# Slurm shows a flag in place of the state. SIGNALING lasts until the node has answered, as before each time limit.
RUNNING = ("RUNNING", "SIGNALING", "RESIZING", "STOPPED")


@dataclass(frozen=True)
class Shape:
    """Nodes that are alike, whether or not they are up just now."""

    count: int
    cpus: int
    memory_bytes: Optional[int] = None
    gpus: dict[str, int] = field(default_factory=dict, hash=False)  # by type; "" for those that have none

    def gpus_of(self, gpu_type: Optional[str]) -> int:
        return self.gpus.get(gpu_type, 0) if gpu_type else sum(self.gpus.values())


@dataclass(frozen=True)
class PerNode:
    """What a job gets on a node unless it asks, and the most that it may ask for. Memory is in bytes."""

    default_cpus_per_gpu: Optional[int] = None
    default_memory_per_gpu: Optional[int] = None
    default_memory_per_cpu: Optional[int] = None
    default_memory: Optional[int] = None
    max_cpus: Optional[int] = None
    max_memory_per_cpu: Optional[int] = None
    max_memory: Optional[int] = None
    is_exclusive: bool = False


@dataclass(frozen=True)
class Partition:
    name: str
    shapes: tuple[Shape, ...] = ()
    max_time_s: Optional[int] = None  # None, like the next two, where there is none
    default_time_s: Optional[int] = None
    max_nodes: Optional[int] = None
    state: str = "UP"  # DOWN takes jobs but starts none; DRAIN and INACTIVE take none
    is_default: bool = False
    per_node: PerNode = PerNode()
    grace_s: int = 0  # how long a preempted job runs on
    qos: Optional[str] = None  # the partition's own
    caps: tuple[Cap, ...] = ()  # on this user's jobs, under the QOS that they name or get by default
    other_qos: tuple[str, ...] = ()  # that a job which names none may use instead
    max_submitted: Optional[int] = None  # this user's jobs, queued or running


@dataclass(frozen=True)
class SlurmFacts:
    partitions: tuple[Partition, ...] = ()
    max_array_size: int = 1000  # tasks in one array; 0 where the site has no arrays
    shell_partition: Optional[str] = None  # $SBATCH_PARTITION
    missing: Optional[str] = None  # a Slurm program that is not on PATH
    error: Optional[str] = None  # why the cluster could not be read
    cluster: Optional[str] = None
    named_cluster: Optional[str] = None  # by --clusters or its variables
    edits_jobs: bool = False  # a plugin may choose a job's partition and QOS
    plain_route: Optional[str] = None  # the partition that Slurm chose for a test job, and for one with a GPU
    gpu_route: Optional[str] = None
    counts_memory: bool = True  # as something to share out
    signals_preemption: bool = False  # with the job's own --signal
    limits_unknown: bool = False  # the accounting enforces limits, and could not be read


def parse_config(text: str) -> dict[str, str]:
    """The settings that `scontrol show config` prints, without those that are unset."""
    settings = re.findall(r"^(\w+) *= *(.*?) *$", text, re.MULTILINE)
    return {name: value for name, value in settings if value not in ("(null)", "")}


def parse_fields(line: str) -> dict[str, str]:
    """The NAME=VALUE words of a line of scontrol. The first of each, since a later comment may hold anything."""
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line.partition("\n")[0])))


def parse_partitions(
    text: str, shapes: Mapping[str, tuple[Shape, ...]], config: Optional[Mapping[str, str]] = None
) -> tuple[Partition, ...]:
    return tuple(
        Partition(
            name=record["PartitionName"],
            shapes=shapes.get(record["PartitionName"], ()),
            max_time_s=parse_time(record.get("MaxTime", "")) or None,
            default_time_s=parse_time(record.get("DefaultTime", "")) or None,
            max_nodes=_number(record.get("MaxNodes", "")),
            state=record.get("State", "UP"),
            is_default=record.get("Default") == "YES",
            per_node=_per_node(record, config or {}),
            grace_s=0 if record.get("PreemptMode") == "OFF" else _number(record.get("GraceTime", "")) or 0,
            qos=record["QoS"] if record.get("QoS", "N/A") != "N/A" else None,
        )
        for record in map(parse_fields, text.splitlines())
        if "PartitionName" in record
    )


def _per_node(partition: Mapping[str, str], config: Mapping[str, str]) -> PerNode:
    def memory(prefix: str) -> tuple[Optional[int], Optional[int]]:
        """Per CPU and per node. A partition that sets either hides both of the cluster's."""
        own, common = (
            (_bytes(source.get(f"{prefix}MemPerCPU", "")), _bytes(source.get(f"{prefix}MemPerNode", "")))
            for source in (partition, config)
        )
        return own if any(own) else common

    per_gpu = dict(re.findall(r"(\w+)=(\d+)", f"{config.get('JobDefaults')},{partition.get('JobDefaults')}"))
    return PerNode(
        _number(per_gpu.get("DefCpuPerGPU", "")),
        _bytes(per_gpu.get("DefMemPerGPU", "")),
        *memory("Def"),
        _number(partition.get("MaxCPUsPerNode", "")),
        *memory("Max"),
        partition.get("OverSubscribe") == "EXCLUSIVE",
    )


def parse_nodes(text: str, examples: str = "") -> dict[str, tuple[Shape, ...]]:
    """Partition to shapes, from a line for each node of each partition.

    `examples` is what scontrol shows of some nodes. What those keep for the system is taken off all that are alike.
    """
    rows = [line.strip().split("|") for line in dict.fromkeys(text.splitlines()) if line.count("|") == 4]
    shown = {fields.get("NodeName"): fields for fields in map(parse_fields, examples.splitlines())}
    alike = {tuple(row[2:]): shown[row[1]] for row in rows if row[1] in shown}
    counts: dict[str, Counter[tuple[int, int, tuple[tuple[str, int], ...]]]] = defaultdict(Counter)
    for partition, _, cpus, megabytes, gres in rows:
        fields = alike.get((cpus, megabytes, gres), {})
        usable = (_number(megabytes) or 0) - (_number(fields.get("MemSpecLimit", "")) or 0)
        gpus = tuple(sorted((kind, count) for kind, count in parse_gres(gres).items() if count))
        counts[partition][_number(fields.get("CPUEfctv", cpus)) or 0, usable, gpus] += 1
    # Slurm says 1 MB for a node whose memory was never configured.
    return {
        partition: tuple(Shape(n, cpus, mb << 20 if mb > 1 else None, dict(gpus)) for (cpus, mb, gpus), n in of.items())
        for partition, of in counts.items()
    }


def parse_array_size(config: str) -> int:
    """The most tasks in one array.

    MaxArraySize caps the index, which starts at 0, and max_array_tasks the number of tasks.
    """
    found = re.findall(r"(?:^MaxArraySize\s*=\s*|\bmax_array_tasks=)(\d+)", config, re.MULTILINE)
    return min(map(int, found), default=SlurmFacts.max_array_size)


def _number(text: str) -> Optional[int]:
    return int(text.rstrip("+")) if text.rstrip("+").isdecimal() else None


def _bytes(megabytes: str) -> Optional[int]:
    return (_number(megabytes) or 0) << 20 or None
