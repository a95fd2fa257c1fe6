"""Runs on several nodes, and max_parallel across Jobs, on the rig's Kubernetes."""

import sys
from pathlib import Path

from harness import until
from on_kubernetes import kubectl

TWO = ("hardware.nodes=2", "job.distributed=nodes")
# Saves when told to stop. In its last attempt node 1 fails, while node 0 would go on for ever.
SAVES = """
    [ "$LAUNCHER_ATTEMPT$NODE_RANK" = 31 ] && printf 'no newline' && exit 7
    trap 'sleep 1; echo saved; exit 75' TERM
    touch "$LAUNCHER_RUN_DIR/up-$LAUNCHER_ATTEMPT-$NODE_RANK"
    while :; do sleep 0.1; done
"""
SUMS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} has {total.item()}")
    dist.destroy_process_group()
"""


def until_finished(kubernetes):
    def has_ended(job):
        return any(each["type"] in ("Complete", "Failed") for each in job["status"].get("conditions", ()))

    until(lambda: all(map(has_ended, kubernetes.objects("jobs"))))
    kubernetes.running_pods(0)


def test_losing_any_pod_gives_all_their_grace_and_one_failure_ends_all(kubernetes, project):
    (run,) = project.json(project.job(SAVES, suffix=".sh"), *kubernetes.on, *TWO)
    for attempt, node in ((1, 1), (2, 0)):
        until(lambda attempt=attempt: len(list(Path(run["dir"]).glob(f"up-{attempt}-*"))) == 2)
        kubectl("delete", "pod", kubernetes.running_pods(2)[node], "--wait=false")
    (run,) = project.json("wait", code=1)
    attempts = project.json("show", run["id"])[0]["attempts"]
    assert [each["cause"] for each in attempts] == ["preempted", "preempted", "crash"] and run["exit_code"] == 7
    for attempt in "12":
        log = project.run("logs", run["id"], "--attempt", attempt).stdout
        assert "[node 0] saved\n" in log and "[node 1] saved\n" in log
    assert "[node 1] no newline\n" in project.run("logs", run["id"]).stdout
    until_finished(kubernetes)


def test_torchrun_spans_the_pods(kubernetes, project):
    folders = {"venv": sys.prefix, "python": sys.base_prefix}
    mounts = [{"name": name, "mountPath": path, "readOnly": True} for name, path in folders.items()]
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    kubernetes.configure(pod={"volumes": volumes, "containers": [{"name": "job", "volumeMounts": mounts}]})
    keys = ("hardware.nodes=2", "job.distributed=ranks", f"job.python={sys.executable}")
    (run,) = project.json(project.job(SUMS), *kubernetes.on, *keys, "--wait")
    log = project.run("logs", run["id"]).stdout
    assert "[node 0] rank 0 has 3" in log and "[node 1] rank 1 has 3" in log
    (job,), (service,) = kubernetes.objects("jobs"), kubernetes.objects("services")
    assert service["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    until_finished(kubernetes)


def test_no_attempt_starts_while_a_pod_is_missing(kubernetes, project):
    project.run("job=probe", *kubernetes.on, *TWO, "hardware.gpus=3")  # the rig has four
    until(lambda: "1 of 2 pods are there" in (project.status()[0]["detail"] or ""))
    (run,) = project.status()
    assert (run["state"], run["attempt_count"]) == ("pending", 0) and "Insufficient nvidia.com/gpu" in run["detail"]
    project.run("cancel")
    until(lambda: not kubernetes.objects("pods"))


def test_max_parallel_holds_back_whole_jobs(kubernetes, project):
    job = project.job('import os; held = b"1" * (int(os.environ["NODE_RANK"]) << 30)')
    keys = ("cluster.max_parallel=1", "hardware.memory=200M")
    said = project.run(job, *kubernetes.on, *TWO, *keys, "-m", "+job.params.n=0,1")
    assert "holds back 1 run" in said.stdout and "only while `launcher wait` runs" in said.stdout + said.stderr
    assert sorted(job["spec"]["suspend"] for job in kubernetes.objects("jobs")) == [False, True]
    assert [run["detail"] for run in project.status()].count("held back by cluster.max_parallel") == 1
    until(lambda: any(run["state"] == "failed" for run in project.status()))  # `wait` sends the backlog as it starts
    project.run("wait", code=1)
    first, second = sorted(project.status(), key=lambda run: run["started"])
    assert first["ended"] <= second["started"] and first["cause"] == second["cause"] == "host_oom"
