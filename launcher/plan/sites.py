"""The cluster that a point is planned for, and what its machine adds to the hardware."""

import dataclasses
from collections.abc import Callable
from typing import Any

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.config import schema
from launcher.config.check import check
from launcher.config.hydra.compose import Composition
from launcher.config.hydra.overrides import Setting
from launcher.config.resolve.interpolate import Resolver
from launcher.config.values import Tree, masked_problem, section
from launcher.executors import registry
from launcher.executors.requests import Target, requests
from launcher.hardware.facts import Gpu, Machine
from launcher.hardware.models import preset_of, stated_memory
from launcher.plan.checks import formats
from launcher.plan.checks.secrets import refuse_secrets
from launcher.plan.report import Report
from launcher.plan.sections import tunnel
from launcher.plan.sections.resources import least_gpu, refuse_other_keys
from launcher.runs.spec import Tunnel

Look = Callable[[dict[str, Any]], Machine]


@dataclass(frozen=True)
class Site:
    section: schema.Cluster
    machine: Machine
    target: Target
    tunnel: Tunnel | None


class Sites:
    """The sweep's clusters, each checked and looked at once, and known by a key that `Shared` can compare."""

    def __init__(self, composition: Composition, look: Look, secrets: dict[str, str]) -> None:
        self.composition, self.look, self._secrets = composition, look, secrets
        self.project, self.context = composition.project, composition.context
        self._machines: dict[str, Machine] = {}
        self._known: dict[str, tuple[Site, Report]] = {}

    def __getitem__(self, key: str) -> Site:
        return self._known[key][0]

    def find(self, tree: Tree, report: Report) -> str:
        """Check a point's cluster, and return its key. This comes first, because `${hardware.*}` needs its machine."""
        given = tree.get("cluster")
        unresolved: list[Problem] = []
        if id(given) not in self.context.constant:
            resolver = Resolver(tree, self.context)
            given, unresolved = resolver.resolve(given, ("cluster",)), resolver.problems
        key = repr(given)
        if key not in self._known:
            own = Report()
            cluster = check(schema.Cluster, given, "cluster", own.problems)
            fields = dataclasses.asdict(cluster)
            formats.check_tree(own, {"cluster": fields})
            found = [*report.problems, *unresolved, *own.problems]
            self._check_tunnel(cluster, found)
            if own_way := self._own_tunnel(tree, cluster, found):
                fields["tunnel"] = own_way
            if repr(fields) not in self._machines:
                self._machines[repr(fields)] = self.look(dict(fields))
            machine = self._machines[repr(fields)]
            refuse_other_keys(own, cluster)
            target = requests(cluster.executor).target(own, cluster, machine, str(self.project))
            self._known[key] = Site(cluster, machine, target, tunnel.tunnel_of(fields)), own
        report.add(self._known[key][1])
        return key

    def _own_tunnel(self, tree: Tree, cluster: schema.Cluster, found: list[Problem]) -> Tunnel | None:
        """The executor's own way to its results folder. Nothing is contacted for a cluster section with mistakes."""
        if not registry.executor(cluster.executor).traits.runs_images:
            return requests(cluster.executor).tunnel(cluster, None)
        image = Resolver(tree, self.context).resolve(section(tree, "job").get("container"), ("job", "container"))
        own = Report()
        refuse_secrets(own, self._secrets, {"cluster": dataclasses.asdict(cluster)})
        if any(problem.key.startswith("cluster") for problem in (*found, *own.problems)):
            raise Refused(*map(masked_problem, [*found, *own.problems]))
        return requests(cluster.executor).tunnel(cluster, image if isinstance(image, str) else None)

    def _check_tunnel(self, cluster: schema.Cluster, found: list[Problem]) -> None:
        """Raise Refused if the tunnel is wrong: there is then no machine to plan for, and none may be contacted."""
        own = Report()
        if cluster.ssh_tunnel:
            tunnel.check_tunnel(own, cluster.ssh_tunnel)
            refuse_secrets(own, self._secrets, {"cluster": {"ssh_tunnel": dataclasses.asdict(cluster.ssh_tunnel)}})
        keys = {problem.key for problem in found}
        if own.problems or any(key.startswith(tunnel.KEY) for key in keys):
            further = [problem for problem in own.problems if problem.key not in keys]
            raise Refused(*map(masked_problem, [*found, *further]))

    def facts(self, report: Report, hardware: Tree, asked: Tree, site_key: str, option: str | None) -> Tree:
        """The hardware section, with what the machine and its preset answer for."""
        site = self[site_key]
        filled = site.target.with_facts(report, hardware, asked)
        gpu = least_gpu(site.target.cluster, site.machine) if filled.get("gpus") else None
        return _with_preset(self.composition, filled, hardware, option, gpu)


def _with_preset(composition: Composition, filled: Tree, written: Tree, option: str | None, gpu: Gpu | None) -> Tree:
    """Add the preset to `filled`, the hardware with the machine's facts. `gpu` is the least card a run may get."""
    if option not in (None, "auto"):
        return {**filled, "preset": written.get("preset") or option}
    preset = written.get("preset") or ("cpu" if filled.get("gpus") == 0 else None)
    if not preset and gpu and not gpu.id.startswith("MIG-"):
        preset = preset_of(gpu.name, composition.context.presets())
    filled = {**filled, "preset": preset}
    if filled.get("gpus") == 0 or preset not in composition.context.presets():
        return filled
    values = section(composition.base([Setting("", "hardware", preset)]).tree, "hardware")
    filled.setdefault("price_per_hour", values.get("price_per_hour"))
    if gpu and None in (gpu.memory_bytes, gpu.bf16):
        filled["vram"] = filled["vram"] or stated_memory(gpu.name) or values.get("vram")
        if gpu.bf16 is None and written.get("precision") is None:
            filled["precision"] = values.get("precision") or filled["precision"]
    return filled
