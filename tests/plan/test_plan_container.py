import dataclasses

import pytest
from planning import LAPTOP, Project

from launcher.executors.slurm.site.facts import Partition, SlurmFacts
from launcher.host.inspect import inspect
from launcher.runs.spec import Container

ALL = ("apptainer", "podman", "docker", "pyxis")
FACTS = SlurmFacts((Partition("cpu", is_default=True),))
HOST = dataclasses.replace(LAPTOP, runtimes=ALL, scheduler=dataclasses.asdict(FACTS))
IN, MOUNT = "job.container=ubuntu:24.04", "++mount_x=/lustre/data:/data"


@pytest.fixture
def site(tmp_path):
    return Project(tmp_path)


def refusal(site, *overrides, runtimes=ALL):
    plan = site.plan(*overrides, machine=dataclasses.replace(HOST, runtimes=runtimes))
    return "\n".join(f"{each.key}: {each.message}" for each in plan.problems)


def needs(site, *overrides):
    plan = site.plan(IN, MOUNT, *overrides, machine=HOST)
    assert plan.problems == []
    return {need.key: need.value for need in plan.needs if need.key != "mount_x"}


@pytest.mark.parametrize(
    ("overrides", "found", "image", "runtime"),
    [
        ("job.container=~/a.sif", ALL, "/home/ada/a.sif", "apptainer"),
        ("job.container=/sandbox", ("singularity", "docker"), "/sandbox", "singularity"),
        ("job.container=docker://a/b", ALL, "docker://a/b", "apptainer"),
        ("job.container=docker://a/b", ("docker",), "a/b", "docker"),
        ("job.container=a/b", ALL, "a/b", "podman"),
        ("job.container=a/b", ("apptainer",), "docker://a/b", "apptainer"),
        ("job.container=a/b cluster=slurm", ALL, "a/b", "pyxis"),
        ("job.container=nvcr.io/a/b:1 cluster=slurm", ALL, "nvcr.io#a/b:1", "pyxis"),
        ("job.container=/a.sqsh cluster=slurm", ALL, "/a.sqsh", "pyxis"),
        ("job.container=a/b cluster=slurm cluster.container_runtime=podman", (), "a/b", "podman"),
        ("job.container=torch cluster.containers.torch=/t.sif", ALL, "/t.sif", "apptainer"),
    ],
)
def test_the_runtime_suits_the_image(site, overrides, found, image, runtime):
    run = site.run(*overrides.split(), machine=dataclasses.replace(HOST, runtimes=found))
    assert run.container == Container(image, runtime)
    assert run.program.python == "python3"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("job.container=troch cluster.containers.torch=/t.sif", "Did you mean torch?"),
        ("job.container=/a.sif", "needs one of apptainer, singularity (found: podman)"),
        ("job.container=/a.sif cluster.container_runtime=podman", "podman cannot run /a.sif"),
        ("job.container=a cluster.container_runtime=docker", "docker is not on PATH"),
        ("job.container=a cluster.container_runtime=pyxis", "pyxis is a part of Slurm"),
        ("job.container=--rm", "is not an image"),
    ],
)
def test_a_container_that_cannot_run(site, overrides, expected):
    assert expected in refusal(site, *overrides.split(), runtimes=("podman",))


def test_mounts_bind_and_needs_are_the_hosts(site):
    assert site.run(IN, MOUNT, "job.params.x=/data/a", machine=HOST).program.params["x"] == "/data/a"
    assert needs(site, "job.params.x=/data/a") == {"job.params.x": "/lustre/data/a"}
    assert needs(site, "job.container=/a.sif") == {"job.container": "/a.sif"}
    found = needs(site, "job=script", "job.script=/data/t.py", "job.workdir=/data/w")
    assert found == {"job.script": "/lustre/data/t.py", "job.workdir": "/lustre/data/w"}


def test_what_lives_in_the_image_is_not_checked(site):
    assert needs(site, "job=script", "job.command=[python,/opt/t.py]") == {}
    assert needs(site, "job=script", "job.module=a.b", "job.python=/opt/python") == {}
    assert needs(site, "job=script", "job.script=t.py", "job.workdir=/opt") == {}


def test_paths_must_be_visible(site):
    assert "job.params.x: /etc/a is under no mount" in refusal(site, IN, MOUNT, "job.params.x=/etc/a")
    assert "under no mount" in refusal(site, IN, MOUNT, "job.params.x=/out/${run:id}")
    assert "Did you mean /data/a?" in refusal(site, IN, MOUNT, "job.args=['--in=/lustre/data/a']")
    assert "Did you mean /data/t.py?" in refusal(site, IN, MOUNT, "job=script", "job.script=/lustre/data/t.py")
    assert refusal(site, IN, "job.params.x=/etc/a", "job.unchecked=[x]", f"job.params.y={site.root}/a") == ""
    assert refusal(site, IN, "results_dir=/out", "run_name=a", "job.params.x=/out/a/b") == ""


def test_identity_is_the_same_without_a_container(site):
    site.write("data/c.yaml", "a: 1")
    overrides = "++mount_x=data:/data", "job.params.c=/data/c.yaml", "job.env.D=/data", "job.args=[/data/c.yaml]"
    inside, outside = site.run(IN, *overrides, machine=HOST), site.run(*overrides)
    assert inside.identity["files"]
    assert inside.hash == outside.hash


@pytest.mark.parametrize("key", ["results_dir", "run_name", "name"])
def test_only_pyxis_cannot_carry_a_comma(site, key):
    assert refusal(site, IN, "cluster=slurm", f"{key}='a,b'").startswith(f"{key}: ")
    assert refusal(site, IN, "cluster=slurm", f"{key}='a,b'", runtimes=("podman",)) == ""


@pytest.mark.parametrize("escape", [r"\0", r"\udc80"])
@pytest.mark.parametrize("text", ['params: {x: ["a%s"]}', 'args: ["a%s"]', 'env: {X: "a%s"}', 'resume_args: ["a%s"]'])
def test_text_that_no_command_line_carries(site, text, escape):
    said = site.refusal(site.job(text % escape))
    assert said.isascii()
    assert said.count("\n") == 0


def test_sbatch_cannot_carry_a_backslash(site):
    job = site.job(r"workdir: a\b")
    assert "job.workdir: " in refusal(site, job, "cluster=slurm")
    assert refusal(site, job) == ""


def test_runtimes_are_found(tmp_path, monkeypatch):
    for name in ("podman", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho --container-image=IMAGE\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("launcher.executors.slurm.inspection.read_slurm", lambda env, flags: FACTS)
    assert inspect("slurm", {}).runtimes == ("podman", "pyxis")
    assert inspect("local", {}).runtimes == ("podman",)


def test_container_args(site):
    for given in ("'--bind \"/a b\" --nv'", "['--bind','/a b','--nv']"):
        assert site.run(IN, f"cluster.container_args={given}", machine=HOST).container.args == (
            "--bind",
            "/a b",
            "--nv",
        )
    assert any("container_args is not used" in note for note in site.plan("cluster.container_args='--nv'").notes)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("'--bind \"a'", "Mend the quotes"),
        ("['--bind /a']", "two items"),
        ("nv", "neither an option"),
        ("'--container-mounts=/a:/b'", "cluster.mounts"),
        ("'--bind=${run:dir}'", "run"),
    ],
)
def test_container_args_that_cannot_work(site, given, expected):
    message = refusal(site, IN, f"cluster.container_args={given}")
    assert "cluster.container_args" in message and expected in message
