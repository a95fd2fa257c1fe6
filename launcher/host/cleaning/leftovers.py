"""`clean` in one results folder.

A snapshot, a sweep, a submission or a log is needed for as long as a record that stays has its name in it.
"""

import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Callable, Optional

from launcher.base import process, records
from launcher.base.problems import some
from launcher.base.tool_cache import cached_path
from launcher.executors.registry import PACKAGES
from launcher.host.cleaning import known, stored
from launcher.host.cleaning.checkpoints import unused_copies
from launcher.host.cleaning.disk import (
    CHANGED,
    UNRECOGNISED,
    Entry,
    Remover,
    files_at,
    half_removed,
    names_in,
    trash_in,
)
from launcher.host.cleaning.known import Known
from launcher.host.cleaning.needs import Needs, why_irreplaceable
from launcher.host.cleaning.removal import locked, why_not_ours
from launcher.host.packs import why_in_use
from launcher.host.sharing import OF_EVERY_LAUNCH, OF_FEATURES
from launcher.host.stages.outlook import READY
from launcher.runs.folder import RECORDS, SET_ASIDE, RunFolder, folders_above_runs
from launcher.runs.packs import PackFolder
from launcher.runs.pending import PENDING, PendingFolder, digest, is_pending, open_pending, pending_ids
from launcher.runs.states import State
from launcher.snapshots.reservations import BLOB_DIGITS, RESERVATIONS, Reservation, holds
from launcher.storage.checkpoints.held import HeldFolder
from launcher.transport import bundle

_NOTICES = f"{RECORDS}/notices"
# Kept code always stays: `diff` reads it also for runs that only a store still has.
_OURS = {*OF_EVERY_LAUNCH, *OF_FEATURES, "places", "tuned", ".gitignore"}
_TOKEN = "[0-9a-f]{16}"
_SUBMISSION = rf"{_TOKEN}|launcher-[a-z0-9-]*[0-9a-f]{{12}}"
_DRAFT = r"\.draft-[0-9a-f]{32}"
_UNUSED_DAYS = 30


def clean(results_dir: str, others: list[Known], with_store: bool, approved: Optional[list[Entry]]) -> list[Entry]:
    """List what nothing needs. With `approved`, look again, and remove those of them that nothing needs now."""
    remover = Remover(approved)
    with locked(results_dir, remover):
        cleaning = _Cleaning(results_dir, others, remover)
        cleaning.take_all()
    for storage in stored.storages_of(cleaning.runs) if with_store else ():
        try:
            ours = [run for run in cleaning.runs if run.storage.uri == storage.uri]
            stored.clean(remover, storage, ours, [*cleaning.runs, *others])
        except OSError as error:
            remover.report(Entry("store", storage.uri or "", kept=str(error), has_failed=True))
    return remover.finish()


def clean_environments(approved: Optional[list[Entry]]) -> list[Entry]:
    """As `clean`, for the machine's environments. Other projects use them too, so only their age can tell."""
    remover, root = Remover(approved), os.path.dirname(cached_path("environments"))
    for leftover in trash_in(root, root):
        remover.take(leftover, root)
    for path in (f"{root}/{name}" for name in names_in(root) if re.fullmatch("[0-9a-f]{20}", name)):
        paths = tuple(filter(os.path.exists, (f"{path}.done", path)))
        is_recent = time.time() - max(map(os.path.getmtime, paths)) < _UNUSED_DAYS * 86400
        why = f"it was used within {_UNUSED_DAYS} days, perhaps by another project" if is_recent else why_not_ours(path)
        remover.take(Entry("environment", path, paths, kept=why), root)
    return remover.finish()


