"""The Kubernetes executor at planning."""

import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from launcher.base.frozen import dataclass
from launcher.config import schema
from launcher.config.values import Tree
from launcher.executors.kubernetes.planning import access, account, pod_spec, quotas
from launcher.executors.kubernetes.stores import with_credentials
from launcher.executors.requests import NO_FACTS, Requests, Target
from launcher.hardware.facts import Machine
from launcher.plan.report import Report
from launcher.plan.sections.resources import at_least, build_resources, count_of
from launcher.runs.spec import Cluster, Kubernetes, Resources, RunSpec, Tunnel

_KEYS = "context namespace volumes queue priority_class service_account pod max_parallel python"


class KubernetesRequests(Requests):
    other_key_fix = "Remove it; cluster.pod takes any setting of a pod."

    def own_keys(self) -> list[str]:
        return _KEYS.split()

    def tunnel(self, section: schema.Cluster, image: str | None) -> Tunnel | None:
        return access.tunnel_to(section, image)

    def shell_tunnel(self, tunnel: Tunnel, request: Callable[[], str]) -> AbstractContextManager[Tunnel]:
        from launcher.executors.kubernetes.planning.shell import tunnel_into

        return tunnel_into(tunnel, json.loads(request()))

    def target(self, report: Report, section: schema.Cluster, machine: Machine, project: str) -> Target:
        at_least(report, "cluster.max_parallel", section.max_parallel, 1)
        return KubernetesTarget(Cluster(section.executor), section)


@dataclass(frozen=True)
class KubernetesTarget(Target):
    section: schema.Cluster

    def with_facts(self, report: Report, hardware: Tree, asked: Tree) -> Tree:
        filled, gpus = {**NO_FACTS, **hardware}, asked.get("gpus", "auto")
        if gpus == "auto":
            report.notes.append("Runs get no GPU, as hardware.gpus is auto. For one, add hardware.gpus=1.")
        elif gpus == "all":
            report.refuse("hardware.gpus", "is all, but the nodes cannot be looked at beforehand. Give a number.")
        return {**filled, "gpus": 0} if gpus in ("auto", "all") else filled

    def resources(self, report: Report, hardware: schema.Hardware, distributed: str) -> Resources:
        nodes = count_of(report, "hardware.nodes", hardware.nodes, 1) or 1
        if nodes > 1 and distributed == "none":
            fix = "Set it to torchrun, or to nodes (the command once a node)."
            report.refuse("job.distributed", f"is none, so all but one of {nodes} nodes would idle. {fix}")
        return build_resources(report, hardware, hardware.gpus if isinstance(hardware.gpus, int) else 0, nodes)

    def request(self, report: Report, spec: RunSpec, job: schema.Job) -> RunSpec:
        section, image = self.section, access.image_of(self.section, job.container)
        if not image:  # a stage's job; the command's own was asked for one on the way in
            report.refuse("job.container", "is not set, but a pod needs an image. Name one in this job's file too.")
        if not any(f"{spec.results_dir}/".startswith(f"{path.rstrip('/')}/") for path in section.volumes.values()):
            fix = "Give a relative path, which lies on the first of them."
            report.refuse(
                "results_dir", f"{spec.results_dir} lies on none of cluster.volumes, so it would be lost. {fix}"
            )
        assert spec.tunnel
        namespace = access.namespace_of(spec.tunnel)
        request = Kubernetes(
            namespace=namespace.name,
            pod=pod_spec.of_run(section, image, spec.resources),
            python=section.python or "python3",
            grace_s=math.ceil(spec.limits.grace_s),
            max_parallel=section.max_parallel,
            queue=section.queue,
            why_powerless=account.why_powerless(spec.tunnel.options, namespace.name, section.service_account),
        )
        spec = with_credentials(spec)
        quotas.check(report, namespace, request.pod, spec.resources.nodes)
        for key, right, is_needed in (
            ("cluster.env_vars", "create secrets", spec.environment.forwarded or spec.environment.required),
            ("hardware.nodes", "create services", spec.resources.nodes > 1),
        ):
            if is_needed and right in namespace.denied:
                report.refuse(key, f"needs the right to {right} in {namespace.name}. Ask for the edit role.")
        return replace(spec, kubernetes=request)


def make(name: str) -> Requests:
    return KubernetesRequests()
