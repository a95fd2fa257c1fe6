"""Find and remove what runs have left in stores."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Callable, Optional

from launcher.base import records
from launcher.base.paths import is_below
from launcher.base.problems import some
from launcher.host.cleaning.checkpoints import converted_among, is_final, resume_reason
from launcher.host.cleaning.disk import UNRECOGNISED, Entry, Remover
from launcher.host.cleaning.known import Known, paths_given
from launcher.host.cleaning.needs import Needs, why_irreplaceable
from launcher.runs.folder import RunFolder, uid_of
from launcher.runs.spec import Storage
from launcher.runs.states import State
from launcher.storage import manifests, stored_runs
from launcher.storage.checkpoints.layouts import resume_order
from launcher.storage.checkpoints.pins import is_pinned, read_pins
from launcher.storage.checkpoints.stored_checkpoints import Stored, commits, list_checkpoints
from launcher.storage.stored_lineage import Lineage
from launcher.storage.stored_runs import RECORD
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each
from launcher.storage.stores.protocol import Item, Store

ABANDONED_S = 3600  # a rehearsal that has been quiet for so long is over
_open = functools.cache(open_store)


def store_of(storage: Storage) -> Store:
    return _open(storage.uri or "", storage.endpoint_url)


def read_all(storage: Storage) -> list[Known]:
    """The newest generation of each run in a store."""
    prefixes = stored_runs.find_generations(store_of(storage))
    runs = each(lambda prefix: read_one(storage, prefix), [one for one in prefixes if one.count("/") == 2])
    lineage = Lineage(store_of(storage), {})

    def marked(run: Known) -> Known:
        successors = lineage.successors(run.key.partition("/")[0], run.origin)
        return replace(run, parents=(*run.parents, *successors), is_previous=True) if successors else run

    return list(map(marked, runs))


def read_one(storage: Storage, prefix: str) -> Known:
    store, (key, _, generation) = store_of(storage), prefix.rpartition("/")
    run = Known(key, f"{store.uri}/{prefix}", State.UNKNOWN, storage=storage, key=key, generation=int(generation))
    if record := stored_runs.read_generation(store, prefix):
        name, origin = key.partition("/")[0], record.origin
        uid = uid_of(record.uid, name, record.hash, record.generation)
        state = State.INTERRUPTED if record.state == State.RUNNING and not record.is_live() else record.shown_state
        run = replace(run, id=record.id, state=state, uid=uid, version=f"{uid} 0 {record.claim}", origin=origin)
        run = replace(run, parents=origin.parents if origin else (), paths=paths_given(record.spec(name)))
    return replace(run, is_on_disk=False)


def why_live(run: Known) -> Optional[str]:
    """Whether its store says that some machine runs it. Raises OSError if the store cannot be asked."""
    store, folder = store_of(run.storage), RunFolder(run.place)
    store.check(write=False)
    record = stored_runs.read_stored(store, run.key, stored_runs.newest_generation(store, run.key))
    ended = [attempt.worker for attempt in folder.attempts(folder.look().attempt)] if run.is_on_disk else []
    return f"it is running on {record.worker.host}, as its store says" if record and record.is_live(ended) else None


def why_pinned(run: Known, forks: Sequence[Known]) -> Optional[str]:
    """Whether a fork other than these has pinned one of its checkpoints."""
    store = store_of(run.storage)
    for prefix in _generations(run):
        if pins := _pins(store, prefix) - _pins_of(store, prefix, forks):
            fix = f"If that fork is gone, delete {store.uri}/{prefix}/forked"
            return f"a fork that is not among these runs starts from its stored {some(sorted(pins))}. {fix}"
    return None


def remove_run(remover: Remover, run: Known) -> list[Entry]:
    """Take the run's generation and the earlier ones, which would otherwise stand in for it."""
    store = store_of(run.storage)
    taken: list[Entry] = []
    for prefix in _generations(run):
        if all(not entry.kept for entry in taken):
            generation = int(prefix.rpartition("/")[2])
            note = f"earlier generation {generation}" if generation < run.generation else None
            entry = Entry("stored run", run.id, note=note, version=run.version)
            taken.append(_take_folder(remover, store, entry, prefix))
    for name in store.children(run.key):
        if not name.isdecimal() or int(name) > run.generation:
            why = "it was started afresh since" if name.isdecimal() else UNRECOGNISED
            remover.report(Entry("stored run", f"{run.key}/{name}", kept=why, store=store.uri))
    return taken


def unpin(parent: Known, forks: Sequence[Known], gone: Collection[str]) -> None:
    """Take back the pins of a run's forks, if those are all gone."""
    if all(one.place in gone for one in forks):
        store = store_of(parent.storage)
        store.delete([f"{parent.prefix}/forked/{pin}" for pin in _pins_of(store, parent.prefix, forks)])


def unpin_earlier(fork: Known, everyone: Sequence[Known], gone: Collection[str]) -> None:
    """Take back a previous fork's pin from the generation that it started from, if its other forks are gone too."""
    with contextlib.suppress(OSError):  # a pin that is left only keeps a checkpoint
        for successor in (one for one in everyone if one.storage.uri and any(map(one.is_parent, fork.parents))):
            for old in (read_one(successor.storage, prefix) for prefix in _generations(successor)):
                forks = _forks_of(old, everyone)
                if fork in forks:
                    unpin(old, forks, gone)


