"""Keep enough of each version of the code in a results folder to compare it later, and read that back.

.launcher/code/ID.json    the digest of each file, and the commit
.launcher/code/ID.zip     the files that the commit does not hold; only whoever launched them may read it
"""

import contextlib
import os
from dataclasses import field
from typing import Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS
from launcher.runs.spec import RunSpec
from launcher.snapshots.fingerprint import git, head_commit
from launcher.snapshots.versions import Version, text_digest, version_in

_MOST_KEPT_BYTES = 20_000_000


@dataclass(frozen=True)
class Index:
    digests: dict[str, str] = field(default_factory=dict)  # by name
    commit: Optional[str] = None


def to_keep(version: Version) -> tuple[Index, dict[str, bytes]]:
    """A version's index, and the text of the files that git cannot give back, the smallest first."""
    commit = head_commit(version.root)
    committed = _unchanged_files(version.root) if commit else set()
    texts, size = {}, 0
    for name in sorted(version.texts.keys() - committed, key=lambda name: len(version.texts[name])):
        size += len(version.texts[name])
        if size <= _MOST_KEPT_BYTES:
            texts[name] = version.texts[name]
    return Index(version.digests, commit), texts


def _unchanged_files(root: str) -> set[str]:
    """The plain files of the last commit that have not been edited since."""
    changed = git(root, "diff", "--no-ext-diff", "--no-renames", "--name-only", "--relative", "-z", "HEAD", "--", ".")
    return set() if changed is None else set(committed_files(root, "HEAD")) - set(os.fsdecode(changed).split("\0"))


def committed_files(root: str, commit: str) -> dict[str, bool]:
    """The plain files that a commit has below a folder, each with whether it is executable."""
    listed = os.fsdecode(git(root, "ls-tree", "-rz", "--end-of-options", commit) or b"").split("\0")
    return {line.partition("\t")[2]: line.startswith("1007") for line in listed if line.startswith("100")}


def committed_text(root: str, commit: str, name: str) -> Optional[bytes]:
    return git(root, "cat-file", "--filters", "--end-of-options", f"{commit}:./{name}")


def is_kept(results_dir: str, code_id: str) -> bool:
    return os.path.exists(_path(results_dir, code_id, "json"))


def keep(results_dir: str, code_id: str, index: Index, texts: dict[str, bytes]) -> None:
    os.makedirs(f"{results_dir}/{RECORDS}/code", exist_ok=True)
    if texts:
        import zipfile

        path = _path(results_dir, code_id, "zip")
        draft = f"{path}.{os.urandom(4).hex()}.tmp"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file, zipfile.ZipFile(file, "w") as archive:
            for digest, text in {text_digest(text): text for text in texts.values()}.items():
                archive.writestr(digest, text, zipfile.ZIP_DEFLATED, 1)
        os.replace(draft, path)
    records.write(_path(results_dir, code_id, "json"), index)


def read_index(results_dir: str, code_id: str) -> Optional[Index]:
    return records.read(_path(results_dir, code_id, "json"), Index)


def kept_texts(results_dir: str, code_id: str, digests: list[str]) -> list[bytes]:
    """Those of the texts with these digests that were kept, and can be read."""
    import zipfile

    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(_path(results_dir, code_id, "zip")) as kept:
        return [kept.read(digest) for digest in set(digests).intersection(kept.namelist())]
    return []


def snapshot_version(folder: str, spec: RunSpec) -> Version:
    """The code that a snapshot holds itself."""
    return Version(folder, copies_in(folder, list(version_in(folder, spec).texts)))


def copies_in(folder: str, names: list[str]) -> dict[str, bytes]:
    """The text of those files that a folder holds itself. A link out of a snapshot leads to today's file."""
    folder, texts = os.path.realpath(folder), {}
    for name in names:
        path = os.path.realpath(f"{folder}/{name}")
        if path.startswith(f"{folder}/") and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                texts[name] = file.read()
    return texts


def _path(results_dir: str, code_id: str, suffix: str) -> str:
    return f"{results_dir}/{RECORDS}/code/{os.path.basename(code_id)}.{suffix}"
