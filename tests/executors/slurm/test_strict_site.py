"""A cluster with a shared site's rules: routing, a QOS, enforced memory, private jobs, and a sibling on one disk."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from harness import TINY_PRETRAIN, until
from on_slurm import (
    HELD,
    PREEMPTIBLE,
    SLURM,
    TRUE,
    attempts,
    call,
    endings,
    field,
    gated,
    log_of,
    preempt,
    turn_to_preempt,
    until_logged,
    wrapped,
)


def flags(printed):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)", printed, re.MULTILINE))


def test_the_headline_command_trains_and_says_how_to_get_a_gpu(project, strict):
    pytest.importorskip("torch")
    done = project.run("cluster=slurm", *TINY_PRETRAIN, "job.params.steps=5", "--wait")
    assert "add hardware.gpus=1." in done.stdout + done.stderr
    (run,) = project.status()
    assert [field(run["slurm_job_id"], name) for name in ("Partition", "TimeLimit")] == ["cpu", "4:00:00"]


def test_the_site_routes_a_gpu_run_which_gets_its_share_of_the_node(project, strict):
    job = project.job('echo "$SLURM_JOB_PARTITION $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"', suffix=".sh")
    (run,) = project.json(job, "cluster=slurm", "hardware.gpus=1", "--wait")
    assert "long 2 8000" in log_of(run)
    asked = flags(project.run(job, "cluster=slurm", "hardware.gpus=all", "hardware.cpus=3", "--dry-run").stdout)
    assert [asked.get(flag) for flag in ("gpus-per-node", "cpus-per-task", "mem")] == ["4", "3", "32000M"]
    assert "partition" not in asked


def test_a_time_over_the_qos_is_refused_or_else_explained(project, strict):
    assert 'over the limit of QOS "normal", 4h' in project.refused(*TRUE, *SLURM, "job.max_runtime=6h")
    blind = wrapped(project, sacctmgr="echo 'Access/permission denied' >&2; exit 1")
    assert "time" not in flags(project.run(*TRUE, *SLURM, "--dry-run", env=blind).stdout)
    project.run(*TRUE, *SLURM, "job.max_runtime=6h", env=blind)
    until(lambda: "lower job.max_runtime" in project.run("status").stdout)


def test_a_qos_that_is_not_enforced_limits_nothing(project, slurm):
    assert flags(project.run(*TRUE, *SLURM, "job.max_runtime=6h", "--dry-run").stdout)["time"] == "360"


def test_a_held_job_says_so(project, strict):
    (run,) = project.json(*TRUE, *SLURM, HELD)
    assert f"scontrol release {run['slurm_job_id']}" in project.run("status").stdout


def test_running_out_of_memory_names_the_key(project, strict):
    (run,) = project.json(project.job("b'x' * 900_000_000"), *SLURM, "hardware.memory=200M", "--wait", code=1)
    assert run["cause"] == "host_oom" and "hardware.memory" in run["detail"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_preemption_by_our_own_signal_saves_and_goes_on(project, strict, nodes):
    with turn_to_preempt():
        (run,) = project.json(gated(project, distributed="nodes"), *SLURM, *PREEMPTIBLE, f"hardware.nodes={nodes}")
        until_logged(run, "up in")
        preempt(run)
        until(lambda: attempts(project, run)[0]["ended"])
    project.write("gate", "")
    project.run("wait")
    assert endings(project, run) == [("interrupted", "preempted"), ("completed", None)]


def test_a_slurm_that_hangs_holds_up_neither_output_nor_the_stop(project, strict):
    hang = '[ -z "$SLURM_CPUS_ON_NODE$HANGS" ] || [ ! -e $HERE/hang ] || sleep 100'
    env = wrapped(project, scontrol=hang)
    script = 'trap "echo saved; exit 75" TERM; echo up; while :; do sleep 0.1; done'
    (run,) = project.json(project.job(script, suffix=".sh"), *SLURM, "cluster.setup=['export HANGS=1']", env=env)
    until_logged(run, "up")
    Path(env["WRAPPERS"], "hang").touch()
    call("scancel", "--batch", "--signal=URG", run["slurm_job_id"])
    until(lambda: attempts(project, run)[0]["ended"], timeout=60)
    assert "saved" in log_of(run) and endings(project, run) == [("interrupted", "preempted")]
    call("scancel", run["slurm_job_id"])


@pytest.mark.parametrize("how", ["cluster.sbatch.clusters=strict", "SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_a_sibling_cluster_is_checked_watched_and_cancelled(project, slurm, how):
    words, env = ([how], {}) if "=" in how else ([], {how: "strict"})
    assert "QOS" in project.refused(*TRUE, *SLURM, "job.max_runtime=6h", *words, env=env)
    (run,) = project.json(*TRUE, *SLURM, HELD, *words, env=env)
    state = ("squeue", "--clusters=strict", "--noheader", "--states=all", "--format=%T", "-j", run["slurm_job_id"])
    assert (call(*state), project.status()[0]["state"]) == ("PENDING", "pending")
    project.run("cancel")
    assert call(*state) == "CANCELLED"


def test_a_sibling_out_of_reach_leaves_its_runs_alone(project, slurm):
    on_strict = {"SLURM_CONF": os.environ["RIG_STRICT_SLURM_CONF"]}
    (run,) = project.json(*TRUE, *SLURM, HELD, env=on_strict)
    env = wrapped(project, squeue='[ -z "$SLURM_CLUSTERS" ] || { echo "no database" >&2; exit 1; }')
    project.run(*TRUE, *SLURM, env=env, code=None)
    (seen,) = project.json("status", env=env, code=None)
    assert (seen["state"], seen["slurm_job_id"]) == ("unknown", run["slurm_job_id"])
    assert "on cluster strict" in seen["detail"]


def test_a_job_that_squeue_does_not_show_lives_by_its_heartbeat(project, strict):
    (run,) = project.json(gated(project), *SLURM)
    until_logged(run, "up in")
    worker = attempts(project, run)[0]["worker"]["pid"]
    record = Path(run["dir"], ".launcher/attempt-1/attempt.json")
    os.kill(worker, signal.SIGSTOP)  # so that it leaves the record as it would look from another machine
    try:
        fields = json.loads(record.read_text())
        record.write_text(json.dumps({**fields, "worker": {**fields["worker"], "boot": "another"}}))
        env = wrapped(project, squeue="exit 0")
        assert project.json(gated(project), *SLURM, "--dry-run", env=env)[0]["action"] == "live"
        os.utime(record, (0, 0))
        assert project.json("status", env=env, code=None)[0]["cause"] == "lost"
    finally:
        os.kill(worker, signal.SIGCONT)


def test_another_users_private_job_is_unknown_not_gone(ssh, slurm):
    """The remote user looks at a job of root's."""
    conf = os.environ["RIG_STRICT_SLURM_CONF"]
    ssh.cluster()
    ssh.wrap_ssh(f'set -- "${{@:1:$#-1}}" "export SLURM_CONF={conf}; ${{@: -1}}"')
    ssh.run(*TRUE, "cluster=far")
    folder = f"results_dir={ssh.far}/runs"
    (run,) = ssh.json(*TRUE, "name=roots", *SLURM, HELD, folder, env={"SLURM_CONF": conf})
    far = ssh.json("status", "--results-dir", f"rig:{ssh.far}/runs", code=None)
    (seen,) = [each for each in far if each["id"] == run["id"]]
    assert seen["state"] == "unknown" and "other users' jobs" in seen["detail"]


@pytest.mark.alone
def test_drained_nodes_and_no_default_partition(project, strict):
    call("scontrol", "update", "NodeName=node3", "State=DRAIN", "Reason=test")
    try:
        done = project.run(*TRUE, *SLURM)
        assert "out of service: node3" in done.stdout + done.stderr
    finally:
        call("scontrol", "update", "NodeName=node3", "State=RESUME")
    project.run("wait")
    call("scontrol", "update", "PartitionName=cpu", "Default=NO")
    try:
        (run,) = project.json(*TRUE, "name=routed", "cluster=slurm", "--wait")
        assert field(run["slurm_job_id"], "Partition") == "long"
        assert "cluster.partition" in project.refused(*TRUE, "name=plain", *SLURM)
    finally:
        call("scontrol", "update", "PartitionName=cpu", "Default=YES")


def test_the_hint_for_a_held_job_names_its_cluster(project, slurm):
    project.run(*TRUE, *SLURM, "cluster.sbatch.hold=true", env={"SLURM_CLUSTERS": "strict"})
    (run,) = project.status()
    project.run("cancel", run["id"])
    assert f"`scontrol --clusters=strict release {run['slurm_job_id']}`" in run["detail"]
