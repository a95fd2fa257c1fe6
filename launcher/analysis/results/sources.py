"""The runs that a command's words name, and their curves: in results folders here or over ssh, and in stores."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from launcher.base.codec import altered
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.control import query
from launcher.control.curves import curves_of_folders
from launcher.host.curves import Curves
from launcher.runs.folder import uid_of
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus, code_fields
from launcher.storage import stored_runs
from launcher.storage.stored_lineage import Lineage
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each, join
from launcher.storage.stores.protocol import Store, StoreError
from launcher.worker.metrics import stored_curves
from launcher.worker.metrics.curves import Curve

NO_RESULTS_DIR = Problem("--results-dir", "does not apply to runs in a store. Drop it.")
_ID_DEPTH = 3  # the most parts of a path that are taken for an id
_ReadCurves = Callable[[int, Store, str], tuple[list[Curve], str | None]]  # takes the run's index, store and prefix


@dataclass(frozen=True)
class Found:
    run: RunStatus
    spec: RunSpec | None
    store: Store | None = None  # for a run that was read from a store
    prefix: str = ""  # of its generation there
    record: stored_runs.StoredRun | None = None

    @property
    def place(self) -> str:
        return join(self.store.uri, self.prefix) if self.store else self.run.dir

    @property
    def root(self) -> str:
        """Of a run in a store: the storage.uri of its sweep."""
        return self.place.rsplit("/", 3)[0]


def as_shown(run: RunStatus) -> RunStatus:
    """The run for output only: a store does not record GPU-hours, so those of a run from there are None, not 0."""
    return altered(run, gpu_hours=None) if run.elsewhere else run


def find(names: Sequence[str], results_dir: str | None = None, endpoint_url: str | None = None) -> list[Found]:
    """The runs with these names, each once. A name is what `launcher status` takes, or a place in a store."""
    return find_among(names, results_dir, endpoint_url)[0]


def find_among(
    names: Sequence[str], results_dir: str | None, endpoint_url: str | None, previous: bool = False
) -> tuple[list[Found], list[RunStatus]]:
    """As `find`, and also all runs of the results folders that were looked in."""
    check_endpoint(names, endpoint_url)
    in_stores = {name: in_store(name, endpoint_url) for name in names}
    words = [name for name, there in in_stores.items() if not there]
    if results_dir and names and not words:
        raise Refused(NO_RESULTS_DIR)
    previous = previous or any(map(query.names_previous, words))
    listed = query.listed(results_dir, with_previous=previous) if words or not names else []
    found = with_specs(query.among_started(listed, words, results_dir))
    positions = {_identity(one): index for index, one in enumerate(found)}
    for one in (one for there in in_stores.values() for one in (there if previous else current(there))):
        if one.run.previous and any(other.run.uid == one.run.uid for other in found):
            continue
        index = positions.setdefault(_identity(one), len(found))
        if index == len(found):
            found.append(one)
        elif one.run.state == State.COMPLETED != found[index].run.state:
            found[index] = one
    return found, listed


def check_endpoint(names: Sequence[str], endpoint_url: str | None) -> None:
    if endpoint_url and not any(name.startswith(("s3://", "hf://")) for name in names):
        raise Refused(Problem("--endpoint-url", "applies only to runs named by s3:// or hf://. Name one, or drop it."))


def with_specs(runs: list[RunStatus]) -> list[Found]:
    return [Found(run, spec) for run, spec in zip(runs, query.specs(runs), strict=True)]


def read_store(store: Store, without: Collection[str] = ()) -> list[Found]:
    """The newest generation of each run below the store's URI, but for the places in `without`."""
    prefixes = [prefix for prefix in stored_runs.find_generations(store) if join(store.uri, prefix) not in without]
    return sorted(each(lambda prefix: read_stored(store, prefix), prefixes), key=lambda one: one.run.id)


def current(found: Sequence[Found]) -> list[Found]:
    """These stored runs without the previous ones, unless only such were named."""
    return [one for one in found if not one.run.previous] or list(found)


def _with_previous_marked(found: list[Found], endpoint_url: str | None) -> list[Found]:
    """Mark the runs of one store that were made from a run which has since been started afresh."""
    if not any(one.run.origin for one in found):
        return found
    newest = {"/".join(one.place.split("/")[-3:-1]): one.record for one in found if one.prefix}
    lineage = Lineage(open_store(found[0].root, endpoint_url), newest)

    def marked(one: Found) -> Found:
        with contextlib.suppress(StoreError):  # the credentials may not reach the parents
            if lineage.successors(one.run.name, one.run.origin):
                return replace(one, run=replace(one.run, previous=True))
        return one

    return list(map(marked, found))


