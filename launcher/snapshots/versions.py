"""Give each version of the code a short id, which depends only on the names and the text of its files."""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.paths import is_below
from launcher.runs.folder import Code
from launcher.runs.spec import Program, RunSpec
from launcher.snapshots.code_files import SUFFIXES, files_below, imported_modules, is_code, module_files, named_scripts
from launcher.snapshots.copies import parents
from launcher.snapshots.editable import import_roots
from launcher.snapshots.selection import names_in

OUTSIDE = "(outside)/"  # before the name of a file that is not the project's
_ID_DIGITS = 8
_BUILT_IN = ("launcher.jobs.", "launcher.analysis.")
_LAUNCHER_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_MOST_READ = 1 << 24  # of one file; a job's program may be a large binary


@dataclass(frozen=True)
class Version:
    root: str
    texts: dict[str, bytes]  # by name

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: text_digest(text) for name, text in sorted(self.texts.items())}

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(self.digests).encode()).hexdigest()[:_ID_DIGITS]


def text_digest(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()  # a checkout on Windows is the same code


def todays_id(project: str, spec: Optional[RunSpec] = None) -> Optional[str]:
    """The id that a launch from this folder would get now: of the project's own code, or of a run like `spec`.

    A store's spec will do. None for a run with a job.source, whose code is not the project's.
    """
    return None if spec and spec.identity.get("source") else version_in(project, spec).id


def version_in(project: str, spec: Optional[RunSpec]) -> Version:
    """The code that a run like `spec` would get from this folder."""
    identity = spec.identity if spec else {}
    project = os.path.abspath(project)
    kind = next((kind for kind in ("script", "module") if identity.get(kind)), "command")
    target = tuple(identity.get("command", ())) if kind == "command" else (identity[kind],)
    program = Program(kind, target, project, params=spec.program.params if spec else {})
    return Versions().of(RunSpec("", "", "", "", {}, program, project=project))


def entry_of(spec: RunSpec) -> str:
    """What decides which code a run gets, among the runs of one project."""
    program = spec.program
    named = [word for index, word in enumerate(program.target) if not index or word.endswith(SUFFIXES)]
    commit = spec.source.commit if spec.source else ""
    return "\n".join([commit, program.workdir, program.python, str(_is_only_built_in(program)), *named])


def with_ids(code: Code, versions: dict[str, Version]) -> Code:
    """A batch's code with the ids of its runs, from their versions by entry."""
    first = next(iter(versions.values())).id
    others = tuple((entry, version.id) for entry, version in versions.items() if version.id != first)
    return replace(code, id=first, other_ids=others)


def own_code(code: Code, spec: RunSpec) -> Code:
    """One run's part of its batch's code."""
    if code.other_ids:
        entry = entry_of(spec)
        code = replace(code, id=next((own for key, own in code.other_ids if key == entry), code.id), other_ids=())
    return replace(code, commit=spec.source.commit, dirty=False) if spec.source else code


def _is_built_in(program: Program) -> bool:
    return program.kind == "module" and program.target[0].startswith(_BUILT_IN)


def _is_only_built_in(program: Program) -> bool:
    return _is_built_in(program) and not program.params.get("converter")  # which may be the project's


class Versions:
    """Reads the code of runs, each file once."""

    def __init__(self, results_dirs: Collection[str] = ()) -> None:
        results = {form(path) for path in results_dirs for form in (os.path.abspath, os.path.realpath)}
        self._files_below = cache(lambda root: list(files_below(root, results)))
        self._listed, self._text = cache(names_in), cache(_read)
        self._versions: dict[object, Version] = {}

    def by_entry(self, specs: Iterable[RunSpec]) -> dict[str, Version]:
        return {entry: self.of(spec) for entry, spec in {entry_of(spec): spec for spec in specs}.items()}

    def of(self, spec: RunSpec) -> Version:
        program, root = spec.program, spec.source.folder if spec.source else spec.project
        own = self._built_in(program.target[0]) if _is_built_in(program) else {}
        if _is_only_built_in(program):
            return Version(root, own)
        if spec.source and not os.path.isdir(root):
            return Version(root, {f"{OUTSIDE}commit": spec.source.commit.encode()})
        # The far side has its own files outside the project, and so has a container.
        is_here = not (spec.tunnel or spec.container)
        editable = (path for path in import_roots(spec) if "-packages/" not in f"{path}/")  # not installed libraries
        roots = (root, f"{root}/src", program.workdir, *editable)
        roots = tuple(path for path in dict.fromkeys(roots) if is_here or is_below(path, root))
        started = {path for path in self._started(program, roots) if is_here or is_below(path, root)}
        extra = frozenset(started.difference(self._files_below(root)))
        if (key := (root, roots, extra)) not in self._versions:
            self._versions[key] = Version(root, self._with_imports([*self._files_below(root), *extra], root, roots))
        return Version(root, {**self._versions[key].texts, **own}) if own else self._versions[key]

    def _started(self, program: Program, roots: Sequence[str]) -> list[str]:
        """The files that the job's command names."""
        if program.kind == "module":
            names = [] if _is_built_in(program) else [f"{program.target[0]}.__main__"]
            return list(module_files(names, "", roots, self._listed))
        paths = [os.path.normpath(os.path.join(program.workdir, word)) for word in program.target]
        if program.kind == "script":
            return paths
        return [path for path in paths if path.endswith(SUFFIXES) and is_code(path)]

    def _built_in(self, module: str) -> dict[str, bytes]:
        place = f"{_LAUNCHER_ROOT}/{module.replace('.', '/')}"
        names = os.listdir(place) if os.path.isdir(place) else []
        paths = [f"{place}.py", *(f"{place}/{name}" for name in names if name.endswith(".py"))]
        texts = {OUTSIDE + os.path.relpath(path, _LAUNCHER_ROOT): self._text(path) for path in paths}
        return {name: text for name, text in texts.items() if text is not None}

    def _with_imports(self, paths: list[str], root: str, roots: Sequence[str]) -> dict[str, bytes]:
        """The text of these files by name, and of those that they import or start."""
        texts, seen = {}, set(paths)
        asked: dict[str, set[str]] = {}  # by folder
        while paths:
            path = paths.pop()
            if (text := self._text(path)) is None:
                continue
            texts[_name(path, root, roots)] = text
            folder = os.path.dirname(path)
            names = imported_modules(text) - asked.setdefault(folder, set()) if path.endswith(".py") else set()
            asked.setdefault(folder, set()).update(names)
            above = [f"{root}/{each}" for each in parents(path[len(root) + 1 :])] if path.startswith(f"{root}/") else []
            others = (name for name in names if name.partition(".")[0] != "launcher")
            found = set(module_files(others, folder, [*(above or [folder]), *roots], self._listed)) - seen
            if path.endswith((".sh", ".bash")):
                found |= named_scripts(text, {folder, root}) - seen
            seen |= found
            paths += sorted(found)
        return texts


def _read(path: str) -> Optional[bytes]:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(min(os.path.getsize(path), _MOST_READ))
    return None


def _name(path: str, root: str, roots: Sequence[str]) -> str:
    """A file's name, without anything that belongs to this machine."""
    if path.startswith(f"{root}/"):
        return path[len(root) + 1 :]
    top = next((top for top in roots if path.startswith(f"{top}/")), None)
    if top is None:
        top = os.path.dirname(path)
        while os.path.isfile(f"{top}/__init__.py") and top != "/":
            top = os.path.dirname(top)
    return OUTSIDE + os.path.relpath(path, top)
