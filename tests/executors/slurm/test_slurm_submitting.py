"""What is sent to Slurm, and faults injected around its real commands."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from on_slurm import HELD, SLURM, TRUE, call, field, final_state, jobs_of, log_of, wrapped

pytestmark = pytest.mark.usefixtures("slurm")


def arrays(runs):
    return {run["slurm_job_id"].partition("_")[0] for run in runs}


def test_a_sweep_larger_than_an_array(project):
    runs = project.json(*TRUE, *SLURM, "cluster.max_parallel=8", "-m", "job.params.n=range(250)")
    assert len(arrays(runs)) == 3
    project.run("wait")
    assert [(run["state"], run["attempt_count"]) for run in project.status()] == [("completed", 1)] * 250


def test_code_edited_while_queued_has_no_effect(project):
    project.write("words.py", "WORD = 'before'")
    (run,) = project.json(project.job("import words; print('script', words.WORD)"), *SLURM, HELD)
    project.write("words.py", "WORD = 'after'")
    project.write("train.py", "raise SystemExit(1)")
    call("scontrol", "release", run["slurm_job_id"])
    project.run("wait")
    assert "script before" in log_of(run)


def test_runs_have_their_own_resources_and_share_max_parallel(project):
    sweep = ("-m", "job.params.cpus=1,2", "job.params.n=1,2,3", "hardware.cpus=${job.params.cpus}")
    runs = project.json(*TRUE, *SLURM, HELD, "cluster.max_parallel=3", *sweep)
    shown = {job: call("scontrol", "--oneliner", "show", "job", job).split() for job in arrays(runs)}
    for run in runs:
        assert f"CPUs/Task={run['params']['cpus']}" in shown[run["slurm_job_id"].partition("_")[0]]
    throttles = sorted(word for words in shown.values() for word in words if word.startswith("ArrayTaskThrottle"))
    assert throttles == ["ArrayTaskThrottle=1", "ArrayTaskThrottle=2"]


def test_a_dry_run_prints_the_very_script(project):
    command = (project.job("true", suffix=".sh"), *SLURM, HELD, "-m", "job.params.n=1,2")
    before = sorted(project.dir.rglob("*"))
    printed = project.run(*command, "--dry-run").stdout
    assert sorted(project.dir.rglob("*")) == before
    assert not jobs_of(project)
    (array,) = arrays(project.json(*command))
    assert call("scontrol", "write", "batch_script", array, "-") in printed


def test_what_sbatch_would_reject_is_refused(project):
    assert "Invalid feature" in project.refused(*TRUE, *SLURM, "cluster.sbatch.constraint=nowhere")


def test_sbatch_variables_do_not_beat_our_flags(project):
    env = {"SBATCH_PARTITION": "low", "SBATCH_TIMELIMIT": "9", "SBATCH_EXPORT": "NONE", "WORD": "arrived"}
    job = project.job('echo "$WORD"', suffix=".sh", max_runtime="2m")
    (run,) = project.json(job, *SLURM, "cluster.partition=short", "--wait", env=env)
    assert [field(run["slurm_job_id"], name) for name in ("Partition", "TimeLimit")] == ["short", "2:00"]
    assert "arrived" in log_of(run)


@pytest.mark.parametrize("squeue", ["", '[ ! -e $HERE/sent ] || { echo "Unable to contact" >&2; exit 1; }'])
def test_a_job_that_sbatch_accepted_before_timing_out_is_not_sent_twice(project, squeue):
    late = """
        if [ "$1" != --test-only ]; then
            $REAL "$@" > $HERE/sent; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1
        fi
    """
    command = (*TRUE, *SLURM, HELD, "-m", "job.params.n=1,2")
    said = project.run(*command, env=wrapped(project, sbatch=late, squeue=squeue), code=1 if squeue else 0).stdout
    assert "Nothing was started" not in said
    runs = project.json(*command)
    assert sorted(run["slurm_job_id"] for run in runs) == sorted(jobs_of(project))


def test_while_squeue_is_down_runs_are_unknown_and_nothing_starts(project):
    (run,) = project.json(*TRUE, *SLURM, HELD)
    env = wrapped(project, squeue='echo "Unable to contact slurm controller" >&2; exit 1')
    assert project.json("status", env=env, code=None)[0]["state"] == "unknown"
    project.run(*TRUE, *SLURM, HELD, env=env, code=None)
    project.run("retry", env=env, code=None)
    assert jobs_of(project) == [run["slurm_job_id"]]


def test_status_takes_one_squeue_and_no_sacct(project):
    env = wrapped(project, **{name: f"echo {name} >> $HERE/calls" for name in ("squeue", "sacct", "scontrol")})
    project.run(
        *TRUE, *SLURM, HELD, "-m", "job.params.n=range(10)", "job.params.m=1,2", "hardware.cpus=${job.params.m}"
    )
    assert [run["state"] for run in project.json("status", env=env)] == ["pending"] * 20
    assert Path(env["WRAPPERS"], "calls").read_text().split() == ["squeue"]


def inside_an_allocation(project, flags, *arguments):
    """Launch from a batch job, and return what the launch printed."""
    output = project.dir.parent / "launched.json"
    command = f"{shlex.join([sys.executable, '-m', 'launcher', *arguments, '--json'])} > {shlex.quote(str(output))}"
    variables = [f"{name}={value}" for name, value in project.env.items() if name.startswith("LAUNCHER_")]
    log = project.dir.parent / "allocation.log"
    options = [*flags, "--parsable", "--time=5", f"--chdir={project.dir}", f"--output={log}", f"--wrap={command}"]
    assert final_state(call("env", *variables, "sbatch", *options)) == "COMPLETED", log.read_text()
    return json.loads(output.read_text())


def test_submitting_from_inside_an_allocation(project):
    job = project.job('echo "array=$SLURM_ARRAY_TASK_ID."', suffix=".sh", distributed="nodes")
    (run,) = inside_an_allocation(project, ["--array=3", "--mem=500M"], job, *SLURM, "hardware.nodes=2")
    project.run("wait")
    assert log_of(run).count("array=.") == 2


def test_a_pool_inside_an_allocation(project):
    runs = inside_an_allocation(project, ["--gpus=1"], *TRUE, "cluster=pool", "-m", "job.params.n=1,2", "--wait")
    assert [(run["state"], run["slurm_job_id"]) for run in runs] == [("completed", None)] * 2


def test_hydras_submitit_launcher_and_its_keys(project):
    keys = ("hydra/launcher=submitit_slurm", "hydra.launcher.partition=short", "hydra.launcher.timeout_min=2")
    runs = project.json(*TRUE, *keys, "-m", "job.params.n=1,2", "--wait")
    assert [field(run["slurm_job_id"], "Partition") for run in runs] == ["short"] * 2
