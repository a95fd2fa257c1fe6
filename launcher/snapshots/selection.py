"""Decide what a snapshot of the project holds, and read it. Nothing here writes."""

import contextlib
import fnmatch
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.base.secrets import holds_token, secret_values
from launcher.runs.folder import RECORDS, find_ids
from launcher.runs.spec import Snapshot
from launcher.snapshots.copies import File, Link, Manifest, digest_of, with_parents
from launcher.snapshots.fingerprint import git, head_commit
from launcher.snapshots.ignored_code import hidden_note, is_in_package, python_files

MAX_BYTES = 500_000_000
MAX_FILES_OUTSIDE_GIT = 100_000
BATCH_BYTES = 32_000_000
_SEARCHED_BYTES = 2_000_000  # the largest file that is searched for secrets
_ALL_READ, _ALL_ENTER = stat.S_IRGRP | stat.S_IROTH, stat.S_IXGRP | stat.S_IXOTH
_LOOK_FURTHER = 2000  # files past the limit, to name the large ones without walking a whole data set
_NEVER = frozenset({".git", RECORDS, "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
NOT_CODE = frozenset({"node_modules", "wandb", "mlruns", "lightning_logs", ".cache", ".tox", ".nox", ".pixi", ".hg"})
NOT_CODE_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_COPY, _SYMLINK, _LINK = "copy", "symlink", "link"
_FIXES = (
    "List data in .gitignore or in job.snapshot.link, as in job.snapshot.link=[data], to link it instead of copying "
    "it; or run the live files with job.snapshot.enabled=false."
)


@dataclass(frozen=True)
class Tree:
    project: str
    manifest: Manifest
    commit: Optional[str] = None
    dirty: Optional[bool] = None
    notes: tuple[str, ...] = ()
    made: dict[str, bytes] = field(default_factory=dict)  # by digest, the contents that are no file of the project


@dataclass(frozen=True)
class _Listing:
    """What one repository does not ignore, relative to the project."""

    kept: frozenset[str]  # with the folders above
    untracked: frozenset[str]


@dataclass(frozen=True)
class _Rules:
    root: str
    results: frozenset[str]
    globs: tuple[tuple[str, ...], ...]
    always: frozenset[str]  # with the folders above


@dataclass(frozen=True)
class _Entry:
    kind: str
    path: str
    size: int = 0
    executable: bool = False
    in_git: bool = False
    private: bool = False


def survey_tree(
    project: str,
    rule: Snapshot,
    results_dirs: Sequence[str],
    *,
    always: Sequence[str] = (),
    links: bool = True,
    used_before: Sequence[str] = (),
) -> Tree:
    """What a snapshot of the project would hold. `used_before` are the results folders of earlier launches."""
    root = os.path.realpath(project)
    earlier = [f"{root}/{path}" for path in _inside(root, used_before) if _has_runs(f"{root}/{path}")]
    rules = _Rules(
        root,
        frozenset(_inside(root, [*results_dirs, *earlier])),
        tuple(tuple(os.path.normpath(glob).split("/")) for glob in rule.link),
        with_parents(_inside(root, always)),
    )
    listing = _list(rules, "")
    try:
        entries = _within_limits(_walk(rules, "", listing, _COPY))
        hidden = [path for each in entries[_LINK] for path in python_files(root, each.path, partial(_is_code, rules))]
        if not links and (packaged := {path for path in hidden if is_in_package(root, path)}):
            rules = replace(rules, always=rules.always | with_parents(packaged))
            entries = _within_limits(_walk(rules, "", listing, _COPY))
            hidden = [path for path in hidden if path not in packaged]
        # A closed folder around both the project and its results covers the copies too.
        shared = os.path.commonpath([root, *map(os.path.realpath, results_dirs)]) if links else "/"
        folders = {os.path.dirname(f"{root}/{entry.path}") for entry in entries[_COPY]}
        folders.update(filter(os.path.isdir, [f"{root}/.git"]))  # some of its history is copied too
        # Others could not run a snapshot of which they may read only a part, so it is private as a whole.
        private = any(entry.private for entry in entries[_COPY]) or any(_is_closed(each, shared) for each in folders)
        secrets, holding, files = secret_values(os.environ), {}, []
        for entry in entries[_COPY]:
            digest, holding[entry.path] = _read(f"{root}/{entry.path}", entry.size, secrets)
            files.append(File(entry.path, digest, entry.size, entry.executable, private))
        manifest = Manifest(
            tuple(files),
            tuple(Link(e.path, _symlink_target(rules, e.path)) for e in entries[_SYMLINK]),
            tuple(Link(e.path, f"{root}/{e.path}") for e in entries[_LINK] if links),
            f"{os.getuid()}:{os.path.expanduser('~')}" if private else "",
        )
    except OSError as error:
        raise _refusal(f"cannot read {error.filename}: {error.strerror}. {_FIXES}") from None
    fix = "To keep it out, list it in .gitignore and untrack it, or move it out of the project."
    notes = tuple(
        f"{path} holds {what}, and is copied into the snapshot. {fix}" for path, what in holding.items() if what
    )
    notes += (hidden_note(hidden, linked=links),) if hidden else ()
    commit = head_commit(root) if listing else None
    if not (listing and commit):
        return Tree(root, manifest, notes=notes)
    held = [entry.path for entry in entries[_COPY] + entries[_SYMLINK]]
    added = not listing.untracked.isdisjoint(with_parents(held))
    changed = git(root, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=none", "--", ".")
    return Tree(root, manifest, commit, added or bool(changed), notes)


def blob_batches(tree: Tree, digests: Iterable[str]) -> Iterator[dict[str, bytes]]:
    """The contents, at most BATCH_BYTES or one file at a time."""
    files = {file.digest: file for file in tree.manifest.files}
    batch: dict[str, bytes] = {}
    size = 0
    for digest in dict.fromkeys(digests):
        file = files[digest]
        if batch and size + file.size > BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        content = tree.made.get(digest)
        if content is None:
            with contextlib.suppress(OSError), open(f"{tree.project}/{file.path}", "rb") as source:
                content = source.read(file.size + 1)
        if content is None or hashlib.sha256(content).hexdigest() != digest:
            raise _refusal(
                f"{file.path} changed while the snapshot was being taken. Repeat the command; if something keeps "
                "writing to it, list it in .gitignore or in job.snapshot.link."
            )
        batch[digest] = content
        size += file.size
    if batch:
        yield batch


def _read(path: str, size: int, secrets: dict[str, str]) -> tuple[str, Optional[str]]:
    """A file's digest, and which secret it holds."""
    if size > _SEARCHED_BYTES:
        return digest_of(path), None
    with open(path, "rb") as file:
        content = file.read()
    names = [name for name, secret in secrets.items() if os.fsencode(secret) in content]
    is_token = not names and b"\0" not in content and holds_token(content.decode("latin-1"))
    held = f"the value of {', '.join(sorted(names))}" if names else "what looks like a secret" if is_token else None
    return hashlib.sha256(content).hexdigest(), held


def _is_closed(folder: str, below: str) -> bool:
    """Whether some users cannot enter the folder, or one above it that lies in `below`."""
    if folder == below:
        return False
    return os.stat(folder).st_mode & _ALL_ENTER != _ALL_ENTER or _is_closed(os.path.dirname(folder), below)


def _refusal(message: str) -> Refused:
    return Refused(Problem("job.snapshot", message))


def _inside(root: str, paths: Iterable[str]) -> set[str]:
    """The paths below the root, relative to it. A symlink counts both as itself and as what it leads to."""
    forms = (form for path in paths for form in (os.path.abspath(path), _located(path), os.path.realpath(path)))
    return {os.path.relpath(form, root) for form in forms if form.startswith(os.path.join(root, "")) and form != root}


def _located(path: str) -> str:
    """The path with symlinks resolved in all but the last part."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _list(rules: _Rules, prefix: str) -> Optional[_Listing]:
    """What git does not ignore below a prefix. None outside git, and in a folder that its repository ignores."""
    below = (path[len(prefix) :] for path in rules.results if path.startswith(prefix))
    skipped = [f"--exclude=/{path}/" for path in below if not set(path) & set("*?[\\")]  # only to save time
    found = git(f"{rules.root}/{prefix}", "ls-files", "-zt", "--cached", "--others", "--exclude-standard", *skipped)
    if not found:
        return None
    tags = {prefix + line[2:].rstrip("/"): line[0] for line in os.fsdecode(found).split("\0") if line}
    untracked = frozenset(path for path, tag in tags.items() if tag == "?")
    return _Listing(with_parents(tags), untracked)


def _walk(rules: _Rules, prefix: str, listing: Optional[_Listing], inherited: Optional[str]) -> Iterator[_Entry]:
    """The entries below a prefix. `inherited` treats those that need not be copied; None leaves them out."""
    with os.scandir(f"{rules.root}/{prefix}") as scan:
        for entry in scan:
            path = prefix + entry.name
            treatment = _treatment(rules, entry, path, listing, inherited)
            if treatment != _COPY and path not in rules.always:
                if treatment:
                    yield _Entry(_LINK, path)
            elif entry.is_symlink():
                yield _Entry(_SYMLINK, path)
            elif entry.is_dir():
                own = _list(rules, f"{path}/") if os.path.lexists(f"{entry.path}/.git") else listing
                yield from _walk(rules, f"{path}/", own, treatment)
            elif entry.is_file():
                found = entry.stat()
                executable, private = bool(found.st_mode & stat.S_IXUSR), found.st_mode & _ALL_READ != _ALL_READ
                yield _Entry(_COPY, path, found.st_size, executable, listing is not None, private)


def _treatment(
    rules: _Rules, entry: "os.DirEntry[str]", path: str, listing: Optional[_Listing], inherited: Optional[str]
) -> Optional[str]:
    is_folder = entry.is_dir(follow_symlinks=False)
    if not inherited or entry.name in _NEVER or path in rules.results:
        return None
    if is_folder and (holds_results(entry.path) or _only_leads_to_results(rules, path)):
        return None
    if inherited == _LINK or any(_matches(glob, tuple(path.split("/"))) for glob in rules.globs):
        return _LINK
    if listing and path not in listing.kept:
        return _LINK
    if is_folder and not listing and (entry.name in NOT_CODE or not names_in(entry.path)):
        return _LINK
    marks = NOT_CODE_MARKS if is_folder else ()
    return _LINK if any(os.path.exists(f"{entry.path}/{mark}") for mark in marks) else _COPY


def _is_code(rules: _Rules, path: str) -> bool:
    """Whether something that is not copied may hold the user's own code."""
    place, parts = f"{rules.root}/{path}", tuple(path.split("/"))
    if parts[-1] in NOT_CODE or path in rules.results or any(_matches(glob, parts) for glob in rules.globs):
        return False
    return not any(os.path.exists(f"{place}/{mark}") for mark in (*NOT_CODE_MARKS, RECORDS))


def names_in(folder: str) -> set[str]:
    """What a folder holds; nothing if it cannot be read."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def holds_results(folder: str) -> bool:
    """Whether it is a results folder. One that was only launched from has records too, but it is code."""
    records = f"{folder}/{RECORDS}"
    return os.path.isdir(records) and names_in(records) - {".gitignore"} != {"places"}


def _has_runs(folder: str) -> bool:
    """Whether it holds runs. The default place is always among the known ones, but `runs` may be a package."""
    try:
        return any(find_ids(folder))
    except OSError:
        return False


def _only_leads_to_results(rules: _Rules, path: str) -> bool:
    """Whether it holds only results. It then came with the first launch, and must not change the next snapshot."""
    if path in rules.results:
        return True
    if not any(results.startswith(f"{path}/") for results in rules.results):
        return False
    return all(_only_leads_to_results(rules, f"{path}/{name}") for name in names_in(f"{rules.root}/{path}"))


def _matches(glob: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    if not glob:
        return not parts
    if glob[0] == "**":
        return any(_matches(glob[1:], parts[start:]) for start in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], glob[0]) and _matches(glob[1:], parts[1:])


def _symlink_target(rules: _Rules, path: str) -> str:
    """A symlink's target in the snapshot: relative where the snapshot has what it points to, else absolute."""
    folder = os.path.dirname(f"{rules.root}/{path}")
    written = os.readlink(f"{rules.root}/{path}")
    target = _located(os.path.join(folder, written))
    relative = os.path.relpath(target, rules.root)
    if relative.split("/")[0] == ".." or not rules.results.isdisjoint(with_parents([relative])):
        return written if os.path.isabs(written) else target
    return os.path.relpath(target, folder)


def _within_limits(walk: Iterator[_Entry]) -> dict[str, list[_Entry]]:
    entries: dict[str, list[_Entry]] = {_COPY: [], _SYMLINK: [], _LINK: []}
    total = outside_git = past_limit = 0
    for entry in walk:
        entries[entry.kind].append(entry)
        total += entry.size
        outside_git += entry.kind == _COPY and not entry.in_git
        past_limit += total > MAX_BYTES and not entry.in_git
        if past_limit > _LOOK_FURTHER or outside_git > MAX_FILES_OUTSIDE_GIT:
            break
    if total > MAX_BYTES:
        amount = f"at least {_megabytes(total)}" if past_limit > _LOOK_FURTHER else _megabytes(total)
        raise _too_large(f"{amount}, over the limit of {_megabytes(MAX_BYTES)}", entries[_COPY])
    if outside_git > MAX_FILES_OUTSIDE_GIT:
        raise _too_large(f"more than {MAX_FILES_OUTSIDE_GIT:,} files", entries[_COPY])
    return {kind: sorted(found, key=lambda entry: entry.path) for kind, found in entries.items()}


def _too_large(amount: str, files: list[_Entry]) -> Refused:
    largest = sorted(files, key=lambda entry: (-entry.size, entry.path))[:5]
    named = ", ".join(f"{entry.path} ({_megabytes(entry.size)})" for entry in largest)
    fixes = _FIXES if all(entry.in_git for entry in largest) else _FIXES.replace(".gitignore or in ", "")
    return _refusal(f"the code snapshot would hold {amount}. The largest files: {named}. {fixes}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB".replace(".0 ", " ")
