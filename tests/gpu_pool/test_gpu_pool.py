"""`hydra/launcher=gpu_pool` in somebody else's Hydra app."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import is_alive, needs_hydra_main, until

from launcher.base.problems import Refused
from launcher.executors.pool.leases import Leases
from launcher.gpu_pool.settings import read_settings

APP = """
import enum, json, os, signal, subprocess, sys, threading, time
from dataclasses import dataclass
import hydra
from hydra.core.config_store import ConfigStore

SEEN_AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]
UNPICKLABLE = threading.Lock()

class Size(enum.Enum):
    small = 1

class Odd(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")

@dataclass
class Config:
    do: str = "value"
    size: Size = Size.small

@hydra.main(config_name="app", version_base=None)
def main(cfg):
    with UNPICKLABLE:
        assert cfg.size is Size.small and SET_UNDER_THE_GUARD
    if cfg.do in ("wait", "litter"):
        left = subprocess.Popen(["sleep", "300"], start_new_session=True, env={"PATH": os.defpath})
        with open("pids", "a") as file:
            print(os.getpid(), left.pid, SEEN_AT_IMPORT, file=file)
    return eval({
        "value": "SEEN_AT_IMPORT", "large": "'x' * 5_000_000", "litter": "Size.small", "wait": "time.sleep(300)",
        "raise": "1 / 0", "odd": "exec('raise Odd(1, 2)')", "lock": "UNPICKLABLE", "exit": "sys.exit(3)",
        "vanish": "os._exit(0)", "kill": "os.kill(os.getpid(), 9)", "flags": "str(sys.warnoptions)",
    }[cfg.do])

if __name__ == "__main__":
    SET_UNDER_THE_GUARD = True
    ConfigStore.instance().store("app", Config)
    main()
"""

SWEEPER = """
import json, sys
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

class Showing(Sweeper):
    def __init__(self, **_): pass

    def setup(self, **context):
        self.launcher = Plugins.instance().instantiate_launcher(**context)

    def sweep(self, arguments):
        runs = self.launcher.launch([[f"do={do}"] for do in arguments[0][3:].split(",")], 0)
        values = [run._return_value for run in runs]
        shown = [f"{v!r} {v.__cause__}" if isinstance(v, Exception) else v if isinstance(v, str) else
                 v is sys.modules["__main__"].Size.small for v in values]
        json.dump([[run.status.name for run in runs], shown], open("returned", "w"))
"""


@pytest.fixture
def start(project, quick_imports):
    project.write("app.py", APP)
    project.write("hydra_plugins/showing.py", SWEEPER)
    started = []

    def start(*overrides, flags=()):
        command = [sys.executable, *flags, "app.py", "-m", "hydra/launcher=gpu_pool", *overrides]
        env = {**project.env, "CUDA_VISIBLE_DEVICES": "4,5"}
        started.append(subprocess.Popen(command, cwd=project.dir, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def jobs(project):
    path = project.dir / "pids"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


@needs_hydra_main
def test_every_ending_reaches_the_sweeper_in_order_and_leases_are_shared(project, start):
    ours = project.job(f"touch {project.dir}/up; sleep 300", suffix=".sh")
    project.run(ours, "cluster=pool", "cluster.devices=[4]", "--detach")
    until((project.dir / "up").exists)
    sweeper = "hydra.sweeper._target_=hydra_plugins.showing.Showing"
    endings = "do=large,value,litter,raise,odd,lock,exit,vanish,kill"
    assert start(sweeper, "hydra.launcher.jobs_per_gpu=3", endings).wait() == 0
    states, (large, value, own_class, *errors) = json.loads((project.dir / "returned").read_text())
    assert states == ["COMPLETED"] * 3 + ["FAILED"] * 6
    assert (len(large), value, own_class) == (5_000_000, "5", True)
    expected = ["ZeroDivisionError", "raised Odd: 1 and 2", "cannot be pickled", "sys.exit(3)", "code 0", "signal 9"]
    assert [words for words, error in zip(expected, errors, strict=True) if words not in error] == []
    assert 'app.py", line' in errors[0] and 'app.py", line' in errors[1]
    assert not is_alive(jobs(project)[0][1])


@needs_hydra_main
def test_a_job_has_the_flags_of_the_apps_interpreter(project, start):
    sweeper = "hydra.sweeper._target_=hydra_plugins.showing.Showing"
    assert start(sweeper, "do=flags", flags=["-W", "ignore::FutureWarning"]).wait() == 0
    assert json.loads((project.dir / "returned").read_text()) == [["COMPLETED"], ["['ignore::FutureWarning']"]]


@needs_hydra_main
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_app(project, start, number):
    app = start("do=wait,wait,wait")
    until(lambda: len(jobs(project)) == 2)
    assert sorted(device for *_, device in jobs(project)) == ["4", "5"]
    app.send_signal(number)
    app.wait()
    assert len(jobs(project)) == 2
    until(lambda: not any(is_alive(pid) for *pids, _ in jobs(project) for pid in pids))
    leases = Leases(project.env["LAUNCHER_LEASE_DIR"])
    until(lambda: leases.acquire(["gpu-4", "gpu-5"], 2)).close()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": [0]}, "devices: there is no GPU 0 in CUDA_VISIBLE_DEVICES=4,5"),
        ({"devices": "4,04"}, "devices: 4 is listed twice"),
        ({"devices": ["cuda:0"]}, "devices: 'cuda:0' is not"),
        ({"devices": 4, "gpus_per_job": 0}, "devices: would do nothing"),
        ({"gpus_per_job": 3}, "gpus_per_job: is 3, but the pool has only 2"),
        ({"gpus_per_job": 0.5}, "gpus_per_job: is 0.5"),
        ({"jobs_per_gpu": 0}, "jobs_per_gpu: is 0"),
        ({"jobs_per_gpu": 2, "gpus_per_job": 0}, "jobs_per_gpu: would do nothing"),
        ({"slots": 2}, "slots: is for jobs without GPUs"),
        ({"device": 4}, "device: is not a setting of gpu_pool. Did you mean devices"),
    ],
)
def test_bad_settings_are_refused_by_key(monkeypatch, settings, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with pytest.raises(Refused, match=f"^hydra.launcher.{message}"):
        read_settings(settings)


def test_other_hydra_programs_load_nothing_but_our_thin_plugins():
    program = """
import sys
from hydra.core.plugins import Plugins
Plugins.instance()
assert {"hydra_plugins.launcher_plugin.gpu_pool", "hydra_plugins.launcher_plugin.slurm_pool"} <= set(sys.modules)
print(*(name for name in sys.modules if name.partition(".")[0] in ("launcher", "cloudpickle", "submitit")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], env=os.environ).split() == []


RANKS = """
import os, subprocess, sys
import hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(version_base=None)
def main(cfg):
    own = HydraConfig.get()
    with open(f"{own.runtime.output_dir}/ranks", "a") as file:
        print(own.job.num, cfg.seed, cfg.note, file=file)
    if "LOCAL_RANK" not in os.environ:  # as Lightning starts a rank
        added = [f'hydra.run.dir="{own.run.dir}"', "hydra.job.name=rank_1", "hydra.output_subdir=null"]
        subprocess.run([sys.executable, *sys.argv, *added], env={**os.environ, "LOCAL_RANK": "1"}, check=True)

main()
"""


@needs_hydra_main
def test_a_rank_started_from_argv_joins_its_own_job(project):
    project.write("app.py", RANKS)
    project.write("c/x.yaml", "{seed: 0, note: a, hydra: {mode: MULTIRUN, sweeper: {params: {seed: '5,6'}}}}")
    flags = ["--multi", "-cp", "c", "-cn", "x", "hydra/launcher=gpu_pool", "hydra.sweep.dir=out", "note='b,c d'"]
    subprocess.run([sys.executable, "app.py", *flags], cwd=project.dir, env=project.env, check=True)
    seen = [path.read_text() for path in sorted(project.dir.rglob("ranks"))]
    assert seen == ["0 5 b,c d\n" * 2, "1 6 b,c d\n" * 2]