def _forks_of(run: Known, among: Sequence[Known]) -> list[Known]:
    return [one for one in among if one.is_fork and run.is_parent(one.parents[0])]


def remove_checkpoints(remover: Remover, run: Known, forked: Collection[int], may_restart: bool) -> None:
    store = store_of(run.storage)
    found, pins = list_checkpoints(store, f"{run.prefix}/checkpoints"), _pins(store, run.prefix)
    newest = next((one for one in resume_order(found) if one.complete), None)
    entry, going = Entry("stored checkpoints", run.id, version=run.version, store=store.uri), []
    for one in found:
        if newest and one.name in (newest.name, newest.best) and run.state != State.COMPLETED and not may_restart:
            remover.report(replace(entry, kept=f"{one.name}: {resume_reason(run)}"))
        elif is_pinned(one, pins) or one.step in forked:
            remover.report(replace(entry, kept=f"{one.name}: a fork starts from it"))
        elif is_final(one.name):
            remover.report(replace(entry, kept=f"{one.name}: it is a final output"))
        else:
            going.append(one)
    _take_checkpoints(remover, store, entry, going)


def clean(remover: Remover, storage: Storage, runs: Sequence[Known], others: Sequence[Known]) -> None:
    """Take these runs' previous children, earlier generations and unfinished uploads, and what rehearsals have left."""
    store = store_of(storage)
    store.check(write=False)
    in_store = read_all(storage)
    gone = _take_previous_children(remover, runs, in_store, others)
    needs = Needs([*others, *(one for one in in_store if one not in gone)], with_store=False)
    for run in runs:
        if run.is_live or why_live(run):
            continue
        prefixes = _generations(replace(run, generation=stored_runs.newest_generation(store, run.key)))
        used = [prefix for prefix in prefixes if stored_runs.read_generation(store, prefix)]
        for prefix in used[:-1]:
            why = _why_earlier_stays(read_one(storage, prefix), read_one(storage, used[-1]), run, needs, gone)
            _take_folder(remover, store, Entry("earlier generation", prefix, kept=why), prefix)
        for prefix in used[-1:]:
            entry = Entry("unfinished upload", prefix, store=store.uri)
            found = list_checkpoints(store, f"{prefix}/checkpoints")
            _take_checkpoints(remover, store, entry, [one for one in found if _is_torn(store, one)])
            if sizes := store.unfinished_uploads(prefix):
                parts = replace(entry, paths=(prefix,), size=sum(sizes), freed=sum(sizes))
                _carry_out(remover, parts, lambda paths: store.abort_uploads(paths[0]))
    _take_rehearsals(remover, storage)


def _take_previous_children(
    remover: Remover, runs: Sequence[Known], in_store: Sequence[Known], others: Sequence[Known]
) -> list[Known]:
    """Take what was made from earlier generations of these runs, once the newest has completed. Returns what went."""
    needs, in_folders = Needs([*others, *in_store], with_store=False), {run.uid for run in others}
    keys, found = {run.key for run in runs}, dict[str, Known]()
    turn = [one for one in in_store if one.key in keys and one.state == State.COMPLETED]
    while turn:
        turn = [one for run in turn for one in needs.children(run) if one.is_previous and one.place not in found]
        found.update({one.place: one for one in turn})

    def held_back(run: Known) -> Optional[str]:
        if run.is_live or run.uid in in_folders:
            return f"it is {run.state}" if run.is_live else "it is the copy of a run in a results folder"
        return why_pinned(run, _forks_of(run, in_store))

    going, kept = needs.settle(list(found.values()), held_back)
    for place, why in kept.items():
        remover.report(Entry("stored run", found[place].id, kept=why, store=found[place].storage.uri))
    gone: list[Known] = []
    for run in going:  # children come first
        if all(one in gone for one in needs.children(run)) and not any(one.kept for one in remove_run(remover, run)):
            gone.append(run)
            if remover.is_removing and run.is_fork:
                unpin_earlier(run, in_store, {one.place for one in gone})
    return gone


def _take_rehearsals(remover: Remover, storage: Storage) -> None:
    store = store_of(storage)
    for name in filter(re.compile("rehearsal-[0-9a-f]{8}").fullmatch, store.children("")):
        inner = open_store(f"{store.uri}/{name}", storage.endpoint_url)
        prefixes = stored_runs.find_generations(inner)
        if prefixes and all(prefix.count("/") == 2 for prefix in prefixes):  # else it is an experiment of that name
            found = (stored_runs.read_generation(inner, prefix) for prefix in prefixes)
            is_over = all(one and not one.is_live() and time.time() - one.heartbeat > ABANDONED_S for one in found)
            _take_folder(remover, store, Entry("rehearsal", name, kept=None if is_over else "it may go on"), name)


