import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.snapshots.copies import File, Link, Manifest, materialise, missing_blobs, snapshot_dir, store_blobs


def sha(content):
    return hashlib.sha256(content).hexdigest()


def manifest_of(contents):
    return Manifest(tuple(File(path, sha(data), len(data), path.endswith(".sh")) for path, data in contents.items()))


def take(results, contents):
    manifest, blobs = manifest_of(contents), {sha(data): data for data in contents.values()}
    store_blobs(str(results), {digest: blobs[digest] for digest in missing_blobs(str(results), manifest)})
    return Path(materialise(str(results), manifest))


def test_asking_writes_nothing(tmp_path):
    assert missing_blobs(str(tmp_path / "runs"), manifest_of({"a": b"1", "b": b"1"})) == [sha(b"1")]
    assert not any(tmp_path.iterdir())


def test_an_edit_stores_one_file(tmp_path):
    first = take(tmp_path, {"a": b"1", "lib/b": b"2"})
    edited = {"a": b"3", "lib/b": b"2"}
    assert missing_blobs(str(tmp_path), manifest_of(edited)) == [sha(b"3")]
    second = take(tmp_path, edited)
    assert str(second) == snapshot_dir(str(tmp_path), manifest_of(edited))
    assert (first / "lib/b").samefile(second / "lib/b")
    assert ((first / "a").read_bytes(), (second / "a").read_bytes()) == (b"1", b"3")


@pytest.mark.parametrize("hard_links", [True, False])
def test_equal_files_keep_their_own_modes(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    folder = take(tmp_path, {"a": b"1", "a.sh": b"1"})
    assert [(folder / name).stat().st_mode & 0o700 for name in ("a", "a.sh")] == [0o400, 0o500]


@pytest.mark.parametrize("name", ["a", "a.sh"])
@pytest.mark.parametrize("more", [{}, {"b": b"2"}])
def test_a_rewritten_file_poisons_nothing_later(tmp_path, name, more):
    path = take(tmp_path, {name: b"1"}) / name
    before = path.stat()
    path.chmod(0o755)
    path.write_bytes(b"9")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (take(tmp_path, {name: b"1", **more}) / name).read_bytes() == b"1"


def test_racing_launchers_get_one_whole_snapshot(tmp_path):
    contents = {f"d{n % 5}/{n}.sh": str(n).encode() for n in range(60)}
    with ThreadPoolExecutor(8) as pool:
        [folder] = set(pool.map(lambda _: take(tmp_path, contents), range(8)))
    assert list(folder.parent.iterdir()) == [folder]
    assert {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")} == contents


def test_a_wrong_digest_is_refused(tmp_path):
    with pytest.raises(ValueError, match="digest"):
        store_blobs(str(tmp_path), {sha(b"1"): b"2"})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["../a", "b/../../a", "", "out/a", "out"])
def test_no_path_leaves_the_snapshot(tmp_path, path):
    manifest = Manifest(manifest_of({path: b"1"}).files, (Link("out", str(tmp_path)),))
    with pytest.raises(ValueError):
        materialise(str(tmp_path), manifest)
    assert not any(tmp_path.iterdir())
