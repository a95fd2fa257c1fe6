"""Measure and remove files. Links are never followed, and all is moved aside before any of it is deleted."""

import contextlib
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS, folders_above_runs

_TRASH = re.compile(r"\.removing-[0-9a-f]{8}-(.*)", re.DOTALL)
CHANGED = "it has changed since it was listed"
UNRECOGNISED = "it is not recognised"


@dataclass(frozen=True)
class Entry:
    """Something that goes, or that stays for a reason."""

    kind: str
    name: str  # a run's id, or a path below the results folder
    paths: tuple[str, ...] = ()
    kept: Optional[str] = None  # why
    note: Optional[str] = None
    size: int = 0  # in bytes, with each hard-linked file once
    freed: int = 0  # of those, what has no link that stays
    version: str = ""  # of its run
    store: Optional[str] = None  # the store that `paths` are keys of
    has_failed: bool = False  # it was to go, and `kept` says what went wrong


class Remover:
    """Takes entries one by one. Without `approved` it only measures them; with it, it removes those."""

    def __init__(self, approved: Optional[list[Entry]]) -> None:
        self.is_removing = approved is not None
        self.links: Counter[tuple[int, int]] = Counter()  # how many of each file's links go
        self._versions = {(entry.name, entry.version) for entry in approved or ()}
        self._paths = {(entry.store, path) for entry in approved or () for path in entry.paths}
        self._entries: list[Entry] = []
        self._trash: dict[int, str] = {}  # by the entry's index

    def allows(self, name: str, version: str) -> bool:
        return not self.is_removing or (name, version) in self._versions

    def narrowed(self, entry: Entry) -> Entry:
        """The entry without the paths that the user was not shown."""
        if entry.kept or not self.is_removing:
            return entry
        paths = tuple(path for path in entry.paths if (entry.store, path) in self._paths)
        return replace(entry, paths=paths) if paths else replace(entry, kept=CHANGED)

    def report(self, entry: Entry) -> Entry:
        self._entries.append(entry)
        return entry

    def take(self, entry: Entry, beside: str) -> Entry:
        """Measure an entry and, if removing, move it into a hidden folder in `beside`."""
        entry = self.narrowed(entry)
        try:
            entry = entry if entry.kept else self._measured(entry)
            if self.is_removing and not entry.kept:
                self._move_aside(entry, beside)
        except OSError as error:
            entry = replace(entry, kept=str(error), has_failed=True)
        return self.report(entry)

    def finish(self) -> list[Entry]:
        """Delete what was moved aside, and return all entries. It may take long, so hold no lock."""
        for index, trash in self._trash.items():
            try:
                for name in names_in(trash):
                    _delete(f"{trash}/{name}")
            except OSError as error:
                self._entries[index] = replace(self._entries[index], kept=f"{error}, in {trash}", has_failed=True)
        for trash in self._trash.values():  # last, since a repeated command finds its runs by these names
            with contextlib.suppress(OSError):
                os.rmdir(trash)
        return self._entries

    def _move_aside(self, entry: Entry, beside: str) -> None:
        if _TRASH.fullmatch(os.path.basename(entry.paths[0])):
            self._trash[len(self._entries)] = entry.paths[0]
            return
        name = os.fsdecode(os.fsencode(os.path.basename(entry.name))[:230])
        trash = f"{beside}/.removing-{os.urandom(4).hex()}-{name}"
        if len(entry.paths) == 1 and is_folder(entry.paths[0]):  # needs no room on a full disk
            os.rename(entry.paths[0], trash)
            self._trash[len(self._entries)] = trash
            return
        os.mkdir(trash)
        self._trash[len(self._entries)] = trash
        for number, path in enumerate(entry.paths):
            with contextlib.suppress(FileNotFoundError):
                os.rename(path, f"{trash}/{number}")

    def _measured(self, entry: Entry) -> Entry:
        size = freed = 0
        for _, found in (each for path in entry.paths for each in files_at(path)):
            inode = found.st_dev, found.st_ino
            self.links[inode] += 1
            size += found.st_size if self.links[inode] == 1 else 0
            freed += found.st_size if self.links[inode] == found.st_nlink else 0
        return replace(entry, size=size, freed=freed)


def files_at(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files and links at or below a path."""
    try:
        found = os.lstat(path)
    except FileNotFoundError:
        return
    if stat.S_ISDIR(found.st_mode):
        for name in names_in(path):
            yield from files_at(f"{path}/{name}")
    else:
        yield path, found


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def names_in(folder: str) -> list[str]:
    """What a folder holds; nothing if it is absent, or a link."""
    return [] if os.path.islink(folder) else records.listing(folder)


def half_removed(results_dir: str) -> list[Entry]:
    """What interrupted commands have moved aside, each under the name that it had."""
    folders = (*folders_above_runs(results_dir), f"{results_dir}/{RECORDS}")
    return [entry for folder in folders for entry in trash_in(folder, results_dir)]


def trash_in(folder: str, top: str) -> list[Entry]:
    """What was moved aside in one folder, named by its former path from `top`."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [
        Entry("leftover", os.path.relpath(f"{folder}/{match[1]}", top), (f"{folder}/{match[0]}",))
        for match in filter(None, map(_TRASH.fullmatch, names))
        if is_folder(f"{folder}/{match[0]}")
    ]


def _delete(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # another command is finishing it too
        if not is_folder(path):
            os.unlink(path)
            return
        for folder, _, _ in os.walk(path):
            if not os.access(folder, os.W_OK):
                os.chmod(folder, 0o700)
        shutil.rmtree(path)
