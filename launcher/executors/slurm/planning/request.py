"""A run's request to Slurm, checked against the cluster."""

import importlib.util
import math
import os
import re
import sys
from dataclasses import replace
from typing import Any

from launcher.base.codec import altered
from launcher.base.frozen import dataclass
from launcher.base.secrets import secret_values
from launcher.config import schema
from launcher.config.units import duration_text, size_text
from launcher.config.values import Tree, as_text
from launcher.executors.requests import NO_FACTS, Target
from launcher.executors.slurm.planning import partitions, sbatch
from launcher.executors.slurm.planning.node_share import with_share
from launcher.executors.slurm.planning.pack import build_pack, can_be_packed, read_cluster
from launcher.executors.slurm.site.facts import Partition, SlurmFacts
from launcher.plan.checks.formats import split_words
from launcher.plan.checks.secrets import refuse_secrets
from launcher.plan.paths import expand_home
from launcher.plan.report import Report
from launcher.plan.sections.resources import at_least, build_resources, count_of
from launcher.plan.sections.supervision import default_grace
from launcher.runs.needs import Need
from launcher.runs.spec import Limits, Resources, RunSpec, Slurm

_SPARE_S = 5  # between the end of the grace and Slurm's limit, to record how the attempt ended
_IF_ALONE = ("job.max_runtime is not set", "A run asks for")  # notes that do not hold for a packed run
_OWN_SRUN_OPTIONS = {
    r"-[nN]|--n(odes|tasks)|--multi-prog": "It follows from hardware.nodes, hardware.gpus and job.distributed.",
    r"-[oeil]|--(output|error|input|label|pty)": "The output of all tasks goes to the run's log.",
    r"--export": "Set variables in job.env.",
    r"-D|--chdir": "Set job.workdir.",
    r"--container": "Use job.container, cluster.mounts and cluster.container_args.",
}


