import itertools
import os
import shutil

import pytest

from launcher.runs.spec import Objective
from launcher.storage import manifests
from launcher.storage.checkpoints.layouts import find_checkpoints
from launcher.storage.checkpoints.pushing import push_checkpoint
from launcher.storage.checkpoints.stored_checkpoints import Stored, list_checkpoints, pull_checkpoint, to_prune
from launcher.storage.stores.protocol import Damaged, StoreError
from launcher.storage.transfer import MANIFEST, Moved, pull_folder, push_folder


def save(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def push(store, tmp_path, files, prefix="c", **options):
    save(tmp_path / "run", files)
    newest = find_checkpoints(str(tmp_path / "run"))[-1]
    return push_checkpoint(store, prefix, newest, staging=str(tmp_path / "staging"), **options)


def pull(store, tmp_path, stored):
    pull_checkpoint(store, stored, str(tmp_path / "back"), staging=str(tmp_path / "staging"))
    return contents(tmp_path / "back")


def test_folders_redo_only_what_differs(any_store, tmp_path):
    save(tmp_path / "a", {"x": b"1", "d/y": b"22"})
    assert push_folder(any_store, "f", str(tmp_path / "a")) == Moved(2, 3, 0)
    assert pull_folder(any_store, "f", str(tmp_path / "b")) == Moved(2, 3, 0)
    save(tmp_path / "a", {"x": b"3"})
    assert push_folder(any_store, "f", str(tmp_path / "a")) == Moved(1, 1, 1)
    any_store.write({"f/foreign": b"4"})
    assert pull_folder(any_store, "f", str(tmp_path / "b")) == Moved(2, 2, 1)
    assert contents(tmp_path / "b") == {"x": b"3", "d/y": b"22", "foreign": b"4"}


@pytest.mark.parametrize("manifest", [b'{"format": 2}', manifests.encode({"../x": manifests.Entry(1, "0" * 64)}, {})])
def test_refused_manifests(any_store, tmp_path, manifest):
    any_store.write({"x": b"1", f"f/{MANIFEST}": manifest})
    with pytest.raises(StoreError, match=r"Upgrade|not a path inside"):
        pull_folder(any_store, "f", str(tmp_path / "b"))
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "files",
    [
        {"last.pt": b"weights"},
        {"iter_0000100/mp_rank_00/m.pt": b"weights", "latest_checkpointed_iteration.txt": b"100"},
        {"global_step5/mp_rank_00_model_states.pt": b"weights", "latest": b"global_step5"},
    ],
)
def test_it_comes_back_complete_and_damage_is_repaired(any_store, tmp_path, files):
    stored = push(any_store, tmp_path, files, metrics={"loss": 1})
    assert list_checkpoints(any_store, "c") == [stored] == [push(any_store, tmp_path, {})]
    any_store.write({f"c/{next(iter(files))}": b"WEIGHTS"})
    with pytest.raises(Damaged):
        pull(any_store, tmp_path, stored)
    assert contents(tmp_path / "back") == {}
    assert pull(any_store, tmp_path, push(any_store, tmp_path, {})) == files
    [back] = find_checkpoints(str(tmp_path / "back"))
    assert back.complete and back.modified_ns == stored.modified_ns


def test_the_trainer_deletes_it_meanwhile(any_store, tmp_path):
    files = {"step-1/a": b"aaaa", "step-1/b": b"bbbb"}
    stored = push(any_store, tmp_path, files, progress=lambda _: shutil.rmtree(tmp_path / "run", ignore_errors=True))
    assert pull(any_store, tmp_path, stored) == files


def test_the_trainer_overwrites_it_meanwhile(any_store, tmp_path):
    def overwrite(_):
        os.utime(tmp_path / "run/step-1.pt", (1, 1))

    assert push(any_store, tmp_path, {"step-1.pt": b"aaaa"}, progress=overwrite) is None
    assert not any(one.complete for one in list_checkpoints(any_store, "c"))


class Dying:
    """Changes one file at a time, and stops for good after so many."""

    def __init__(self, store, steps):
        self.store, self.steps = store, steps

    def __getattr__(self, name):
        return getattr(self.store, name)

    def step(self):
        self.steps -= 1
        if self.steps < 0:
            raise StoreError("the machine is gone")

    def upload(self, files, seal, progress=None, delete=()):
        digests = {}
        for key, path in files.items():
            self.step()
            self.store.upload({key: path}, lambda one: digests.update(one) or {})
        self.step()
        small = seal(digests)
        self.store.write(small)
        self.delete([key for key in delete if key not in {*files, *small}])

    def delete(self, keys):
        for key in keys:
            self.step()
            self.store.delete([key])


@pytest.mark.parametrize("names", [["last.pt"], ["step-1/a", "step-1/b"]])
def test_a_fault_at_any_step_leaves_a_whole_checkpoint(any_store, tmp_path, names):
    old, new = dict.fromkeys(names, b"old!"), dict.fromkeys(names, b"new!")
    for steps in itertools.count():
        prefix = f"c{steps}"
        push(any_store, tmp_path, old, prefix)
        try:
            push(Dying(any_store, steps), tmp_path, new, prefix)
            break
        except StoreError:
            complete = [one for one in list_checkpoints(any_store, prefix) if one.complete]
        assert complete and all(pull(any_store, tmp_path, one) in (old, new) for one in complete)
        assert [push(any_store, tmp_path, new, prefix)] == list_checkpoints(any_store, prefix)
    [stored] = list_checkpoints(any_store, prefix)
    assert steps > 3 and stored.key.endswith("@2") and pull(any_store, tmp_path, stored) == new


def test_pruning_spares_the_newest_the_best_and_what_is_on_its_way():
    losses = [float("nan"), 1, None, 3, 2, None]
    stored = [Stored("s", f"s{at}", at, loss is not None, 1, 0, {"loss": loss}) for at, loss in enumerate(losses)]
    assert [one.step for one in to_prune(stored, 1, Objective("loss"))] == [0, 2, 3]
