"""`launcher shell`, with the real pdb on a real pseudo-terminal."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import contents, files_holding, is_alive, until
from terminal import Terminal

SECRET = "made-up-0123456789"
TRAIN = """
    import os, pathlib, sys
    saved = pathlib.Path(os.environ["LAUNCHER_CHECKPOINT_DIR"], "step-5.txt")
    if "--resume" not in sys.argv:
        saved.write_text("20")
        sys.exit(3)
    weight = int(open(sys.argv[-1]).read())
    breakpoint()
    weight += len(os.environ["MY_TOKEN"])
    print("weight", weight, os.environ.get("FROM_SETUP"))
"""
PDB = r"\(Pdb\) "


def failed(project, *overrides):
    """A run that has saved a checkpoint and crashed. The project has changed since."""
    project.env["MY_TOKEN"] = SECRET
    keys = {"resume_args": ["--resume", "${run:resume_from}"], "checkpoints": {"pattern": r"step-(\d+)\.txt"}}
    job = project.job(TRAIN, **keys, retries={"crash": 0})
    (run,) = project.json(job, "cluster.env_vars=[MY_TOKEN]", *overrides, "--wait", code=1)
    project.write("train.py", "print('edited')")
    return run


def step_through(terminal, keys="run"):
    terminal.enter(keys)
    terminal.enter("p weight * 2", at=PDB)
    terminal.expect("40")
    terminal.enter("next", at=PDB)
    terminal.enter("continue", at=PDB)
    return terminal.expect(r"weight 38 (\w+)\s")[1]


def piped(project, script, *arguments, env=None):
    shell = project.start("shell", *arguments, stdin=subprocess.PIPE, env=env)
    return (*shell.communicate(script), shell.returncode)


def assert_secret_is_hidden(folder):
    assert not files_holding(SECRET, folder)
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert SECRET.encode() not in path.read_bytes()


def test_pdb_steps_through_a_copy_and_nothing_changes_the_run(project):
    store = project.dir.parent / "store"
    run = failed(project, "cluster=pool", "hardware.gpus=0", f"storage.uri={store}")
    before = contents(project.dir / "runs"), contents(store)
    (preview,) = project.json("shell", "--dry-run")
    assert preview["command"][-1] == f"{preview['scratch']}/checkpoints/step-5.txt"

    terminal = Terminal(project, "shell", run["id"])
    scratch = Path(terminal.expect(r"scratch +(\S+)\s")[1])
    step_through(terminal, keys="\x1b[A")  # the up arrow
    assert_secret_is_hidden(project.dir)
    terminal.enter("sh -c 'echo up$?; exec sleep 600'")
    terminal.expect("up0")
    terminal.type("\x03")
    terminal.enter('echo 0 >"$LAUNCHER_RESUME_FROM"; echo "#" >>train.py; sleep 600 & disown; echo "pid=$!."')
    left_running = terminal.expect(r"pid=(\d+)\.")[1]
    terminal.enter("exit 5")
    terminal.expect(f"kept in {scratch}")
    assert terminal.wait() == 5 and not is_alive(left_running)
    assert sorted(contents(scratch)) == [scratch / "checkpoints/step-5.txt", scratch / "cwd/train.py"]
    shutil.rmtree(scratch)
    assert (contents(project.dir / "runs"), contents(store)) == before

    shutil.rmtree(Path(run["dir"], "checkpoints"))  # now only the store has it
    out, _, code = piped(project, 'run; cat "$LAUNCHER_RESUME_FROM"; env | grep ^LAUNCHER_', "--current-code")
    assert out.startswith("edited\n20") and code == 0 and run["dir"] not in out and f"={run['id']}\n" not in out
    assert contents(store) == before[1] and not list(scratch.parent.iterdir())

    shutil.rmtree(project.dir / "runs/.launcher/snapshots")
    assert "--current-code" in project.refused("shell")
    assert "a store lacks" in project.refused("shell", "--results-dir", "s3://bucket/runs")
    assert "--time" in project.refused("shell", "--time", "soon")


def test_a_shell_leases_its_gpu_until_it_ends_and_works_with_only_sh(project):
    project.run(project.job("print('ran')"), "cluster=pool", "cluster.devices=[0]", "hardware.gpus=1")
    first = Terminal(project, "shell", env={"PATH": "/nowhere"})
    first.enter('echo "gpu=$CUDA_VISIBLE_DEVICES bash=$BASH_VERSION."; debug')
    first.expect(r"gpu=0 bash=\.")
    first.enter("next", at=PDB)
    first.expect("ran")
    second = Terminal(project, "shell", "--time", "1s")
    second.expect("waiting for 1 of GPUs 0")
    first.hang_up()
    second.expect("--time is over")
    assert second.wait() == 124 and not list(project.dir.glob("runs/.launcher/shells/*"))


def test_a_fork_gets_a_copy_of_its_parents_checkpoint(project):
    failed(project, "cluster=pool", "hardware.gpus=0")
    (fork,) = project.json("fork", "train", "job.params.lr=2", "--wait")
    out, said, _ = piped(project, 'cat "$LAUNCHER_RESUME_FROM"; echo " $LAUNCHER_RESUME_FROM"', fork["id"])
    assert out.startswith(f"20 {project.dir}/runs/.launcher/shells/"), said


def test_a_checkout_is_copied_too(project):
    project.write("../code/train.py", "print('from', __file__)")
    commit = "git init -qb main && git add . && git -c user.name=test -c user.email=test@localhost commit -qm Start"
    subprocess.run(commit, shell=True, cwd=project.dir.parent / "code", check=True)
    project.run("job=script", "job.script=train.py", f"job.source.url={project.dir.parent}/code")
    assert piped(project, "run")[0].startswith(f"from {project.dir}/runs/.launcher/shells/")


@pytest.mark.parametrize(("runtime", "image"), [("apptainer", "RIG_APPTAINER_SIF"), ("podman", "RIG_PODMAN_IMAGE")])
def test_pdb_in_a_container(project, containers, runtime, image):
    container = f"job.container={os.environ[image]}", f"cluster.container_runtime={runtime}"
    failed(project, "cluster=pool", "hardware.gpus=0", *container)
    terminal = Terminal(project, "shell")
    step_through(terminal)
    assert_secret_is_hidden(project.dir)
    terminal.enter('[ -e /usr/bin/srun ] || echo "inside=$LAUNCHER_INSIDE."')
    name = terminal.expect(r"inside=(launcher-\w+)\.")[1]
    terminal.hang_up()
    assert subprocess.run(["podman", "container", "exists", name]).returncode == 1
    assert piped(project, "echo $MY_TOKEN; exit 4")[::2] == (f"{SECRET}\n", 4)
    assert not list(project.dir.glob("runs/.launcher/shells/*"))


def jobs_named(name):
    return subprocess.check_output(["squeue", "--noheader", f"--name={name}", "--format=%i %l %T"], text=True).split()


def test_pdb_on_a_strict_site_leaves_no_job(project, strict):
    name = f"shell{os.getpid()}"
    project.write("conf/cluster/site.yaml", "executor: slurm\nsetup: [export FROM_SETUP=yes, trap true EXIT]")
    failed(project, "cluster=site", "hardware.gpus=1", f"name={name}")
    terminal = Terminal(project, "shell", "--time", "10m")
    terminal.expect(r"waiting for Slurm[\s\S]*GPUs +\d")
    assert step_through(terminal) == "yes"
    assert jobs_named(f"{name}-shell")[1:] == ["10:00", "RUNNING"]
    terminal.enter("exit 6")
    assert terminal.wait() == 6
    for leave in (lambda waiting: waiting.type("\x03"), Terminal.hang_up):
        until(lambda: not jobs_named(f"{name}-shell"))
        terminal = Terminal(project, "shell", "--time", "5h")  # more than the QOS allows, so it waits
        terminal.expect("queued and waiting")
        leave(terminal)
        assert terminal.process.wait(60)
    until(lambda: not jobs_named(f"{name}-shell"))
    assert not list(project.dir.glob("runs/.launcher/shells/*"))


def test_pdb_over_ssh_and_a_lost_connection(ssh, slurm):
    name = f"far{os.getpid()}"
    ssh.cluster("slurm")
    failed(ssh, "cluster=far", "hardware.gpus=0", f"name={name}")
    assert piped(ssh, "echo $MY_TOKEN; exit 4")[::2] == (f"{SECRET}\n", 4)
    terminal = Terminal(ssh, "shell")
    step_through(terminal)
    assert_secret_is_hidden(ssh.far)
    ssh.disconnect()
    assert terminal.wait()
    until(lambda: not jobs_named(f"{name}-shell") and not list(ssh.far.glob("**/shells/*")))
