import subprocess
from pathlib import Path

import pytest

from launcher.base.problems import Refused
from launcher.runs.spec import Snapshot
from launcher.snapshots import selection
from launcher.snapshots.copies import materialise, missing_blobs, store_blobs
from launcher.snapshots.selection import blob_batches, survey_tree


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(root, *names, text=None):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name if text is None else text)


def commit(folder):
    git = ["git", "-C", str(folder), "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "code"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)


def survey(root, *link, **options):
    return survey_tree(str(root), Snapshot(link), [str(root / "out/runs")], **options)


def held(tree):
    return [file.path for file in tree.manifest.files], [link.path for link in tree.manifest.links]


def test_a_working_tree(root):
    write(root, "train.py", "gone.py", "sub/a.py", "sub/big")
    write(root, ".gitignore", text="data/\n*.pt\n__pycache__\n")
    write(root, "sub/.gitignore", text="big\n")
    commit(root / "sub")
    commit(root)
    write(root, "out/runs/a", "old/.launcher/x", "old/log", "data/x", "__pycache__/a.pyc")
    assert survey(root).commit and survey(root).dirty is False
    write(root, "new/é b.py", "new/w.pt", "nested/n.py")
    commit(root / "nested")
    assert survey(root).dirty
    (root / "gone.py").unlink()
    files = [".gitignore", "nested/n.py", "new/é b.py", "sub/.gitignore", "sub/a.py", "train.py"]
    assert held(survey(root)) == (files, ["data", "new/w.pt", "sub/big"])
    assert held(survey(root, links=False)) == (files, [])


def test_an_ignored_script_is_copied_and_its_neighbours_linked(root):
    write(root, "scratch/try.py", "scratch/data")
    write(root, ".gitignore", text="scratch\n")
    commit(root)
    tree = survey(root, always=[str(root / "scratch/try.py")])
    assert held(tree) == ([".gitignore", "scratch/try.py"], ["scratch/data"])


@pytest.mark.parametrize("ignored", [False, True])
def test_a_project_inside_a_repository(root, ignored):
    write(root.parent, "other.py", "project/a.py")
    write(root.parent, ".gitignore", text="project\n" * ignored)
    commit(root.parent)
    assert held(survey(root)) == (["a.py"], [])
    assert (survey(root).commit is None) == ignored


def test_outside_git(root):
    write(root, "a.py", "env/pyvenv.cfg", "data/x", "lib/deep/w.pt", "runs/mine.py", "lib/.launcher/places/p")
    assert held(survey(root, "data/", "**/*.pt")) == (["a.py", "runs/mine.py"], ["data", "env", "lib/deep/w.pt"])


def test_symlinks_keep_working(root):
    write(root.parent, "beside", "project/a")
    for name, target in {"out-link": "../beside", "in-link": "a", "absolute": root / "a"}.items():
        (root / name).symlink_to(target)
    tree, results = survey(root), str(root / "out/runs")
    for batch in blob_batches(tree, missing_blobs(results, tree.manifest)):
        store_blobs(results, batch)
    folder = Path(materialise(results, tree.manifest))
    assert survey(root).manifest == tree.manifest
    write(root, "a", text="edited")
    found = [(folder / name).read_text() for name in ("out-link", "in-link", "absolute")]
    assert found == ["beside", "project/a", "project/a"]


def test_too_much_is_refused_with_the_largest_named(root):
    with open(root / "weights.pt", "wb") as file:
        file.truncate(600_000_000)
    with pytest.raises(Refused, match=r"job.snapshot: .*weights.pt \(600 MB\).*job.snapshot.link"):
        survey(root)
    assert held(survey(root, "*.pt")) == ([], ["weights.pt"])


def test_a_huge_folder_is_refused(root, monkeypatch):
    monkeypatch.setattr(selection, "MAX_FILES_OUTSIDE_GIT", 2)
    write(root, *"abcd")
    with pytest.raises(Refused, match="more than 2 files"):
        survey(root)


def test_batches_are_bounded_and_notice_an_edit(root, monkeypatch):
    monkeypatch.setattr(selection, "BATCH_BYTES", 2)
    write(root, *"abc")
    tree = survey(root)
    digests = [file.digest for file in tree.manifest.files]
    assert [len(batch) for batch in blob_batches(tree, digests)] == [2, 1]
    write(root, "b", text="bb")
    with pytest.raises(Refused, match="b changed"):
        list(blob_batches(tree, digests))


def test_python_files_that_git_hides_are_shipped_or_named(root):
    write(root, "pkg/__init__.py", "pkg/data/__init__.py", "pkg/data/big.bin", "data/prepare.py")
    write(root, "env/pyvenv.cfg", "env/lib/a.py", "build/lib/pkg/__init__.py")
    write(root, ".gitignore", text="data/\nenv\nbuild\n")
    commit(root)
    assert survey(root).notes[0].startswith("git ignores data/prepare.py, pkg/data/__init__.py, so runs use")
    shipped = survey(root, links=False)
    assert held(shipped) == ([".gitignore", "pkg/__init__.py", "pkg/data/__init__.py"], [])
    assert shipped.notes[0].startswith("git ignores data/prepare.py, so that code is not shipped")
    assert survey(root, "**/data").notes == ()
