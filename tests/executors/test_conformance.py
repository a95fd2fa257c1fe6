"""What every executor in the registry must do. One that needs a server has a fixture of its own name."""

import importlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import until
from on_kubernetes import kubectl
from rig import PARTS

from launcher.executors import registry
from launcher.executors.interface import Executor

PLUGIN = "hydra_plugins.launcher_plugin.launchers"
WAITS = 'trap "echo saved; exit 75" TERM; touch "$LAUNCHER_RUN_DIR/up"; until [ -e "$GATE" ]; do sleep 0.1; done'


@pytest.fixture(
    params=[pytest.param(n, marks=[getattr(pytest.mark, n)] if n in PARTS else []) for n in registry.PACKAGES]
)
def name(request):
    return request.param


@pytest.fixture
def namespace(name, request):
    return request.getfixturevalue(name) if name == "kubernetes" else None


@pytest.fixture
def results(project, namespace):
    return namespace.results if namespace else project.dir / "runs"


@pytest.fixture
def on(name, project, namespace, results):
    project.env["GATE"] = str(results.parent / "gate" if namespace else project.dir.parent / "gate")
    chosen = (*namespace.on, "cluster.env_vars=[GATE]") if namespace else (f"cluster={name}",)
    return *chosen, "hardware.gpus=0"


def started(project, *overrides):
    (run,) = project.json(project.job(WAITS, suffix=".sh"), *overrides, "--detach")
    until(Path(run["dir"], "up").exists, timeout=200)
    return run


def test_it_has_every_method_and_a_hydra_launcher(name):
    assert Executor in type(registry.executor(name)).__mro__  # so it could not be made without an abstract method
    assert getattr(importlib.import_module(PLUGIN), name.capitalize()).executor == name


def test_another_executors_launcher_is_refused(project, name, on):
    other = next(each for each in registry.PACKAGES if each != name)
    assert "cluster.executor is" in project.refused(*on, f"hydra.launcher._target_={PLUGIN}.{other.capitalize()}")


def test_another_executors_key_is_refused(project, name, on):
    key = "namespace" if name != "kubernetes" else "partition"
    assert f"cluster.{key}: would do nothing" in project.refused(*on, f"++cluster.{key}=x")


def test_a_dry_run_writes_nothing_and_a_repeat_starts_only_what_failed(project, on, results):
    sweep = (project.job('exit "$2"', suffix=".sh"), *on, "-m", "job.params.code=0,3")
    assert [run["action"] for run in project.json(*sweep, "--dry-run")] == ["start"] * 2
    assert not results.exists()
    project.run(*sweep, "--wait", code=1)
    runs = project.json(*sweep, "--wait", code=1)
    assert [(run["state"], run["attempt_count"]) for run in runs] == [("completed", 1), ("failed", 2)]


def test_a_live_run_is_left_alone_and_cancel_lets_it_save(project, on):
    run = started(project, *on)
    assert project.json("job=train", *on, "--detach")[0]["attempt_count"] == 1
    assert project.json("cancel")[0]["state"] == "cancelled"
    assert "saved" in project.run("logs", run["id"]).stdout


def test_a_shell_runs_commands_in_the_runs_environment(project, on, results):
    (run,) = project.json(project.job('echo "$WORD $LAUNCHER_RUN_ID"', suffix=".sh", env={"WORD": "hi"}), *on, "--wait")
    assert project.json("shell", "--dry-run")[0]["request"]
    shell = project.start("shell", stdin=subprocess.PIPE)
    assert shell.communicate("run; exit 7")[0].startswith(f"hi {run['id']}-shell-")
    assert shell.returncode == 7 and not list(results.glob(".launcher/shells/*"))


def test_a_killed_worker_is_lost(project, on, namespace):
    run = started(project, *on, "job.retries.lost=0")
    record = json.loads(Path(run["dir"], ".launcher/attempt-1/attempt.json").read_text())
    if namespace:
        kubectl("exec", *namespace.running_pods(1), "--", "sh", "-c", f"kill -KILL {record['worker']['pid']}")
    else:
        os.kill(record["worker"]["pid"], signal.SIGKILL)
    assert project.json("wait", code=1)[0]["cause"] == "lost"


def test_a_run_goes_on_by_itself(project, on):
    job = project.job('[ "$LAUNCHER_ATTEMPT" = 2 ] || exit 75', suffix=".sh", retries={"yielded": 1})
    assert project.json(job, *on, "--wait")[0]["attempt_count"] == 2


def test_a_hopeless_sweep_halts_with_nobody_waiting(project, name, on, results):
    one_at_a_time = {"local": [], "pool": ["cluster.slots=1"]}.get(name, ["cluster.max_parallel=1"])
    sweep = (project.job("exit 3", suffix=".sh"), *on, *one_at_a_time, "halt_after=2", "-m", "job.params.n=range(6)")
    project.run(*sweep, "--detach", code=None)
    until(lambda: len(list(results.glob("*/*/.launcher/launch-1.cancel"))) == 4, timeout=200)
    assert sorted(run["state"] for run in project.json("wait", code=1)) == ["cancelled"] * 4 + ["failed"] * 2
