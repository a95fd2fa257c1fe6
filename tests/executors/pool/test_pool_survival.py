"""Races, kills and interrupts."""

import os
import signal

import pytest
from gated import Gated, dispatcher_of, worker_of
from harness import is_alive, until


def heed_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the suite itself may run under nohup


def kill_owners(start):
    for pid in (dispatcher_of(start), worker_of(start)):
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: not is_alive(pid))


def test_racing_launchers_run_each_run_once(project):
    job = Gated(project)
    job.open()
    for racer in [project.start(*job.sweep(names)) for names in ("abcdef", "fedcba")]:
        output = racer.communicate()
        assert racer.returncode == 0, output
    assert sorted(job.names()) == list("abcdef")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_losing_the_launcher_stops_nothing(project, number):
    job = Gated(project)
    launcher = project.start(*job.sweep("ab", "cluster.slots=1"), start_new_session=True, preexec_fn=heed_hangups)
    job.started(1)
    os.killpg(launcher.pid, number)
    launcher.communicate()  # returns only if nothing else holds its pipes
    job.finish()
    assert job.names() == "ab"


def test_a_killed_worker_is_lost_and_retried_with_no_survivors(project):
    job = Gated(project, env={"GRANDCHILD": "1"})
    job.detach("a")
    [first] = job.started(1)
    os.kill(worker_of(first), signal.SIGKILL)
    job.started(2)
    assert not any(map(is_alive, first["pids"]))
    job.finish()
    assert "lost" in project.run("show", "train").stdout
    assert not any(map(is_alive, job.starts()[1]["pids"]))


@pytest.mark.parametrize(("names", "flags"), [("ab", ()), ("ba", ()), ("ab", ("--rerun",))])
def test_after_losing_dispatcher_and_worker_the_same_command_finishes(project, names, flags):
    job = Gated(project, env={"GRANDCHILD": "1"})
    job.detach("ab", "cluster.slots=1")
    [first] = job.started(1)
    kill_owners(first)
    try:
        assert {(run["state"], run["cause"]) for run in project.status()} == {("interrupted", "lost")}
        job.detach(names, "cluster.slots=1", *flags)
        job.started(2)
        assert not any(map(is_alive, first["pids"]))
    finally:
        job.open()
    job.finish()
    assert sorted(job.names()) == list("aab")


def test_a_live_run_can_be_rerun_only_once_cancelled(project):
    job = Gated(project)
    job.detach("ab", "cluster.slots=1")
    [first] = job.started(1)
    job.someone_waits()
    old = dispatcher_of(first)
    [waiting] = [run["id"] for run in project.status() if run["state"] == "pending"]
    project.run("cancel", waiting)
    assert "Cancel it first" in project.run(*job.sweep("a"), "--rerun", code=2).stderr
    job.detach("b", "cluster.slots=1", "--rerun")
    job.open()
    until(lambda: not is_alive(old))
    job.finish()
    assert job.names() == "ab"


def test_ctrl_c_stops_gracefully_and_the_same_command_continues(project):
    job = Gated(project)
    launcher = project.start(*job.sweep("ab", "cluster.slots=1"))
    job.started(1)
    launcher.send_signal(signal.SIGINT)
    launcher.communicate()
    assert launcher.returncode == 130
    assert (project.dir / "gate/warned-a").exists()
    assert [run["state"] for run in project.status()] == ["cancelled"] * 2
    job.open()
    assert [run["attempt_count"] for run in project.json(*job.sweep("ab"))] == [2, 1]


def test_a_second_ctrl_c_does_not_wait_for_the_grace(project):
    job = Gated(project, env={"STUBBORN": "1"}, grace="1h")
    launcher = project.start(*job.sweep("a"))
    [start] = job.started(1)
    launcher.send_signal(signal.SIGINT)
    until((project.dir / "gate/warned-a").exists)
    assert is_alive(start["pids"][0])
    launcher.send_signal(signal.SIGINT)
    launcher.communicate()
    assert launcher.returncode == 130
    assert not is_alive(start["pids"][0])


@pytest.mark.parametrize(("codes", "failed"), [("1,1,1,1", 2), ("1,2,1,1", 4), ("0,1,1,1", 3)])
def test_halt_after_stops_only_a_sweep_whose_first_runs_fail_alike(project, codes, failed):
    job = project.job(f"import sys; sys.exit([{codes}][int(sys.argv[2])])", params={"n": 0})
    runs = project.json(job, "cluster=pool", "cluster.slots=1", "halt_after=2", "-m", "job.params.n=0,1,2,3", code=1)
    states = [run["state"] for run in runs]
    assert (states.count("failed"), states.count("cancelled")) == (failed, 2 if failed == 2 else 0)