class _Cleaning:
    def __init__(self, results_dir: str, others: list[Known], remover: Remover) -> None:
        self.results_dir, self.root, self.remover = results_dir, f"{results_dir}/{RECORDS}", remover
        self.others = others
        # In this order: a launch gives up its reservation only when its runs are there.
        self.reservations = list(filter(holds, _reservations(results_dir).values()))
        self.runs = known.read_all(results_dir)
        self.is_busy = bool(self.reservations) or any(run.is_live for run in self.runs)
        self.named = {one.snapshot for one in self.reservations}  # by any record that stays
        self.in_use: set[str] = set()  # by the records of what has not finished

    def take_all(self) -> None:
        for leftover in half_removed(self.results_dir):
            self.remover.take(leftover, self.root)
        staying = [*self.runs, *self._set_aside()]
        for run in staying:
            self._note_names(_records_of(run), is_in_use=run.state != State.COMPLETED or _has_owner(run))
        self.named.update(word for run in self.others for path in run.paths for word in path.split("/"))
        unreadable = next((run for run in staying if run.is_unreadable), None)
        self._packs(unreadable)
        self._pending_children()
        self._held_copies([*staying, *self.others])
        is_rehearsing = self._rehearsals()
        self._snapshots(unreadable)
        self._records()
        is_fetching = is_rehearsing or any(run.is_live and (run.fetches or not run.uid) for run in self.runs)
        why = "a live run may be reading it" if is_fetching else None
        inputs = r"[0-9a-f]{24}(\.json|\.lock|\.partial)?"
        self._take_unnamed("fetched inputs", "inputs", inputs, self.named, lambda path: why)
        for name in names_in(f"{self.root}/shells"):
            self._take_one("shell", f"{self.root}/shells/{name}", "it may hold your edits")
        for name in names_in(self.root):
            if name not in _OURS and not name.startswith(".removing-"):
                self._unrecognised(f"{self.root}/{name}")

    def _note_names(self, paths: Iterable[str], *, is_in_use: bool = True) -> None:
        """Note what these records, which stay, have the names of."""
        words = _words(paths)
        self.named |= words
        if is_in_use:
            self.in_use |= words

    def _set_aside(self) -> list[Known]:
        """Take the runs that --rerun has replaced. Returns those that stay."""
        old = []
        for folder in (f"{above}/{SET_ASIDE}" for above in folders_above_runs(self.results_dir)):
            for path in (f"{folder}/{name}" for name in names_in(folder)):
                if os.path.exists(RunFolder(path).of_launch(1)):
                    old.append(known.read_one(self.results_dir, os.path.relpath(path, self.results_dir)))
                else:
                    self._unrecognised(path)
        places, current = {run.place for run in old}, {run.id: run for run in self.runs}

        def held_back(run: Known) -> Optional[str]:
            if run.place not in places or run.is_live:
                return f"it is {run.state}"
            is_listed = self.remover.allows(run.id, run.version)
            successor = current.get(f"/{run.id}".replace(f"/{SET_ASIDE}/", "/")[1:].rpartition(".")[0])
            why = why_not_ours(run.place) or why_irreplaceable(run, successor)
            return why or (None if is_listed else needs.why_needed(run) or CHANGED)

        needs = Needs([*self.runs, *self.others, *old], with_store=False)
        kept = needs.settle(old, held_back)[1]
        entries = (
            Entry("set-aside run", run.id, (run.place,), kept.get(run.place), version=run.version) for run in old
        )
        taken = [self.remover.take(one, one.paths[0].rpartition(f"/{SET_ASIDE}/")[0]) for one in entries]
        return [run for run, entry in zip(old, taken) if entry.kept]

    def _packs(self, unreadable: Optional[Known]) -> None:
        """Take the packs that no run names. One with a live job stays, and so does what its script names."""
        since = time.monotonic()
        why_unsure = "a launch is under way" if self.reservations else None
        why_unsure = why_unsure or ("a run whose record cannot be read may name it" if unreadable else None)
        for path in self._listed("packs", _TOKEN):
            token = os.path.basename(path)
            is_named, why = token in self.named, why_in_use(PackFolder(self.results_dir, token), since)
            if why:
                self._note_names(f"{path}/{name}" for name in names_in(path) if name.endswith(".sh"))
            if not is_named:
                self._take_one("pack", path, why or why_unsure)

    def _pending_children(self) -> None:
        """Take the pending children and notices that are done, and the waiters that point at them."""
        ids = [*pending_ids(self.results_dir), *pending_ids(self.results_dir, _NOTICES)]
        opened = {one: open_pending(self.results_dir, one) for one in ids}
        waiting = [one for one in opened.values() if one and not one.is_done()]
        self._note_names(f"{one.path}/pending.json" for one in waiting)
        needed = {awaited for one in waiting for awaited in known.awaited_ids(one)}
        going = []
        for pending_id, pending in opened.items():
            if not pending:
                self._unrecognised(f"{self.results_dir}/{pending_id}")
            elif pending.is_done() and pending_id not in needed and self._is_over(pending):
                going.append(pending.path)
        self._take("finished pending children", f"*/{PENDING}", going)
        staying = {digest(one) for one in ids if f"{self.results_dir}/{one}" not in going}
        stale = []
        for folder in [] if self.is_busy else self._listed("waiters", "[0-9a-f]{12}"):
            names = names_in(folder)
            unused = [f"{folder}/{name}" for name in names if name not in staying and "." not in name]
            stale += [folder] if len(unused) == len(names) else unused
        self._take("waiters", f"{RECORDS}/waiters", stale)

    def _is_over(self, pending: PendingFolder) -> bool:
        """Whether its command has ended, and no other is writing it anew."""
        owner, command = pending.record.owner, pending.record.command
        is_followed = owner and process.is_here(owner) and process.is_alive(owner, "")
        is_rewritten = any(re.fullmatch(_TOKEN, name) and name != command for name in names_in(pending.path))
        is_live = any(run.is_live and run.origin and run.origin.command == command for run in self.runs)
        return not (self.reservations or is_followed or is_rewritten or is_live)

    def _held_copies(self, staying: list[Known]) -> None:
        needs, by_uid = Needs(staying, with_store=False), {run.uid: run for run in staying}
        for path in self._listed("held", r"[^.].*"):
            uid = os.path.basename(path)
            run = by_uid.get(uid) or Known("", path, State.COMPLETED, uid)
            children = needs.children(run)
            is_awaited = any(one.is_live or is_pending(one.id) for one in children)
            is_read = any(needs.readers(Known("", path, State.COMPLETED)))
            if not (run.is_live or is_awaited or is_read):
                unused = unused_copies(HeldFolder(self.results_dir, uid), children)
                is_known = uid in by_uid or children or any(one.is_unreadable for one in self.runs)
                self._take("held copies", run.id or f"{RECORDS}/held/{uid}", unused if is_known else [path])

    def _rehearsals(self) -> bool:
        """Take what killed rehearsals have left. Returns whether one may be going on."""
        is_any_live = False
        for path in self._listed("rehearsals", "[0-9a-f]+"):
            changed = max([os.lstat(path).st_mtime, *(found.st_mtime for _, found in files_at(path))])
            is_live = time.time() - changed < stored.ABANDONED_S or any(run.is_live for run in known.read_all(path))
            self._take_one("rehearsal", path, "it may go on" if is_live else None)
            is_any_live = is_any_live or is_live
        return is_any_live

    def _snapshots(self, unreadable: Optional[Known]) -> None:
        for path in self._listed("snapshots", f"[0-9a-f]{{20}}|{_DRAFT}"):
            name = os.path.basename(path)
            if name in self.named or (name.startswith(".") and self.reservations):
                continue
            written = [os.path.relpath(file, path) for file, found in files_at(path) if _was_written(file, found)]
            why = f"a job wrote {some(written)} there" if written else None
            why = why or (f"{unreadable.id} may need it, whose record cannot be read" if unreadable else None)
            self._take_one("snapshot", path, why)
        reserved = {blob for one in self.reservations for blob in one.blobs}
        by_digest = defaultdict(list)  # with its executable and private copies
        for folder in self._listed("blobs", "[0-9a-f]{2}"):
            for path in self._listed(os.path.relpath(folder, self.root), rf"[0-9a-f]{{64}}(\.x)?(\.private)?|{_DRAFT}"):
                name = os.path.basename(path)
                if name[:BLOB_DIGITS] not in reserved and not (name.startswith(".") and self.reservations):
                    by_digest[name[:64]].append(path)
        unused = (paths for paths in by_digest.values() if not any(map(self._is_linked, paths)))
        self._take("blobs", f"{RECORDS}/blobs", [path for paths in unused for path in paths])

    def _is_linked(self, blob: str) -> bool:
        """Whether a snapshot that stays has this file."""
        return any(one.st_nlink - self.remover.links[one.st_dev, one.st_ino] > 1 for _, one in files_at(blob))

    def _records(self) -> None:
        """Take the small records of commands that are over."""
        sweeps = (path for path in names_in(f"{self.root}/sweeps") if path in self.in_use)
        self.in_use |= _words(f"{self.root}/sweeps/{token}/backlog" for token in sweeps)
        # Where the file system has no locks, a launch may be writing these now.
        since = min((one.at - process.CLOCK_SKEW_S for one in self.reservations), default=time.time() + 86400)

        def why_new(path: str) -> Optional[str]:
            return "a launch is under way" if os.lstat(path).st_mtime > since else None

        def why_unready(path: str) -> Optional[str]:
            is_ready = {READY, "sweep.json"}.intersection(names_in(path))
            is_young = time.time() - os.lstat(path).st_mtime < stored.ABANDONED_S
            return "a launch is under way" if is_young and not is_ready else why_new(path)

        self._take_unnamed("sweep records", "sweeps", _TOKEN, self.in_use, why_unready)
        for executor in PACKAGES:
            self._take_unnamed("submissions", executor, _SUBMISSION, self.in_use, why_new)
        self._take_unnamed("dispatcher logs", "dispatchers", r"\d{8}-\d{6}-[0-9a-f]{6}\.log", self.in_use, why_new)
        why_busy = "live runs may need them" if self.is_busy else None
        self._take_unnamed("parents files", "parents", r"[0-9a-f]{12}\.json", self.named, lambda path: why_busy)
        self._take_unnamed("scores of early stopping", "contests", "[0-9a-f]{12}", self.in_use, lambda path: why_busy)
        if names_in(f"{self.root}/workers"):  # a launch takes this release's for granted once it has seen it
            needed = {*self.in_use, os.path.basename(bundle.path_in(self.results_dir)).removesuffix(".zip")}
            self._take_unnamed("worker zips", "workers", rf"{_TOKEN}\.zip", needed, lambda path: why_busy)
        dead = [path for path, one in _reservations(self.results_dir).items() if not holds(one)]
        self._take("reservations", RESERVATIONS, dead)

    def _take_unnamed(
        self, kind: str, folder: str, pattern: str, needed: set[str], why_kept: Callable[[str], Optional[str]]
    ) -> None:
        by_reason = defaultdict(list)
        for path in self._listed(folder, pattern):
            if os.path.basename(path).partition(".")[0] not in needed:
                why = why_kept(path) or why_not_ours(path if os.path.isdir(path) else os.path.dirname(path))
                by_reason[why].append(path)
        for why, paths in by_reason.items():
            self._take(kind, f"{RECORDS}/{folder}", paths, why)

    def _take_one(self, kind: str, path: str, why: Optional[str]) -> None:
        self._take(kind, os.path.relpath(path, self.results_dir), [path], why)

    def _take(self, kind: str, name: str, paths: list[str], why: Optional[str] = None) -> None:
        if paths:
            why = why or (why_not_ours(paths[0]) if len(paths) == 1 and os.path.isdir(paths[0]) else None)
            self.remover.take(Entry(kind, name, tuple(paths), why), self.root)

    def _listed(self, folder: str, pattern: str) -> Iterator[str]:
        """The paths in one of our folders that we may have written. The others are mentioned."""
        if os.path.islink(f"{self.root}/{folder}"):
            self._unrecognised(f"{self.root}/{folder}")
        for name in names_in(f"{self.root}/{folder}"):
            path = f"{self.root}/{folder}/{name}"
            if re.fullmatch(pattern, name) and not os.path.islink(path):
                yield path
            else:
                self._unrecognised(path)

    def _unrecognised(self, path: str) -> None:
        why = f"it is a link to {os.readlink(path)}" if os.path.islink(path) else UNRECOGNISED
        self.remover.report(Entry("other", os.path.relpath(path, self.results_dir), (path,), why))


def _reservations(results_dir: str) -> dict[str, Reservation]:
    folder = f"{results_dir}/{RESERVATIONS}"
    paths = (f"{folder}/{name}" for name in names_in(folder) if name.endswith(".json"))
    return {path: found for path in paths if (found := records.read(path, Reservation))}


def _records_of(run: Known) -> Iterable[str]:
    if is_pending(run.id):
        return [f"{run.place}/pending.json", f"{run.place}/drafts.json"]
    folder = RunFolder(run.place)
    return map(folder.of_launch, range(1, folder.look().launch + 1))


def _words(paths: Iterable[str]) -> set[str]:
    return {word for path in paths for word in re.findall(r"[\w-]{12,}", records.read_text(path))}


def _has_owner(run: Known) -> bool:
    """Whether the process that launched a run still lives, and so may still advance its sweep."""
    launch = RunFolder(run.place).last_launch()
    return bool(launch and launch.owner and process.is_alive(launch.owner.process, launch.owner.heartbeat))


def _was_written(path: str, found: os.stat_result) -> bool:
    """Whether a file of a snapshot is a job's. Our copies are read-only."""
    return stat.S_ISREG(found.st_mode) and bool(found.st_mode & stat.S_IWUSR) and "/__pycache__/" not in path
