"""Every layer at once: ssh, sbatch and a container."""

import contextlib
import json
import os
import random
from pathlib import Path

import pytest
import yaml
from harness import files_holding, until

PIECES = [
    " ",
    "'",
    '"',
    "$HOME",
    "$(id)",
    "`id`",
    ",",
    "%",
    "%j",
    "\n",
    "é",
    "模型",
    "\\",
    ";",
    "*",
    "#",
    "=",
    "a",
    "-",
]
ECHO = """
    import json, os, sys
    seen = {"args": sys.argv[1:-1], "file": open(sys.argv[-1], encoding="utf-8").read()}
    seen["env"] = {name: value for name, value in os.environ.items() if name.startswith("TEXT_")}
    json.dump(seen, open(os.path.join(os.environ["LAUNCHER_RUN_DIR"], "seen.json"), "w"))
"""


def image(runtime):
    return os.environ["RIG_APPTAINER_SANDBOX" if runtime == "apptainer" else "RIG_PODMAN_IMAGE"]


def way(request, far, executor, runtime):
    """A project, its overrides, and a folder that its jobs can read."""
    project = request.getfixturevalue("ssh" if far else "project")
    overrides = ["hardware.gpus=0", "--wait"]
    if runtime:
        overrides += [f"job.container={image(runtime)}", f"cluster.container_runtime={runtime}"]
    if not far:
        return project, [f"cluster={executor}", *overrides], project.dir.parent
    project.cluster(executor)
    project.there(f"mkdir {project.far}")
    return project, ["cluster=far", *overrides], project.far


def case(far, executor, runtime):
    parts = {"ssh": far, "slurm": executor == "slurm", "containers": runtime}
    return pytest.param(far, executor, runtime, marks=[getattr(pytest.mark, part) for part, on in parts.items() if on])


# The rig's Podman is root's alone, so it cannot be reached over ssh.
WAYS = [
    case(far, executor, runtime)
    for far in (False, True)
    for executor in ("pool", "slurm")
    for runtime in (None, "apptainer", "podman")
    if not (far and runtime == "podman")
]


@pytest.mark.parametrize(("far", "executor", "runtime"), WAYS)
def test_text_arrives_byte_for_byte(request, far, executor, runtime):
    project, overrides, disk = way(request, far, executor, runtime)
    rng = random.Random(f"{far} {executor} {runtime}")
    texts = ["x" + "".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(60)] + [*PIECES[:-1], ""]
    env = {f"TEXT_{index}": text for index, text in enumerate(texts)}
    folder, name = "dä ta's $HOME `id` 100%", 'a "b",c\n$(id) é.txt'
    (disk / folder).mkdir()
    (disk / folder / name).write_text("found")
    project.write("echo.py", ECHO)
    keys = {"script": "echo.py", "args": [*texts, f"/data/{name}"], "env": env}
    (project.dir / "conf/job").mkdir(parents=True)
    (project.dir / "conf/job/echo.yaml").write_text(yaml.safe_dump(keys))
    project.write(
        "conf/launcher.yaml", yaml.safe_dump({"results_dir": "résul ts' $x %j #1", "mount_x": f"{disk}/{folder}:/data"})
    )
    (run,) = project.json("job=echo", *overrides)
    assert json.loads(Path(run["dir"], "seen.json").read_text()) == {"args": texts, "env": env, "file": "found"}


@pytest.mark.parametrize(("far", "executor", "runtime"), [WAYS[2], WAYS[4], WAYS[6], WAYS[9]])
def test_a_token_reaches_the_job_and_nothing_else(request, far, executor, runtime):
    project, overrides, disk = way(request, far, executor, runtime)
    token = f"hf_{os.urandom(12).hex()}"
    job = project.job(
        """
        echo "token $HF_TOKEN has ${#HF_TOKEN} letters"
        touch "$LAUNCHER_RUN_DIR/up"
        while [ ! -e "$LAUNCHER_RUN_DIR/gate" ]; do sleep 0.1; done
        exit 1
        """,
        suffix=".sh",
    )
    launcher = project.start(job, *overrides, "cluster.required_env_vars=[HF_TOKEN]", env={"HF_TOKEN": token})
    (run,) = until(project.status)
    until(Path(run["dir"], "up").exists)
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            assert token.encode() not in cmdline.read_bytes()
    Path(run["dir"], "gate").touch()
    output = "".join([*launcher.communicate(), project.run("show", "--json").stdout, project.run("fetch").stdout])
    assert f"token *** has {len(token)} letters" in output and token not in output
    assert not files_holding(token, disk) and not files_holding(token, project.dir)


def test_from_a_private_folder_into_a_container_under_slurm_through_a_time_limit(ssh, slurm, containers):
    ssh.cluster("slurm", containers={"debian": image("apptainer")})
    ssh.there(f"mkdir -p {ssh.far}/corpus && echo 'real text' >{ssh.far}/corpus/a.txt")
    job = ssh.job(
        """
        import argparse, json, os, pathlib, signal, sys, time
        parser = argparse.ArgumentParser()
        parser.add_argument("--data"), parser.add_argument("--resume")
        flags = parser.parse_args()
        if flags.resume:
            seen = {"resumed": open(flags.resume).read(), "path": flags.data, "host": os.path.exists("/usr/bin/srun")}
            print(json.dumps(seen), file=open(os.environ["LAUNCHER_METRICS_FILE"], "a"))
            sys.exit(0)

        def save(*_):
            pathlib.Path(os.environ["LAUNCHER_CHECKPOINT_DIR"], "step_1.state").write_text(open(flags.data).read())
            sys.exit(75)

        signal.signal(signal.SIGTERM, save)
        time.sleep(600)
        """,
        params={"data": "/data/a.txt"},
        container="debian",
        checkpoints={"dir": "checkpoints"},
        resume_args=["--resume", "${run:resume_from}"],
        max_runtime="30s",
        retries={"timeout": 1},
    )
    assert ssh.dir.parent.parent.stat().st_mode & 0o777 == 0o700
    submitted = ssh.run("cluster=far", job, "hardware.gpus=0", f"++mount_x=~/{ssh.far.name}/corpus:/data:ro")
    assert "Submitted Slurm job" in submitted.stdout
    (run,) = ssh.json("wait")
    assert run["metrics"] == {"resumed": "real text\n", "path": "/data/a.txt", "host": False}
    attempts = ssh.json("show")[0]["attempts"]
    assert [(each["state"], each["cause"]) for each in attempts] == [("interrupted", "timeout"), ("completed", None)]
    assert Path(run["dir"], "checkpoints/step_1.state").owner() == os.environ["RIG_SSH_USER"]
