"""How a job ends, and whether it goes on."""

import os
import signal

import pytest
from harness import until
from on_slurm import (
    HELD,
    PREEMPTIBLE,
    SLURM,
    TRUE,
    always_signaling,
    attempts,
    call,
    endings,
    field,
    final_state,
    gated,
    jobs_of,
    log_of,
    preempt,
    turn_to_preempt,
    until_logged,
)

pytestmark = pytest.mark.usefixtures("slurm")


@pytest.mark.parametrize("nodes", [1, 2])
def test_scancel_of_a_running_job_is_never_requeued(project, nodes):
    job = gated(project, distributed="nodes", retries={"crash": 3, "timeout": 3})
    (run,) = project.json(job, *SLURM, f"hardware.nodes={nodes}")
    until_logged(run, "up in")
    call("scancel", run["slurm_job_id"])
    assert final_state(run["slurm_job_id"]) == "CANCELLED"
    assert project.status()[0]["state"] == "cancelled"
    assert endings(project, run) == [("cancelled", None)]
    assert jobs_of(project) == [run["slurm_job_id"]]


def test_scancel_of_a_pending_job(project):
    (run,) = project.json(*TRUE, *SLURM, HELD)
    assert project.status()[0]["state"] == "pending"
    call("scancel", run["slurm_job_id"])
    assert project.status()[0]["state"] == "cancelled"


def test_scancel_of_pending_array_elements(project):
    runs = project.json(*TRUE, *SLURM, HELD, "-m", "job.params.n=1,2,3")
    call("scancel", runs[1]["slurm_job_id"])
    states = {run["params"]["n"]: run["state"] for run in project.status()}
    assert states == {1: "pending", 2: "cancelled", 3: "pending"}
    call("scancel", runs[0]["slurm_job_id"].partition("_")[0])
    assert {run["state"] for run in project.status()} == {"cancelled"}


def test_a_crash_is_failed_in_slurm_too(project):
    (run,) = project.json(project.job("exit 3", suffix=".sh"), *SLURM, "--wait", code=None)
    assert (run["state"], run["cause"], run["exit_code"]) == ("failed", "crash", 3)
    assert final_state(run["slurm_job_id"]) == "FAILED"
    assert field(run["slurm_job_id"], "RestartCnt") == "0"


@pytest.mark.parametrize("requeue", [True, False])
def test_only_the_array_element_that_yields_goes_on(project, requeue):
    job = project.job('[ "$2$LAUNCHER_ATTEMPT" != 21 ] || exit 75', suffix=".sh", retries={"yielded": 1})
    flags = [] if requeue else ["cluster.sbatch.no-requeue=true"]
    runs = project.json(job, *SLURM, *flags, "-m", "job.params.n=1,2", "--wait")
    assert [run["attempt_count"] for run in runs] == [1, 2]
    assert len({attempt["slurm_job_id"] for attempt in attempts(project, runs[1])}) == (1 if requeue else 2)


@pytest.mark.parametrize("packing", [(), ("cluster.pack.allocations=1", "cluster.pack.cpus=1", "cluster.slots=1")])
def test_a_job_that_slurm_is_signalling_is_not_taken_for_cancelled(project, packing):
    job = project.job('[ "$LAUNCHER_ATTEMPT" = 2 ] || exit 75', suffix=".sh", retries={"yielded": 1})
    (run,) = project.json(job, *SLURM, *packing, "hardware.memory=200M", "--wait", env=always_signaling(project))
    assert endings(project, run) == [("interrupted", "yielded"), ("completed", None)]


def test_a_job_that_slurm_shows_as_stopped_is_not_taken_for_cancelled(project):
    (run,) = project.json(gated(project), *SLURM)
    until_logged(run, "up in")
    call("scancel", "--signal=STOP", run["slurm_job_id"])  # which reaches only job steps, and there is none
    until(lambda: field(run["slurm_job_id"], "State") == "STOPPED")
    project.write("gate", "")
    assert project.json("wait")[0]["state"] == "completed"


def test_a_killed_worker_goes_on_when_slurm_requeues(project):
    (run,) = project.json(gated(project), *SLURM)
    until_logged(run, "up in")
    os.kill(attempts(project, run)[0]["worker"]["pid"], signal.SIGKILL)
    final_state(run["slurm_job_id"])
    assert project.status()[0]["cause"] == "lost"
    call("scontrol", "requeue", run["slurm_job_id"])
    assert project.status()[0]["state"] in ("pending", "running")
    until_logged(run, "up in", attempt=2)
    project.write("gate", "")
    project.run("wait")
    assert endings(project, run) == [("interrupted", "lost"), ("completed", None)]


@pytest.mark.parametrize("how", ["hardware.nodes=2", "cluster.sbatch.no-requeue=true"])
def test_a_preempted_run_goes_on(project, how):
    with turn_to_preempt():
        (run,) = project.json(gated(project, distributed="nodes"), *SLURM, *PREEMPTIBLE, how)
        until_logged(run, "up in")
        preempt(run)
        until(lambda: attempts(project, run)[0]["ended"])
        project.write("gate", "")
        project.run("wait")
    assert endings(project, run) == [("interrupted", "preempted"), ("completed", None)]


def test_a_run_goes_on_after_slurms_own_time_limit(project):
    (run,) = project.json(gated(project, retries={"timeout": 1}), *SLURM)
    until_logged(run, "up in")
    call("scontrol", "update", f"JobId={run['slurm_job_id']}", "EndTime=now+2")
    until(lambda: attempts(project, run)[0]["ended"])
    project.write("gate", "")
    project.run("wait")
    assert endings(project, run) == [("interrupted", "timeout"), ("completed", None)]


def test_cancel_retry_logs_and_wait_from_new_shells(project):
    (run,) = project.json(gated(project), *SLURM)
    until_logged(run, "up in")
    project.run("cancel", run["slurm_job_id"])
    project.run("wait", code=1)
    assert project.status()[0]["state"] == "cancelled"
    assert final_state(run["slurm_job_id"]) == "CANCELLED"
    project.run("retry")
    until_logged(run, "up in", attempt=2)
    logs = project.start("logs", "-f", run["id"])
    assert any("up in attempt 2" in line for line in logs.stdout)
    project.write("gate", "")
    assert "through" in logs.stdout.read()
    project.run("wait")


def test_a_hopeless_sweep_halts(project):
    sweep = ("-m", "job.params.n=range(8)", "halt_after=2", "cluster.max_parallel=1")
    runs = project.json(project.job("exit 3", suffix=".sh"), *SLURM, *sweep, "--wait", code=1)
    assert sorted(run["state"] for run in runs) == ["cancelled"] * 6 + ["failed"] * 2
    until(lambda: not call("squeue", "--noheader", f"--jobs={runs[0]['slurm_job_id'].partition('_')[0]}"))


def test_a_required_variable_that_does_not_reach_the_node(project):
    needs = ("cluster.required_env_vars=[MY_TOKEN]", "cluster.setup=['unset MY_TOKEN']")
    (run,) = project.json(*TRUE, *SLURM, *needs, "--wait", env={"MY_TOKEN": "not-a-real-one"}, code=1)
    assert "MY_TOKEN did not reach node" in run["detail"]
    assert "MY_TOKEN" in log_of(run)


def test_a_failing_setup(project):
    (run,) = project.json(*TRUE, *SLURM, "cluster.setup=['echo no such module','exit 4']", "--wait", code=1)
    assert run["state"] == "failed"
    assert "no such module" in run["detail"]