@dataclass(frozen=True)
class SlurmTarget(Target):
    """A cluster section read against the live cluster."""

    section: schema.Cluster
    facts: SlurmFacts
    partitions: tuple[Partition, ...]
    is_chosen: bool  # False where the site chooses, among all of them
    slurm: Slurm  # with only the user's own flags

    def with_facts(self, report: Report, hardware: Tree, asked: Tree) -> Tree:
        gpus, nodes = asked.get("gpus", "auto"), as_text(asked.get("nodes", 1))
        gpu_type = asked.get("gpu_type") and as_text(asked["gpu_type"])
        filled: dict[str, Any] = {**NO_FACTS, **hardware}
        if gpus not in ("auto", "all"):
            return filled
        count = self._gpu_count(gpus, int(nodes) if nodes.isdecimal() else 1, gpu_type)
        with_gpus = [each.name for each in self.facts.partitions if partitions.has_gpus(each)]
        if not count and with_gpus and self.partitions:
            is_routed = not self.is_chosen and self.facts.gpu_route in with_gpus
            choice = "" if is_routed else f" cluster.partition={with_gpus[0]} (with GPUs: {', '.join(with_gpus)})"
            cause = f"Runs get no GPU, as hardware.gpus is {gpus} and their partition has none."
            report.notes.append(f"{cause} For one, add hardware.gpus=1{choice}.")
        return {**filled, "gpus": count}

    def resources(self, report: Report, hardware: schema.Hardware, distributed: str) -> Resources:
        nodes = count_of(report, "hardware.nodes", hardware.nodes, 1) or 1
        if nodes > 1 and distributed == "none":
            fix = "Set it to torchrun, ranks (a task a GPU) or nodes (the command once a node)."
            report.refuse("job.distributed", f"is none, so all but one of {nodes} nodes would idle. {fix}")
        return build_resources(
            report, hardware, self._gpu_count(hardware.gpus, hardware.nodes, hardware.gpu_type), nodes
        )

    def request(self, report: Report, spec: RunSpec, job: schema.Job) -> RunSpec:
        if self.section.pack.allocations is None:
            return self._alone(report, spec, job)
        own = Report()
        slurm = self._alone(own, spec, job).slurm
        assert slurm
        report.add(replace(own, notes=[note for note in own.notes if not note.startswith(_IF_ALONE)]))
        fitting = self._usable(Report(), spec.resources, spec.limits.max_runtime_s)
        pack = build_pack(report, self.section, self.slurm.flags, self.facts, fitting, spec, is_chosen=self.is_chosen)
        limits = spec.limits
        if pack.time_s and not limits.max_runtime_s:
            limits = replace(limits, grace_s=default_grace(pack.time_s)) if job.grace is None else limits
            _check_grace(report, limits.grace_s, pack.time_s, is_reported=False)
        return replace(spec, slurm=replace(slurm, pack=pack), limits=limits)

    def _alone(self, report: Report, spec: RunSpec, job: schema.Job) -> RunSpec:
        """Add the request for a job of its own. One without a time limit gets the longest that the site gives."""
        sbatch.check_folders(report, spec)
        need, limits = spec.resources, spec.limits
        given, facts, ranks = self.slurm.flags, self.facts, job.distributed == "ranks"
        tasks = max(need.gpus, 1) if ranks else 1
        if ranks:
            sbatch.note_gpu_binding(report, given)
        checked = _as_slurm_sees(report, given, need, tasks)
        usable = self._usable(report, checked, limits.max_runtime_s)
        if limits.max_runtime_s is None:
            limits = self._with_default_time(report, usable, job, limits)
        if limits.max_runtime_s:
            _check_grace(report, limits.grace_s, limits.max_runtime_s, is_reported=job.max_runtime is not None)
        # A run whose partition is not known must suit all that have such nodes.
        sized = with_share(report, checked, tasks, usable or self.partitions, given, counts_memory=facts.counts_memory)
        need = replace(need, cpus=need.cpus or sized.cpus, memory_bytes=need.memory_bytes or sized.memory_bytes)
        names = [partition.name for partition in usable] if self.is_chosen else []
        flags = sbatch.build_flags(self.section, given, names, need, limits.max_runtime_s, tasks)
        follows_setup = bool(self.slurm.setup) and _takes_any_python(job)
        if follows_setup and (job.module or (job.script or "").endswith(".py")):
            report.notes.append(
                "If cluster.setup activates a Python, that one runs the job. job.python names a fixed one."
            )
        sbatch.check_export(report, flags, spec.environment)
        slurm = replace(self.slurm, flags=flags, python_follows_setup=follows_setup)
        return replace(spec, slurm=slurm, limits=limits)

    def named(self, spec: RunSpec) -> RunSpec:
        assert spec.slurm
        flags = {"job-name": f"{self.section.job_name_prefix or ''}{spec.name}", **spec.slurm.flags}
        return altered(spec, slurm=altered(spec.slurm, flags=flags))

    def _usable(self, report: Report, need: Resources, time_s: float | None) -> list[Partition]:
        find = partitions.usable if self.is_chosen else partitions.left_to_site
        return find(report, self.partitions, self.facts, need, time_s)

    def _with_default_time(self, report: Report, usable: list[Partition], job: schema.Job, limits: Limits) -> Limits:
        found = partitions.default_time(usable)
        # Without --time, Slurm gives the most that its limits allow, and the worker asks how much that is.
        if not found or (self.facts.limits_unknown and not self.section.timeouts):
            report.notes.append("job.max_runtime is not set, so an attempt gets the time that Slurm gives it.")
            return limits
        time_s, whose = found
        report.notes.append(f"job.max_runtime is not set, so an attempt gets {whose}, {duration_text(time_s)}.")
        grace_s = default_grace(time_s) if job.grace is None else limits.grace_s
        return replace(limits, max_runtime_s=float(time_s), grace_s=grace_s)

    def _gpu_count(self, gpus: int | str, nodes: int, gpu_type: str | None) -> int:
        if isinstance(gpus, int):
            return gpus
        if asked := sbatch.gpus_asked(self.slurm.flags, max(nodes, 1)):
            return asked[1]
        likely = self.partitions
        if not self.is_chosen:
            plain, with_gpus = (partitions.routed(likely, self.facts, with_gpus=wanted) for wanted in (False, True))
            routed = with_gpus if gpus == "all" or gpu_type else plain or with_gpus
            likely = (routed,) if routed else likely
        most = max((shape.gpus_of(gpu_type) for each in likely for shape in each.shapes), default=0)
        # A type that the partition lacks must be refused, not become a run without GPUs.
        most = most or int(bool(gpu_type))
        return most if gpus == "all" else min(most, 1)


