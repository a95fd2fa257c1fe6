"""`rm` in one results folder, or in one store."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.locks import folder_lock
from launcher.host.cleaning import checkpoints, known, stored
from launcher.host.cleaning.disk import CHANGED, Entry, Remover, half_removed, is_folder
from launcher.host.cleaning.known import Known
from launcher.host.cleaning.needs import Needs
from launcher.host.packs import why_in_use
from launcher.host.query import kill_lost, list_previous, list_runs
from launcher.host.sharing import why_closed
from launcher.host.stages.outlook import Graph, pending_status
from launcher.runs.folder import RECORDS
from launcher.runs.packs import PackFolder
from launcher.runs.pending import is_pending, waiters
from launcher.runs.spec import Storage
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.storage.checkpoints.held import HeldFolder


@dataclass(frozen=True)
class Removal:
    results_dir: str  # empty if the runs were named by their store
    storage: Storage  # that store
    places: list[str]  # of the runs, as in Known
    others: list[Known]  # the runs of other results folders, which may need these
    only_checkpoints: bool = False
    with_store: bool = False
    may_restart: bool = False  # an unfinished run may lose the checkpoint that it would resume from


def removable(results_dir: str) -> list[RunStatus]:
    """The runs and pending children, and what an interrupted command has not finished deleting."""
    runs = {run.id: run for run in list_runs(results_dir, with_pending=True)}
    for entry in half_removed(results_dir):
        runs.setdefault(entry.name, RunStatus(entry.name, results_dir, State.CANCELLED))
    return list(runs.values())


def remove(removal: Removal, approved: Optional[list[Entry]]) -> list[Entry]:
    """List what would go and what stays. With `approved`, look again, and remove those of them that still may go."""
    remover = Remover(approved)
    with locked(removal.results_dir, remover):
        _Removing(removal, remover).take_all()
    return remover.finish()


@contextlib.contextmanager
def locked(results_dir: str, remover: Remover) -> Iterator[None]:
    """Keep launches from claiming runs while things are being moved aside."""
    is_needed = remover.is_removing and results_dir and os.path.isdir(f"{results_dir}/{RECORDS}")
    with folder_lock(f"{results_dir}/{RECORDS}") if is_needed else contextlib.nullcontext():
        yield


def why_not_ours(path: str) -> Optional[str]:
    if os.path.islink(path):
        return f"it is a link to {os.readlink(path)}"
    return why_closed([path, os.path.dirname(path)])


class _Removing:
    def __init__(self, removal: Removal, remover: Remover) -> None:
        self.removal, self.remover, self.results_dir = removal, remover, removal.results_dir
        self.records_dir, self.graph = f"{self.results_dir}/{RECORDS}", Graph(self.results_dir, self.results_dir)
        self.unreachable: dict[Optional[str], str] = {}  # why, by the store's URI
        own = known.read_all(self.results_dir) if self.results_dir else stored.read_all(removal.storage)
        self.own = {run.place: run for run in own}
        if not self.results_dir:  # an earlier generation may be named
            root = f"{stored.store_of(removal.storage).uri}/"
            earlier = (place.removeprefix(root) for place in removal.places if place not in self.own)
            self.own.update({root + prefix: stored.read_one(removal.storage, prefix) for prefix in earlier})
        self.named = [self.own[place] for place in removal.places if place in self.own]
        if self.results_dir and removal.with_store:
            self._add_stored_only()
        stored_uids = {run.uid for run in self.own.values() if not run.is_on_disk}
        others = [run for run in removal.others if run.is_live or run.uid not in stored_uids]
        # A run that waits in another folder will go on from the store, which cannot know that yet.
        self.live_keys = {run.key: run for run in others if run.is_live and run.storage.uri and removal.with_store}
        self.everyone = [*self.own.values(), *others]
        self.needs = Needs(self.everyone, with_store=removal.with_store)
        self.gone: dict[str, Known] = {}

    def take_all(self) -> None:
        only_checkpoints, remover = self.removal.only_checkpoints, self.remover
        for leftover in half_removed(self.results_dir) if self.results_dir else ():
            remover.take(leftover, "")
        going, kept = self.needs.settle(self.named, self._held_back, only_checkpoints=only_checkpoints)
        kind = "checkpoints" if only_checkpoints else "run"
        for place, why in kept.items():
            remover.report(Entry(kind, self.own[place].id, (place,), kept=why))
        planned = {run.place for run in going}
        for run in going:
            try:
                if why_now := self._last_look(run, planned):
                    remover.report(Entry(kind, run.id, (run.place,), kept=why_now))
                elif is_pending(run.id):
                    self._take_pending(run)
                elif only_checkpoints:
                    self._take_checkpoints(run)
                else:
                    self._take_run(run)
            except OSError as error:
                remover.report(Entry(kind, run.id, (run.place,), kept=str(error), has_failed=True))
        for child in self.needs.stranded(list(self.gone.values())):
            if child.place in self.own and child.place not in self.gone:
                self._take_pending(child)
        self._take_packs()

    def _take_packs(self) -> None:
        """Take the packs that only the removed runs named. One with a live job is left to `clean`."""
        tokens, since = {token for run in self.gone.values() for token in run.packs}, time.monotonic()
        if tokens:
            tokens -= {token for run in self.own.values() if run.place not in self.gone for token in run.packs}
            tokens -= {token for run in list_previous(self.results_dir) for token in run.packs}
        for pack in (PackFolder(self.results_dir, token) for token in sorted(tokens)):
            if is_folder(pack.path) and not (why_not_ours(pack.path) or why_in_use(pack, since)):
                self.remover.take(Entry("pack", f"{RECORDS}/packs/{pack.token}", (pack.path,)), self.records_dir)

    def _take_pending(self, child: Known) -> None:
        entry = Entry("pending child", child.id, (child.place,), version=child.version)
        if not (self.removal.only_checkpoints or self.remover.take(entry, self.records_dir).kept):
            self.gone[child.place] = child

    def _add_stored_only(self) -> None:
        """Add the runs that only the stores know, such as a colleague's forks."""
        uids = {run.uid for run in self.own.values()}
        for storage in stored.storages_of(self.named):
            try:
                self.own.update({run.place: run for run in stored.read_all(storage) if run.uid not in uids})
            except OSError as error:
                self.unreachable[storage.uri] = str(error)

    def _held_back(self, run: Known) -> Optional[str]:
        """Why a run stays, whoever else goes."""
        twin = run if run.is_live or not run.storage.uri else self.live_keys.get(run.key, run)
        if twin.state == State.UNKNOWN:
            return "its state is unknown, so it may be live"
        if twin.is_live:
            return f"it is {twin.state}{'' if twin is run else f' in {twin.place}'}. Cancel it first"
        if run.place not in self.own:
            return "it lies in another results folder"
        why = (why_not_ours(run.place) if run.is_on_disk else None) or self._why_in_store(run)
        # Checkpoints that were not listed are left out one by one.
        is_listed = self.removal.only_checkpoints or self.remover.allows(run.id, run.version)
        return why or (None if is_listed else self.needs.why_needed(run) or CHANGED)

    def _why_in_store(self, run: Known) -> Optional[str]:
        if not run.storage.uri:
            return None
        if run.storage.uri not in self.unreachable:
            try:
                is_whole = self.removal.with_store and not self.removal.only_checkpoints
                return stored.why_live(run) or (stored.why_pinned(run, self.needs.forks(run)) if is_whole else None)
            except OSError as error:
                self.unreachable[run.storage.uri] = str(error)
        if run.state == State.COMPLETED and not self.removal.with_store:
            return None
        return f"its store cannot be asked, so it may be live elsewhere: {self.unreachable[run.storage.uri]}"

    def _last_look(self, run: Known, planned: set[str]) -> Optional[str]:
        """Why a run stays after all. Stages and other machines take no lock, and an earlier removal may have failed."""
        users = [] if self.removal.only_checkpoints else [*self.needs.children(run), *self.needs.readers(run)]
        for user in users:
            if user.place in planned and user.place != run.place and user.place not in self.gone:
                return f"{user.id} stays, and needs it"
        if not self.remover.is_removing:
            return None
        if is_pending(run.id):
            return None if pending_status(self.graph, run.id).state == run.state else CHANGED
        if run.is_on_disk:
            if known.read_one(self.results_dir, run.id) != run:
                return CHANGED
            for waiter in filter(is_pending, waiters(self.results_dir, run.id)):
                if not waiter.startswith(RECORDS) and pending_status(self.graph, waiter).state == State.PENDING:
                    return f"its child {waiter} is pending"
        return self._why_in_store(run)

    def _take_run(self, run: Known) -> None:
        # The store first: a repeated command finds the store by the folder.
        in_store = stored.remove_run(self.remover, run) if self.removal.with_store and run.storage.uri else []
        if any(entry.kept for entry in in_store):
            self.remover.report(Entry("run", run.id, (run.place,), kept="its copy in the store stays"))
            return
        if run.is_on_disk:
            if self.remover.is_removing:
                kill_lost(self.graph.status(run.id))
            is_along = run.place not in self.removal.places
            note = f"it scored {run.parents[0].id}" if is_along else None
            entry = Entry("scorer" if is_along else "run", run.id, (run.place,), note=note, version=run.version)
            if self.remover.take(entry, os.path.dirname(run.place)).kept:
                return
        self.gone[run.place] = run
        held = HeldFolder(self.results_dir, run.uid)
        if run.is_on_disk and run.uid and is_folder(held.path) and not self._has_twin(run):
            self.remover.take(Entry("held copies", run.id, (held.path,)), self.records_dir)
        if run.is_fork and self.removal.with_store and self.remover.is_removing:
            self._unpin_for(run)

    def _has_twin(self, run: Known) -> bool:
        return any(one.uid == run.uid and one.place not in self.gone for one in self.everyone)

    def _unpin_for(self, fork: Known) -> None:
        if fork.is_previous:
            stored.unpin_earlier(fork, list(self.own.values()), self.gone)
        for parent in (one for one in self.own.values() if one.storage.uri and one.is_parent(fork.parents[0])):
            with contextlib.suppress(OSError):  # a pin that is left only keeps a checkpoint
                stored.unpin(parent, self.needs.forks(parent), self.gone)

    def _take_checkpoints(self, run: Known) -> None:
        children, may_restart = self.needs.children(run), self.removal.may_restart
        forked = {one.origin.step for one in children if one.origin and one.is_fork and one.origin.step is not None}
        if self.removal.with_store and run.storage.uri:
            stored.remove_checkpoints(self.remover, run, forked, may_restart)
        if run.is_on_disk:
            for entry in checkpoints.in_folder(run, forked, may_restart):
                self.remover.take(entry, os.path.dirname(run.place))
            if run.uid and (copies := checkpoints.unused_copies(HeldFolder(self.results_dir, run.uid), children)):
                self.remover.take(Entry("held copies", run.id, tuple(copies)), self.records_dir)
