"""The Slurm executor at planning."""

import math
from dataclasses import replace
from typing import Any

from launcher.base.codec import decode
from launcher.config import schema
from launcher.executors.requests import NodeGroup, Requests, Target
from launcher.executors.slurm.planning import request, sbatch
from launcher.executors.slurm.site.facts import SlurmFacts
from launcher.hardware.facts import Machine
from launcher.plan.report import Report
from launcher.runs.spec import RunSpec

_KEYS = (
    "account partition qos job_name_prefix timeouts max_parallel sbatch srun_args setup python pack jobs_per_gpu slots"
)
_ROUTING_FLAGS = ("clusters", "account", "qos", "constraint", "reservation")


class SlurmRequests(Requests):
    other_key_fix = "Slurm places runs by hardware.*; remove it."

    def own_keys(self) -> list[str]:
        return _KEYS.split()

    def question(self, cluster: dict[str, Any]) -> dict[str, str]:
        """Those sbatch flags that decide where a job goes, and which limits it meets."""
        given = {"account": cluster["account"], "qos": cluster["qos"], **sbatch.user_flags(Report(), cluster["sbatch"])}
        flags = {flag: given.get(flag) for flag in _ROUTING_FLAGS} | {"partition": ",".join(cluster["partition"])}
        return {flag: str(value) for flag, value in flags.items() if value}

    def target(self, report: Report, section: schema.Cluster, machine: Machine, project: str) -> Target:
        return request.build_target(report, section, _facts(machine), machine.home, project)

    def with_time_limit(self, spec: RunSpec, limit_s: float) -> RunSpec:
        assert spec.slurm
        flags = {**spec.slurm.flags, "time": math.ceil(limit_s / 60)}
        return replace(spec, slurm=replace(spec.slurm, flags=flags, pack=None))

    def node_groups(self, machine: Machine) -> list[NodeGroup]:
        groups = []
        for each in _facts(machine).partitions:
            nodes = sum(shape.count for shape in each.shapes)
            gpus = max((shape.gpus_of(None) for shape in each.shapes), default=0)
            groups.append(NodeGroup("partition", each.name, each.is_default, nodes, gpus, each.max_time_s))
        return groups


def _facts(machine: Machine) -> SlurmFacts:
    return decode(SlurmFacts, machine.scheduler or {"missing": "sbatch"})


def make(name: str) -> Requests:
    return SlurmRequests()
