"""What a command does about runs that its results folder already holds."""

import json
from pathlib import Path

import pytest
from harness import contents

from launcher.base import records
from launcher.runs.folder import Code

COUNTS = """
import os, sys
os.chdir(os.environ["LIVE"])  # a pool job starts in a snapshot
with open("ran", "a") as file:
    print(*sys.argv[1:], file=file)
sys.exit(os.path.exists("broken"))
"""


@pytest.fixture(autouse=True)
def live(project):
    project.env["LIVE"] = str(project.dir)


@pytest.fixture
def job(project):
    return project.job(COUNTS, params={"a": 1, "b": 1})


def ran(project):
    return (project.dir / "ran").read_text().splitlines()


def test_a_run_is_found_by_its_hash_whatever_its_label(project, job):
    first = project.json(job, "-m", "job.params.a=1,2", "job.params.b=3")
    [again] = project.json(job, "cluster=pool", "job.params.b=3", "job.params.a=2")
    assert again["id"] == first[1]["id"]
    assert "Nothing to start" in project.run(job, "-m", "job.params.a=1,2", "job.params.b=3").stdout
    assert len(ran(project)) == 2


def test_rerun_sets_the_old_run_aside(project, job):
    [run] = project.json(job)
    Path(run["dir"], "weights").write_text("old")
    [again] = project.json(job, "--rerun")
    assert (again["id"], again["attempt_count"], len(ran(project))) == (run["id"], 1, 2)
    [kept] = project.dir.rglob("weights")
    assert kept.parent.parent.name == ".previous"
    assert len(project.status()) == 1


def test_a_run_name_belongs_to_one_config(project, job):
    project.run(job, "run_name=x/y")
    assert "params.a: 1 -> 2" in project.refused(job, "run_name=x/y", "job.params.a=2")
    assert "inside the run x/y" in project.refused(job, "run_name=x/y/z")
    assert "already holds the run x/y" in project.refused(job, "run_name=x")


def test_changed_code_and_mounts_are_mentioned(project, job):
    old, new = (project.write(f"{name}/file", "").parent for name in ("old", "new"))
    project.run(job, f"++mount_x={old}:/data")
    project.write("train.py", COUNTS + "# edited\n")
    said = project.run(job, f"++mount_x={new}:/data").stdout
    assert "the code has changed" in said
    assert f"/data was {old}" in said
    assert len(ran(project)) == 1


def test_an_unfinished_run_with_another_gpu_count_is_mentioned(project, job):
    project.write("broken", "")
    pool = (job, "cluster=pool", "cluster.devices=[0,1]")
    project.run(*pool, "hardware.gpus=2", code=1)
    assert "differs only in its GPUs (2)" in project.run(*pool, "hardware.gpus=1", "--dry-run").stdout


def test_a_dry_run_says_what_would_happen_and_writes_nothing(project, job):
    project.run(job, "--dry-run")
    assert sorted(path.name for path in project.dir.iterdir()) == ["conf", "train.py"]
    project.run(job)
    project.write("broken", "")
    project.run(job, "job.params.a=2", code=1)
    before = contents(project.dir)
    runs = project.json(job, "-m", "job.params.a=1,2,3", "--dry-run")
    assert [run["action"] for run in runs] == ["skip", "continue", "start"]
    assert contents(project.dir) == before


def test_a_queue_adopts_finished_folders_and_runs_the_rest(project):
    job = project.job(
        COUNTS.replace("sys.exit", "open(os.environ['LAUNCHER_RUN_DIR'] + '/status.json', 'w').write(DONE)\nsys.exit")
        .replace("DONE", repr('{"completed": true}')),
        complete_when={"file": "status.json", "key": "completed"},
    )  # fmt: skip
    project.write("base.yaml", "seed: 0")
    queue = [{"name": f"abl/s{seed}", "configs": ["base.yaml"], "sets": [f"seed={seed}"]} for seed in (1, 2, 3)]
    project.write("jobs.json", json.dumps(queue))
    project.write("runs/abl/s1/status.json", '{"completed": true}')
    project.write("runs/abl/s2/status.json", '{"completed": false}')
    for _ in range(2):
        runs = project.json("queue", "jobs.json", "--gpus", "0,1", job)
        assert [(run["id"], run["attempt_count"]) for run in runs] == [("abl/s1", 0), ("abl/s2", 1), ("abl/s3", 1)]
    assert sorted(line.split("base.yaml ")[1] for line in ran(project)) == ["--set seed=2", "--set seed=3"]


def test_a_queue_whose_names_nest_is_refused(project, job):
    queue = [{"name": "x", "sets": ["a=1"]}, {"name": "x/y", "sets": ["a=2"]}]
    project.write("jobs.json", json.dumps(queue))
    assert "inside" in project.refused("queue", "jobs.json", job)


def test_a_queue_without_one_sound_record_is_refused(project, job):
    project.write("jobs.json", '[{"title": "x"}]')
    assert "jobs.json[0]: has no name" in project.refused("queue", "jobs.json", job)


def test_truncated_records_never_undo_a_completed_run(project, job):
    [run] = project.json(job)
    for name, keep in (("attempt-1/attempt.json", 30), ("launch-1.json", 0)):
        path = Path(run["dir"], ".launcher", name)
        path.write_bytes(path.read_bytes()[:keep])
        assert [run["state"] for run in project.json(job)] == ["completed"]
    assert [run["state"] for run in project.status()] == ["completed"]
    assert len(ran(project)) == 1


def test_a_newer_format_is_refused_along_with_other_problems(project, job):
    [run] = project.json(job)
    path = Path(run["dir"], ".launcher/launch-1.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 2}))
    message = project.refused(job, "cluster.required_env_vars=[NOT_SET_ANYWHERE]")
    assert "has format 2" in message
    assert "NOT_SET_ANYWHERE" in message


def test_unknown_keys_are_read_past_and_kept(tmp_path):
    path = tmp_path / "record.json"
    path.write_text('{"format": 1, "digest": "a", "later": [1]}')
    assert records.read(str(path), Code) == Code("a")
    records.write(str(path), Code("b"), keep_unknown=True)
    assert json.loads(path.read_text()).items() >= {"digest": "b", "format": 1}.items()
    assert json.loads(path.read_text())["later"] == [1]
