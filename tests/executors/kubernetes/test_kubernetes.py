"""Sweeps on the rig's Kubernetes, as its `edit` user."""

import json
from pathlib import Path

import yaml
from harness import contents, until
from on_kubernetes import kubectl

# Saves when told to stop, and is complete in its next attempt.
SAVES = """
    [ "$LAUNCHER_ATTEMPT" = 1 ] || exit 0
    trap 'sleep 1; echo saved; exit 75' TERM
    touch "$LAUNCHER_RUN_DIR/up"
    while :; do sleep 0.1; done
"""


def endings(project, run):
    return [(attempt["state"], attempt["cause"]) for attempt in project.json("show", run["id"])[0]["attempts"]]


def test_a_sweep_is_one_job_and_its_secret_stands_nowhere_else(kubernetes, project):
    project.env["MY_TOKEN"] = "very-private-value"
    script = 'echo "n=$2 ${#MY_TOKEN} $(cat data.txt) $(df --output=size /dev/shm | tail -1)"; [ "$2" != 2 ]'
    project.write("data.txt", "shipped")
    job = project.job(script, suffix=".sh", params={"n": 0})
    keys = ("hardware.gpus=1", "cluster.env_vars=[MY_TOKEN]", "cluster.max_parallel=2")
    sweep = (job, *kubernetes.on, *keys, "-m", "job.params.n=0,1,2")
    shown = project.run(*sweep, "--dry-run").stdout
    manifest = yaml.safe_load(shown[shown.index("---\n") : shown.index("\n}\n") + 3])
    assert not kubernetes.objects("jobs") and not kubernetes.results.exists()

    project.run(*sweep)
    (made,) = kubernetes.objects("jobs")
    assert made["metadata"]["name"] == manifest["metadata"]["name"] and made["spec"]["parallelism"] == 2
    secret = json.loads(kubectl("get", "secret", made["metadata"]["name"], "--output=json"))
    assert secret["metadata"]["ownerReferences"][0]["uid"] == made["metadata"]["uid"]
    runs = project.json("wait", code=1)
    assert [run["state"] for run in runs] == ["completed", "completed", "failed"]
    *words, shm_kib = project.run("logs", runs[1]["id"]).stdout.split()
    assert words == ["n=1", "18", "shipped"] and int(shm_kib) > 65536
    written = contents(kubernetes.dir).values()
    assert not any(b"very-private" in each for each in (*written, kubectl("get", "jobs,pods", "-oyaml").encode()))

    kubectl("delete", "job", made["metadata"]["name"])  # as its time to live does
    assert [run["state"] for run in project.status()] == ["completed", "completed", "failed"]
    assert [run["state"] for run in project.json(*sweep, "--rerun", "--wait", code=1)][:2] == ["completed"] * 2


def test_a_deleted_or_evicted_pod_gives_the_job_its_grace_and_it_goes_on(kubernetes, project):
    runs = project.json(project.job(SAVES, suffix=".sh"), *kubernetes.on, "-m", "+job.params.n=0,1")
    until(lambda: all(Path(run["dir"], "up").exists() for run in runs))
    deleted, evicted = kubernetes.running_pods(2)
    kubectl("delete", "pod", deleted, "--wait=false")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
    kubectl("create", "--raw", f"/api/v1/namespaces/research/pods/{evicted}/eviction", "-f-", body=eviction)
    project.run("wait")
    for run in runs:
        assert endings(project, run) == [("interrupted", "preempted"), ("completed", None)]
        assert "saved" in project.run("logs", run["id"], "--attempt", "1").stdout


def test_too_much_memory_is_host_oom(kubernetes, project):
    job = project.job('held = b"1" * (1 << 30)')
    (run,) = project.json(job, *kubernetes.on, "hardware.memory=150M", "--wait", code=1)
    assert run["cause"] == "host_oom"


def test_a_pod_that_finds_no_node_says_so_and_cancel_removes_its_job(kubernetes, project):
    project.run("job=probe", *kubernetes.on, "hardware.gpus=64")
    until(lambda: "Insufficient nvidia.com/gpu" in (project.status()[0]["detail"] or ""))
    project.run("cancel")
    assert not kubernetes.objects("jobs")


def test_mistakes_are_refused_before_anything_is_made(kubernetes, project):
    for wrong, message in {
        "+cluster.volumes.shraed=/data": "cluster.volumes.shraed: there is no such claim in research. Did you mean",
        "cluster.context=nowhere": "cluster.context:",
        "cluster.namespace=kube-system": "cluster.namespace:",
        "cluster.namespace=Research": "'Research' cannot be one",
        "job.container=null": "job.container: is not set",
        "results_dir=/elsewhere": "lies on none of cluster.volumes",
        "mount_x=/typo:/data": "/typo not found",
        "cluster.priority_class=nope": "nope",
        "+cluster.pod.nodeSelectr.a=b": "nodeSelectr",
        "cluster.partition=gpu": "cluster.partition: would do nothing",
    }.items():
        assert message in project.refused("job=probe", *kubernetes.on, wrong)
    assert not kubernetes.objects("jobs")
