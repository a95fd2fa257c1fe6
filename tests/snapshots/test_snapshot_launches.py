"""What runs is what was submitted."""

from pathlib import Path

import pytest
from harness import contents, until

SOURCE = """
import os, sys, time
import helper

outside = os.environ["OUTSIDE"]
with open(f"{outside}/seen", "a") as file:
    print(helper.VERSION, file=file)
while not os.path.exists(f"{outside}/open"):
    time.sleep(0.02)
sys.exit(helper.VERSION == "broken")
"""


@pytest.fixture
def launch(project, tmp_path):
    project.env["OUTSIDE"] = str(tmp_path)
    (tmp_path / "seen").touch()
    return ("cluster=pool", project.job(SOURCE, params={"n": 0}))


def edit(project, version):
    project.write("helper.py", f"VERSION = {version!r}")


def seen(tmp_path):
    return (tmp_path / "seen").read_text().split()


def test_code_edited_while_queued_has_no_effect(project, launch, tmp_path):
    edit(project, "submitted")
    project.run(*launch, "cluster.slots=1", "-m", "job.params.n=1,2", "--detach")
    until(lambda: seen(tmp_path))
    edit(project, "edited")
    (project.dir / "train.py").unlink()
    (tmp_path / "open").touch()
    project.run("wait")
    assert seen(tmp_path) == ["submitted"] * 2


@pytest.mark.parametrize("by_retry", [False, True])
def test_attempts_keep_their_snapshot_and_a_new_command_takes_another(project, launch, tmp_path, by_retry):
    launch = (*launch, "++job.retries.crash=1")
    edit(project, "broken")
    project.run(*launch, "--detach")
    until(lambda: seen(tmp_path))
    edit(project, "fixed")
    (tmp_path / "open").touch()
    project.run("wait", code=1)
    project.run(*(("retry", "train") if by_retry else launch))
    project.run("wait")
    assert seen(tmp_path) == ["broken", "broken", "fixed"]


def test_a_dry_run_writes_nothing(project, launch):
    edit(project, "any")
    before = sorted(project.dir.rglob("*"))
    project.run(*launch, "--dry-run")
    assert sorted(project.dir.rglob("*")) == before


def test_too_large_a_tree_is_refused(project, launch):
    with open(project.dir / "weights.pt", "wb") as file:
        file.truncate(600_000_000)
    assert "weights.pt" in project.refused(*launch)


def test_a_copy_is_never_more_readable_than_its_source(project):
    def modes(text):
        files = contents(project.dir / "runs/.launcher")
        return {path.stat().st_mode & 0o077 for path in files if files[path] == text.encode()}

    command = ("cluster=pool", project.job(""), "--rerun")
    notes = project.write(".env", "notes")
    project.run(*command)
    assert modes("notes") == {notes.stat().st_mode & 0o044}
    notes.chmod(0o600)
    project.write("run.sh", "script").chmod(0o700)
    project.run(*command)
    assert modes("notes") == modes("script") == {0}
    notes.unlink()
    (project.dir / "run.sh").unlink()
    project.write("closed/a", "inside").parent.chmod(0o700)
    project.run(*command)
    assert modes("inside") == {0}


WRITER = """
import os, pathlib, sys
from pkg import code

os.makedirs("outputs", exist_ok=True)
for name in ("outputs/model", "kept/notes"):
    with open(name, "a") as file:
        file.write(sys.argv[2] + pathlib.Path("pkg/data").read_text())
sys.exit(os.environ["LAUNCHER_ATTEMPT"] == "1")
"""


def test_each_run_keeps_what_it_writes_across_attempts(project):
    for name, text in {"pkg/code.py": "", "pkg/data": ".", "kept/.gitkeep": ""}.items():
        project.write(name, text)
    job = project.job(WRITER, outputs=["outputs"], params={"n": 0})
    command = ("cluster=pool", job, "storage.uri=store", "job.snapshot.link=[store]", "-m", "job.params.n=1,2")
    project.run(*command, code=1)
    project.write("pkg/data", "!")
    for run, n in zip(project.json(*command), "12", strict=True):
        own = Path(run["dir"], "cwd")
        assert sorted(path.name for path in own.rglob("*")) == ["kept", "model", "notes", "outputs"]
        assert (own / "outputs/model").read_text() == f"{n}.{n}!"
        assert run["detail"].startswith("wrote cwd/kept/notes, cwd/outputs")
    assert sorted(path.read_text() for path in project.dir.glob("store/**/model")) == ["1.1!", "2.2!"]


def test_writes_to_shared_places_and_copied_secrets_are_named(project):
    (project.dir / "live").mkdir()
    project.write("keys.txt", "token = hush-hush")
    job = project.job("open(__file__ + '.out', 'w'); open('live/model', 'w')", params={"n": 0, "output_dir": "live"})
    done = project.run("cluster=pool", job, "-m", "job.params.n=1,2", env={"MY_TOKEN": "hush-hush"})
    said = done.stdout + done.stderr
    assert "several runs have output_dir live" in said
    assert "keys.txt holds the value of MY_TOKEN" in said and "hush-hush" not in said
    details = " ".join(run["detail"] or "" for run in project.status())
    assert "/train.py.out" in details and f"{project.dir}/live" in details


def test_what_lies_in_the_snapshot_from_another_run_is_not_overwritten(project):
    command = (
        "cluster=pool",
        project.job("import sys; open(sys.argv[2] or __file__ + '.out', 'w').write(sys.argv[2])"),
    )
    project.run(*command, "job.params.to=''")
    project.run(*command, "job.params.to=train.py.out")
    assert [path.read_text() for path in project.dir.glob("runs/.launcher/snapshots/*/train.py.out")] == [""]