def build_target(report: Report, cluster: schema.Cluster, facts: SlurmFacts, home: str, project: str) -> SlurmTarget:
    for key in ("account", "qos", "job_name_prefix"):
        sbatch.one_line(report, f"cluster.{key}", getattr(cluster, key) or "")
    if cluster.ssh_tunnel:
        base, python = home, expand_home(cluster.python or "python3", home)
    else:
        base, python = project, os.path.expanduser(cluster.python or sys.executable)
    python = os.path.join(base, python) if "/" in python else python
    report.needs.append(
        Need("program", "cluster.python", python, fix="Name a Python 3.9 or newer that the nodes have.")
    )
    flags = sbatch.user_flags(report, cluster.sbatch, base, home)
    for index, line in enumerate(cluster.setup):
        if "${run:" in line:
            fix = "Write $NAME for a variable of the node, and put what depends on the run in job.env."
            report.refuse(f"cluster.setup[{index}]", f"runs before a run has its ${{run:...}} values. {fix}")
    slurm = Slurm(
        flags={**flags, "clusters": facts.named_cluster} if facts.named_cluster else flags,
        setup=tuple(cluster.setup),
        python=python,
        max_parallel=at_least(report, "cluster.max_parallel", cluster.max_parallel, 1),
        max_array_size=facts.max_array_size,
        srun_args=_srun_args(report, cluster.srun_args),
        cluster=facts.cluster,
        can_be_packed=can_be_packed(cluster, flags),
        silent_grace_s={}
        if facts.signals_preemption and "signal" not in flags
        else {each.name: each.grace_s for each in facts.partitions if each.grace_s},
    )
    is_chosen = bool(partitions.chosen_names(cluster, facts))
    chosen = partitions.choose(report, cluster, facts)
    refuse_secrets(report, secret_values(os.environ), {"cluster": {"setup": cluster.setup, "sbatch": cluster.sbatch}})
    return SlurmTarget(read_cluster(report, cluster, flags), cluster, facts, chosen, is_chosen, slurm)


def _srun_args(report: Report, given: list[str]) -> tuple[str, ...]:
    """cluster.srun_args as words. An item such as `--cpu-bind none` is two words."""
    words = []
    for index, item in enumerate(given):
        key = f"cluster.srun_args[{index}]"
        is_several = re.match(r"-[\w-]+(=\S*)?\s+(?(1)-)", item)
        split = split_words(report, key, item, "Give one word an item.") if is_several else [item]
        for word in split:
            for pattern, fix in _OWN_SRUN_OPTIONS.items():
                if re.match(pattern, word):
                    report.refuse(key, f"{word} is the launcher's own to set. {fix}")
        words += split
    return tuple(words)


def _takes_any_python(job: schema.Job) -> bool:
    """Whether an environment that cluster.setup activates should run the job."""
    is_at_home = (job.module or "").startswith("launcher.jobs.") and importlib.util.find_spec("torch")
    return not (job.python or job.container or is_at_home or job.module == "launcher.analysis.mixture.job")


def _as_slurm_sees(report: Report, given: Tree, need: Resources, tasks: int) -> Resources:
    if need.cpus:
        need = replace(need, cpus=math.ceil(need.cpus / tasks) * tasks)
    if need.memory_bytes and (flag := next((f for f in given if f.startswith("mem-per-") and given[f]), None)):
        report.notes.append(f"Slurm is asked for --{flag} instead of hardware.memory, {size_text(need.memory_bytes)}.")
        need = replace(need, memory_bytes=None)
    if asked := sbatch.gpus_asked(given, need.nodes):
        flag, count, gpu_type = asked
        count *= tasks if flag == "gpus-per-task" else 1
        if count != need.gpus:
            cause = f"{given[flag]} makes {count} GPUs a node, but hardware.gpus is {need.gpus}."
            report.refuse(f"cluster.sbatch.{flag}", f"{cause} Make them agree, or set only hardware.gpus.")
        elif need.gpu_type and need.gpu_type != gpu_type:
            report.refuse(f"cluster.sbatch.{flag}", f"{given[flag]} lacks hardware.gpu_type, {need.gpu_type}. Add it.")
        need = replace(need, gpu_type=gpu_type)
    return need


def _check_grace(report: Report, grace_s: float, time_s: float, *, is_reported: bool) -> None:
    """Refuse a grace that does not fit the time limit.

    `is_reported`: a grace that is as long as the job's own max_runtime has been refused already.
    """
    most = math.ceil(time_s / 60) * 60 - _SPARE_S  # Slurm counts in minutes
    if not is_reported if grace_s >= time_s else grace_s > most:
        cause = f"{duration_text(grace_s)} does not fit the time limit of {duration_text(time_s)}"
        report.refuse("job.grace", f"{cause}, with {_SPARE_S}s to spare. Shorten it.")
