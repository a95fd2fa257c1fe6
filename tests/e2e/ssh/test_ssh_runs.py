import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import TINY_PRETRAIN, contents, until

GATED = """
    echo "up in attempt $LAUNCHER_ATTEMPT"
    echo ran >>"$LAUNCHER_RUN_DIR/ran"
    while [ ! -e "$LAUNCHER_RUN_DIR/gate" ]; do sleep 0.1; done
    echo through
"""


def started(run):
    return until(Path(run["dir"], "ran").exists)


def traffic(laptop, *arguments, code=0):
    """The requests of one command."""
    laptop.wrap_ssh(f'exec $REAL "$@" < <(exec tee {laptop.wire}/sent 2>/dev/null)')
    laptop.run(*arguments, code=code)
    lines = (laptop.wire / "sent").read_bytes().split(b'{"module":')[1:]
    return [json.loads(b'{"module":' + line) for line in lines]


def test_a_project_runs_where_nothing_is_installed_and_is_fetched(ssh):
    ssh.write("helper.py", "ANSWER = 42")
    job = ssh.job(
        """
        import getpass, json, os, pathlib, helper
        pathlib.Path(os.environ["LAUNCHER_RUN_DIR"], "model.bin").write_bytes(bytes(range(256)) * 40_000)
        pathlib.Path(os.environ["LAUNCHER_CHECKPOINT_DIR"], "step_1.state").write_text("saved")
        print(json.dumps({"answer": helper.ANSWER}), file=open(os.environ["LAUNCHER_METRICS_FILE"], "a"))
        print("I am", getpass.getuser())
        """
    )
    (run,) = ssh.json("cluster=far", job)
    assert (run["state"], run["metrics"], run["host"]) == ("completed", {"answer": 42}, "rig")
    assert run["dir"].startswith(f"{ssh.far}/runs/") and not (ssh.dir / "runs").exists()
    assert f"I am {os.environ['RIG_SSH_USER']}" in ssh.run("logs", "train").stdout
    assert "42" in ssh.run("results").stdout
    assert "1 skipped" in ssh.run("cluster=far", job).stdout

    ssh.run("fetch")
    home = ssh.dir / "fetched" / run["id"]
    assert (home / "model.bin").read_bytes() == bytes(range(256)) * 40_000
    assert not (home / "checkpoints/step_1.state").exists()
    assert ssh.status("--results-dir", "fetched")[0]["metrics"] == {"answer": 42}
    assert "1 new file," in ssh.run("fetch", "--checkpoints").stdout
    assert (home / "checkpoints/step_1.state").read_text() == "saved"


def test_checks_are_made_there_and_create_nothing(ssh):
    ssh.write(".gitignore", "ignored.txt")
    subprocess.run(["git", "init", "-q", ssh.dir], check=True)
    params = {"only_here": str(ssh.dir.parent), "ignored": str(ssh.write("ignored.txt", "x")), "data": "/data/x"}
    job = ssh.job("", params=params, python="python-nowhere")
    message = ssh.refused("cluster=far", job, "++mount_x=~/nothing:/data", "cluster.required_env_vars=[NOT_SET]")
    for expected in ("only_here", "not shipped", f"{ssh.far.parent}/nothing/x", "python-nowhere", "NOT_SET"):
        assert expected in message
    ssh.run("cluster=far", "--dry-run")
    assert not ssh.far.exists()


def test_round_trips_do_not_grow_and_an_unchanged_tree_is_not_sent(ssh):
    job = ssh.job("", suffix=".sh")
    one = traffic(ssh, "cluster=far", job, "--detach")
    paths = ",".join(f"/usr/bin/{name}" for name in sorted(os.listdir("/usr/bin")) if name.isalpha())[:400]
    many = traffic(ssh, "cluster=far", job, "-m", f"job.params.path={paths.rpartition(',')[0]}", "--detach")
    names = [request["function"] for request in one]
    only_once = {"store_blobs", "keep"}  # the snapshot, and the version of the code
    assert only_once <= set(names)
    assert [request["function"] for request in many] == [name for name in names if name not in only_once]


