"""Runs and pending children, read for what they need of others."""

import functools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import field, replace
from typing import Any, Optional

from launcher.base.frozen import dataclass
from launcher.base.paths import is_below
from launcher.executors import registry
from launcher.host.stages.outlook import Graph, outlook
from launcher.runs import states
from launcher.runs.folder import find_ids
from launcher.runs.pending import PendingFolder, is_pending, open_each, open_pending, pending_ids
from launcher.runs.spec import Origin, Parent, RunSpec, Storage
from launcher.runs.states import State
from launcher.runs.status import RunStatus, read_run
from launcher.storage.stored_runs import run_key

_BETWEEN_PATHS = re.compile(r"""[\s=,;'"\[\]]+""")


@dataclass(frozen=True)
class Known:
    id: str
    place: str  # its folder; of a run that was read from a store, the URI of its generation
    state: State
    uid: str = ""
    version: str = ""  # changes when it is launched again
    origin: Optional[Origin] = None
    parents: tuple[Parent, ...] = ()
    paths: tuple[str, ...] = ()  # the paths and URIs that its job is given
    storage: Storage = field(default_factory=Storage)
    key: str = ""  # in that store
    generation: int = 1
    is_on_disk: bool = True
    fetches: bool = False
    is_previous: bool = False  # a parent was started afresh. `parents` then has the successor too
    packs: tuple[str, ...] = ()

    @property
    def prefix(self) -> str:
        """Of its generation in the store."""
        return f"{self.key}/{self.generation}"

    @property
    def is_live(self) -> bool:
        return self.state not in states.ENDED

    @property
    def is_unreadable(self) -> bool:
        """Whether it is a run whose record cannot be read, and which may therefore need anything."""
        return not self.uid and not is_pending(self.id)

    @property
    def is_fork(self) -> bool:
        return bool(self.origin and self.origin.is_fork)

    @property
    def is_scorer(self) -> bool:
        return bool(self.origin and self.origin.is_scorer)

    def is_parent(self, parent: Parent) -> bool:
        return self.uid == parent.uid if self.uid and parent.uid else self.id == parent.id


def read_all(results_dir: str) -> list[Known]:
    """The runs of a results folder, and the pending children that may still start some."""
    graph = Graph(results_dir, results_dir)
    # These first: one that starts its run meanwhile is then seen twice, rather than not at all.
    waiting = [_of_pending(graph, one) for one in open_each(results_dir, pending_ids(results_dir)) if not one.is_done()]
    return [*waiting, *(read_one(results_dir, run_id) for run_id in find_ids(results_dir))]


def read_one(results_dir: str, run_id: str) -> Known:
    status, launch, _ = read_run(results_dir, run_id, registry.presence)
    if not launch:
        return Known(run_id, status.dir, status.state, version=version_of(status))
    spec, origin = launch.spec(), status.origin
    return Known(
        run_id, status.dir, status.state, status.uid, version_of(status), origin, origin.parents if origin else (),
        paths_given(spec), spec.storage, run_key(spec), launch.generation, fetches=_fetches(spec), packs=launch.packs,
    )  # fmt: skip


def version_of(run: RunStatus) -> str:
    return f"{run.uid} {run.launch} {run.attempt_count}"


def paths_given(spec: RunSpec) -> tuple[str, ...]:
    """Whatever may be a path or a URI among the things that a job is told, as this machine would find it."""
    program, environment = spec.program, spec.environment
    told = [spec.files.init_from, spec.files.inputs, program.params, program.overrides, program.args, program.target]
    texts = _texts([*told, environment.values, spec.mixture, spec.identity])
    words = {word for text in texts if "/" in text for word in (text, *_BETWEEN_PATHS.split(text)) if "/" in word}
    found = {word.rstrip("/") for word in words if "://" in word}
    for word in (word.removeprefix("file://") for word in words if "\0" not in word):
        if "://" not in word and (program.workdir or os.path.isabs(word)):
            path = os.path.normpath(os.path.join(program.workdir, word))
            mounts = (mount for mount in environment.mounts if is_below(path, mount.target))
            found.update(map(real_path, [path, *(mount.source + path[len(mount.target) :] for mount in mounts)]))
    return tuple(sorted(found))


@functools.lru_cache(maxsize=4096)  # the runs of a sweep are given the same paths
def real_path(place: str) -> str:
    return place if "://" in place else os.path.realpath(place)


def awaited_ids(pending: PendingFolder) -> list[str]:
    """The runs and pending children that a pending child reads: its parents, and what scores them."""
    if pending.record.parent:
        return [pending.record.parent.id]
    with open(f"{pending.path}/parents.jsonl", encoding="utf-8") as lines:
        return [json.loads(line)[0] for line in lines if line.strip()]


def _of_pending(graph: Graph, pending: PendingFolder) -> Known:
    record, specs = pending.record, [draft.spec for draft in pending.drafts().values()]
    uids = {run_id: parent.status.uid for run_id, parent in record.elsewhere.items()}
    parents = tuple(Parent(one, uid=uids.get(one, "")) for one in dict.fromkeys(_runs_awaited(graph, pending)))
    known = Known(record.id, pending.path, outlook(graph, pending).state, version=record.command, parents=parents)
    return replace(known, paths=tuple({path for spec in specs for path in paths_given(spec)}))


def _runs_awaited(graph: Graph, pending: PendingFolder) -> Iterator[str]:
    for one in awaited_ids(pending):
        if not is_pending(one):
            yield one
        elif above := open_pending(graph.root, one):
            yield from (node.id for node in above.started())
            yield from () if above.is_done() else _runs_awaited(graph, above)


def _fetches(spec: RunSpec) -> bool:
    return bool(spec.files.inputs or spec.files.init_from or (spec.origin and spec.origin.is_stored))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
