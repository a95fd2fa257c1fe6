"""The reference trainer over nodes, time slices and preemption."""

from pathlib import Path

import pytest
from harness import TINY_PRETRAIN
from on_slurm import PREEMPTIBLE, SLURM, endings, log_of, preempt, turn_to_preempt, until_logged

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("slurm")

# The trainer, made to wait for a stop at the fifth step of its first HOLDS attempts, however fast the machine is.
HOLDING = """
    import itertools, os, runpy, time
    from launcher.jobs.pretrain import contract

    contract.catch_term()
    asked, steps = contract.stop_requested, itertools.count(1)

    def stop_requested():
        if int(os.environ["LAUNCHER_ATTEMPT"]) > int(os.environ["HOLDS"]) or next(steps) < 5:
            return False
        print("holding", flush=True)
        while not asked():
            time.sleep(0.1)
        return True

    contract.stop_requested = lambda: False  # not while it tokenises
    from launcher.jobs.pretrain import loop
    loop.stop_requested = stop_requested
    runpy.run_module("launcher.jobs.pretrain", run_name="__main__")
"""
TRAIN = (*TINY_PRETRAIN, "job.params.steps=15")


def submit_holding(project, holds, *overrides):
    project.env["OMP_NUM_THREADS"] = "1"
    project.write("holding.py", HOLDING)
    return project.json(*TRAIN, *SLURM, "job.module=holding", *overrides, env={"HOLDS": str(holds)})[0]


def weights(run):
    (path,) = Path(run["dir"]).glob("checkpoints/step_*15.pt")
    return torch.load(path, weights_only=False)["model"]


def assert_ends_as_if_unbroken(project, run):
    (whole,) = project.json(*TRAIN, "hardware.gpus=0", "name=whole")
    project.run("wait", run["id"])
    torch.testing.assert_close(weights(run), weights(whole), rtol=0, atol=0)


def test_three_time_slices(project):
    run = submit_holding(project, 2, "job.max_runtime=100s", "job.grace=94s", "job.retries.timeout=5")
    assert_ends_as_if_unbroken(project, run)
    assert endings(project, run) == [("interrupted", "timeout")] * 2 + [("completed", None)]
    assert "resumed from step 10" in log_of(run, 3)


def test_preemption_midway(project):
    with turn_to_preempt():
        run = submit_holding(project, 1, *PREEMPTIBLE)
        until_logged(run, "holding")
        preempt(run)
        until_logged(run, "val_loss", attempt=2)
    assert_ends_as_if_unbroken(project, run)
    assert endings(project, run) == [("interrupted", "preempted"), ("completed", None)]
    assert "resumed from step 5" in log_of(run, 2)


def test_two_nodes_of_two_ranks(project):
    (run,) = project.json(*TRAIN, "cluster=slurm", "hardware.nodes=2", "hardware.gpus=2", "hardware.cpus=2", "--wait")
    assert "on 4 x 1-thread CPU" in log_of(run)
    assert run["metrics"]["step"] == 15
    assert weights(run)
