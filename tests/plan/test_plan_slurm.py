import dataclasses

import pytest
from planning import Project

from launcher.config.hydra.sbatch_flags import gpu_request
from launcher.executors.slurm.site.facts import Partition, Shape, SlurmFacts
from launcher.hardware.facts import Machine
from launcher.runs.spec import Snapshot

FACTS = SlurmFacts(
    (
        Partition("gpu", (Shape(4, 32, 256 << 30, {"a100": 4}), Shape(1, 64, 512 << 30)), 86400, is_default=True),
        Partition("short", (Shape(2, 8, 32 << 30, {"t4": 1}),), 3600, default_time_s=120, max_nodes=1),
        Partition("cpu", (Shape(9, 16, 64 << 30),)),
        Partition("old", state="DRAIN"),
    ),
    max_array_size=101,
)
LOGIN = Machine("login", "/home/ada", cpus=2, scheduler=dataclasses.asdict(FACTS))
SLURM, STOCK = "cluster=slurm", "hydra/launcher=submitit_slurm"


@pytest.fixture
def site(tmp_path):
    return Project(tmp_path)


def refusal(site, *overrides, machine=LOGIN):
    return "\n".join(f"{each.key}: {each.message}" for each in site.plan(*overrides, machine=machine).problems)


def test_the_defaults_come_from_the_partition(site):
    plan = site.plan(SLURM, "job.params.seen=[${hardware.gpus},${hardware.cpus}]", machine=LOGIN)
    (run,) = plan.runs
    assert run.slurm.flags == {
        "job-name": "probe", "time": 1440, "nodes": 1, "ntasks-per-node": 1, "gpus-per-node": 1, "cpus-per-task": 8,
        "mem": "64G",
    }  # fmt: skip
    assert (run.limits.max_runtime_s, run.slurm.max_array_size, run.program.params["seen"]) == (86400, 101, [1, None])
    assert "limit, 1d" in plan.notes[0]
    short = site.run(SLURM, "cluster.partition=short", machine=LOGIN)
    assert (short.limits.max_runtime_s, short.limits.grace_s) == (120, 30)
    assert not {"time", "gpus-per-node"} & set(site.run(SLURM, "cluster.partition=cpu", machine=LOGIN).slurm.flags)


def test_a_full_request(site):
    overrides = """hardware.gpus=all hardware.gpu_type=a100 hardware.nodes=2 hardware.cpus=30 hardware.memory=64G
        job.distributed=ranks job.max_runtime=61s cluster.account=a cluster.job_name_prefix=x-
        cluster.sbatch={mail_type:END,C:ib,exclusive:true,requeue:false}"""
    run = site.run(SLURM, *overrides.split(), machine=LOGIN)
    assert run.slurm.flags == {
        "job-name": "x-probe", "account": "a", "time": 2, "nodes": 2, "ntasks-per-node": 4, "gpus-per-node": "a100:4",
        "cpus-per-task": 8, "mem": "64G", "mail-type": "END", "constraint": "ib", "exclusive": True, "requeue": None,
    }  # fmt: skip
    assert run.identity["gpus"] == 8


@pytest.mark.parametrize("flag", ["gpus", "gpus-per-node", "gpus-per-task"])
def test_each_type_in_a_list_of_gpus_counts(flag):
    assert gpu_request({flag: "a100:2,v100:1"}) == (flag, {"a100": 2, "v100": 1})


def test_gres_stands_in_for_our_flag_only_if_it_names_gpus(site):
    run = site.run(SLURM, "cluster.sbatch.gres=gpu:2", machine=LOGIN)
    assert run.resources.gpus == 2 and "gpus-per-node" not in run.slurm.flags
    assert site.run(SLURM, "cluster.sbatch.gres=scratch:10", machine=LOGIN).slurm.flags["gpus-per-node"] == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("cluster.partition=gpus", "Did you mean gpu? The partitions are gpu, short, cpu, old."),
        ("cluster.partition=old", "takes no jobs"),
        ("cluster.timeouts.gpu=4h job.max_runtime=6h", "limit of 4h. Use 4h with job.retries.timeout=1."),
        ("hardware.gpus=8", "8 is more than the 4"),
        ("hardware.gpu_type=h100", "Its types are a100."),
        ("hardware.cpus=64", "64 is more than the 32 that a fitting node"),
        ("hardware.memory=1T", "hardware.memory: 1024G is more"),
        ("hardware.nodes=5 job.distributed=nodes", "5 is more than the 4"),
        ("hardware.nodes=2", "job.distributed: is none"),
        ("job.max_runtime=1m job.grace=58s", "job.grace: 58s does not fit"),
        ("cluster.partition=short job.grace=5m", "job.grace: 5m does not fit"),
        ("cluster.sbatch.t=5", "job.max_runtime"),
        ("cluster.sbatch.array=1-4", "cluster.max_parallel"),
        ("cluster.sbatch.gres=gpu:2 hardware.gpus=1", "Make them agree"),
        ("cluster.devices=[0]", "cluster.devices: would do nothing"),
        ("cluster=pool cluster.partition=gpu", "cluster.partition: would do nothing"),
        ("cluster=pool cluster.namespace=lab", "cluster.executor is pool, not kubernetes"),
        ("hydra.launcher.timeout_min=5 job.max_runtime=1h", "hydra.launcher.timeout_min: sets job.max_runtime"),
        ("hydra.launcher.timeout_mins=5", "Did you mean timeout_min?"),
        ("hydra.launcher.tasks_per_node=2", "a task a GPU"),
        ("hydra/launcher=submitit_local", "cluster.executor is slurm"),
    ],
)
def test_refusals(site, overrides, expected):
    assert expected in refusal(site, SLURM, *overrides.split())


