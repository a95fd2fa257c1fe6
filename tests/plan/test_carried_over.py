"""Settings that come from sbatch scripts, submitit files and Hydra apps."""

import dataclasses
import os
import re

import pytest
import yaml
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
from omegaconf import OmegaConf
from planning import Project
from submitit.core.utils import FailedJobError

from launcher.config.hydra import submitit_keys
from launcher.config.hydra.compose import compose
from launcher.config.hydra.sbatch_flags import time_minutes
from launcher.executors.slurm.planning import sbatch
from launcher.executors.slurm.site.facts import Partition, PerNode, Shape, SlurmFacts
from launcher.hardware.facts import Machine
from launcher.plan.report import Report
from launcher.runs.spec import Environment

BY_GPU = PerNode(default_cpus_per_gpu=4, default_memory_per_gpu=1 << 30)  # so that we add no share of the node
GPU = Partition("gpu", (Shape(4, 32, 256 << 30, {"a100": 4}),), 2 * 86400, is_default=True, per_node=BY_GPU)
LOGIN = Machine("login", "/home/ada", cpus=2, scheduler=dataclasses.asdict(SlurmFacts((GPU,))))
FILE = "hydra/launcher=mine"


@pytest.fixture
def site(tmp_path):
    return Project(tmp_path)


def planned(site, keys, *overrides):
    site.write("conf/hydra/launcher/mine.yaml", f"defaults: [submitit_slurm]\n{keys}")
    return site.plan(FILE, *overrides, machine=LOGIN)


def said(found):
    return "\n".join(f"{each.key}: {each.message}" for each in found.problems)


def stock_flags(site, keys, monkeypatch):
    """What the real plugin hands to sbatch."""
    for name in ("sbatch", "srun"):
        site.write(f"bin/{name}", f'#!/bin/sh\ncp "$1" {site.root}/sent\nexit 1\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{site.root}/bin:{os.environ['PATH']}")
    params = {**dataclasses.asdict(SlurmQueueConf()), **keys, "submitit_folder": str(site.root / "submitit")}
    del params["_target_"]
    stock = SlurmLauncher(**params)
    stock.config = OmegaConf.create({"hydra": {"sweep": {"dir": str(site.root / "sweep")}}})
    with pytest.raises(FailedJobError):
        stock.launch([[]], 0)
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", (site.root / "sent").read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    "keys",
    [
        "cpus_per_task: 2, mem_gb: 4",
        "nodes: 2, tasks_per_node: 4, gpus_per_node: 4, cpus_per_task: 3, partition: gpu, account: a, qos: q",
        "gres: 'gpu:a100:2', mem_per_gpu: 8G, constraint: ib, exclude: n1, comment: hi",
        "tasks_per_node: 2, gpus_per_task: 1, cpus_per_gpu: 4, mem_per_cpu: 2G",
        "qos: q, additional_parameters: {time: 1-12, nodes: 2, ntasks_per_node: 2, gpus: 4, qos: r, exclusive: true}",
    ],
)
def test_our_flags_are_those_of_the_real_plugin(site, monkeypatch, keys):
    keys = yaml.safe_load(f"{{name: x, timeout_min: 30, {keys}}}")
    theirs = stock_flags(site, keys, monkeypatch)
    for own in ("output", "error", "open-mode", "signal", "wckey"):
        del theirs[own]
    theirs["time"] = {"30": "30", "1-12": "2160"}[theirs["time"]]
    plan = planned(site, yaml.safe_dump(keys))
    assert plan.problems == []
    ours = {flag: "" if value is True else str(value) for flag, value in plan.runs[0].slurm.flags.items()}
    assert ours == {flag: value.removesuffix("B") for flag, value in theirs.items()}


def test_a_key_of_a_later_plugin_is_refused_unless_null(site, monkeypatch):
    later = dataclasses.make_dataclass("Later", [("teardown", str | None, None)], bases=(SlurmQueueConf,))
    monkeypatch.setattr(submitit_keys, "SlurmQueueConf", later)
    assert "teardown: has no counterpart" in said(planned(site, "teardown: rm x"))
    assert planned(site, "teardown: null").problems == []


def test_times_are_read_as_slurm_reads_them():
    times = {"90": 90, "4:30": 5, "4:00:00": 240, "2-3": 3060, "2-3:04": 3064, "1-0:0:1": 1441, "0": None, "1h": None}
    assert {text: time_minutes(text) for text in times} == times


def test_srun_and_python(site):
    def mapped(keys):
        site.write("conf/hydra/launcher/mine.yaml", f"defaults: [submitit_slurm]\n{keys}")
        return compose([FILE, "job=script", "job.script=a.py"], multirun=False, project=site.root).cfg

    cfg = mapped("srun_args: [--cpu-bind=none]\npython: /env/python")
    assert (cfg.cluster.srun_args, cfg.job.python, cfg.cluster.python) == (["--cpu-bind=none"], *["/env/python"] * 2)
    assert mapped("use_srun: true").cluster.srun_args
    assert not mapped("use_srun: false\nsrun_args: [-l]").cluster.srun_args


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("use_srun: false\nnodes: 2", "several tasks need srun"),
        ("python: singularity exec a.sif python", "job.container"),
        ("additional_parameters: {time: UNLIMITED}", "is not a time limit"),
        ("additional_parameters: {nodes: 2, ntasks: 3}", "a multiple of the nodes"),
        ("additional_parameters: {signal: USR1@90}", "job.stop_signal=USR1 job.grace=90s"),
    ],
)
def test_submitit_refusals(site, keys, expected):
    assert expected in said(planned(site, keys))


