"""What cluster.setup, srun's options and the job's own variables do on the nodes."""

import re
import subprocess
import sys

import pytest
import yaml
from harness import contents, until
from on_slurm import SLURM, TRUE, call, log_of, wrapped

pytestmark = pytest.mark.usefixtures("slurm")
SITE = ("cluster=site", "hardware.gpus=0", "--wait")


def site(project, *setup, **keys):
    project.write("conf/cluster/site.yaml", yaml.safe_dump({"executor": "slurm", "setup": list(setup), **keys}))


def test_an_activated_environment_runs_the_script_unless_one_is_named(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    site(project, f"source {tmp_path}/env/bin/activate")
    job = project.job("import sys; print('prefix', sys.prefix)")
    runs = project.json(job, *SITE, "-m", f"job.python=null,{sys.executable}", "job.identity.include=[job.python]")
    assert [re.search(r"prefix (.*)", log_of(run))[1] for run in runs] == [f"{tmp_path}/env", sys.prefix]


def test_the_nodes_variables_and_the_shells_braces(project):
    site(project, "export SCRATCH=/tmp/${SLURM_JOB_ID}", "export LIBS=${NO_SUCH:-/lib}:${SCRATCH%/*}:${name}")
    job = project.job('echo "got $* $LIBS $MORE"', suffix=".sh", env={"MORE": "${run:env.LIBS}:/more"})
    (run,) = project.json(job, *SITE, "job.params.data=${run:env.SCRATCH}/data")
    assert f"got --data /tmp/{run['slurm_job_id']}/data /lib:/tmp:train /lib:/tmp:train:/more" in log_of(run)
    (run,) = project.json(job, *SITE, "job.params.data=${run:env.NOWHERE}", code=1)
    assert "NOWHERE did not reach node" in run["detail"]
    assert "NOWHERE is not set" in project.refused(job, "job.params.data=${run:env.NOWHERE}")
    assert "is a secret" in project.refused(job, "job.params.data=${run:env.HF_TOKEN}")


def test_a_failing_line_is_named_in_the_runs_log_and_secrets_are_masked(project):
    site(project, "export MY_TOKEN=$(echo hunter)2hunter2", "echo $MY_TOKEN", "ls /no/such/folder", "true")
    (run,) = project.json(*TRUE, *SITE)
    assert "`ls /no/such/folder` failed with exit code 2" in log_of(run) and "No such file" in log_of(run)
    texts = contents(project.dir / "runs").values()
    assert any(b"***\nls:" in text for text in texts) and not any(b"hunter2hunter2" in text for text in texts)
    site(project, "set -e", "cd /no/such/folder", "true")
    (run,) = project.json(*TRUE, "name=ended", *SITE, code=1)
    assert "ended the job at `cd /no/such/folder`" in log_of(run)


def test_an_exit_trap_runs_after_the_job_has_saved_and_hides_no_failure(project, tmp_path):
    site(project, "set -eu", f"story={tmp_path}/story", """trap 'echo cleaned >>$story' EXIT TERM""")
    job = project.job(
        f"trap 'echo saved >>{tmp_path}/story; exit 1' TERM; touch {tmp_path}/up; sleep 99 & wait", suffix=".sh"
    )
    (run,) = project.json(job, *SITE[:2])
    until((tmp_path / "up").exists)
    call("scancel", "--batch", "--signal=TERM", "--", run["slurm_job_id"])
    until(lambda: (tmp_path / "story").exists() and "cleaned" in (tmp_path / "story").read_text())
    assert (tmp_path / "story").read_text().startswith("saved\ncleaned\n")
    project.run("cancel", run["id"])
    site(project, "set -e", f"trap 'touch {tmp_path}/cleaned' EXIT", "ls /no/such/folder")
    (run,) = project.json(*TRUE, "name=ended", *SITE, code=1)
    assert "ended the job at `ls /no/such/folder`" in log_of(run)
    until((tmp_path / "cleaned").exists)


@pytest.mark.parametrize("lines", ["if true; then", "cat <<END\n  END"])
def test_what_bash_cannot_parse_is_refused(project, lines):
    site(project, lines)
    assert "cluster.setup: bash cannot read it" in project.refused(*TRUE, *SITE)


def test_leading_directives_count_and_pythonhome_is_the_jobs_alone(project):
    site(project, "#SBATCH --job-name=mine", "export PYTHONHOME=/opt/other")
    (run,) = project.json(project.job('echo "got $SLURM_JOB_NAME $PYTHONHOME"', suffix=".sh"), *SITE)
    assert "got mine /opt/other" in log_of(run)


def test_module_works_over_ssh(ssh):
    profile = ssh.far.parent / ".bash_profile"
    profile.write_text('module() { export LOADED="$2"; }\n')
    try:
        ssh.cluster("slurm", setup=["module load cuda"])
        (run,) = ssh.json(ssh.job('echo "loaded $LOADED"', suffix=".sh"), "cluster=far", "hardware.gpus=0", "--wait")
    finally:
        profile.unlink()
    assert "loaded cuda" in log_of(run)


def test_the_master_is_rank_0s_node_unless_set(project):
    job = project.job('echo "master $MASTER_ADDR $1"', suffix=".sh", distributed="nodes", args="${run:master_addr}")
    env = {"MASTER_ADDR": "stale"}
    two = ("hardware.nodes=2", *SITE)
    site(project, "true", sbatch={"batch": "beta", "constraint": "alpha|beta"})
    assert log_of(project.json(job, *two, env=env)[0]).count("master node1 node1") == 2
    named = project.json(job, "name=named", "+job.env.MASTER_ADDR=${run:master_addr}-ib", *two)
    assert log_of(named[0]).count("master node1-ib node1-ib") == 2
    site(project, "export MASTER_ADDR=10.0.0.7")
    assert log_of(project.json(job, "name=setup", *two)[0]).count("master 10.0.0.7 10.0.0.7") == 2


def test_srun_gets_its_options_even_for_one_task(project):
    env = wrapped(project, srun='echo "srun $*"')
    (run,) = project.json(*TRUE, *SLURM, "cluster.srun_args=['--cpu-bind none']", "--wait", env=env)
    assert " --cpu-bind none " in log_of(run)
    assert "job.container" in project.refused(*TRUE, *SLURM, "cluster.srun_args=['--container-image=x']")


def test_local_rank_is_an_index_into_the_gpus_that_a_rank_sees(project):
    job = project.job('echo "rank $RANK is $LOCAL_RANK of $CUDA_VISIBLE_DEVICES"', suffix=".sh", distributed="ranks")
    (run,) = project.json(job, "cluster=slurm", "hardware.gpus=2", "cluster.sbatch.gpus-per-task=1", "--wait")
    assert sorted(re.findall(r"rank (\d) is 0 of \d$", log_of(run), re.MULTILINE)) == ["0", "1"]
