import hashlib
import json
import os
import socket
import subprocess
import sys

import botocore.session
import pytest
from botocore.exceptions import ClientError

from launcher.storage.inputs.fetching import fetch_input
from launcher.storage.stores import open_store, retry, s3_client, s3_files, s3_small
from launcher.storage.stores import s3 as module
from launcher.storage.stores.protocol import Item, StoreError
from launcher.storage.transfer import pull_folder, push_folder


@pytest.fixture
def store(s3, monkeypatch):
    monkeypatch.setenv("LAUNCHER_RETRY_S", "0")
    return module.S3Store(s3, os.environ["AWS_ENDPOINT_URL"])


@pytest.fixture
def big(monkeypatch, tmp_path):
    """A file of three parts."""
    monkeypatch.setattr(s3_files, "PART", 5 << 20)
    (tmp_path / "big").write_bytes(os.urandom(11 << 20))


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


def test_parts_and_pages(store, big, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_PAGE", 1)
    push_folder(store, "f", str(tmp_path))
    pull_folder(store, "f", str(tmp_path / "back"))
    assert (tmp_path / "back/big").read_bytes() == (tmp_path / "big").read_bytes()
    assert len(store.items("f")) == 2


def test_a_failed_upload_is_aborted(store, big, tmp_path):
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


def test_the_server_checks_our_digest(store, big, tmp_path, monkeypatch):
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


def test_a_listing_is_what_botocore_reads(store, monkeypatch):
    monkeypatch.setattr(module, "_PAGE", 2)
    store.write({"é +%20&<a>": b"1", " b ": b"", "c/d": b"333"})
    plain = botocore.session.get_session().create_client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    listed = plain.list_objects_v2(Bucket=store.uri.split("/")[2])["Contents"]
    assert store.items("") == [Item(one["Key"].removeprefix("prefix/"), one["Size"], one["ETag"]) for one in listed]
    assert store.children("") == [" b ", "c", "é +%20&<a>"]


def test_only_our_own_unfinished_uploads_are_aborted(store, big, tmp_path):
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


def test_unfinished_uploads_and_their_parts_are_read_from_every_page(monkeypatch):
    first, second = ({"Uploads": [{"Key": "run/a", "UploadId": name}]} for name in "12")
    answers = {
        ("list_multipart_uploads", None): {**first, "IsTruncated": True, "NextKeyMarker": "run/a"},
        ("list_multipart_uploads", "run/a"): second,
        ("list_parts", 0): {"Parts": [{"Size": 5}], "IsTruncated": True, "NextPartNumberMarker": 1},
        ("list_parts", 1): {"Parts": [{"Size": 2}]},
    }
    store = module.S3Store("s3://bucket")
    monkeypatch.setattr(
        store,
        "_send",
        lambda operation, **asked: answers[operation, asked.get("KeyMarker", asked.get("PartNumberMarker"))],
    )
    assert store.unfinished_uploads("run") == [7, 7]
    second["IsTruncated"] = True
    with pytest.raises(StoreError, match="cut a listing short"):
        store.unfinished_uploads("run")


def ranges_asked(store):
    asked = []
    store.client.meta.events.register(
        "before-parameter-build.s3.GetObject", lambda params, **_: asked.append(params.get("Range"))
    )
    return asked


@pytest.mark.parametrize("part", [5 << 20, 32 << 20])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_broken_download_is_continued_unless_the_file_was_replaced(store, big, tmp_path, monkeypatch, part, replaced):
    monkeypatch.setattr(s3_files, "PART", part)
    old, new = (tmp_path / "big").read_bytes(), os.urandom(11 << 20)
    store.write({"big": old})
    asked, broken = ranges_asked(store), []

    def break_once(count):
        if not broken:
            broken.append(True)
            raise ConnectionResetError

    # Between two tries, since MinIO lets no write through while an answer is being read.
    monkeypatch.setattr(retry, "pause", lambda _: store.write({"big": new} if replaced else {}))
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


def test_a_killed_download_is_continued(store, big, tmp_path):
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


@pytest.fixture
def many(tmp_path):
    """A folder of enough small files for obstore, with odd names and an empty one."""
    pytest.importorskip("obstore")
    (tmp_path / "many").mkdir()
    for number in range(s3_small.MANY):
        (tmp_path / "many" / f"é {number}+%20&=~#?[*].bin").write_bytes(os.urandom(number * 100))
    return tmp_path / "many"


def files_through_botocore(store, folder):
    """Push and pull the folder, check all that arrives, and count the files that botocore moved."""
    keys, moved, back = [], [], folder.with_name("back")
    for operation in ("PutObject", "GetObject"):
        store.client.meta.events.register(
            f"before-parameter-build.s3.{operation}", lambda params, **_: keys.append(params["Key"])
        )
    push_folder(store, "f", str(folder), progress=moved.append)
    pull_folder(store, "f", str(back), progress=moved.append)
    sent = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert {path.name: path.read_bytes() for path in back.iterdir()} == sent
    assert sum(moved) == 2 * sum(map(len, sent.values()))
    return sum(key.endswith(".bin") for key in keys)


def test_obstore_moves_small_files_to_where_botocore_would(store, many, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"] + "/elsewhere")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    assert files_through_botocore(store, many) == 0


@pytest.mark.parametrize("cause", ["missing", "proxy", "fork", "refused"])
def test_botocore_moves_what_obstore_cannot(store, many, monkeypatch, cause):
    if cause == "missing":
        monkeypatch.setitem(sys.modules, "obstore.store", None)
    elif cause == "proxy":
        monkeypatch.setenv("https_proxy", os.environ["AWS_ENDPOINT_URL"])
    elif cause == "fork":
        monkeypatch.setattr(s3_small, "_first_user", os.getppid)
    else:
        wrong = {"access_key_id": "no", "secret_access_key": "no", "expires_at": None}
        monkeypatch.setattr(s3_small, "_credentials", lambda session: wrong)
    assert files_through_botocore(store, many) == 2 * s3_small.MANY


def test_obstore_signs_the_digest_and_names_a_silent_server(many, monkeypatch):
    obstore, said = pytest.importorskip("obstore.store"), []
    monkeypatch.setenv("LAUNCHER_S3_TIMEOUT_S", "0.3")
    monkeypatch.setenv("AWS_UNSIGNED_PAYLOAD", "true")
    session = botocore.session.get_session()
    session.set_credentials("id", "secret", "the-token")
    headers = {"Authorization": b"AWS4-HMAC-SHA256 Credential=id/20260101/eu-west-3/s3/aws4_request"}
    (many / "a").write_bytes(b"abc")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/bucket"
        bucket = obstore.S3Store("bucket", **s3_small._options(session, url, headers))
        assert not s3_small.move_all(
            bucket, s3_small.put, [("a", str(many / "a"), 3)], said.append, lambda: said.append(1)
        )
        with server.accept()[0] as connection:
            request = connection.recv(10_000).decode()
    assert said == [1] and request.startswith("PUT /bucket/a ")
    assert all(part in request for part in (hashlib.sha256(b"abc").hexdigest(), "/eu-west-3/", "the-token"))
    session.set_config_variable("ca_bundle", "roots.pem")
    assert s3_small._options(session, url.replace("http", "https"), headers) is None


def test_obstore_reads_a_public_bucket_and_leaves_absent_files_to_botocore(store, many, tmp_path, monkeypatch):
    bucket = store.uri.split("/")[2]
    push_folder(store, "f", str(many))
    items = [item for item in store.items("f") if item.key.endswith(".bin")]
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket}/*"]}
    store.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    stranger, paths = open_store(store.uri), [str(tmp_path / str(number)) for number in range(len(items))]
    asked = ranges_asked(stranger)
    digests = [hashlib.sha256((many / item.key[2:]).read_bytes()).hexdigest() for item in items]
    assert stranger.download(items, paths) == digests and not asked
    store.delete([items[0].key])
    assert store.download(items, paths) == [None, *digests[1:]]
