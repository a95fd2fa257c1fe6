"""A stored run is found under whichever hash it has, unless its job got something different."""

import json
import shutil

import pytest


def actions(project, *command):
    return [run["action"] for run in project.json(*command, "--dry-run")]


def as_the_first_release_stored_it(project, run):
    """Moves a run to its earlier hash, in its folder and in the store."""
    record = project.dir / "runs" / run["id"] / ".launcher/launch-1.json"
    launch = json.loads(record.read_text())
    new, old = launch["run"]["hash"], launch["run"].pop("earlier_hash")
    del launch["run"]["included_files"]
    launch["run"]["identity"].pop("includes", None)
    record.write_text(json.dumps(launch).replace(new, old))
    for folder in [*project.dir.glob(f"runs/*/*-{new[:8]}*"), *project.dir.glob(f"store/*/{new[:8]}*")]:
        digits = folder.name.rpartition("-")[2]
        folder.rename(folder.with_name(folder.name.replace(digits, old[: len(digits)])))


@pytest.mark.parametrize("only_in_store", [False, True])
def test_a_version_stored_under_its_earlier_hash(project, only_in_store):
    job = project.job(""), f"storage.uri={project.dir}/store"
    as_the_first_release_stored_it(project, *project.json(*job, "job.params.v=1.10"))
    if only_in_store:
        shutil.rmtree(project.dir / "runs")
    sweep = (*job, "-m", "job.params.v=1.1,1.10")
    assert actions(project, *sweep) == ["start", "adopt" if only_in_store else "skip"]
    assert project.json(*sweep)[0]["command"][-1] == "1.1"
    assert actions(project, *sweep) == ["skip", "skip"]
    shutil.rmtree(project.dir / "runs")
    assert actions(project, *sweep) == ["adopt", "adopt"]


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_an_include_edited_since_the_first_release(project, has_snapshot):
    project.write("cfg/a.yaml", "_base_: b.yaml")
    project.write("cfg/b.yaml", "lr: 1")
    job = project.job("", script_config="cfg/a.yaml", snapshot={"enabled": has_snapshot})
    as_the_first_release_stored_it(project, *project.json(job))
    assert actions(project, job) == ["skip"]
    assert ("too old to show" in project.run(job).stdout) != has_snapshot
    project.write("cfg/b.yaml", "lr: 2")
    assert actions(project, job) == ["start" if has_snapshot else "skip"]


def test_params_passed_in_another_way_make_another_run(project):
    job = project.job("", params={"amp": False})
    project.run(job)
    assert actions(project, job, "job.flags.join=equals", "job.flags.lists=comma") == ["skip"]
    assert project.json(job, "job.flags.bools=negate")[0]["command"][-1] == "--no-amp"
    assert actions(project, job, "job.flags.bools=negate") + actions(project, job) == ["skip", "skip"]
