import hashlib
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.storage.inputs.fetching import fetch_input
from launcher.storage.stores import hub_client
from launcher.storage.stores.hub import HubStore
from launcher.storage.stores.hub_repo import BURST, book_commit
from launcher.storage.stores.protocol import StoreError
from launcher.storage.transfer import pull_folder

REPO = "tester/runs"
COMMIT = "POST .*/commit/"


@pytest.fixture
def store(hub):
    return HubStore(f"hf://{REPO}/a")


@pytest.mark.parametrize("repo", [REPO, f"datasets/{REPO}"])
def test_the_first_upload_makes_a_private_repo_and_one_commit(hub, tmp_path, repo):
    store = HubStore(f"hf://{repo}/a")
    store.check(write=True)
    assert (store.items(""), store.read("x"), hub.repos) == ([], None, {})
    contents = {"w.pt": b"weights", "c #1.json": b"{}"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    store.upload({name: str(tmp_path / name) for name in contents}, lambda hashes: {"m": hashes["w.pt"].encode()})
    assert hub.repos[repo].private and len(hub.commits) == 1
    assert store.read("m").decode() == hashlib.sha256(b"weights").hexdigest() == store.items("w.pt")[0].sha256
    assert {name: store.read(name) for name in contents} == contents


def test_our_commits_are_those_that_the_client_would_send(hub, store, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)  # older clients read the answer by it
    library, contents = hub_client.library(), {"w.pt": b"weights", "c.json": b"{}", "empty.pt": b""}
    hub.put(REPO, {})
    store.write(contents)
    store.delete(["c.json"])
    parent = hub.commits[-1].sha
    store.create("new", b"1")
    steps = [
        [library.CommitOperationAdd(f"a/{name}", data) for name, data in contents.items()],
        [library.CommitOperationDelete("a/c.json")],
        [library.CommitOperationAdd("a/new", b"1")],
    ]
    hub.put("tester/theirs", {})
    for operations, ours in zip(steps, hub.commits[:], strict=True):
        library.HfApi(hub.url).create_commit("tester/theirs", operations, commit_message=ours.title)
    assert hub.commit_lines[2][0]["value"].pop("parentCommit") == parent
    assert hub.commit_lines[:3] == hub.commit_lines[3:]


def test_files_that_go_from_the_disk_and_the_repo_before_the_commit_are_in_it(hub, store, tmp_path):
    contents = {"w.pt": b"weights", "c.json": b"{}"}
    store.write(contents)
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)

    def seal(hashes):
        store.delete(list(contents))
        for name in contents:
            (tmp_path / name).unlink()
        return {"m": b"sealed"}

    store.upload({name: str(tmp_path / name) for name in contents}, seal)
    assert {name: store.read(name) for name in contents} == contents


def test_listings_follow_pages_and_revisions(hub, store):
    hub.page_size = 2
    first = hub.put(REPO, {f"a/d/{n}": b"old" for n in range(7)})
    store.write({"d/0": b"new"})
    assert len(store.items("")) == len(store.children("d")) == 7
    pinned = HubStore(f"hf://{REPO}@{first}/a")
    assert pinned.read("d/0") == b"old"
    with pytest.raises(StoreError, match="reading only"):
        pinned.write({"x": b""})
    with pytest.raises(StoreError, match="Revision"):
        HubStore(f"hf://{REPO}@typo/a").items("")


def test_create_survives_other_commits_and_loses_to_a_rival(hub, store):
    hub.fail(COMMIT, how="call", times=3, call=lambda: hub.put(REPO, {"other": b"x"}))
    assert store.create("mine", b"1")
    hub.fail(COMMIT, how="call", call=lambda: hub.put(REPO, {"a/theirs": b"2"}))
    assert not store.create("theirs", b"1")
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(lambda n: store.create("raced", b"%d" % n), range(6))) == 1


