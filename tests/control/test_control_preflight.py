"""Checks before anything starts."""

import os
from types import SimpleNamespace

import pytest

from launcher.host import needs
from launcher.runs.needs import Need


def test_every_problem_is_reported_together(project):
    data = project.write("data/corpus.bin", "").parent
    project.write("taken", "")
    params = {"one": "/data/absent.txt", "glob": "/data/*.jsonl", "prefix": "/data/corpus", "found": "/data/*.bin"}
    job = project.job("", params=params, python="/no/such/python")
    (project.dir / "train.py").unlink()
    message = project.refused(
        job, "cluster=pool", f"++mount_x={data}:/data", "cluster.devices=[0]", "hardware.gpus=2", "results_dir=taken",
        "cluster.required_env_vars=[NOT_SET_ANYWHERE,BLANK]", env={"BLANK": ""},
    )  # fmt: skip
    for expected in (
        f"/data/absent.txt not found (looked at {data}/absent.txt)", "job.params.glob", "job.script", "job.python",
        "NOT_SET_ANYWHERE is not set", "BLANK is empty", "a run needs 2, but the pool has 1 GPU", "is not a folder",
    ):  # fmt: skip
        assert expected in message
    assert "job.params.prefix" not in message
    assert "job.params.found" not in message


def test_one_bad_run_keeps_the_whole_sweep_from_starting(project):
    good = project.write("good.txt", "")
    job = project.job("", params={"data": str(good)})
    assert "1 of 2 runs" in project.refused(job, "-m", f"job.params.data={good},{good}x")


def test_a_module_is_looked_for_on_each_runs_own_path(project):
    here, empty = project.write("here/trainer.py", "").parent, project.write("empty/other.py", "").parent
    project.write("conf/job/mod.yaml", "module: trainer")
    message = project.refused("job=mod", "-m", f"job.env.PYTHONPATH={here},{empty}")
    assert "has no module trainer" in message
    assert "1 of 2 runs" in message


@pytest.mark.parametrize(
    ("name", "found"), [("corpus", True), ("corpus.", True), ("corp", False), ("*.bin", True), ("**/*.idx", False)]
)
def test_globs_and_prefixes(tmp_path, name, found):
    (tmp_path / "corpus.bin").touch()
    [message] = needs.check_needs([Need("path", "key", f"{tmp_path}/{name}")], {})
    assert (message is None) == found


@pytest.mark.parametrize(
    ("blocks", "free", "files", "full"),
    [(10**6, 10, 10**6, True), (10**6, 10**6, 5, True), (10**6, 10**6, 10**6, False), (0, 0, 10**6, False)],
)
def test_a_nearly_full_results_folder(tmp_path, monkeypatch, blocks, free, files, full):
    disk = SimpleNamespace(f_frsize=4096, f_blocks=blocks, f_bavail=free, f_files=10**6, f_favail=files)
    monkeypatch.setattr(os, "statvfs", lambda path: disk)
    assert ("nearly full" in (needs.check_results_dir(f"{tmp_path}/runs", 1) or "")) == full