def test_a_flag_cannot_add_a_line(site):
    site.write("conf/cluster/ours.yaml", 'executor: slurm\nsbatch: {comment: "a\\nb"}')
    assert "one line" in refusal(site, "cluster=ours")


def test_no_sbatch_is_reported_with_the_other_problems(site):
    text = refusal(
        site,
        SLURM,
        "job.grace=x",
        machine=dataclasses.replace(LOGIN, scheduler=dataclasses.asdict(SlurmFacts(missing="sbatch"))),
    )
    assert "cluster=pool" in text and "cluster.ssh_tunnel" in text and "job.grace" in text


def test_partitions_that_cannot_take_the_run_are_named(site):
    plan = site.plan(SLURM, "cluster.partition=[short,gpu]", "job.max_runtime=2h", machine=LOGIN)
    assert plan.runs[0].slurm.flags["partition"] == "gpu" and '"short" is left out' in plan.notes[0]


def test_setup_may_provide_programs(site):
    plan = site.plan(SLURM, "job=script", "job.command=train", "cluster.setup=[true]", machine=LOGIN)
    assert [need.key for need in plan.needs] == ["cluster.python"]


def test_runs_that_queue_take_a_snapshot(site):
    assert site.run().snapshot is site.run("cluster=pool", "job.snapshot.enabled=false").snapshot is None
    run = site.run("cluster=pool", "job.snapshot.link=data/")
    assert (run.snapshot, run.project) == (Snapshot(("data",)), str(site.root))


def test_the_stock_launchers_bring_no_defaults(site):
    run = site.run(STOCK, "job.max_runtime=3h", machine=LOGIN)
    assert run == site.run(SLURM, "job.max_runtime=3h", machine=LOGIN)
    run = site.run("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5")
    assert (run.cluster.executor, run.limits.max_runtime_s) == ("pool", 300)


SUBMITIT = """{timeout_min: 60, nodes: 2, gpus_per_node: 2, tasks_per_node: "${hydra.launcher.gpus_per_node}",
  cpus_per_task: 3, mem_gb: 8, name: "${hydra.job.name}", submitit_folder: "${hydra.sweep.dir}/.submitit/%j",
  max_num_timeout: 3, array_parallelism: 7, qos: null, additional_parameters: {mail-type: END}DEFAULTS}"""


@pytest.mark.parametrize(
    ("file", "text", "choice"),
    [
        ("hydra/launcher/ours", SUBMITIT.replace("DEFAULTS", ", defaults: [submitit_slurm]"), "hydra/launcher=ours"),
        ("hydra/launcher/submitit_slurm", SUBMITIT, STOCK),
        ("launcher", f"hydra:\n launcher: {SUBMITIT}", SLURM),
        (
            "launcher",
            f"defaults: [override hydra/launcher: submitit_slurm]\nhydra:\n launcher: {SUBMITIT}",
            "job=probe",
        ),
    ],
)
def test_submitit_yaml(site, file, text, choice):
    site.write(f"conf/{file}.yaml", text.replace("DEFAULTS", ""))
    plan = site.plan(choice, "hydra.launcher.partition=gpu", "job.max_runtime=1h", machine=LOGIN)
    assert plan.problems == []
    (run,) = plan.runs
    assert run.slurm.flags == {
        "job-name": "probe", "partition": "gpu", "time": 60, "nodes": 2, "ntasks-per-node": 2, "gpus-per-node": 2,
        "cpus-per-task": 3, "mem": "8G", "mail-type": "END",
    }  # fmt: skip
    assert (run.limits.retries["timeout"], run.slurm.max_parallel, run.identity["gpus"]) == (3, 7, 4)
    assert "run's folder" in plan.notes[0]
