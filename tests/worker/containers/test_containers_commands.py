"""Command lines that the rig cannot run: Docker's, Pyxis's, and those for real GPUs."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from launcher.executors.slurm.allocation import in_this_step
from launcher.runs.spec import Container, Mount, Program, Resources, RunSpec, Slurm
from launcher.worker.command.prepare import Placement, bundle_for
from launcher.worker.containers import enclosure, runtimes

BINDS = [Mount("/lustre/data", "/data", read_only=True), Mount("/runs/a", "/runs/a")]


def enclosed(runtime, variables, *, gpus=0, binds=BINDS, inherited=None, slurm=None, args=(), cards=()):
    spec = RunSpec("n", "/runs", "a", "0", {}, Program("command", ("train",), "/code"))
    spec = replace(spec, container=Container("image", runtime, args), resources=Resources(gpus=gpus), slurm=slurm)
    placement = Placement(node_cards=cards)
    return enclosure.enclose(
        spec, "launcher-1", ["train", "a b"], variables, binds, inherited or {"PATH": "/client"}, placement
    )


@pytest.fixture
def nvidia(monkeypatch):
    monkeypatch.setattr(enclosure, "interface", lambda: "nvidia")
    monkeypatch.setattr("launcher.hardware.gpus.answer", lambda *_: None)


def test_docker():
    argv, env = enclosed("docker", {"HF_TOKEN": "dummy", "PATH": "/job"}, inherited={"PATH": "/client"})
    assert argv[:2] == ("docker", "run")
    assert {"--rm", "--init", "--network=host", "--ipc=host", f"--user={os.getuid()}:{os.getgid()}"} <= set(argv)
    assert "--mount=type=bind,source=/lustre/data,destination=/data,readonly" in argv
    assert "--env=LAUNCHER_ENV_HF_TOKEN" in argv
    assert "dummy" not in " ".join(argv)
    assert argv[-7:-4] == ("--entrypoint=/bin/sh", "image", "-c")
    assert argv[-2:] == ("train", "a b")
    assert (env["PATH"], env["LAUNCHER_ENV_PATH"], env["NVIDIA_VISIBLE_DEVICES"]) == ("/client", "/job", "void")


def test_a_mount_is_quoted_as_csv():
    argv, _ = enclosed("docker", {}, binds=[Mount('/a,"b"', "/c:d")])
    assert '--mount=type=bind,"source=/a,""b""",destination=/c:d' in argv


@pytest.mark.parametrize(
    ("runtime", "flags", "visible"),
    [
        ("docker", ['--gpus="device=2,5"'], "0,1"),
        ("podman", ["--device=nvidia.com/gpu=2", "--device=nvidia.com/gpu=5"], "0,1"),
        ("apptainer", ["--nv"], "2,5"),
        ("singularity", ["--nv"], "2,5"),
    ],
)
def test_only_the_leased_gpus(nvidia, runtime, flags, visible):
    argv, env = enclosed(runtime, {"CUDA_VISIBLE_DEVICES": "2,5"}, gpus=2)
    assert set(flags) <= set(argv)
    assert env[f"{runtimes.client_prefix(runtime)}LAUNCHER_ENV_CUDA_VISIBLE_DEVICES"] == visible


def test_an_engine_is_told_the_nodes_indices_under_slurm(nvidia, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "3")
    argv, _ = enclosed("docker", {"CUDA_VISIBLE_DEVICES": "0"}, gpus=1, cards=in_this_step(Placement()).node_cards)
    assert '--gpus="device=3"' in argv


def test_pyxis():
    argv, _ = enclosed("pyxis", {"A": "1,2"}, inherited={"SLURMD_NODENAME": "n7", "UNNAMED": "1"}, slurm=Slurm())
    assert argv[:2] == ("srun", "--overlap")
    assert {"--nodelist=n7", "--container-image=image", "--container-workdir=/code"} <= set(argv)
    assert "--container-mounts=/lustre/data:/data:ro,/runs/a:/runs/a" in argv
    (exported,) = (word.partition("=")[2].split(",") for word in argv if word.startswith("--export="))
    assert "LAUNCHER_ENV_A" in exported
    assert "UNNAMED" not in exported


