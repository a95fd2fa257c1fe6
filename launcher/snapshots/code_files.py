"""Decide which files count as code. docs/results.md gives the rules."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Callable

from launcher.snapshots.fingerprint import git
from launcher.snapshots.ignored_code import BUILT
from launcher.snapshots.selection import NOT_CODE, NOT_CODE_MARKS, holds_results

SUFFIXES = (
    ".py", ".pyx", ".pxd", ".sh", ".bash", ".zsh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".cuh", ".hip",
    ".rs", ".go", ".jl", ".r", ".R", ".lua", ".pl", ".rb", ".js", ".java", ".scala", ".f90",
)  # fmt: skip
_GENERATED = NOT_CODE | BUILT | {"outputs", "output", "multirun", "results", "logs", "checkpoints"}
# So that a data set is not walked: other entries in one folder, and folders in a row without code.
_MOST_OTHERS, _MOST_BARE_FOLDERS = 500, 100
_IMPORT = re.compile(rb"import[ \t]+(\([^)]*\)|[\w., \t*]+)")  # a pattern that starts with a word is found fast
_FROM = re.compile(rb"(?:.*[;:])?[ \t]*(?:from[ \t]+([\w.]+)[ \t]*)?")
_NAMED_SCRIPT = re.compile(rb"\w[\w/.-]*\.(?:py|sh|bash)\b")


def files_below(root: str, results_dirs: Collection[str] = ()) -> Iterator[str]:
    """The code files in a folder and below it, as absolute paths."""
    skipped = {*results_dirs, *_ignored(root)}
    files, tops = _entries(root, skipped, is_limited=False)
    yield from files
    for top in tops:
        queue, bare = deque([top]), 0
        while queue and bare < _MOST_BARE_FOLDERS:
            folder = queue.popleft()
            is_package = os.path.isfile(f"{folder}/__init__.py")
            if (os.path.basename(folder) in _GENERATED and not is_package) or _is_marked(folder):
                continue
            if os.path.lexists(f"{folder}/.git"):
                skipped.update(_ignored(folder))
            files, below = _entries(folder, skipped, is_limited=not is_package)
            bare = 0 if files else bare + 1
            queue += below
            yield from files


def _ignored(folder: str) -> set[str]:
    listed = git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") or b""
    return {f"{folder}/{name.rstrip('/')}" for name in os.fsdecode(listed).split("\0")}


def _is_marked(folder: str) -> bool:
    """Whether it is an environment, a cache, a results folder, or a run in a store."""
    if any(os.path.exists(f"{folder}/{mark}") for mark in (*NOT_CODE_MARKS, "claims/1.json")):
        return True
    return holds_results(folder)


def _entries(folder: str, skipped: Collection[str], *, is_limited: bool) -> tuple[list[str], list[str]]:
    """A folder's code files and its folders. One that holds data has neither."""
    files, folders, others = [], [], 0
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        for entry in scan:
            is_seen = not entry.name.startswith(".") and entry.path not in skipped
            if is_seen and entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            elif is_seen and is_code(entry.path):
                files.append(entry.path)
                continue
            others += 1
            if is_limited and others > _MOST_OTHERS:
                return [], []
    return files, sorted(folders)


def is_code(path: str) -> bool:
    """Whether it is a source file, or a script without a suffix."""
    if path.endswith(SUFFIXES):
        return os.path.isfile(path)
    if "." in os.path.basename(path) or not (os.access(path, os.X_OK) and os.path.isfile(path)):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


def imported_modules(source: bytes) -> set[str]:
    """The dotted names that Python source may import. `from a import b` gives `a.b`; relative ones keep their dots."""
    names: set[str] = set()
    for found in _IMPORT.finditer(source):
        if before := _FROM.fullmatch(source, source.rfind(b"\n", 0, found.start()) + 1, found.start()):
            package = (before[1] or b"").decode()
            prefix = package if package.endswith(".") or not package else f"{package}."
            parts = re.sub(rb"#.*|[()]", b"", found[1]).decode("ascii", "ignore").split(",")
            names.update(prefix + words[0] for words in map(str.split, parts) if words)
    return names


def named_scripts(source: bytes, folders: Iterable[str]) -> set[str]:
    """The scripts below these folders that a shell script mentions."""
    names = {name.decode() for name in _NAMED_SCRIPT.findall(source) if b".." not in name}
    return set(filter(os.path.isfile, (os.path.normpath(f"{folder}/{name}") for folder in folders for name in names)))


def module_files(
    names: Iterable[str], folder: str, roots: Sequence[str], listed: Callable[[str], set[str]]
) -> Iterator[str]:
    """The files that importing these names runs. Relative names start from `folder`, and others from `roots`."""
    for name in names:
        rest = name.lstrip(".")
        dots = len(name) - len(rest)
        for place in [os.path.normpath(folder + "/.." * (dots - 1))] if dots else roots:
            for part in rest.split("."):
                if f"{part}.py" in listed(place):
                    yield f"{place}/{part}.py"
                if part not in listed(place):
                    break
                place = f"{place}/{part}"
                if "__init__.py" in listed(place):
                    yield f"{place}/__init__.py"
