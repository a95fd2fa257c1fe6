"""`hydra/launcher=slurm_pool` in somebody else's Hydra app."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import is_alive, needs_hydra_main, until
from hydra import compose, initialize_config_dir
from hydra.core.plugins import Plugins

from launcher.base.problems import Refused
from launcher.gpu_pool.slurm.settings import read_settings

OPTUNA = Path(sys.prefix, "optuna-plugin")
TARGET = "_target_: hydra_plugins.launcher_plugin.slurm_pool.SlurmPool"
APP = """
import os, time
import hydra

@hydra.main(config_path="c", config_name="app", version_base=None)
def main(cfg):
    env, job = os.environ, os.environ["SLURM_JOB_ID"]
    with open(env.get("STARTS", "starts"), "a") as file:
        print(cfg.do, job, os.getpid(), env["CUDA_VISIBLE_DEVICES"] or "-", file=file)
    print("output of", cfg.do)
    while cfg.do.startswith("wait") and not os.path.exists("go"):
        time.sleep(0.05)
    if cfg.do == "long" and "SLURM_RESTART_COUNT" not in env:
        time.sleep(300)
    if cfg.do == "hog":
        b"x" * 2**31
    return 1 / 0 if cfg.do == "raise" else (cfg.x - 2) ** 2

main()
"""


@pytest.fixture
def start(slurm, project, quick_imports):
    project.write("app.py", APP)
    project.write("c/app.yaml", "{defaults: [_self_, override hydra/launcher: site], do: value, x: 0}")
    project.write("c/hydra/launcher/site.yaml", "{defaults: [slurm_pool], cpus_per_task: 1, mem_gb: 1}")
    started = []

    def start(*overrides, **keys):
        settings = [f"++hydra.launcher.{key}={value}" for key, value in {"name": name_of(project), **keys}.items()]
        command = [sys.executable, "app.py", "-m", "hydra.sweep.dir=out", *settings, *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=project.dir, env=project.env, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
    subprocess.run(["scancel", f"--name={name_of(project)}"], env=project.env, check=True)


def name_of(project):
    return f"{project.dir.name}-{os.getpid()}"


def starts(project):
    path = project.dir / "starts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def queued(project):
    command = ["squeue", "--noheader", f"--name={name_of(project)}", "--format=%i"]
    return subprocess.check_output(command, env=project.env, text=True).split()


@needs_hydra_main
def test_jobs_share_an_allocations_gpus_and_fail_alone(strict, project, start):
    app = start("do=wait,raise,hog,value", gpus_per_node=2, allocations=9, dependency="singleton")
    until(lambda: len(starts(project)) == 4 and len(queued(project)) == 2)
    # The second allocation has waited for the first. Held, it can leave the queue only by being cancelled.
    subprocess.run(["scontrol", "hold", max(queued(project), key=int)], check=True)
    (project.dir / "go").touch()
    said = app.communicate()[0]
    assert "#1 failed: ZeroDivisionError" in said and said.count(" failed: ") == 2
    assert "#2 failed: JobError('the job was killed when its allocation ran out of memory" in said
    assert len(list(project.dir.glob("out/.submitit/*/*_submission.sh"))) == 2
    gpus = {do: gpu for do, _, _, gpu in starts(project)}
    assert gpus["wait"] != gpus["raise"] == gpus["hog"] == gpus["value"] != "-"
    assert "output of value" in next(project.dir.glob("out/.submitit/pool-*/logs/3.out")).read_text()
    until(lambda: not queued(project))
    assert len(list(project.dir.glob("out/.submitit/*/*.out"))) == 1


@needs_hydra_main
def test_an_allocation_goes_on_after_its_time_without_redoing_jobs(project, start):
    app = start("do=value,long", timeout_min=1, signal_delay_s=40, max_num_timeout=1, slots=2)
    spent = start("do=long", "+hydra.job.env_set.STARTS=others", timeout_min=1, signal_delay_s=40)
    assert "the job did not finish in a whole allocation" in spent.communicate()[0]
    said = app.communicate()[0]
    assert app.returncode == 0 and "Could not" not in said, said
    assert sorted(do for do, *_ in starts(project)) == ["long", "long", "value"]
    assert len({job for _, job, *_ in starts(project)}) == 1


@needs_hydra_main
def test_an_allocation_that_slurm_is_signalling_is_not_taken_for_cancelled(project, start):
    scontrol = project.write(
        "../bin/scontrol", f'#!/bin/sh\n{shutil.which("scontrol")} "$@" | sed s/RUNNING/SIGNALING/'
    )
    scontrol.chmod(0o755)
    project.env["PATH"] = f"{scontrol.parent}{os.pathsep}{project.env['PATH']}"
    app = start("do=long", timeout_min=1, signal_delay_s=40, max_num_timeout=1)
    said = app.communicate()[0]
    assert app.returncode == 0 and len({job for _, job, *_ in starts(project)}) == 1, said


@needs_hydra_main
def test_a_cancelled_allocations_job_goes_to_a_sibling_and_ctrl_c_cancels(project, start):
    app = start("do=wait,value", allocations=2, slots=1, dependency="singleton")
    subprocess.run(["scancel", until(lambda: starts(project))[0][1]], check=True)
    until(lambda: [do for do, *_ in starts(project)].count("wait") == 2)
    app.send_signal(signal.SIGINT)
    assert "Could not" not in app.communicate()[0]
    until(lambda: not queued(project) and not any(is_alive(pid) for _, _, pid, _ in starts(project)))


@needs_hydra_main
def test_allocations_that_cannot_work_end_the_command(strict, project, start):
    apps = {
        "ended as FAILED: no such module": start(setup="['echo no such module >&2; exit 3']"),
        "would never have started (QOSMaxWallDurationPerJobLimit)": start(timeout_min=300),
        "Invalid partition name specified": start(partition="none"),
    }
    for words, app in apps.items():
        assert words in app.communicate()[0]
        assert app.returncode == 1
    until(lambda: not queued(project))


@needs_hydra_main
@pytest.mark.skipif(not OPTUNA.is_dir(), reason="needs the Optuna sweeper")
def test_optuna_gets_the_values(project, start):
    project.env["PYTHONPATH"] += f"{os.pathsep}{OPTUNA}"
    study = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=2"]
    said = start(*study, "x=1,2,4", slots=2).communicate()[0]
    assert "Best parameters: {'x': 2}" in said and "Best value: 0" in said


@pytest.mark.parametrize(
    "file",
    [
        "defaults: [slurm_pool]\ngres: gpu:a100:4\nadditional_parameters: {mail-type: END}",
        f"{TARGET}\ngpus_per_node: '4'",
        f"defaults: [submitit_slurm]\n{TARGET}\nadditional_parameters: {{gpus: 'a40:4'}}",
    ],
)
def test_submitit_files_work_with_one_word_changed(project, file):
    project.write("c/hydra/launcher/site.yaml", file)
    with initialize_config_dir(str(project.dir / "c"), version_base=None):
        overrides = ["hydra/launcher=site", "++hydra.launcher.allocations=3", "hydra.sweep.dir=out"]
        config = compose(overrides=overrides, return_hydra_config=True)
        settings = Plugins.instance().instantiate_launcher(None, None, config).sweep[0]
    assert (settings.allocations, settings.jobs_at_once, settings.parameters["timeout_min"]) == (3, 4, 60)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nodes": 2}, "nodes: is 2, but an allocation is one task on one node"),
        ({"tasks_per_node": 4}, "tasks_per_node: is 4"),
        ({"additional_parameters": {"ntasks-per-node": 2}}, "additional_parameters.ntasks_per_node: is 2"),
        ({"additional_parameters": {"array": "0-3"}}, "additional_parameters.array: cannot be used"),
        ({"allocations": 0}, "allocations: is 0"),
        ({"allocation": 2}, "allocation: is not a setting of slurm_pool. Did you mean allocations"),
        ({"timeout_min": "1h"}, "timeout_min: is '1h'"),
        ({"timeout_min": 2}, "signal_delay_s: is 120, which leaves jobs none"),
        ({"gres": "gpu", "gpus_per_job": 2}, "gpus_per_job: is 2, but an allocation has 1"),
        ({"gpus_per_node": 2, "gpus_per_job": 0}, "gpus_per_job: is 0"),
        ({"gpus_per_task": 1, "slots": 2}, "slots: is for jobs without GPUs"),
        ({"jobs_per_gpu": 2}, "jobs_per_gpu: would do nothing"),
    ],
)
def test_bad_settings_are_refused_by_key(settings, message):
    with pytest.raises(Refused, match=f"^hydra.launcher.{message}"):
        read_settings(settings)
