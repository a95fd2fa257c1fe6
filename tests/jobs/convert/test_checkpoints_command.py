import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from zero_samples import COMMAND, SAMPLES, contents, put, rows, run

from launcher.storage.checkpoints.layouts import find_checkpoints
from launcher.storage.checkpoints.pushing import push_checkpoint
from launcher.storage.stores import open_store

GENERATION = "train/0123abcd/1"
LEVELS = ["", "train", "train/0123abcd", GENERATION, f"{GENERATION}/checkpoints"]


@pytest.fixture
def store(tmp_path):
    """Steps 1 to 4, of which 2 is the best, and a torn step 5."""
    root = tmp_path / "store"
    for step in range(1, 5):
        put(tmp_path / f"disk/step_{step}/data.txt", str(step))
    for one in find_checkpoints(str(tmp_path / "disk")):
        options = {"staging": str(tmp_path / "staging"), "metrics": {"loss": abs(one.step - 2)}}
        assert push_checkpoint(open_store(str(root)), LEVELS[-1], one, **options)
    put(root / LEVELS[-1] / "step_5/data.txt")
    put(root / GENERATION / "run.json", json.dumps({"format": 1, "objective": {"metric": "loss", "mode": "min"}}))
    return root


@pytest.mark.parametrize("level", LEVELS)
def test_list_and_prune_at_any_level(store, level):
    assert [row["state"] for row in rows("list", store / level)] == ["complete"] * 4 + ["incomplete"]
    assert [row["step"] for row in rows("prune", store / level, "--keep", 1, "--yes")] == [1, 3]
    assert {path.partition("/")[0] for path in contents(store / LEVELS[-1])} == {"step_2", "step_4", "step_5"}


def test_prune_shows_and_asks(store):
    before = contents(store)
    done = run("prune", store, "--keep", 1, code=2)
    assert "step_3" in done.stdout and "--yes" in done.stderr
    for answer, code in ((b"n\n", 1), (b"y\n", 0)):
        assert contents(store) == before
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        assert subprocess.run([*COMMAND, "prune", store, "--keep=1"], stdin=theirs).returncode == code
        os.close(ours), os.close(theirs)
    assert contents(store) != before


def test_step_folders_of_others(tmp_path):
    for path in ("opt_step-10/a", "opt_step-100/a", "run_2/a", "opt_step-200/torn.safetensors"):
        put(tmp_path / path)
    model = tmp_path / "opt_step-9/unwrapped_model"
    model.mkdir(parents=True)
    shutil.copy(SAMPLES / "stage2-fp32/reference.safetensors", model / "model.safetensors")
    found = {row["name"]: (row["state"], row["converted"]) for row in rows("list", tmp_path)}
    assert found["opt_step-9"] == ("unverified", True) and found["opt_step-10"] == ("unverified", False)
    assert [row["step"] for row in rows("prune", tmp_path, "--keep", 2, "-y")] == [9]


def test_push_and_pull_redo_only_what_differs(tmp_path):
    source, stored, copy = (tmp_path / name for name in ("source", "stored", "copy"))
    put(source / "a/b"), put(source / "c")
    for moved in (2, 1):
        assert rows("push", source, stored)[0]["files"] == moved
        assert rows("pull", stored, copy)[0]["files"] == moved
        assert contents(copy) == contents(source)
        put(source / "c", "y")
    run("pull", tmp_path / "absent", copy, code=2)
    run("push", tmp_path / "absent", stored, code=2)
    run("push", source, source / "inside", code=2)
    run("list", "gs://bucket", code=2)


def test_a_terminal_gets_a_bar(tmp_path):
    put(tmp_path / "source/a", "12345")
    ours, theirs = pty.openpty()
    command = [*COMMAND, "push", tmp_path / "source", tmp_path / "stored"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"5/5 bytes" in os.read(ours, 2**16)
    os.close(ours), os.close(theirs)


def test_neither_hydra_nor_torch_is_imported(tmp_path):
    code = (
        "import sys; from launcher.cli.main import main; sys.exit(main() or bool({'hydra', 'torch'} & {*sys.modules}))"
    )
    subprocess.run([sys.executable, "-c", code, "--json", "checkpoints", "list", tmp_path], check=True)
