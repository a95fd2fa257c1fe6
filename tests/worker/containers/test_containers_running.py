"""Jobs in the rig's Apptainer and Podman."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import is_alive, until

AWKWARD = "a b 'c' \"d\" $HOME `id` $(id) x=1,y=2 100% \\n \\\nnaïve Ёж 日本\n"
REPORT = """
    import json, os, sys
    def writable(folder):
        try:
            open(folder + "/probe", "w").close()
        except OSError:
            return False
        return True
    seen = {"env": dict(os.environ), "args": sys.argv[1:], "cwd": os.getcwd(), "input": open("/in/x").read()}
    seen.update(writable=[writable("/in"), writable("/out")], shm=os.statvfs("/dev/shm").f_blocks)
    json.dump(seen, open(os.environ["LAUNCHER_RUN_DIR"] + "/seen.json", "w"))
    print(os.environ["MY_TOKEN"])
    sys.exit(7)
"""
# A shell, a tee and a loader worker, none of which may get the signal.
PIPELINE = "python3 trainer.py | tee /dev/null"
TRAINER = """
    import os, signal, subprocess, sys, time
    loader = subprocess.Popen(["sleep", "300"])
    def save(*_):
        time.sleep(0.3)
        print("saved" if loader.poll() is None else "torn", flush=True)
        loader.kill()
        sys.exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if os.environ.get("DEAF") else save)
    print("up", flush=True)
    time.sleep(300)
"""
SLURM = ("cluster=slurm", "hardware.gpus=0")


@pytest.fixture(params=["apptainer", "podman"])
def inside(request, containers):
    image = os.environ["RIG_APPTAINER_SIF" if request.param == "apptainer" else "RIG_PODMAN_IMAGE"]
    return f"cluster.container_runtime={request.param}", f"job.container='{image}'"


def log_of(run):
    path = Path(run["dir"], ".launcher/attempt-1/log")
    return path.read_text() if path.exists() else ""


def processes_of(run):
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if f"LAUNCHER_RUN_DIR={run['dir']}\0".encode() in (entry / "environ").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return list(filter(is_alive, found))


def stored_containers(run):
    listing = subprocess.run(["podman", "ps", "--all", "--format=json"], capture_output=True, text=True, check=True)
    return [one["Names"] for one in json.loads(listing.stdout) if run["dir"] in (one["Mounts"] or ())]


def start_trainer(project, *arguments, ranks=1, **keys):
    project.write("trainer.py", TRAINER)
    project.run(project.job(PIPELINE, suffix=".sh", **keys), *arguments, "--detach")
    (run,) = project.status()
    until(lambda: log_of(run).count("up\n") == ranks)
    assert processes_of(run)
    return run


def test_the_job_gets_its_text_and_its_mounts_and_nothing_else(project, inside, tmp_path):
    source, out = tmp_path / "in, put", tmp_path / "out"
    source.mkdir()
    out.mkdir()
    (source / "x").write_text("data")
    hostile = {"PATH": "/usr/bin:/nowhere", "HOME": "/nowhere", "LD_LIBRARY_PATH": "/nowhere"}
    env = {**hostile, "TEXT": AWKWARD, "MY_TOKEN": "${oc.env:MY_TOKEN}"}
    job = project.job(REPORT, env=env, args=[AWKWARD, ""])
    mounts = f"cluster.mounts=['{source}:/in:ro','{out}:/out']"
    shell = {"MY_TOKEN": "dummy-$token`1`", "UNNAMED": "1"}
    project.run(job, *inside, mounts, env=shell, code=1)
    (run,) = project.status()
    assert (run["state"], run["exit_code"]) == ("failed", 7), log_of(run)
    seen = json.loads(Path(run["dir"], "seen.json").read_text())
    assert seen["env"].items() >= {**hostile, "TEXT": AWKWARD, "MY_TOKEN": shell["MY_TOKEN"]}.items()
    assert "UNNAMED" not in seen["env"]
    assert (seen["args"], seen["input"], seen["writable"]) == ([AWKWARD, ""], "data", [False, True])
    assert seen["shm"] == os.statvfs("/dev/shm").f_blocks
    assert (out / "probe").stat().st_uid == os.getuid()
    assert run["command"][0] == inside[0].partition("=")[2]
    written = [path for path in Path(run["dir"], ".launcher").rglob("*") if path.is_file()]
    assert not [path for path in written if b"dummy-" in path.read_bytes()]
    assert not stored_containers(run)


def test_the_sites_variables_and_options_arrive(project, inside):
    site = dict.fromkeys(("NCCL_DEBUG", "FI_PROVIDER", "UCX_TLS", "no_proxy", "NO_PROXY", "ftp_proxy"), "a,b $c")
    addressed = {"APPTAINERENV_ONE": "1", "SINGULARITYENV_TWO": "2", "APPTAINERENV_UCX_TLS": "rc"}
    job = project.job("import json, os; print(json.dumps(dict(os.environ)))", env={"NCCL_DEBUG": "mine"})
    project.run(job, *inside, "cluster.container_args='--env OWN=yes'", env={**site, **addressed})
    expected = {**site, "NCCL_DEBUG": "mine", "OWN": "yes"}
    if "apptainer" in inside[0]:
        expected.update(ONE="1", TWO="2", UCX_TLS="rc")
    (line,) = (line for line in log_of(project.status()[0]).splitlines() if line.startswith("{"))
    assert json.loads(line).items() >= expected.items()


def test_a_dry_run_shows_the_runtime(project, inside):
    shown = project.run(project.job("pass"), *inside, "--dry-run").stdout
    assert "--mount=type=bind" in shown
    assert not (project.dir / ".launcher").exists()


def test_a_pool_gives_each_container_its_gpu_and_the_snapshot_its_links(project, inside):
    project.write("data/x", "linked")
    source = "import os; print('got', os.environ['CUDA_VISIBLE_DEVICES'], open('data/x').read())"
    pool = ("cluster=pool", "hardware.gpus=1", "job.snapshot={link:[data]}")
    project.run(project.job(source), *inside, *pool, env={"CUDA_VISIBLE_DEVICES": "5"})
    assert "got 5 linked" in log_of(project.status()[0])


def test_a_built_in_job_needs_no_launcher_in_the_image(project, inside):
    project.write("conf/job/probe.yaml", "module: launcher.jobs.probe")
    project.run("job=probe", *inside)


def test_cancel_reaches_only_the_trainer(project, inside):
    run = start_trainer(project, *inside, "cluster=pool", "hardware.gpus=0")
    project.run("cancel", run["id"])
    until(lambda: project.status()[0]["state"] == "cancelled")
    assert "saved" in log_of(run)
    assert not processes_of(run)
    assert not stored_containers(run)


def test_a_deaf_job_is_killed_at_the_end_of_grace(project, inside):
    run = start_trainer(project, *inside, "cluster=pool", "hardware.gpus=0", env={"DEAF": "1"}, grace="1s")
    project.run("cancel", run["id"])
    until(lambda: project.status()[0]["state"] == "cancelled")
    assert not processes_of(run)
    assert not stored_containers(run)


def test_no_container_outlives_a_killed_worker(project, inside):
    run = start_trainer(project, *inside, "cluster=pool", "hardware.gpus=0", retries={"lost": 0})
    (record,) = project.json("show", run["id"])[0]["attempts"]
    os.kill(record["worker"]["pid"], signal.SIGKILL)
    until(lambda: not processes_of(run) and not stored_containers(run), timeout=20)


def test_two_nodes_each_save(project, inside, slurm):
    run = start_trainer(project, *inside, *SLURM, "hardware.nodes=2", ranks=2, distributed="nodes")
    project.run("cancel", run["id"])
    until(lambda: project.status()[0]["state"] == "cancelled")
    assert log_of(run).count("saved") == 2
    assert not processes_of(run)
    assert not stored_containers(run)


def test_slurm_passes_its_variables_and_the_exit_code(project, inside, slurm):
    job = project.job('echo "job $SLURM_JOB_ID on $CUDA_VISIBLE_DEVICES."; exit 3', suffix=".sh")
    project.run(job, *inside, "cluster=slurm", "hardware.gpus=1", "--detach")
    (run,) = until(lambda: [run for run in project.status() if run["state"] == "failed"])
    assert run["exit_code"] == 3
    assert f"job {run['slurm_job_id']} on " in log_of(run)
    assert " on ." not in log_of(run)


@pytest.fixture
def pyxis(project, slurm, tmp_path):
    """With Pyxis's own flags dropped, the job is a step of Slurm's and no descendant of the worker's."""
    srun = tmp_path / "bin" / "srun"
    srun.parent.mkdir()
    srun.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        f"print(*[w for w in sys.argv if w.startswith('--container-image')], file=open('{tmp_path}/steps', 'a', 1))\n"
        "kept = [word.replace('--container-workdir', '--chdir') for word in sys.argv]\n"
        f"os.execv({shutil.which('srun')!r}, [w for w in kept if not w.startswith(('--container', '--no-container'))])"
    )
    srun.chmod(0o755)
    project.env["PATH"] = f"{srun.parent}:{project.env['PATH']}"
    return "cluster.container_runtime=pyxis", "job.container=ubuntu"


