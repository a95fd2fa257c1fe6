import json
import os
import socket
import subprocess
import sys

import pytest
from botocore.exceptions import ClientError

from launcher.storage.inputs import fetch_input
from launcher.storage.stores import open_store, s3_client, s3_files
from launcher.storage.stores import s3 as module
from launcher.storage.stores.protocol import StoreError
from launcher.storage.transfer import pull_folder, push_folder


@pytest.fixture
def store(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("LAUNCHER_RETRY_S", "0")
    monkeypatch.setattr(s3_files, "PART", 5 << 20)
    monkeypatch.setattr(module, "_PAGE", 1)
    (tmp_path / "big").write_bytes(os.urandom(11 << 20))
    return module.S3Store(s3, os.environ["AWS_ENDPOINT_URL"])


def refuse(store, operation, status, when=lambda params: True):
    calls = []

    def handler(params, **_):
        if when(params):
            calls.append(params)
            raise ClientError({"ResponseMetadata": {"HTTPStatusCode": status}}, operation)

    store.client.meta.events.register(f"before-parameter-build.s3.{operation}", handler)
    return calls


def unfinished(store, key):
    """Asked by key: without one, MinIO lists the uploads of every bucket."""
    return store.client.list_multipart_uploads(Bucket=store.uri.split("/")[2], Prefix=f"prefix/{key}").get("Uploads")


def test_parts_and_pages(store, tmp_path):
    push_folder(store, "f", str(tmp_path))
    pull_folder(store, "f", str(tmp_path / "back"))
    assert (tmp_path / "back/big").read_bytes() == (tmp_path / "big").read_bytes()
    assert len(store.items("f")) == 2


def test_a_failed_upload_is_aborted(store, tmp_path):
    refuse(store, "UploadPart", 500, lambda params: params["PartNumber"] == 2)
    with pytest.raises(StoreError):
        push_folder(store, "f", str(tmp_path))
    assert not unfinished(store, "f/big")
    assert store.items("") == []


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (403, 1), (503, 6)])
def test_only_passing_faults_are_retried(store, status, tries):
    calls = refuse(store, "GetObject", status)
    with pytest.raises(StoreError):
        store.read("a")
    assert len(calls) == tries


def test_the_server_checks_our_digest(store, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_client, "sha256_of", lambda *_: "0" * 64)
    with pytest.raises(StoreError, match="SHA256Mismatch"):
        push_folder(store, "f", str(tmp_path))


def test_create_without_conditional_writes(store):
    refuse(store, "PutObject", 501, lambda params: "IfNoneMatch" in params)
    assert store.create("a", b"1") and not store.create("a", b"2")


def test_a_missing_bucket_is_not_an_absent_key(s3):
    with pytest.raises(StoreError, match="Create the bucket"):
        module.S3Store(s3.replace("test-", "none-"), os.environ["AWS_ENDPOINT_URL"]).read("a")


def test_many_small_files_with_odd_names(s3, tmp_path):
    source, store = tmp_path / "source", open_store(s3)
    source.mkdir()
    for number in range(50):
        (source / f"é {number}+%&=~#?.bin").write_bytes(os.urandom(number * 100))
    push_folder(store, "small", str(source))
    pull_folder(store, "small", str(tmp_path / "back"))
    assert all(path.read_bytes() == (tmp_path / "back" / path.name).read_bytes() for path in source.iterdir())


def test_only_our_own_unfinished_uploads_are_aborted(store, tmp_path):
    bucket = store.uri.split("/")[2]
    keys = ("run/1/old.pt", "run2/1/live.pt", "f/big", "f/bigger")
    for key in keys:
        store.client.create_multipart_upload(Bucket=bucket, Key=f"prefix/{key}")
    store.abort_uploads("run")
    push_folder(store, "f", str(tmp_path))
    assert [key for key in keys if unfinished(store, key)] == ["run2/1/live.pt", "f/bigger"]
    store.abort_uploads("run2")
    store.abort_uploads("f")
    assert not any(unfinished(store, key) for key in keys)


def ranges_asked(store):
    asked = []
    store.client.meta.events.register(
        "before-parameter-build.s3.GetObject", lambda params, **_: asked.append(params.get("Range"))
    )
    return asked


@pytest.mark.parametrize("part", [5 << 20, 32 << 20])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_broken_download_is_continued_unless_the_file_was_replaced(store, tmp_path, monkeypatch, part, replaced):
    monkeypatch.setattr(s3_files, "PART", part)
    old, new = (tmp_path / "big").read_bytes(), os.urandom(11 << 20)
    store.write({"big": old})
    asked, broken = ranges_asked(store), []

    def break_once(count):
        if not broken:
            broken.append(True)
            store.write({"big": new} if replaced else {})
            raise ConnectionResetError

    store.download(store.items(""), [str(tmp_path / "back")], break_once)
    assert (tmp_path / "back").read_bytes() == (new if replaced else old)
    assert any(one and int(one[6:].partition("-")[0]) % part == 1 << 20 for one in asked)


KILLED_PULL = """
import os, sys
from launcher.storage import stores, transfer
from launcher.storage.stores import partial, s3_files
s3_files.PART = 5 << 20
s3_files.mark = lambda path, whole: (partial.mark(path, whole), whole and os._exit(9))
transfer.pull_folder(stores.open_store(sys.argv[1]), "", sys.argv[2])
"""


def test_a_killed_download_is_continued(store, tmp_path):
    data, back, moved = (tmp_path / "big").read_bytes(), tmp_path / "back", []
    store.write({"big": data})
    assert subprocess.run([sys.executable, "-c", KILLED_PULL, store.uri, back]).returncode == 9
    asked = ranges_asked(store)
    pull_folder(store, "", str(back), progress=moved.append)
    assert sorted(asked) == ["bytes=10485760-11534335", "bytes=5242880-10485759"] and sum(moved) == len(data)
    assert os.listdir(back) == ["big"] and (back / "big").read_bytes() == data


def test_a_silent_server_is_named_and_given_up(monkeypatch, capsys):
    variables = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in {**variables, "LAUNCHER_RETRY_S": "0", "LAUNCHER_S3_TIMEOUT_S": "0.2"}.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as server:
        store = open_store("s3://bucket", f"http://127.0.0.1:{server.getsockname()[1]}")
        asked = ranges_asked(store)
        with pytest.raises(StoreError, match="does not answer"):
            store.read("a")
    assert len(asked) == 3 and "s3://bucket: no answer from the server" in capsys.readouterr().err


def test_a_public_bucket_is_read_without_credentials(store, tmp_path, monkeypatch):
    bucket = store.uri.split("/")[2]
    store.write({"data/a": b"1"})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    stranger = open_store(store.uri)
    with pytest.raises(StoreError, match="AWS_ACCESS_KEY_ID"):
        stranger.check(write=False)
    places = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": places}
    store.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    pull_folder(stranger, "data", str(tmp_path / "back"))
    with open(fetch_input(f"{store.uri}/data/a", str(tmp_path / "cache")), "rb") as file:
        assert file.read() == (tmp_path / "back/a").read_bytes() == b"1"
    with pytest.raises(StoreError, match="writing needs credentials"):
        stranger.check(write=True)
    rule = {**rule, "Action": ["s3:GetObject"], "Resource": places[1:]}
    store.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    assert os.path.getsize(fetch_input(f"{store.uri}/data/a", str(tmp_path / "other"))) == 1
    with pytest.raises(StoreError, match="AccessDenied"):
        stranger.items("data")