def test_a_file_that_names_no_gpu_gets_none_unless_hardware_is_chosen(site):
    for overrides, gpus in (((), 0), (("hardware=auto",), 1), (("cluster.sbatch.G=2",), 2), (("hardware=a100",), 1)):
        plan = planned(site, "mem_gb: 4", *overrides)
        assert (plan.runs[0].resources.gpus, any("name no GPU" in note for note in plan.notes)) == (gpus, not gpus)


def test_cpus_per_task_is_for_each_rank(site):
    plan = planned(site, "cpus_per_task: 3\ngpus_per_node: 4", "job.distributed=ranks")
    assert plan.runs[0].slurm.flags["cpus-per-task"] == 3


def test_a_group_file_may_choose_the_launcher(site):
    text = "defaults: [override /hydra/launcher: submitit_slurm]\nhydra: {launcher: {timeout_min: 20}}"
    site.write("conf/storage/big.yaml", f"# @package _global_\n{text}")
    assert site.run("storage=big", machine=LOGIN).slurm.flags["time"] == 20
    assert site.run("storage=big", "hydra/launcher=by_executor").slurm is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"sig": "B:SIGUSR2@300"}, "job.stop_signal=USR2 job.grace=300s"),
        ({"t": "90"}, "job.max_runtime=1h30m"),
        ({"part": "a,b"}, "cluster.partition=[a,b]"),
        ({"arr": "1-4"}, "cluster.max_parallel"),
        ({"mail": "END"}, "could be --mail-type or --mail-user"),
        ({"M": ["a", "b"]}, "one cluster"),
        ({"cluster": "all"}, "one cluster"),
        ({"i": "in.txt"}, "job.args"),
        ({"gpus-per-socket": 1}, "hardware.gpus"),
    ],
)
def test_sbatch_refusals(flags, expected):
    report = Report()
    assert sbatch.user_flags(report, flags) == {} and expected in said(report)


def test_paths_start_from_the_folder_of_submission():
    given = {"o": "logs/%j", "err": "~/e", "F": "hosts", "x": "./bad", "w": "n1", "M": "b", "site-flag": "a/b"}
    report = Report()
    assert sbatch.user_flags(report, given, "/5%", "/home/ada") == {
        "output": "/5%%/logs/%j", "error": "/home/ada/e", "nodefile": "/5%/hosts", "exclude": "/5%/./bad",
        "nodelist": "n1", "clusters": "b", "site-flag": "a/b",
    }  # fmt: skip
    assert [need.value for need in report.needs] == ["/5%/logs", "/home/ada"]


@pytest.mark.parametrize(("export", "refused"), [("NONE", True), ("A=1", True), ("A,TOKEN", False), ("ALL,A=1", False)])
def test_export_must_keep_what_the_job_needs(export, refused):
    report = Report()
    sbatch.check_export(report, {"export": export}, Environment(forwarded={"TOKEN": "TOKEN"}, required=("TOKEN",)))
    assert ("would keep TOKEN" in said(report)) == refused


def test_gpu_binding_is_noted():
    for flags, notes in (({"gpus-per-task": 1}, 1), ({"gpus-per-task": 1, "gpu-bind": "none"}, 0), ({}, 0)):
        sbatch.note_gpu_binding(report := Report(), flags)
        assert len(report.notes) == notes


def test_hydras_variables_reach_the_job(site, monkeypatch):
    site.write("conf/storage/mine.yaml", "# @package _global_\nhydra: {job: {env_set: {A: b}, env_copy: [MY_TOKEN]}}")
    site.write("conf/launcher.yaml", "hydra: {job: {env_set: {C: '${name}'}}}")
    assert "env_copy: MY_TOKEN is not set" in site.refusal("storage=mine")
    monkeypatch.setenv("MY_TOKEN", "a-long-secret-value")
    found = site.run("storage=mine", "+hydra.job.env_set.MODE=fast").environment
    assert (found.values, found.required) == ({"A": "b", "C": "probe", "MODE": "fast"}, ("MY_TOKEN",))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{run: {dir: out}}", "results_dir"),
        ("{sweep: {subdir: '${hydra.job.num}'}}", "run_name"),
        ("{job: {chdir: true}}", "job.workdir"),
        ("{callbacks: {a: {_target_: no.Such}}}", "never be called"),
        ("{sweeper: {params: {job.params.a: '1,2'}}}", "-m 'job.params.a=1,2'"),
    ],
)
def test_hydras_other_settings_are_refused(site, settings, expected):
    site.write("conf/storage/mine.yaml", f"# @package _global_\nhydra: {settings}")
    assert expected in site.refusal("storage=mine")


def test_only_what_the_user_set_is_noted(site):
    assert not any("hydra." in note for note in site.plan().notes)
    assert any("hydra.verbose is not used" in note for note in site.plan("hydra.verbose=true").notes)