def test_pyxis_unpacks_once_a_node_and_every_rank_may_finish_saving(project, pyxis, tmp_path):
    source = """
        import os, signal, sys, time
        rank = os.environ["RANK"]
        def save(*_):
            time.sleep(int(rank) % 2)
            print("saved", flush=True)
            sys.exit(1)
        signal.signal(signal.SIGTERM, save)
        print("rank", rank, os.environ["SLURM_PROCID"], os.environ["LOCAL_RANK"], "up", flush=True)
        time.sleep(300)
    """
    shape = ("cluster=slurm", "hardware.gpus=2", "hardware.nodes=2")
    project.run(project.job(source, distributed="ranks"), *pyxis, *shape, "--detach")
    (run,) = project.status()
    until(lambda: log_of(run).count("up\n") == 4)
    project.run("cancel", run["id"])
    until(lambda: project.status()[0]["state"] == "cancelled")
    assert all(f"rank {rank} {rank} {rank % 2} up" in log_of(run) for rank in range(4))
    assert log_of(run).count("saved") == 4
    assert (tmp_path / "steps").read_text().count("--container-image") == 2


def test_under_pyxis_a_failed_rank_ends_the_others_and_gives_its_code(project, pyxis):
    job = project.job('[ "$RANK" = 1 ] && exit 3; sleep 300', suffix=".sh", distributed="ranks")
    project.run(job, *pyxis, "cluster=slurm", "hardware.gpus=2", "--detach")
    (run,) = until(lambda: [run for run in project.status() if run["state"] == "failed"])
    assert run["exit_code"] == 3


def test_the_step_that_pyxis_would_enclose(project, pyxis):
    run = start_trainer(project, *pyxis, *SLURM, "hardware.nodes=2", ranks=2, distributed="nodes")
    project.run("cancel", run["id"])
    until(lambda: project.status()[0]["state"] == "cancelled")
    assert log_of(run).count("saved") == 2


def test_relative_writes_are_the_runs_own(project, inside):
    project.write("data/x", "read")
    job = project.job("open('model', 'w').write(open('data/x').read())", snapshot={"enabled": True})
    (run,) = project.json(job, *inside)
    assert [path.read_text() for path in Path(run["dir"], "cwd").iterdir()] == ["read"]
