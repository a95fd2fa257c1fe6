"""The runs that --rerun has set aside: folders in `.previous/`, and a store's earlier generations."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.analysis.results import sources
from launcher.analysis.results.sources import Found
from launcher.runs.status import RunStatus
from launcher.storage import stored_runs
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each


def find_among(
    names: Sequence[str], results_dir: str | None, endpoint_url: str | None, *, previous: bool
) -> tuple[list[Found], list[RunStatus]]:
    """As `sources.find_among`. With `previous`, also the runs that the named ones have replaced."""
    found, listed = sources.find_among(names, results_dir, endpoint_url, previous)
    found = [
        _marked(one) if (one.store and one.run.previous) or _is_replaced(one, endpoint_url) else one for one in found
    ]
    if previous:
        # A run that is both here and in a store was found once, so the stores are asked again.
        stored = [one for name in names for one in sources.in_store(name, endpoint_url)]
        earlier = {one.run.uid or one.place: one for some in each(_earlier_generations, stored) for one in some}
        known = {one.run.uid for one in found}
        found += [one for uid, one in earlier.items() if uid not in known]
    return found, listed


def _earlier_generations(one: Found) -> list[Found]:
    """What a stored run has replaced, oldest first. The id of each is its place in the store."""
    store, (key, _, own) = one.store, one.prefix.rpartition("/")
    if not (store and own):
        return []
    prefixes = list(stored_runs.used_generations(store, key, below=int(own)))
    return [_marked(sources.read_stored(store, prefix)) for prefix in reversed(prefixes)]


def _is_replaced(one: Found, endpoint_url: str | None) -> bool:
    """Whether a generation that was named by its number has a later one."""
    if not one.store or one.prefix:
        return False
    above, _, own = one.place.rpartition("/")
    return stored_runs.find_generations(open_store(above, endpoint_url)) != [own]


def _marked(one: Found) -> Found:
    return replace(one, run=replace(one.run, id=one.place, previous=True))
