"""Sweeps that are larger than the site's submit limit."""

import os

import pytest
from harness import until
from on_slurm import HELD, SLURM, TRUE, call, jobs_of, log_of, wrapped

# A limit on this project's jobs, in front of the real sbatch. Unlike the strict cluster's, it leaves other tests alone.
LIMIT = """
    if [ "$1" != --test-only ]; then
        exec 9>$HERE/lock; flock 9
        asked=$(grep -o -m1 -e '--array=[0-9,-]*' <<<"$*" || grep -o -e '--array=[0-9,-]*' "${@: -1}")
        more=$(scontrol show hostnames "x[${asked#*=}]" | wc -l)
        have=$(squeue -hr -o %o | grep -c "^$(dirname $HERE)/")
        ((have + more <= MOST)) || { echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
    fi
"""


def limited(project, most):
    return wrapped(project, sbatch=LIMIT.replace("MOST", str(most)))


def completed(project):
    """Looks at the disk alone, so that no command of ours helps the sweep along."""
    return len(list(project.dir.glob("runs/*/*/.launcher/completed")))


@pytest.mark.alone
def test_one_command_finishes_a_sweep_over_the_real_limit(project, strict):
    said = project.run(*TRUE, *SLURM, "-m", "job.params.n=range(45)").stdout
    assert "submit limit holds back" in said
    until(lambda: completed(project) == 45, timeout=240)
    assert {run["attempt_count"] for run in project.status()} == {1}


def test_a_job_that_finds_no_room_keeps_its_place_for_the_next_run(project, slurm):
    project.run(*TRUE, *SLURM, "-m", "job.params.n=1,2", env=limited(project, 1))
    until(lambda: completed(project) == 1, timeout=200)
    assert {run["state"] for run in project.status()} <= {"completed", "pending", "running"}
    until(lambda: completed(project) == 2, timeout=200)
    assert len({run["slurm_job_id"] for run in project.status()}) == 1


def test_held_back_runs_are_pending_and_can_be_cancelled_or_sent_by_wait(project, slurm):
    command, env = (*TRUE, *SLURM, HELD, "-m", "job.params.n=range(5)"), limited(project, 2)
    runs = project.json(*command, env=env)
    assert [(run["state"], bool(run["slurm_job_id"])) for run in runs] == [("pending", True)] * 2 + [
        ("pending", False)
    ] * 3
    assert "submit limit" in runs[2]["detail"]
    project.run("cancel", runs[2]["id"])
    call("scancel", *jobs_of(project))
    assert "run `launcher wait`" in project.status(runs[3]["id"])[0]["detail"]
    waiting = project.start("wait", runs[3]["id"], runs[4]["id"], env=env)
    until(lambda: all(run["slurm_job_id"] for run in project.status(runs[3]["id"], runs[4]["id"])))
    call("scontrol", "release", ",".join(run["slurm_job_id"] for run in project.status(runs[3]["id"], runs[4]["id"])))
    assert waiting.wait() == 0 and not os.path.exists(f"{runs[2]['dir']}/.launcher/attempt-1")


def test_max_parallel_holds_for_what_is_sent_later(project, slurm):
    job = project.job('mkdir "$BUSY" && sleep 0.5 && rmdir "$BUSY"', suffix=".sh")
    env = {**limited(project, 2), "BUSY": str(project.dir.parent / "busy")}
    runs = project.json(job, *SLURM, "cluster.max_parallel=1", "-m", "job.params.n=range(4)", "--wait", env=env)
    assert [run["state"] for run in runs] == ["completed"] * 4


def test_a_job_that_lingers_stalls_nothing_and_passes_on_no_setup(project, slurm, tmp_path):
    linger = f"for _ in $(seq 600); do [ -e {tmp_path}/leave ] || sleep 0.2; done"
    project.write("conf/cluster/site.yaml", f"executor: slurm\nsetup:\n- export SEEN=x$SEEN\n- trap '{linger}' EXIT\n")
    job = project.job(f'echo "seen $SEEN."; until [ -e {tmp_path}/room ]; do sleep 0.1; done', suffix=".sh")
    env = wrapped(project, sbatch=LIMIT.replace("MOST", f"$([ -e {tmp_path}/room ] && echo 9 || echo 1)"))
    project.run(job, "cluster=site", "hardware.gpus=0", "cluster.max_parallel=1", "-m", "job.params.n=1,2,3", env=env)
    (tmp_path / "room").touch()
    try:
        until(lambda: completed(project) == 3)
    finally:
        (tmp_path / "leave").touch()
    assert all("seen x." in log_of(run) for run in project.status())


def test_with_no_room_at_all_nothing_waits(project, slurm):
    runs = project.json(*TRUE, *SLURM, "-m", "job.params.n=1,2", env=limited(project, 0), code=1)
    assert [run["state"] for run in runs] == ["interrupted"] * 2 and "MaxSubmit" in runs[0]["detail"]
