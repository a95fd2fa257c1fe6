"""The other commands, from a laptop that reaches the runs only through kubectl."""

import json
import socket
from pathlib import Path

from harness import until
from on_kubernetes import kubectl
from terminal import Terminal

# Fails in its first attempt, once the gate is open.
GATED = """
    echo "up in attempt $LAUNCHER_ATTEMPT"
    until [ -e "$LAUNCHER_RUN_DIR/gate" ]; do sleep 0.1; done
    echo '{"answer": 42}' >>"$LAUNCHER_METRICS_FILE"
    echo through
    [ "$LAUNCHER_ATTEMPT" = 2 ]
"""


def named(kind, selector, mark):
    found = json.loads(kubectl("get", kind, f"--selector={selector}", "--output=json"))["items"]
    return [each["metadata"]["name"] for each in found if mark in json.dumps(each["spec"])]


def with_own_pods(kubernetes):
    """Returns a word that only this test's pods have in their specs."""
    mark = f"own-{kubernetes.dir.name}"
    kubernetes.configure(pod={"containers": [{"name": "job", "env": [{"name": "MARK", "value": mark}]}]})
    return mark


def test_a_runs_whole_life_outlasts_the_access_pod(kubernetes, project):
    mark, job = with_own_pods(kubernetes), project.job(GATED, suffix=".sh", retries={"crash": 0})
    assert "All checks passed" in project.run("doctor", job, *kubernetes.on).stdout
    (run,) = project.json(job, *kubernetes.on)
    following = project.start("logs", "-f")
    assert following.stdout.readline() == "up in attempt 1\n"
    (access,) = (name for name in named("pods", "app.kubernetes.io/managed-by", mark) if "-access-" in name)
    kubectl("delete", "pod", access)
    Path(run["dir"], "gate").touch()
    assert "through" in following.communicate()[0]
    project.run("wait", code=1)

    kubectl("exec", access, "--", "sh", "-c", "kill 1")  # it ends as it does when idle
    until(lambda: kubectl("get", "pod", access, "--output=jsonpath={.status.phase}") == "Succeeded")
    project.run("retry", "--wait")
    assert "42" in project.run("results").stdout
    project.run("fetch")
    assert project.status("--results-dir", "fetched")[0]["metrics"] == {"answer": 42}
    project.run("rm", run["id"], "--yes")
    project.run("clean", "--yes")
    assert not Path(run["dir"]).exists() and not list(kubernetes.results.glob(".launcher/kubernetes/*"))
    kubectl("delete", "pod", access, "--wait=false")


def test_a_shell_has_a_terminal_and_the_secret_and_ends_with_the_laptop(kubernetes, project):
    mark, project.env["MY_TOKEN"] = with_own_pods(kubernetes), "very-private-value"
    project.run(project.job("true", suffix=".sh"), *kubernetes.on, "cluster.env_vars=[MY_TOKEN]", "--wait")
    terminal = Terminal(project, "shell")
    terminal.enter('[ -t 0 ] && echo "length ${#MY_TOKEN}"')
    terminal.expect("length 18")
    (job,) = named("jobs", "launcher/shell", mark)
    assert "very-private" not in kubectl("get", "jobs,pods", "--output=yaml")
    terminal.process.kill()
    until(lambda: kubectl("get", "job", job, "--output=jsonpath={.status.succeeded}") == "1", timeout=60)
    assert not list(kubernetes.results.glob(".launcher/shells/*"))


def test_a_server_that_is_not_there_is_refused(kubernetes, project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cluster = {"name": "gone", "cluster": {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}}
        context, user = {"name": "gone", "context": {"cluster": "gone", "user": "me"}}, {"token": "made-up"}
        config = {"clusters": [cluster], "contexts": [context], "users": [{"name": "me", "user": user}]}
        env = {"KUBECONFIG": str(project.write("kube.json", json.dumps({**config, "current-context": "gone"})))}
        assert "cluster.context: the cluster does not answer" in project.refused("job=probe", *kubernetes.on, env=env)