@pytest.mark.parametrize("how", ["landed", "hang"])
def test_a_commit_whose_answer_is_lost_is_made_once(hub, store, monkeypatch, how):
    monkeypatch.setattr(hub_client, "TIMEOUT_S", 1.0)
    for write in (lambda: store.create("x", b"1"), lambda: store.write({"y": b"2"}), lambda: store.delete(["y"])):
        before = len(hub.commits)
        hub.fail(COMMIT, 504, how=how)
        assert write() is not False
        assert len(hub.commits) == before + 1


def test_429_waits_as_long_as_it_is_told(hub, store):
    hub.fail(COMMIT, 429, headers={"Retry-After": "1"})
    started = time.monotonic()
    store.write({"x": b"1"})
    assert time.monotonic() - started >= 1 and store.read("x") == b"1"


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_retried(hub, store, status):
    hub.fail(COMMIT, status, times=9)
    with pytest.raises(StoreError, match="HF_TOKEN"):
        store.write({"x": b"1"})
    assert hub.count(COMMIT) == 1


def test_a_repo_that_might_be_private_is_never_empty(hub, store, monkeypatch):
    hub.put("stranger/secret", {"x": b"1"})
    hub.put("stranger/open", {"x": b"1"}, private=False)
    with pytest.raises(StoreError, match="private"):
        HubStore("hf://stranger/secret").items("")
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", os.devnull)
    assert HubStore("hf://stranger/open").read("x") == b"1"
    with pytest.raises(StoreError, match="private"):
        store.read("x")
    with pytest.raises(StoreError, match="needs a token"):
        store.check(write=True)


def test_check_refuses_a_token_that_cannot_write(hub, store, monkeypatch):
    scoped = [{"entity": {"name": "tester/other"}, "permissions": ["repo.write"]}]
    hub.tokens["hf_fine"] = {"role": "fineGrained", "fineGrained": {"scoped": scoped}}
    for token in (hub.read_token, "hf_fine"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(StoreError, match="read-only"):
            store.check(write=True)
    with pytest.raises(StoreError, match="private"):
        store.items("")


@pytest.mark.parametrize("how", ["cut", "hang"])
def test_a_broken_download_is_fetched_again(hub, store, tmp_path, monkeypatch, how):
    monkeypatch.setattr(hub_client, "TIMEOUT_S", 1.0)
    data, moved = os.urandom(3 << 20), []
    hub.put(REPO, {"a/w.pt": data})
    hub.fail("GET /lfs/", how=how)
    assert store.download(store.items(""), [str(tmp_path / "w")], moved.append) == [hashlib.sha256(data).hexdigest()]
    assert sum(moved) == len(data) and hub.ranges == ([1 << 20] if how == "cut" else [])


KILLED_PULL = """
import os, sys
from launcher.storage import stores, transfer
def progress(count, moved=[]):
    moved.append(count)
    if sum(moved) >= 2 << 20:
        os._exit(9)
transfer.pull_folder(stores.open_store(sys.argv[1]), "", sys.argv[2], progress=progress)
"""


def test_a_killed_download_is_continued(hub, store, tmp_path):
    data, back = os.urandom(3 << 20), tmp_path / "back"
    hub.put(REPO, {"a/w.pt": data})
    assert subprocess.run([sys.executable, "-c", KILLED_PULL, store.uri, back]).returncode == 9
    pull_folder(store, "", str(back))
    assert hub.ranges == [2 << 20] and os.listdir(back) == ["w.pt"] and (back / "w.pt").read_bytes() == data


@pytest.mark.parametrize("left", [b"wr", b"wrong!!", b"far too long"])
def test_what_is_not_the_start_of_a_file_is_not_kept(hub, store, tmp_path, left):
    hub.put(REPO, {"a/w.pt": b"weights"})
    (tmp_path / "w").write_bytes(left)
    store.download(store.items(""), [str(tmp_path / "w")], resume=True)
    assert (tmp_path / "w").read_bytes() == b"weights"


def test_an_upload_and_its_deletions_are_one_commit(hub, store):
    hub.put(REPO, {"a/old": b"1"})
    hub.fail(COMMIT, how="landed")
    store.upload({}, lambda _: {"new": b"2"}, delete=["old"])
    assert [commit.changed for commit in hub.commits] == [("a/new", "a/old")]


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ("POST .*/lfs/objects/batch", 403, "Private repository storage limit reached, please upgrade your plan"),
        (COMMIT, 400, "You have exceeded your public storage space"),
    ],
)
def test_a_full_quota_is_not_a_missing_token(hub, store, request_, status, words):
    hub.fail(request_, status, times=9, headers={"X-Error-Message": words})
    with pytest.raises(StoreError, match=f"quota on the Hub is full.*{words}") as caught:
        store.write({"w.pt": b"1"})
    assert "token" not in str(caught.value).lower() and hub.count(request_) == 1


