"""The checkpoints at or below a URI: those of our runs, and step folders that others wrote."""

import posixpath
import re
from dataclasses import replace
from typing import Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.spec import Objective
from launcher.storage import manifests
from launcher.storage.checkpoints import layouts, stored_checkpoints, unwrapped
from launcher.storage.checkpoints.pins import is_pinned, read_pins
from launcher.storage.checkpoints.stored_checkpoints import Stored
from launcher.storage.stored_runs import RECORD
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each, join
from launcher.storage.stores.protocol import Store

COMPLETE, INCOMPLETE, UNVERIFIED = "complete", "incomplete", "unverified"
_GENERATION = r"(?:[^/]+/){0,2}\d+/"


@dataclass(frozen=True)
class Found:
    stored: Stored
    state: str  # unverified: it was not written by us, so no manifest says what it should hold
    converted: bool


@dataclass(frozen=True)
class _Record:
    objective: Optional[Objective] = None


def survey(store: Store) -> dict[str, list[Found]]:
    """The store's checkpoints by the folder that holds them, oldest first."""
    keys = [item.key for item in store.items("")]
    folders = _folders(keys)
    return dict(zip(folders, each(lambda folder: _found_in(store, folder, keys), folders)))


def to_prune(store: Store, folder: str, found: list[Found], keep: int, endpoint_url: Optional[str]) -> list[Found]:
    counted = [replace(one.stored, complete=one.state != INCOMPLETE) for one in found if _is_prunable(one)]
    objective, pins = _run_of(store, folder, endpoint_url)
    going = {one.key for one in stored_checkpoints.to_prune(counted, keep, objective) if not is_pinned(one, pins)}
    return [one for one in found if one.stored.key in going]


def _is_prunable(one: Found) -> bool:
    """Whether it may be pruned. Of what others wrote, only a plain step: `run_2` or `best.pt` may be anything."""
    return one.state == COMPLETE or unwrapped.step_of(one.stored.name.partition(".")[0]) is not None


def _folders(keys: list[str]) -> list[str]:
    """The `checkpoints` folder of each run among these keys, or just the root if there is no run."""
    for above in (_GENERATION, ""):
        matches = [match for key in keys if (match := re.match(rf"({above})(?:(checkpoints)/|run\.json$)", key))]
        if any(above or match[2] for match in matches) or (matches and any(key.startswith("claims/") for key in keys)):
            return sorted({f"{match[1]}checkpoints" for match in matches if match[2]})
    return [""]


def _found_in(store: Store, folder: str, keys: list[str]) -> list[Found]:
    start = folder and folder + "/"
    paths: dict[str, set[str]] = {}
    for key in keys:
        if key.startswith(start):
            top, _, rest = key[len(start) :].partition("/")
            paths.setdefault(join(folder, top), set()).add(rest)
    listed = stored_checkpoints.list_checkpoints(store, folder)
    sealed = {
        one.key for one in listed if one.key + manifests.NAME in paths or manifests.NAME in paths.get(one.key, ())
    }
    # In a run's folder, a checkpoint without a manifest is a torn upload.
    ours = bool(sealed) or bool(folder and join(posixpath.dirname(folder), RECORD) in keys)
    torn = set()
    if not ours and "://" not in store.uri:
        torn = {one.name for one in layouts.find_checkpoints(posixpath.join(store.uri, folder)) if not one.complete}
    return [
        Found(
            one,
            COMPLETE if one.complete else INCOMPLETE if ours or one.name in torn else UNVERIFIED,
            unwrapped.is_converted(store, one.key, paths.get(one.key, ())),
        )
        for one in listed
    ]


def _run_of(store: Store, folder: str, endpoint_url: Optional[str]) -> tuple[Optional[Objective], frozenset[str]]:
    """The objective and the pins of the run whose checkpoints these are."""
    if not folder:
        if not re.search(r"[^/]/\d+/checkpoints$", store.uri):
            return None, frozenset()
        store = open_store(posixpath.dirname(store.uri), endpoint_url)
    key = join(posixpath.dirname(folder), RECORD)
    record = records.parse(store.read(key), _Record, f"{store.uri}/{key}")
    return record.objective if record else None, read_pins(store, folder)
