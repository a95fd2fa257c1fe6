"""What the user sees of packing: status, usage, budgets, the suggestion, and cleaning."""

import json
import re

import pytest
from harness import until
from on_slurm import HELD, SLURM, TRUE, call, final_state, gated, jobs_of, wrapped

SMALL = ("cluster.pack.cpus=1", "cluster.pack.memory=1G")


def packs(project):
    return list(project.dir.glob("runs/.launcher/packs/*"))


def allocation_cost(project):
    stays = [json.loads(path.read_text()) for pack in packs(project) for path in pack.glob("slices/*.json")]
    return sum((each["seen"] - each["started"]) / 3600 * each["hourly"] for each in stays)


def test_idle_slots_count_in_usage_and_against_the_budget(slurm, project):
    pack = ("cluster=slurm", "cluster.pack.allocations=1", "cluster.pack.gpus=2", "cluster.jobs_per_gpu=2", *SMALL)
    sweep = (gated(project), *pack, "hardware.price_per_hour=3600", "budget=8")
    (run,) = project.json(*sweep, "--wait", code=1)
    assert run["cause"] == "budget" and run["cost"] < 8  # it had one slot of four
    final_state(run["slurm_job_id"])

    usage = project.json("usage")
    assert usage["cost"] == pytest.approx(allocation_cost(project), rel=0.1) and usage["cost"] >= 8
    assert usage["gpu_hours"] == pytest.approx(2 * usage["cost"] / 3600)
    assert usage["shares"]["idle"]["fraction"] >= 0.75 and "cluster.pack.gpus=1" in usage["advice"]["text"]
    assert re.search(r"(?s)idle slots .* only its share of the cost", project.run("usage").stdout)
    assert "Idle slots add" in project.run("status").stdout
    project.run("results", "--html", "page.html", code=None)
    assert "idle slots" in (project.dir / "page.html").read_text()
    for again in (sweep, ("retry", run["id"])):
        assert f"the sweep has cost {usage['cost']:.2f}" in project.run(*again, code=2).stderr

    (old,) = packs(project)
    project.run("clean", "--yes")
    (project.dir / "gate").touch()
    project.run(*sweep[:-1], "--rerun", HELD)
    assert project.json("usage")["set_aside"]["cost"] == pytest.approx(usage["cost"])
    project.run("cancel")
    until(lambda: {final_state(job_id) for job_id in jobs_of(project)} == {"COMPLETED", "CANCELLED"})
    project.run("rm", run["id"], "--yes")
    assert packs(project) == [old]


def test_status_and_clean_follow_the_live_allocations(slurm, project):
    pack = (*SLURM, *SMALL, "cluster.slots=4", "cluster.pack.allocations=3", HELD)
    sweep = (gated(project, params={"n": 0}), *pack, "-m", "job.params.n=range(5)")
    assert "2 allocations of this script would be submitted for 5 runs" in project.run(*sweep, "--dry-run").stdout
    said = project.run(*sweep).stdout
    first, second = sorted(jobs_of(project), key=int)
    assert f"Submitted Slurm jobs {first}, {second} (5 runs, packed)." in said
    call("scontrol", "release", first)
    until(lambda: re.search(rf"\n{first} +node\d +4 +100% +\d+% +\S+s +running\n", project.run("status").stdout))
    assert re.search(rf"\n{second} +waiting: it is held", project.run("status").stdout)

    call("scancel", "--batch", "--signal=KILL", first)  # so that it cannot record its end
    final_state(first)
    assert f"\n{first} " not in project.run("status").stdout

    project.run("cancel", "--now", env=wrapped(project, scancel="exit 0"))  # the second stays queued
    until(lambda: {run["state"] for run in project.status()} == {"cancelled"})
    project.run("rm", "*", "--yes")
    assert f"its job {second} is live" in project.run("clean", "--yes").stdout
    assert packs(project) and list(project.dir.glob("runs/.launcher/snapshots/*"))
    call("scancel", second)
    final_state(second)
    project.run("clean", "--yes")
    assert not packs(project) and not list(project.dir.glob("runs/.launcher/snapshots/*"))


def test_packing_is_suggested_where_it_helps_and_is_allowed(strict, project):
    def note(runs, *overrides):
        said = project.run(*TRUE, "cluster=slurm", *overrides, "-m", f"+job.params.n=range({runs})", "--dry-run")
        return "".join(line for line in said.stdout.splitlines() if "cluster.pack" in line)

    whole = "cluster.partition=whole"
    assert re.search(r"25% of it\. .* add cluster.pack.allocations=2\.$", note(8, whole))
    assert "whole node" in note(2, "cluster.partition=long", "cluster.sbatch.exclusive=true")
    assert "21 runs are more than the 20 jobs" in note(21)
    assert not note(1, whole) and not note(20)
    for other in ("hardware.gpus=3", "cluster.pack.allocations=2", "cluster.sbatch.gpus-per-node=1"):
        assert not note(8, whole, other)
