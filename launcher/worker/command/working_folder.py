"""A working folder of the run's own, so that runs which share a snapshot do not share what they write.

While the job runs, the folder holds a link to each entry of the snapshot. Afterwards only what the job wrote is left.
"""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator
from typing import Callable, Optional

from launcher.base.codec import altered
from launcher.base.paths import is_below
from launcher.base.problems import some
from launcher.runs.folder import RECORDS, RunFolder
from launcher.runs.outputs import named_outputs
from launcher.runs.spec import RunSpec
from launcher.snapshots.copies import with_parents

WORKING_FOLDER = "cwd"
_CACHE = "__pycache__"
_FOR_OUTPUT = re.compile(r"(out(put)?|log|result|checkpoint|ckpt|save|run|figure|plot|artifact|tmp)s?", re.I)
_MOST_NAMED = 5


def in_own_folder(spec: RunSpec, run_dir: str, snapshot: Optional[str]) -> RunSpec:
    """The relocated `spec`, working in the run's own folder if it would otherwise work in the snapshot."""
    workdir = spec.program.workdir
    if not (snapshot and is_below(workdir, snapshot)):
        return spec
    return altered(spec, program=altered(spec.program, workdir=f"{run_dir}/{WORKING_FOLDER}{workdir[len(snapshot) :]}"))


@contextlib.contextmanager
def working_folder(
    spec: RunSpec, folder: RunFolder, attempt: int, snapshot: Optional[str], say: Callable[[str], None]
) -> Iterator[RunSpec]:
    """Gives the spec to run. Afterwards, `say` is told what the job wrote, and where."""
    if not snapshot or not os.path.isdir(snapshot):
        yield spec
        return
    root, moved = f"{folder.path}/{WORKING_FOLDER}", in_own_folder(spec, folder.path, snapshot)
    with open(folder.of_attempt(attempt, "log"), "rb") as log:
        os.utime(log.fileno())
        began = os.fstat(log.fileno())  # by the file system's clock
        if moved is not spec:
            # A run begun in the snapshot itself, as in the first release, may go on from what it wrote there.
            with_written = attempt > 1 and not os.path.isdir(root)
            if attempt > 1:  # one that was killed has left its links, perhaps to another snapshot
                _unlink(root, snapshot)
            try:
                _link(snapshot, root, "", _written_to(spec, snapshot), with_written)
            except OSError as error:
                say(f"it works in the shared snapshot, as {root} could not be made: {error.strerror}")
                moved = spec
        try:
            yield moved
        finally:
            with contextlib.suppress(OSError):
                # The folder may since have been wiped and launched again, or taken over.
                is_ours = os.path.samestat(began, os.stat(log.name))
                if is_ours and not os.path.exists(folder.attempt_dir(attempt + 1)):
                    own = [f"{WORKING_FOLDER}/{name}" for name in _unlink(root, snapshot)]
                    shared = sorted(_written_since(snapshot, began.st_mtime_ns))
                    said = [f"wrote {some(sorted(own), _MOST_NAMED)}"] if own else []
                    said += [f"written meanwhile where runs share files: {some(shared, _MOST_NAMED)}"] if shared else []
                    if said:
                        say("; ".join(said))


def _written_to(spec: RunSpec, snapshot: str) -> frozenset[str]:
    """The working folder and the outputs that the job is given, with the folders above, from the snapshot."""
    places = (os.path.join(spec.program.workdir, path) for _, path in (("", ""), *named_outputs(spec.program)))
    return with_parents({os.path.relpath(place, snapshot) for place in places})


def _link(source: str, target: str, prefix: str, written_to: frozenset[str], with_written: bool) -> None:
    """Link the entries of `source` into `target`. A folder of code is one link, so a large project costs no more."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(target)
    entries = _entries(source)
    copies = entries if with_written else [entry for entry in entries if not _was_written(entry)]
    if not prefix and all(entry.is_symlink() for entry in copies):  # a file system on which nothing is read-only
        copies, with_written = entries, True
    for entry in copies:
        path, own = prefix + entry.name, f"{target}/{entry.name}"
        if entry.is_dir(follow_symlinks=False):
            if os.path.islink(own) or os.path.isfile(own):
                continue
            if path in written_to or os.path.isdir(own) or _is_for_output(entry):
                _link(entry.path, own, f"{path}/", written_to, with_written)
                continue
        with contextlib.suppress(FileExistsError):  # what the job wrote in an earlier attempt stays
            os.symlink(entry.path, own)


def _was_written(entry: "os.DirEntry[str]") -> bool:
    """Whether this is all some job's output, which another must not overwrite through a link. Copies are read-only."""
    try:
        if entry.is_dir(follow_symlinks=False):
            return all(map(_was_written, _entries(entry.path)))
        return not entry.is_symlink() and bool(entry.stat().st_mode & stat.S_IWUSR)
    except FileNotFoundError:
        return True


def _is_for_output(folder: "os.DirEntry[str]") -> bool:
    names = os.listdir(folder.path)
    return bool(_FOR_OUTPUT.fullmatch(folder.name)) or all(name.startswith((".", "README")) for name in names)


def _unlink(target: str, source: str) -> list[str]:
    """Remove our links, and our folders if they are then empty. Returns what is left."""
    left = []
    for entry in _entries(target):
        original = f"{source}/{entry.name}"
        if entry.is_symlink() and _is_our_link(entry):
            os.unlink(entry.path)
        elif entry.is_dir(follow_symlinks=False) and os.path.isdir(original):
            left += [f"{entry.name}/{name}" for name in _unlink(entry.path, original)]
        else:
            left.append(entry.name)
    if not left:
        if os.access(f"{target}/{_CACHE}", os.F_OK):  # rare, and rmtree is slow to find that out
            shutil.rmtree(f"{target}/{_CACHE}", ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(target)
    return left


def _is_our_link(entry: "os.DirEntry[str]") -> bool:
    inside = os.readlink(entry.path).partition(f"/{RECORDS}/snapshots/")[2].partition("/")[2]
    return bool(inside) and entry.path.endswith(f"/{WORKING_FOLDER}/{inside}")


def _written_since(folder: str, since_ns: int) -> Iterator[str]:
    """New files in the snapshot, and changed places that it links to. Its own copies are read-only."""
    is_changed = os.stat(folder).st_mtime_ns >= since_ns
    for entry in _entries(folder):
        with contextlib.suppress(OSError):
            if entry.is_symlink():
                if os.path.isabs(target := os.readlink(entry.path)) and entry.stat().st_mtime_ns > since_ns:
                    yield target
            elif entry.is_dir():
                yield from _written_since(entry.path, since_ns)
            elif is_changed and entry.stat().st_mtime_ns >= since_ns and entry.stat().st_mode & stat.S_IWUSR:
                yield entry.path


def _entries(folder: str) -> "list[os.DirEntry[str]]":
    try:
        with os.scandir(folder) as scan:
            return [entry for entry in scan if entry.name != _CACHE]
    except FileNotFoundError:
        return []