@pytest.mark.parametrize("executor", ["pool", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_runs_outlast_the_connection(ssh, executor):
    ssh.cluster(executor)
    command = ("cluster=far", ssh.job(GATED, suffix=".sh"), "hardware.gpus=0", "--detach")
    (run,) = ssh.json(*command)
    started(run)
    following = ssh.start("logs", "-f")
    assert following.stdout.readline() == "up in attempt 1\n"

    ssh.disconnect()
    (unseen,) = ssh.status()
    assert (unseen["id"], unseen["state"]) == (run["id"], "unknown")
    assert "cannot reach rig" in ssh.refused(*command)
    assert "not cancelled" in ssh.run("cancel", code=1).stderr

    ssh.reconnect()
    assert "already live" in ssh.run(*command).stdout
    Path(run["dir"], "gate").touch()
    assert following.stdout.read() == "through\n"
    assert ssh.json("wait")[0]["state"] == "completed"
    assert Path(run["dir"], "ran").read_text() == "ran\n"


def test_ctrl_c_cancels_and_retry_continues(ssh):
    launcher = ssh.start("cluster=far", ssh.job(GATED, suffix=".sh"), start_new_session=True)
    (run,) = until(ssh.status)
    started(run)
    os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does: ssh gets it too
    assert launcher.wait() == 130
    assert ssh.status()[0]["state"] == "cancelled"
    ssh.run("retry", "--detach")
    until(lambda: "attempt 2" in ssh.run("logs").stdout)
    assert ssh.json("cancel")[0]["state"] == "cancelled"
    Path(run["dir"], "gate").touch()
    assert ssh.json("retry")[0]["attempt_count"] == 3


def test_a_chatty_profile_does_no_harm(ssh):
    profile = "printf 'Welcome\\nno newline'; echo warning >&2; read -t 0.2 answer;"
    ssh.wrap_ssh(f'set -- "${{@:1:$#-1}}" "{profile} ${{@: -1}}; echo bye"')
    assert ssh.json("cluster=far")[0]["state"] == "completed"


def test_failures_to_log_in_are_quick_and_clear(ssh, tmp_path):
    assert "cluster.python" in ssh.refused("cluster=far", "cluster.python=python-nowhere")
    ssh.options[:0] = ["-o", f"UserKnownHostsFile={tmp_path}/none"]
    ssh.cluster()
    assert "Host key verification failed" in ssh.refused("cluster=far")
    ssh.options[:2] = []
    ssh.cluster()
    detached = ssh.start("cluster=far", "cluster.ssh_tunnel.user=nobody", start_new_session=True)
    message = detached.communicate()[1]
    assert detached.returncode == 2 and "Permission denied" in message and "from a terminal" in message


def test_a_refused_login_is_not_tried_again(ssh):
    (run,) = ssh.json("cluster=far", ssh.job(GATED, suffix=".sh"), "--detach")
    started(run)
    following = ssh.start("logs", "-f")
    assert following.stdout.readline() == "up in attempt 1\n"
    tries = ssh.wire / "tries"
    ssh.wrap_ssh(f'echo >>{tries}; set -- -l nobody "$@"')
    ssh.disconnect()
    following.communicate(timeout=30)
    Path(run["dir"], "gate").touch()
    assert tries.read_text() == "\n"


def test_commands_share_one_login(ssh):
    logins = ssh.wire / "logins"
    ssh.options[2:] = ["-o", "ControlPersist=20", "-o", "PermitLocalCommand=yes", "-o", f"LocalCommand=echo >>{logins}"]
    ssh.cluster()
    ssh.run("cluster=far")
    ssh.run("status")
    ssh.run("logs")
    assert logins.read_text() == "\n"


def test_pretrain_runs_on_a_python_that_has_only_torch(ssh):
    pytest.importorskip("torch")
    version = ssh.there("python3 -c 'import sys; print(*sys.version_info[:2])'").split()
    if tuple(map(int, version)) != sys.version_info[:2]:
        pytest.skip("the far side's Python cannot load this torch")
    assert "has no module torch" in ssh.refused("cluster=far", *TINY_PRETRAIN)
    ssh.there(f"mkdir {ssh.far}")
    packages = ssh.far / "packages"
    if subprocess.run(["cp", "-al", sysconfig.get_path("purelib"), packages]).returncode:
        shutil.copytree(sysconfig.get_path("purelib"), packages, dirs_exist_ok=True)
    (run,) = ssh.json("cluster=far", *TINY_PRETRAIN, "job.params.steps=5", f"job.env.PYTHONPATH={packages}")
    assert run["metrics"]["step"] == 5


def test_a_private_file_stays_private_there(ssh):
    ssh.write(".env", "private notes").chmod(0o600)
    ssh.run("cluster=far", ssh.job(""))
    files = (path for path, content in contents(ssh.far).items() if content == b"private notes")
    assert [path.stat().st_mode & 0o077 for path in files] == [0, 0]  # the blob, and the snapshot's link to it


def test_relative_writes_are_each_runs_own_and_are_fetched(ssh):
    job = ssh.job("import sys; open('model', 'w').write(sys.argv[2])", params={"n": 0})
    runs = ssh.json("cluster=far", job, "-m", "job.params.n=1,2")
    ssh.run("fetch")
    assert [(ssh.dir / "fetched" / run["id"] / "cwd/model").read_text() for run in runs] == ["1", "2"]