def read_curves(found: Sequence[Found], names: list[str], points: int) -> tuple[list[list[Curve]], list[str]]:
    """Each run's curves, and why some could not be read."""
    here = [index for index, one in enumerate(found) if not one.store]
    answers = dict(zip(here, curves_of_folders([found[index].run for index in here], names, points), strict=True))
    outcomes = with_stored_curves(
        found, answers, lambda index, store, prefix: (stored_curves.read(store, prefix, names, points), None)
    )
    return [one.curves for one in outcomes], [one.problem for one in outcomes if one.problem]


def with_stored_curves(found: Sequence[Found], answers: dict[int, Curves], of_store: _ReadCurves) -> list[Curves]:
    """Each run's curves: as its folder has answered, by index, or else from its store."""
    opened = functools.cache(open_store)

    def read(index: int) -> Curves:
        one, answer = found[index], answers.get(index, Curves())
        if not (one.store or answer.in_store):
            return answer
        try:
            store = one.store or opened(answer.storage.uri or "", answer.storage.endpoint_url)
            curves, problem = of_store(index, store, answer.in_store or one.prefix)
            return Curves(curves or answer.curves, problem)
        except StoreError as error:
            return Curves(answer.curves, str(error))

    return each(read, range(len(found)))


def _identity(one: Found) -> str:
    return stored_runs.run_key(one.spec) if one.spec and not one.run.previous else one.place


def among(found: Sequence[Found], words: list[str], *, with_stages: bool = False) -> list[Found]:
    """Those that the words name, as they would in a results folder."""
    chosen = set(map(id, query.among([one.run for one in found], words, with_stages=with_stages)))
    return [one for one in found if id(one.run) in chosen]


def _named_in_store_above(name: str, endpoint_url: str | None) -> list[Found]:
    """The runs of STORE/ID, where ID may also be part of one, or a glob."""
    name = above = name.rstrip("/")
    for _ in range(_ID_DEPTH):
        above = above.rpartition("/")[0]
        if "://" not in above and not os.path.isdir(os.path.expanduser(above)):
            continue
        with contextlib.suppress(StoreError):  # the credentials may not reach that high
            if found := read_store(open_store(above, endpoint_url)):
                exact = [one for one in found if name.endswith(f"/{one.run.id}")]
                return exact or among(found, [name[len(above) + 1 :]])
    return []


def in_store(name: str, endpoint_url: str | None) -> list[Found]:
    """The runs at a place in a store. Empty if the name is no URI, and no path in a folder that is a store."""
    return _with_previous_marked(_stored_at(name, endpoint_url), endpoint_url)


def _stored_at(name: str, endpoint_url: str | None) -> list[Found]:
    is_uri = "://" in name
    if not (is_uri or os.path.isdir(os.path.expanduser(name))):
        try:
            return _named_in_store_above(name, endpoint_url)
        except Refused:
            if is_local(name):
                return []
            raise
    try:
        store = open_store(name, endpoint_url)
        store.check(write=False)
        found = read_store(store)
    except StoreError as error:
        if is_local(name):  # a folder above run folders, with something unreadable in it
            return []
        raise Refused(Problem(name, f"{str(error).removeprefix(f'{name}: ').rstrip('.')}.")) from None
    if is_uri and not (found := found or _named_in_store_above(name, endpoint_url)):
        private = " A private repo looks empty without a token that may read it." if name.startswith("hf://") else ""
        fix = "Give a sweep's storage.uri, with or without /NAME after it."
        raise Refused(Problem(name, f"holds no runs. {fix}{private}"))
    return found


def is_local(name: str, results_dir: str | None = None) -> bool:
    """Whether the name is that of runs in a results folder."""
    with contextlib.suppress(Refused):
        return "://" not in name and bool(query.select([name], results_dir))
    return False


def read_stored(store: Store, prefix: str) -> Found:
    name, digits, _ = join(store.uri, prefix).split("/")[-3:]
    record = stored_runs.read_generation(store, prefix)
    if record is None:
        lost = RunStatus(f"{name}/{digits}", store.uri, State.UNKNOWN, detail="its record is damaged", name=name)
        return Found(lost, None, store, prefix)
    objective = record.objective.metric if record.objective else None
    run = RunStatus(
        record.id, store.uri, record.shown_state, record.cause, name=name, attempt_count=record.claim,
        params=record.params, metrics=record.metrics, objective=objective, started=record.started, elsewhere=True,
        uid=uid_of(record.uid, name, record.hash, record.generation), origin=record.origin,
        **code_fields(record.code_ids),
    )  # fmt: skip
    if record.state != State.RUNNING:
        run = replace(run, ended=record.heartbeat)
    elif not record.is_live():
        run = replace(run, state=State.INTERRUPTED, cause="lost", detail=f"{record.worker.host} has gone quiet")
    else:
        run = replace(run, detail=f"on {record.worker.host}")
    return Found(run, record.spec(name), store, prefix, record)