def test_pyxis_refuses_a_comma_in_a_mount():
    assert "/a,b" in runtimes.refusal("pyxis", [Mount("/a,b", "/c")])


def test_a_built_in_job_gets_the_bundle_only_under_another_python(tmp_path):
    program = Program("module", ("launcher.jobs.probe",), "/code", python=sys.executable)
    spec = RunSpec("n", str(tmp_path), "a", "0", {}, program)
    assert bundle_for(spec, install=True) is None
    bundle = bundle_for(replace(spec, program=replace(program, python="python3")), install=True)
    command = [sys.executable, "-S", "-c", "import launcher.jobs.probe"]
    subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": bundle}, check=True)


@pytest.mark.parametrize(
    ("runtime", "flag"),
    [
        ("docker", "--gpus=all"),
        ("podman", "--device=nvidia.com/gpu=all"),
        ("apptainer", "--mount=type=bind,source=/usr/lib/wsl,destination=/usr/lib/wsl,readonly"),
    ],
)
def test_wsl_attaches_all_cards_and_keeps_their_numbers(tmp_path, monkeypatch, runtime, flag):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    monkeypatch.setattr("launcher.hardware.amd.ROOT", str(tmp_path))
    argv, env = enclosed(runtime, {"CUDA_VISIBLE_DEVICES": "1"}, gpus=1)
    assert flag in argv
    assert env[f"{runtimes.client_prefix(runtime)}LAUNCHER_ENV_CUDA_VISIBLE_DEVICES"] == "1"


def test_dockers_daemon_is_asked_whether_it_is_rootless(tmp_path):
    (tmp_path / "docker").write_text('#!/bin/sh\necho "[name=seccomp,profile=builtin name=$DOCKER_CONTEXT]"')
    (tmp_path / "docker").chmod(0o755)
    assert runtimes._is_rootless(frozenset({"PATH": str(tmp_path), "DOCKER_CONTEXT": "rootless"}.items()))
    assert not runtimes._is_rootless(frozenset({"PATH": str(tmp_path), "DOCKER_CONTEXT": "cgroupns"}.items()))


def test_only_apptainer_is_told_to_unsquash(tmp_path, monkeypatch):
    monkeypatch.setattr(runtimes, "_cannot_mount_images", lambda: True)
    (tmp_path / "singularity").touch(0o755)
    assert "--unsquash" not in enclosed("singularity", {}, inherited={"PATH": str(tmp_path)})[0]
    (tmp_path / "singularity").rename(tmp_path / "apptainer")
    (tmp_path / "singularity").symlink_to("apptainer")
    assert "--unsquash" in enclosed("singularity", {}, inherited={"PATH": str(tmp_path)})[0]


def test_enroot_gets_the_capabilities_and_the_proxy(nvidia):
    name = "NVIDIA_DRIVER_CAPABILITIES"
    argv, env = enclosed("pyxis", {}, gpus=1, inherited={"https_proxy": "http://proxy"}, slurm=Slurm())
    (exported,) = (word.partition("=")[2].split(",") for word in argv if word.startswith("--export="))
    assert env[name] == "compute,utility" and {name, "https_proxy"} <= set(exported)
    assert enclosed("pyxis", {name: "all"}, gpus=1, slurm=Slurm())[1][name] == "all"


@pytest.mark.parametrize("runtime", ["docker", "singularity", "pyxis"])
def test_own_arguments_are_the_runtimes(runtime):
    argv, _ = enclosed(runtime, {}, args=("--own", "a b"))
    after = argv[argv.index("--own") + 1 : argv.index("-c")]
    expected = {"docker": ("--entrypoint=/bin/sh", "image"), "singularity": ("image", "/bin/sh"), "pyxis": ("/bin/sh",)}
    assert after == ("a b", *expected[runtime])
