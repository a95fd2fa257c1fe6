"""cluster.pack: the size of an allocation, checked against the partitions and the run."""

import math
from collections.abc import Sequence
from dataclasses import replace

from launcher.config import schema
from launcher.config.units import duration_text, size_text
from launcher.config.values import Tree
from launcher.executors.slurm.planning import node_share, partitions, sbatch
from launcher.executors.slurm.site.facts import Partition, SlurmFacts
from launcher.plan.report import Report
from launcher.plan.sections.resources import count_of, size_of
from launcher.plan.sections.supervision import duration
from launcher.runs.spec import Cluster, Limits, Pack, Resources, RunSpec

_UNPACKED = "Or run it unpacked, with cluster.pack.allocations=null."
_KEY_OF = {
    "hardware.gpus": "cluster.pack.gpus", "hardware.cpus": "cluster.pack.cpus",
    "hardware.memory": "cluster.pack.memory", "job.max_runtime": "cluster.pack.time",
}  # fmt: skip


def read_cluster(report: Report, section: schema.Cluster, given: Tree) -> Cluster:
    """Check the keys that packing needs or rules out, and return those that apply inside an allocation."""
    if section.pack.allocations is None:
        inside = {"jobs_per_gpu": section.jobs_per_gpu != 1 or None, "slots": section.slots}
        for key in (key for key, value in inside.items() if value is not None):
            fix = "To share Slurm jobs among runs, set cluster.pack.allocations; or remove it."
            report.refuse(f"cluster.{key}", f"would do nothing, as each run has a Slurm job of its own. {fix}")
        if sized := [f"cluster.pack.{key}" for key, value in vars(section.pack).items() if value is not None]:
            report.notes.append(f"Runs are not packed despite {sized[0]}, as cluster.pack.allocations is not set.")
        return Cluster(section.executor)
    count_of(report, "cluster.pack.allocations", section.pack.allocations, 1)
    if section.max_parallel is not None:
        fix = "The number and the size of the allocations bound the runs at once. Set it to null."
        report.refuse("cluster.max_parallel", f"would do nothing with cluster.pack. {fix}")
    if section.srun_args:
        report.refuse(
            "cluster.srun_args", f"would do nothing, as packed runs start without srun. Remove them. {_UNPACKED}"
        )
    if asked := sbatch.gpus_asked(given, 1):
        fix = "Remove it, and set hardware.gpus for a run and cluster.pack.gpus for an allocation."
        report.refuse(f"cluster.sbatch.{asked[0]}", f"could mean a run's GPUs or an allocation's. {fix}")
    return Cluster(
        section.executor,
        jobs_per_gpu=count_of(report, "cluster.jobs_per_gpu", section.jobs_per_gpu, 1) or 1,
        slots=count_of(report, "cluster.slots", section.slots, 1),
    )


def build_pack(
    report: Report,
    section: schema.Cluster,
    given: Tree,
    facts: SlurmFacts,
    candidates: Sequence[Partition],
    spec: RunSpec,
    *,
    is_chosen: bool,
) -> Pack:
    """The allocation that holds such runs. What is not set is a whole node, for as long as the site allows."""
    asked, need = section.pack, spec.resources
    if need.nodes > 1:
        report.refuse("hardware.nodes", f"is {need.nodes}, but an allocation has one node. Use 1. {_UNPACKED}")
    gpus = count_of(report, "cluster.pack.gpus", asked.gpus, 1) or node_share.all_gpus(candidates, need)
    size = Resources(
        gpus=gpus if need.gpus else 0,
        cpus=count_of(report, "cluster.pack.cpus", asked.cpus, 1),
        memory_bytes=size_of(report, "cluster.pack.memory", asked.memory),
        gpu_type=need.gpu_type,
    )
    time_s = duration(report, "cluster.pack.time", asked.time)
    if not time_s and (section.timeouts or not facts.limits_unknown):
        time_s = partitions.longest_time(candidates)
    usable = [each for each in candidates if not any(partitions.misfits(each, facts, size, time_s))]
    for key, cause, _ in partitions.misfits(candidates[0], facts, size, time_s) if candidates and not usable else ():
        report.refuse(_KEY_OF.get(key, key), f"{cause}. Ask for less, or choose another partition.")
    if size.gpus:
        size = node_share.with_share(Report(), size, 1, usable, given, counts_memory=facts.counts_memory)
    else:
        size = node_share.with_whole_node(size, usable, given, counts_memory=facts.counts_memory)
    _check_run_fits(report, need, spec.limits, size, time_s)
    if asked.gpus and not need.gpus:
        report.notes.append("Runs without GPUs get allocations without any, despite cluster.pack.gpus.")
    names = [each.name for each in usable] if is_chosen else []
    flags = sbatch.build_flags(section, given, names, size, time_s, 1)
    return Pack(max(1, asked.allocations or 1), size.gpus, size.cpus, size.memory_bytes, time_s, flags)


def _check_run_fits(report: Report, need: Resources, limits: Limits, size: Resources, time_s: float | None) -> None:
    for name, wanted, there, shown in (
        ("gpus", need.gpus, size.gpus, str),
        ("cpus", need.cpus, size.cpus, str),
        ("memory", need.memory_bytes, size.memory_bytes, size_text),
    ):
        if wanted and there and wanted > there:
            cause = f"{shown(there)} is less than one run's hardware.{name}, {shown(wanted)}."
            report.refuse(f"cluster.pack.{name}", f"{cause} Raise it, or ask for less.")
    if (limits.max_runtime_s or 0) > (time_s or math.inf):
        lengths = (
            f"{duration_text(limits.max_runtime_s or 0)} is longer than an allocation's {duration_text(time_s or 0)}"
        )
        fix = "Raise cluster.pack.time, or set it to null: a run that saves goes on from slice to slice."
        report.refuse("job.max_runtime", f"{lengths}. {fix}")


def can_be_packed(section: schema.Cluster, given: Tree) -> bool:
    """Whether packing is off, and the section's other keys would allow it."""
    trial = Report()
    read_cluster(trial, replace(section, pack=replace(section.pack, allocations=1)), given)
    return section.pack.allocations is None and not trial.problems
