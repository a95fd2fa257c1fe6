"""The runs that a table needs besides those that were named: their scorers, and the runs that they were forked from."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import field

from launcher.analysis.results import sources
from launcher.analysis.results.sources import Found
from launcher.base.frozen import dataclass
from launcher.runs.folder import HASH_DIGITS
from launcher.runs.spec import Parent
from launcher.runs.status import RunStatus
from launcher.storage import stored_runs
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each
from launcher.storage.stores.protocol import Store, StoreError


@dataclass(frozen=True)
class Relatives:
    by_uid: dict[str, Found] = field(default_factory=dict)  # the named runs and their ancestors
    scorers: dict[str, list[Found]] = field(default_factory=dict)  # by their parent's uid, in any state

    def ancestors(self, run: RunStatus) -> list[Found]:
        """The run that this one was made from, then that one's, and so on, as far as they were found."""
        parent = only_parent(run)
        found = self.by_uid.get(parent.uid) if parent else None
        return [found, *self.ancestors(found.run)] if found else []


def only_parent(run: RunStatus) -> Parent | None:
    """The run that this one forks or scores."""
    origin = run.origin
    return origin.parents[0] if origin and origin.parents and (origin.is_fork or origin.is_scorer) else None


def find(named: Sequence[Found], listed: Sequence[RunStatus], endpoint_url: str | None) -> Relatives:
    """The relatives of `named`, among the `listed` runs of the results folders and in stores."""
    stored = _stored_stages(named, endpoint_url)
    if not (stored or any(run.origin for run in listed) or any(one.run.origin for one in named)):
        return Relatives()
    known = {one.run.uid: one for one in (*stored, *named)}
    unread = {run.uid: run for run in listed if run.uid not in known}
    by_uid, turn = {one.run.uid: one for one in named}, list(named)
    while turn:
        lacking = {parent.uid: one for one in turn if (parent := only_parent(one.run)) and parent.uid not in by_uid}
        turn = [known[uid] for uid in lacking if uid in known]
        turn += sources.with_specs([unread[uid] for uid in lacking if uid in unread])
        far = [child for uid, child in lacking.items() if uid not in known and uid not in unread]
        turn += filter(None, each(lambda child: _stored_parent(child, endpoint_url), far))
        by_uid.update({one.run.uid: one for one in turn})
    return Relatives(by_uid, _scorers(set(by_uid), list(known.values()), list(unread.values())))


def _scorers(uids: set[str], known: Sequence[Found], unread: Sequence[RunStatus]) -> dict[str, list[Found]]:
    """The scorers of these runs, and those of the scorers."""

    def scored(run: RunStatus) -> str | None:
        return run.origin.parents[0].uid if run.origin and run.origin.is_scorer else None

    found = defaultdict(list)
    while uids:
        turn = [one for one in known if scored(one.run) in uids]
        turn += sources.with_specs([run for run in unread if scored(run) in uids])
        for one in turn:
            found[scored(one.run) or ""].append(one)
        uids = {one.run.uid for one in turn} - found.keys()
    return dict(found)


def _stored_stages(named: Sequence[Found], endpoint_url: str | None) -> list[Found]:
    """The runs of the experiments NAME-STAGE that lie beside the named ones in their stores."""
    names, found = defaultdict[str, set[str]](set), []
    for one in (one for one in named if one.store):
        names[one.root].update(_experiments(one.run))
    places = {one.place for one in named}
    for root, experiments in names.items():
        prefixes = tuple(f"{name}-" for name in experiments)
        try:
            store = open_store(root, endpoint_url)
            for name in store.children(""):
                if name.startswith(prefixes) and _is_of_a_stage(store, name):
                    found += sources.read_store(open_store(f"{root}/{name}", endpoint_url), without=places)
        except StoreError as error:
            print(f"Scores in {root} were not looked for: {error}", file=sys.stderr)
    return found


def _is_of_a_stage(store: Store, name: str) -> bool:
    """Whether an experiment is a stage, by its first record, so that an unrelated one of a like name is not read."""
    keys = (f"{name}/{digits}" for digits in store.children(name))
    records = (stored_runs.read_stored(store, key, stored_runs.newest_generation(store, key)) for key in keys)
    return next((record.origin is not None for record in records if record), False)


def _stored_parent(child: Found, endpoint_url: str | None) -> Found | None:
    parent, storage = only_parent(child.run), child.spec and child.spec.storage
    root = child.root if child.store else storage and storage.uri
    if not (parent and root):
        return None
    with contextlib.suppress(StoreError):  # the page says whose start is missing
        store = open_store(root, endpoint_url or (storage.endpoint_url if storage else None))
        # An id begins with its experiment, unless run_name chose it.
        for name in dict.fromkeys([parent.id.partition("/")[0], *_experiments(child.run)]):
            key = f"{name}/{parent.hash[:HASH_DIGITS]}"
            for generation in range(stored_runs.newest_generation(store, key), 0, -1):
                if (one := sources.read_stored(store, f"{key}/{generation}")).run.uid == parent.uid:
                    return one
    return None


def _experiments(run: RunStatus) -> Iterator[str]:
    """The run's experiment, and the one that it is a stage of."""
    yield run.name
    if run.origin:
        yield run.origin.family or run.name.removesuffix(f"-{run.origin.stage}")
