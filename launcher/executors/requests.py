"""What an executor does at planning. This runs only on the user's machine, so it may use the config and the planner."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from launcher.base.frozen import dataclass
from launcher.config import schema
from launcher.config.values import Tree
from launcher.executors import registry
from launcher.hardware.facts import Machine
from launcher.plan.report import Report
from launcher.runs.spec import Cluster, Resources, RunSpec, Tunnel

# The hardware section's defaults, where the nodes cannot be looked at.
NO_FACTS: Tree = dict.fromkeys(("cpus", "memory", "gpu_name", "gpu_type", "vram", "precision"))


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that a scheduler offers under one name."""

    kind: str  # the scheduler's word for it
    name: str
    is_default: bool
    nodes: int
    most_gpus: int  # on one node
    max_time_s: int | None


@dataclass(frozen=True)
class Target(ABC):
    """One cluster section, read against its machine. The planner calls these in the order that they stand in."""

    cluster: Cluster

    @abstractmethod
    def with_facts(self, report: Report, hardware: Tree, asked: Tree) -> Tree:
        """The hardware section as `${hardware.*}` sees it. `asked` holds its resolved gpus, nodes and gpu_type."""

    @abstractmethod
    def resources(self, report: Report, hardware: schema.Hardware, distributed: str) -> Resources: ...

    def request(self, report: Report, spec: RunSpec, job: schema.Job) -> RunSpec:
        """Add the executor's own part to a spec that has no params or name yet."""
        return spec

    def named(self, spec: RunSpec) -> RunSpec:
        """Bring the spec's name into that part. This is called for every run."""
        return spec


class Requests(Protocol):
    other_key_fix: str = "Choose that executor, or remove it."  # said of a key that only others read

    @abstractmethod
    def own_keys(self) -> Collection[str]:
        """The keys of the cluster section that it reads, beside the common ones. The planner refuses all others."""

    def tunnel(self, section: schema.Cluster, image: str | None) -> Tunnel | None:
        """The executor's own way to its results folder, if it has one. `image` is job.container. Raises Refused."""
        return None

    def shell_tunnel(self, tunnel: Tunnel, request: Callable[[], str]) -> AbstractContextManager[Tunnel]:
        """The way to where `Executor.open_shell` is to be called. `request` gives what `render_shell` does."""
        return nullcontext(tunnel)

    def question(self, cluster: dict[str, Any]) -> dict[str, str]:
        """What `Executor.inspect` needs to know of a cluster section."""
        return {}

    @abstractmethod
    def target(self, report: Report, section: schema.Cluster, machine: Machine, project: str) -> Target:
        """Check the section, which must set no key of another executor."""

    def runtime_objection(self, runtime: str) -> str | None:
        """Why the executor can never use this container runtime."""
        return None

    def with_time_limit(self, spec: RunSpec, limit_s: float) -> RunSpec:
        """Make the executor's own part of a planned spec ask for that much time, for this run alone."""
        return spec  # only the worker keeps the time

    def node_groups(self, machine: Machine) -> list[NodeGroup]:
        return []


@functools.cache
def requests(name: str) -> Requests:
    found: Requests = registry.face(name, "planning")
    return found
