"""Single faults whose moment the seeded test hits only by luck."""

import errno
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import is_alive, until

from launcher.base import process
from launcher.executors.interface import Submission
from launcher.executors.pool import queue as pool
from launcher.executors.pool.leases import Leases
from launcher.executors.slurm import commands, queue, submit
from launcher.executors.slurm.submission import SENT, folder_of
from launcher.host.query import kill_lost
from launcher.runs.folder import Launch, Owner
from launcher.runs.status import RunStatus
from launcher.runs.sweep import SweepFolder
from launcher.transport import bundle
from launcher.worker.processes import tree

TOKEN = "0123456789abcdef"
ARRAY = Submission((0,), "", {"token": TOKEN, "tasks": [{"id": "a", "launch": 1}], "flags": {}})


@pytest.fixture
def sleeper():
    started = []

    def start(**env):
        started.append(subprocess.Popen(["sleep", "600"], env={**os.environ, **env}))
        until(lambda: Path(f"/proc/{started[-1].pid}/environ").read_bytes())
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()


def mark_of(worker):
    return {tree.MARKER: tree.marker(process.identify(worker.pid))}


def test_orphans_are_found_without_their_record(tmp_path, sleeper):
    dead, live = sleeper(), sleeper()
    orphan, owned, other = (
        sleeper(LAUNCHER_RUN_DIR=f"{tmp_path}/{run}", **mark)
        for run, mark in (("a", mark_of(dead)), ("a", mark_of(live)), ("b", {tree.MARKER: f"{dead.pid}:0"}))
    )
    dead.kill()
    dead.wait()
    kill_lost(RunStatus("a", str(tmp_path), "interrupted", launch=1, attempt_count=1))
    assert orphan.wait() == -9 and is_alive(owned.pid) and is_alive(other.pid)


def test_a_device_is_cleared_of_a_worker_that_is_still_dying(tmp_path, monkeypatch, sleeper):
    monkeypatch.setenv("LAUNCHER_LEASE_DIR", str(tmp_path))
    monkeypatch.setattr("launcher.executors.pool.leases._DYING_S", 60)
    worker = sleeper()
    helper = sleeper(**mark_of(worker))
    lease = Leases().acquire(["gpu"], 1)
    lease.sign(process.identify(worker.pid))
    lease.close()
    threading.Timer(0.1, worker.kill).start()
    Leases().acquire(["gpu"], 1).close()
    assert helper.wait(30) == -9


def test_a_truncated_worker_zip_is_replaced(tmp_path):
    path = Path(bundle.install(str(tmp_path)))
    os.truncate(path, 100)
    assert Path(bundle.install(str(tmp_path))).read_bytes() == bundle.content()


@pytest.mark.parametrize("fault", ["full disk", "truncated"])
def test_runs_are_not_being_submitted_for_ever(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(commands, "run", lambda command, **_: "7" if command[0] == "sbatch" else "")
    owners = []

    def claim(member, owner):
        owners.append(owner)
        if fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        return True

    if fault == "full disk":
        with pytest.raises(OSError, match="No space"):
            submit.submit([ARRAY], SweepFolder(str(tmp_path), "sweep"), claim)
    else:
        submit.submit([ARRAY], SweepFolder(str(tmp_path), "sweep"), claim)
        os.truncate(f"{folder_of(str(tmp_path), TOKEN)}/{SENT}", 9)
    assert (
        queue.Poller(os.getuid(), None).presence(str(tmp_path), Launch(1, "a", 0, {}, None, owners[0])).alive is False
    )


def test_a_silent_controller_is_not_blamed_on_the_config(monkeypatch):
    def run(command, **_):
        raise commands.SlurmError("allocation failure: Unable to contact slurm controller (connect failure)")

    monkeypatch.setattr(commands, "run", run)
    assert submit.try_out([ARRAY]).problems[0].message.startswith("Slurm does not answer")


def test_a_slurm_job_does_not_outlive_its_worker(project, slurm):
    job = project.job('echo ${LAUNCHER_WORKER%%:*} $$ >"$LAUNCHER_RUN_DIR/pids"; sleep 600', suffix=".sh")
    [run] = project.json(job, "cluster=slurm", "hardware.gpus=0")
    pids = Path(run["dir"], "pids")
    worker, script = until(lambda: pids.exists() and pids.read_text().split(), timeout=200)
    os.kill(int(worker), 9)
    until(lambda: not is_alive(script))


def test_a_dispatcher_that_dies_at_once_is_reported(tmp_path):
    with pytest.raises(OSError, match="the dispatcher died"), pool.open_queue(str(tmp_path)) as runs:
        os.kill(runs.owner.process.pid, 9)
        until(lambda: not is_alive(runs.owner.process.pid))
        runs.add("a", 1)


def test_status_names_a_disk_too_full_for_any_message(tmp_path, monkeypatch):
    gone = Owner(replace(process.identify(os.getpid()), started="0"), str(tmp_path / "log"))
    assert "full" not in pool.presence(gone).detail
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_blocks=100, f_bavail=0))
    assert "the disk is full" in pool.presence(gone).detail


def test_a_full_disk_is_named_and_costs_no_ending(project):
    """The first job fills the disk and fails. The second run cannot even be recorded."""
    fault = """
        import errno, os
        from launcher.base import records

        def draft(path, data, real=records._draft):
            if os.path.exists(os.environ["FULL"]):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(path, data)

        records._draft = draft
    """
    full = project.dir.parent / "full"
    env = {"FULL": str(full), "PYTHONPATH": str(project.write("../site/sitecustomize.py", fault).parent)}
    job = project.job('[ -e "$FULL.once" ] || { touch "$FULL" "$FULL.once"; exit 3; }', suffix=".sh", params={"n": 0})
    sweep = job, "-m", "job.params.n=1,2"
    first, second = project.json(*sweep, env=env, code=1)
    assert (first["state"], first["exit_code"], second["state"]) == ("failed", 3, "interrupted")
    logs = "".join(path.read_text() for path in project.dir.rglob("*log") if path.is_file())
    assert "No space left" in logs and "Traceback" not in logs
    full.unlink()
    project.run(*sweep, env=env)
