"""Notifications, to a command and to a webhook on loopback."""

import http.server
import json
import threading
from collections import Counter

import pytest
from harness import files_holding, until

JOB = """
    import os, sys, time
    print("the hook is", os.environ.get("HOOK"))
    while sys.argv[2] == "slow" and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    sys.exit("no such dataset" if sys.argv[2].startswith("bad") else 0)
"""


@pytest.fixture
def webhook(project, tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        project.env.update(HOOK=f"http://127.0.0.1:{server.server_port}/T0/very-private", GATE=str(tmp_path / "gate"))
        project.job(JOB, params={"kind": "good"})
        yield server
        server.shutdown()


def test_the_first_failure_is_told_at_once_and_the_end_once(project, webhook, tmp_path):
    project.write("conf/stages/then.yaml", "last: {job: probe, each: sweep, allow_failed: 2}")
    told = tmp_path / "told"
    command = ["job=train", "cluster=pool", "cluster.slots=4", "stages=then", "-m", "job.params.kind=bad1,bad2,slow"]
    command += ["notify.webhook_env=HOOK", f"notify.command=[tee,-a,{told}]"]
    project.run(*command, "--detach")
    until(lambda: webhook.posts and states(project)["failed"] == 2)
    (post,) = map(json.loads, webhook.posts)
    assert post["text"] == post["content"] and "failed (crash, exit 1)" in post["text"]
    assert post["text"].endswith("the hook is ***\nno such dataset")
    (tmp_path / "gate").touch()
    until(lambda: told.exists() and told.read_text().count("\n") == 2)
    failed, done = map(json.loads, told.read_text().splitlines())
    assert (failed["event"], failed["cause"], failed["run"]["exit_code"]) == ("failed", "crash", 1)
    assert (done["counts"], len(webhook.posts)) == ({"failed": 2, "completed": 2}, 2)
    assert not files_holding("very-private", project.dir)


def test_slurm_tells_while_the_laptop_is_away(ssh, slurm, project, webhook):
    ssh.cluster("slurm", setup=["export SITE=ready"])
    ssh.env["HOOK"] = project.env["HOOK"]
    ssh.write("tell.sh", '#!/bin/sh\ncat >>"$1"').chmod(0o755)
    told = ssh.far / "told"
    sweep = ssh.job(JOB, params={"kind": "good"}), "cluster=far", "hardware.gpus=0", "-m", "job.params.kind=bad,good"
    ssh.run(*sweep, "notify.webhook_env=HOOK", f"notify.command=[./tell.sh,{told}]", "--detach")
    ssh.disconnect()
    until(lambda: told.exists() and told.read_text().count("\n") == 2)
    assert sorted(json.loads(line)["event"] for line in told.read_text().splitlines()) == ["done", "failed"]
    texts = {post["event"]: post["text"] for post in map(json.loads, webhook.posts)}
    assert len(webhook.posts) == 2 and texts["failed"].endswith("the hook is ***\nno such dataset")
    assert not files_holding("very-private", ssh.far)


def states(project):
    return Counter(run["state"] for run in project.status())


def test_a_webhook_that_fails_harms_no_run_and_a_repeat_tells_nothing(project, webhook):
    webhook.status = 500
    command = "job=train", "notify.webhook_env=HOOK", "notify.plain_text=true"
    assert "the webhook in HOOK answered 500" in project.run(*command).stdout
    project.run(*command)
    assert webhook.posts == ["train is done: 1 completed."]


def test_mistakes_are_refused_without_showing_the_url(project, webhook):
    url = project.env["HOOK"]
    for overrides, words in {
        (f"notify.webhook_env={url}",): "is not a variable's name",
        ("notify.webhook_env=UNSET_HOOK",): "export UNSET_HOOK=",
        ("notify.webhook_env=GATE",): "does not hold a URL",
        ("notify.command=no-such-program",): "notify.command",
        ("notify.events=done",): "nobody is told",
        ("notify.webhook_env=HOOK", "job.params.kind=${oc.env:HOOK}"): "is a secret",
    }.items():
        message = project.refused("job=train", *overrides)
        assert words in message and "very-private" not in message