def test_the_limit_on_commits_is_waited_for_and_named(hub, store, monkeypatch, capsys):
    monkeypatch.setenv("LAUNCHER_RETRY_S", "0")
    monkeypatch.setattr(hub_client, "LONGEST_WAIT_S", 0.01)
    words = "You have exceeded the rate limit for repository commits. You can retry this action in about 1 hour."
    hub.fail(COMMIT, 429, times=7, headers={"X-Error-Message": words})
    with pytest.raises(StoreError, match="fewer runs at once"):
        store.write({"x": b"1"})
    assert capsys.readouterr().err.count("rate limit is reached; trying again") == 5
    store.write({"x": b"1"})
    assert len(hub.commits) == 1


def test_a_store_in_a_hurry_waits_for_no_turn(hub, monkeypatch):
    monkeypatch.setenv("LAUNCHER_HUB_COMMITS_PER_HOUR", "1")
    store = HubStore(f"hf://{REPO}")
    monkeypatch.setattr("launcher.storage.stores.hub_repo.book_commit", lambda *_: store.hurry() or 3600)
    store.write({"x": b"1"})
    assert len(hub.commits) == 1


def test_a_bucket_is_refused_with_its_gateway():
    with pytest.raises(StoreError, match=r"s3://runs/a, with the endpoint https://s3\.hf\.co/ada "):
        HubStore("hf://buckets/ada/runs/a")


def test_commits_are_paced_after_a_burst(hub, store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert [book_commit("one", 100, 0) for _ in range(BURST + 2)] == [0] * BURST + [36, 72]
    assert book_commit("two", 100, 0) == book_commit("one", 100, 3600) == 0
    store.write({"x": b"1"})
    assert len(list(tmp_path.glob("launcher-hub-*"))) == 2
    monkeypatch.setenv("LAUNCHER_HUB_COMMITS_PER_HOUR", "100")
    HubStore(store.uri).write({"x": b"2"})
    assert len(list(tmp_path.glob("launcher-hub-*"))) == 3
    assert (store.pace_s, HubStore(store.uri, "https://huggingface.co").pace_s) == (0, 300)


def test_a_missing_library_names_the_fix(hub):
    code = (
        "import sys; sys.modules['huggingface_hub'] = None; "
        "from launcher.storage.stores import open_store; open_store('hf://a/b').read('x')"
    )
    assert (
        "pip install 'huggingface_hub"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_real_public_repo(tmp_path):
    try:
        urllib.request.urlopen("https://huggingface.co/api/models/distilbert/distilgpt2", timeout=10).close()
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    store = HubStore("hf://distilbert/distilgpt2", "https://huggingface.co")
    store.check(write=False)
    assert "config.json" in store.children("")
    assert store.read("absent.json") is None
    with open(fetch_input(f"{store.uri}/config.json", str(tmp_path), "https://huggingface.co"), "rb") as file:
        assert b"GPT2LMHeadModel" in file.read()
