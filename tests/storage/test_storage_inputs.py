import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.runs.spec import Checkpoints
from launcher.storage.checkpoints.layouts import find_checkpoints
from launcher.storage.checkpoints.pushing import push_checkpoint
from launcher.storage.inputs.fetching import check_source, fetch_init, fetch_input
from launcher.storage.stores import open_store
from launcher.storage.stores.protocol import StoreError

REPO = "tester/things"
URI = f"hf://{REPO}"
DOWNLOAD = "GET .*/resolve/"


@pytest.fixture
def cache(tmp_path):
    return str(tmp_path / "cache")


def saved(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("data.pkl"), text)
    return buffer.getvalue()


def init(uri, cache, **how):
    return Path(fetch_init(uri, cache, None, Checkpoints(**how)))


def test_check_source_says_what_is_wrong(hub, tmp_path):
    hub.put(REPO, {"d/x": b"1"})
    assert [check_source(uri, None) for uri in (URI, f"{URI}/d", f"{URI}/d/x", str(tmp_path))] == [None] * 4
    wrong = {
        f"{URI}/y": "nothing at",
        "hf://stranger/secret": "private",
        "hf://lonely": "owner/repo",
        "data": "absolute",
        str(tmp_path / "no"): "does not exist",
    }
    for uri, words in wrong.items():
        assert words in check_source(uri, None)
    assert not hub.count("POST")


def test_racing_runs_fetch_once_and_a_new_version_is_fetched_anew(hub, cache):
    hub.put(REPO, {"d/t.json": b"one", "d/e/w.bin": b"w"})
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: Path(fetch_input(f"{URI}/d/t.json", cache, None)), range(4)))
    assert (path.name, path.read_bytes(), hub.count(DOWNLOAD)) == ("t.json", b"one", 1)
    hub.put(REPO, {"d/t.json": b"two"})
    folder = Path(fetch_input(f"{URI}/d/", cache, None))
    assert (folder.name, (folder / "t.json").read_bytes(), (folder / "e/w.bin").read_bytes()) == ("d", b"two", b"w")
    assert Path(fetch_input(f"{URI}/d/t.json", cache, None)).read_bytes() == b"two"
    assert path.read_bytes() == b"one"
    assert fetch_input(str(path), cache, None) == str(path)


@pytest.mark.parametrize("name, request_", [("t.json", DOWNLOAD), ("w.bin", "GET /lfs/")])
def test_damage_on_the_way_or_in_the_cache_is_mended(hub, cache, name, request_):
    hub.put(REPO, {name: b"good"})
    hub.fail(request_, how="corrupt")
    path = Path(fetch_input(f"{URI}/{name}", cache, None))
    assert path.read_bytes() == b"good"
    path.write_bytes(b"evil")
    assert Path(fetch_input(f"{URI}/{name}", cache, None)).read_bytes() == b"good"
    path.unlink()
    hub.fail(request_, how="corrupt", times=99)
    with pytest.raises(StoreError, match="does not match"):
        fetch_input(f"{URI}/{name}", cache, None)
    assert [file.suffix for file in Path(cache).iterdir()] == [".lock"]


def test_a_file_replaced_while_it_is_fetched(hub, cache):
    hub.put(REPO, {"x": b"old"})
    hub.fail(DOWNLOAD, how="call", call=lambda: hub.put(REPO, {"x": b"new"}))
    assert Path(fetch_input(f"{URI}/x", cache, None)).read_bytes() == b"new"


def test_a_full_disk_is_found_first(hub, cache, monkeypatch):
    hub.put(REPO, {"x": b"12345"})
    usage = shutil.disk_usage("/")._replace(free=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(StoreError, match="free"):
        fetch_input(f"{URI}/x", cache, None)
    assert not hub.count(DOWNLOAD)


def test_init_takes_the_highest_whole_file_and_no_older_one(hub, cache, capsys):
    files = {f"c/step_{step}.pt": saved(str(step)) for step in (9, 10, 100)}
    hub.put(REPO, {**files, "c/step_100.pt": saved("100")[:-5], "c/notes.txt": b"x"})
    assert init(f"{URI}/c", cache).read_bytes() == saved("10")
    assert "step_100.pt" in capsys.readouterr().err and not hub.count("step_9")
    assert init(f"{URI}/c/step_9.pt", cache).name == "step_9.pt"
    with pytest.raises(StoreError, match="cut short"):
        init(f"{URI}/c/step_100.pt", cache)
    with pytest.raises(StoreError, match="no complete checkpoint"):
        init(f"{URI}/c", cache, pattern=r"other_(\d+)")


def test_init_refuses_a_damaged_file_that_is_named_like_a_tracker(hub, cache):
    hub.put(REPO, {"latest": saved("1")})
    hub.fail(DOWNLOAD, how="corrupt", times=99)
    with pytest.raises(StoreError, match=r"no complete checkpoint.*does not match"):
        init(f"{URI}/latest", cache)


def test_init_reads_the_folders_of_other_trainers(hub, cache, tmp_path):
    files = {
        "hf/checkpoint-9/trainer_state.json": b"{}",
        "hf/checkpoint-10/config.json": b"{}",
        "mega/iter_0000001/mp_rank_00/m.pt": saved("1"),
        "mega/iter_0000002/mp_rank_00/m.pt": saved("2"),
        "mega/latest_checkpointed_iteration.txt": b"1",
        "model/config.json": b"{}",
        "model/pytorch_model.bin": saved("m"),
    }
    hub.put(REPO, files)
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    wanted = {
        "hf": "checkpoint-9",
        "hf/checkpoint-9": "checkpoint-9",
        "mega": "iter_0000001",
        "mega/iter_0000001": "iter_0000001",
        "model": "model",
    }
    for root in (URI, tmp_path):
        assert {path: init(f"{root}/{path}", cache).name for path in wanted} == wanted


@pytest.mark.parametrize("inside", ["", "/w.pt"])
@pytest.mark.parametrize("remote", [True, False])
def test_init_reads_our_own_checkpoints(hub, cache, tmp_path, monkeypatch, inside, remote):
    monkeypatch.setenv("LAUNCHER_RETRY_S", "0")  # the damaged step is fetched several times
    generation = f"{URI}/run/1" if remote else str(tmp_path / "store")
    store = open_store(generation)
    for step in (9, 10, 11):
        file = tmp_path / f"made/step_{step}{inside}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(saved(str(step)))
    for one in find_checkpoints(str(tmp_path / "made")):
        push_checkpoint(store, "checkpoints", one, staging=str(tmp_path / "staging"))
    store.write({f"checkpoints/step_11{inside}": saved("xx")})
    for path, step in {"": 10, "/checkpoints": 10, "/checkpoints/step_9": 9}.items():
        assert Path(f"{init(generation + path, cache)}{inside}").read_bytes() == saved(str(step))
    with pytest.raises(StoreError, match="no complete checkpoint"):
        init(f"{generation}/checkpoints/step_11", cache)
