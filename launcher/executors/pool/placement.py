"""Find room for a run on this machine."""

import math
import os
import time
from typing import Optional, Union

from launcher.base.frozen import dataclass
from launcher.executors.pool.leases import Lease, Leases
from launcher.hardware.facts import Gpu
from launcher.hardware.gpus import device_env, find_gpus, held_memory, match_device
from launcher.hardware.limits import usable_cpus, usable_memory
from launcher.runs.spec import Cluster, Resources, RunSpec
from launcher.worker.command.prepare import Placement

_RECHECK_BUSY_S = 2.0
_MOST_AT_ONCE = 4096  # slots, or runs on one GPU: each is a lock to try


@dataclass(frozen=True)
class Demand:
    """The part of a RunSpec that decides where it fits."""

    resources: Resources
    cluster: Cluster


class Placer:
    """With `owns_gpus`, a card is used even if another program holds its memory: waiting would be paid for."""

    def __init__(
        self, leases: Optional[Leases] = None, cpus: int = 0, memory: Optional[int] = None, *, owns_gpus: bool = False
    ) -> None:
        self.leases, self._owns_gpus = leases or Leases(), owns_gpus
        self._cpus, self._memory = cpus or usable_cpus(), memory or usable_memory()
        self._gpus: Optional[tuple[Gpu, ...]] = None
        self._no_gpus: Optional[dict[str, str]] = None  # the variables of a run that has none
        self._busy: dict[str, tuple[float, str]] = {}  # when a card was seen in use, and how to say so
        # Inside a Slurm allocation, CPU 0 and an unidentified GPU 0 are that allocation's own.
        job = os.environ.get("SLURM_JOB_ID")
        self._scope = f"job{job}-" if job else ""

    def place(self, demand: Union[Demand, RunSpec]) -> Optional[tuple[Placement, Lease]]:
        need, cluster = demand.resources, demand.cluster
        return self._on_gpus(need, cluster) if need.gpus else self._on_cpus(need, cluster)

    def waiting_for(self) -> Optional[str]:
        """Why nothing can be placed, where the cause lies outside the launcher."""
        return "waiting: " + ", ".join(why for _, why in self._busy.values()) if self._busy else None

    def _on_cpus(self, need: Resources, cluster: Cluster) -> Optional[tuple[Placement, Lease]]:
        slots = min(cluster.slots or 0, _MOST_AT_ONCE)
        lease: Optional[Lease] = Lease()
        threads = need.cpus
        if cluster.executor == "pool":
            by_memory = need.memory_bytes * self._cpus / self._memory if need.memory_bytes and self._memory else 1
            count = 1 if slots else min(self._cpus, max(need.cpus or 1, math.ceil(by_memory)))
            threads = threads or (max(1, self._cpus // slots) if slots else count)
            lease = self.leases.acquire([f"{self._scope}cpu-{index}" for index in range(slots or self._cpus)], count)
        if lease is None:
            return None
        if self._no_gpus is None:
            self._no_gpus = device_env((), os.environ)
        return Placement(variables=dict(self._no_gpus), threads=threads, locks=lease.fds), lease

    def _on_gpus(self, need: Resources, cluster: Cluster) -> Optional[tuple[Placement, Lease]]:
        if self._gpus is None:
            self._gpus = find_gpus(os.environ)[1]
        count = need.gpus
        cards: dict[str, tuple[str, Gpu]] = {}  # by UUID where known, since launchers may name one card differently
        for device in cluster.devices:
            gpu = match_device(device, self._gpus) or Gpu(device)
            cards[gpu.uuid or f"{self._scope}gpu-{device}"] = device, gpu
        shared = cluster.executor == "pool"
        shares = min(cluster.jobs_per_gpu, _MOST_AT_ONCE)
        lease = self.leases.acquire(list(cards), count, shares, lambda key: shared and self._is_busy(key, *cards[key]))
        if lease is None:
            return None
        devices = tuple(device for key, (device, _) in cards.items() if key in lease.keys)
        share = max(1, self._cpus * count // (len(cards) * cluster.jobs_per_gpu)) if shared else None
        name = cards[lease.keys[0]][1].name
        return Placement(devices, name, device_env(devices, os.environ), need.cpus or share, lease.fds), lease

    def _is_busy(self, key: str, device: str, gpu: Gpu) -> bool:
        if key in self._busy and time.monotonic() - self._busy[key][0] < _RECHECK_BUSY_S:
            return True
        self._busy.pop(key, None)
        held = 0 if self._owns_gpus else held_memory(gpu)
        if held:
            self._busy[key] = time.monotonic(), f"another program holds {held / 2**30:.0f} GiB of GPU {device}"
        return bool(held)