def _why_earlier_stays(
    old: Known, newest: Known, in_folder: Known, needs: Needs, gone: Sequence[Known]
) -> Optional[str]:
    store = store_of(old.storage)
    if _pins(store, old.prefix) - _pins_of(store, old.prefix, _forks_of(old, gone)):
        return "a fork starts from it"
    if old.generation == in_folder.generation:
        return "it is the copy of the run in this folder"
    kept = needs.settle([old], lambda one: f"it is {one.state}" if one.is_live else why_irreplaceable(one, newest))[1]
    return kept.get(old.place)


def _generations(run: Known) -> list[str]:
    numbers = sorted(int(name) for name in store_of(run.storage).children(run.key) if name.isdecimal())
    return [f"{run.key}/{number}" for number in numbers if number <= run.generation]


def _pins(store: Store, prefix: str) -> frozenset[str]:
    return read_pins(store, f"{prefix}/checkpoints")


def _pins_of(store: Store, prefix: str, forks: Sequence[Known]) -> set[str]:
    """The pins that these forks account for. One that goes by a time cannot be told from another fork's."""
    steps = {f"step-{fork.origin.step}" for fork in forks if fork.origin}
    return {pin for pin in _pins(store, prefix) if pin in steps or (forks and pin.startswith("saved-"))}


def _take_folder(remover: Remover, store: Store, entry: Entry, prefix: str) -> Entry:
    items = [] if entry.kept else store.items(prefix)
    keys, size = [item.key for item in items], sum(item.size for item in items)

    def delete(_: Sequence[str]) -> None:
        key = f"{prefix}/{RECORD}"
        record = records.parse(store.read(key), stored_runs.StoredRun, key)
        if record and not commits(store):  # what is half deleted must not count as completed
            store.write({key: records.encoded(replace(record, state=State.CANCELLED))})
        with contextlib.suppress(OSError):  # a bucket may allow deleting, and not listing uploads
            store.abort_uploads(prefix)
        _delete(store, keys)

    why = entry.kept or _why_linked(store, keys)
    entry = replace(entry, paths=(prefix,), kept=why, size=size, freed=size, store=store.uri)
    return _carry_out(remover, entry, delete)


def _take_checkpoints(remover: Remover, store: Store, entry: Entry, chosen: Sequence[Stored]) -> None:
    files = {one.key: items for one in chosen if (items := _unconverted(store, one))}
    if not files:
        return

    def keys_in(places: Collection[str]) -> list[str]:
        return [item.key for place in places for item in files[place]]

    size = sum(item.size for items in files.values() for item in items)
    entry = replace(entry, paths=tuple(files), note=some([one.name for one in chosen if one.key in files]))
    entry = replace(entry, size=size, freed=size, kept=_why_linked(store, keys_in(files)))
    _carry_out(remover, entry, lambda places: _delete(store, keys_in(places)))


def _files_of(store: Store, checkpoint: Stored) -> list[Item]:
    return [*store.items(checkpoint.key), *store.items(checkpoint.key + manifests.NAME)]


def _unconverted(store: Store, checkpoint: Stored) -> list[Item]:
    """A checkpoint's files and its manifest, without the model that was converted from it."""
    tops = {
        item: item.key.removeprefix(f"{checkpoint.key}/").partition("/")[0] for item in _files_of(store, checkpoint)
    }
    spared = converted_among(set(tops.values()))
    return [item for item, top in tops.items() if top not in spared]


def _is_torn(store: Store, checkpoint: Stored) -> bool:
    """Whether its upload never ended. One with a damaged manifest may be whole."""
    return not (checkpoint.created or any(item.key.endswith(manifests.NAME) for item in _files_of(store, checkpoint)))


def _carry_out(remover: Remover, entry: Entry, delete: Callable[[Sequence[str]], None]) -> Entry:
    entry = remover.narrowed(entry)
    if entry.store and entry.store.startswith("hf://"):
        entry = replace(entry, freed=0)  # the repo's history keeps the files
    try:
        if remover.is_removing and not entry.kept:
            delete(entry.paths)
    except OSError as error:
        entry = replace(entry, kept=str(error), has_failed=True)
    return remover.report(entry)


def _delete(store: Store, keys: Sequence[str]) -> None:
    """Delete manifests first, so that nothing torn looks whole, and records last, so that the rest can be found."""

    def turn(key: str) -> int:
        if commits(store) or key.endswith(manifests.NAME):
            return 0
        return 3 if key.endswith(f"/{RECORD}") else 2 if "/claims/" in key else 1

    for number in sorted(set(map(turn, keys))):
        store.delete([key for key in keys if turn(key) == number])


def _why_linked(store: Store, keys: Sequence[str]) -> Optional[str]:
    """A folder store lists what its links lead to, which is not ours to delete."""
    if "://" in store.uri:
        return None
    root = os.path.realpath(store.uri)
    for folder in sorted({os.path.dirname(key) for key in keys}):
        if not is_below(real := os.path.realpath(f"{root}/{folder}"), f"{root}/{folder}"):
            return f"{folder} leads through a link to {real}"
    return None


def storages_of(runs: Sequence[Known]) -> Iterator[Storage]:
    return iter(dict.fromkeys(Storage(run.storage.uri, run.storage.endpoint_url) for run in runs if run.storage.uri))
