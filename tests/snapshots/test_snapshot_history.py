"""What git says in a snapshot."""

import subprocess
from pathlib import Path

import pytest

from launcher.runs.spec import Snapshot
from launcher.snapshots import git_history
from launcher.snapshots.copies import materialise, missing_blobs, store_blobs
from launcher.snapshots.selection import blob_batches, survey_tree

QUESTIONS = (
    "git rev-parse HEAD; git rev-parse --abbrev-ref HEAD; git describe --dirty; git describe --tags; "
    "git log -2 --format=%h%s; git diff HEAD; git diff-index --quiet HEAD || echo dirty"
)


def sh(folder, script):
    script = f'git() {{ command git -c user.name=a -c user.email=a@example.com "$@"; }}; {script}'
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, text=True)


@pytest.fixture
def repository(project):
    for name in ("a.py", "b.py", "sub/c.py"):
        project.write(name, "0\n")
    project.write(".gitignore", "data/\n")
    project.write("data/x", "")
    sh(project.dir, "git init -q; git add .; git commit -qm 0; git remote add origin https://me:hush@example.com/r")
    sh(project.dir, "for n in 1 2 3; do git tag -am v v$n; echo $n >b.py; git commit -qam $n; done; git tag light")
    return project.dir


def snapshot_of(folder, results):
    tree = git_history.with_history(survey_tree(str(folder), Snapshot(()), [str(results)]))
    for batch in blob_batches(tree, missing_blobs(str(results), tree.manifest)):
        store_blobs(str(results), batch)
    return materialise(str(results), tree.manifest)


@pytest.mark.parametrize("below", ["", "sub"])
@pytest.mark.parametrize(
    "change", ["true", "echo new >>sub/c.py; git checkout -q --detach", "git mv sub/c.py sub/d.py"]
)
def test_git_answers_as_it_did_at_the_launch(repository, tmp_path, monkeypatch, below, change):
    monkeypatch.setattr(git_history, "MOST_COMMITS", 3)
    sh(repository, change)
    questions = QUESTIONS + ("" if below or "mv" in change else "; git status --porcelain; git diff")
    expected, before = sh(repository, questions), sorted(repository.rglob("*"))
    snapshot = snapshot_of(repository / below, tmp_path / "results")
    assert snapshot == snapshot_of(repository / below, tmp_path / "results")
    assert sorted(repository.rglob("*")) == before
    sh(repository, "git commit -qam later --allow-empty")
    assert sh(snapshot, questions) == expected
    assert sh(snapshot, "git remote get-url origin") == "https://example.com/r\n"


def test_a_job_cannot_change_the_repository_around_its_results(project, repository):
    script = f"({QUESTIONS}) >$LAUNCHER_RUN_DIR/seen; git tag mine; git stash; git reset --hard HEAD~; true"
    job = project.job(script, suffix=".sh")
    project.write("a.py", "edited\n")
    expected = sh(repository, QUESTIONS)
    [run] = project.json("cluster=pool", job)
    assert Path(run["dir"], "seen").read_text() == sh(repository, QUESTIONS) == expected
    assert "mine" not in sh(repository, "git tag")
