"""A run's records in a store, below `<name>/<hash>/<generation>/`.

run.json         its state and heartbeat
claims/N.json    created exclusively by each attempt, so that of two machines one runs it
curves.json      its losses against step, thinned
checkpoints/, files/, outputs/, logs/, and the metrics files
"""

import hashlib
import math
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import field
from typing import Any, Optional

from launcher.base import process, records
from launcher.base.frozen import dataclass
from launcher.base.process import Process
from launcher.runs.folder import HASH_DIGITS, Code
from launcher.runs.spec import Objective, Origin, Program, Reporting, RunSpec
from launcher.runs.states import LOST_CONTEST, State
from launcher.storage.stores.common import each, join
from launcher.storage.stores.protocol import Store

RECORD = "run.json"
_HASH = re.compile(f"[0-9a-f]{{{HASH_DIGITS}}}")
_SIGNED_URL = re.compile(r"[a-z][a-z0-9+]*://([^/]*@|.*\?).*", re.DOTALL)


@dataclass(frozen=True)
class StoredRun:
    id: str
    hash: str
    generation: int
    claim: int
    worker: Process
    state: State
    started: float
    heartbeat: float
    fresh_for_s: float
    cause: Optional[str] = None
    objective: Optional[Objective] = None
    params: dict[str, Any] = field(default_factory=dict)
    point: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)
    mixture: Optional[dict[str, Any]] = None
    mixture_keys: tuple[str, ...] = ()
    uid: str = ""
    typed: Optional[tuple[str, ...]] = None
    origin: Optional[Origin] = None
    code: Optional[Code] = None  # with its id and commit. The first release stored none

    @property
    def code_ids(self) -> list[str]:
        """The ids of the code that its attempts ran, oldest first."""
        return [*self.code.earlier, self.code.shown_id] if self.code else []

    @property
    def shown_state(self) -> State:
        """A stopped run is stored as cancelled, which every release can read."""
        return State.STOPPED if self.state == State.CANCELLED and self.cause in LOST_CONTEST else self.state

    def spec(self, name: str) -> RunSpec:
        """A spec that is enough to compare the run with others, not to launch it."""
        return RunSpec(
            name, "", "", self.hash, self.identity, Program("command", (), "", params=self.params), run_name=self.id,
            point=self.point, reporting=Reporting(objective=self.objective), mixture=self.mixture,
            mixture_keys=self.mixture_keys, typed=self.typed, origin=self.origin,
        )  # fmt: skip

    def is_live(self, ended: Collection[Process] = ()) -> bool:
        """Whether its worker still runs. `ended` are workers known to be gone, whatever their last heartbeat says."""
        if self.state != State.RUNNING or self.worker in ended:
            return False
        if process.is_here(self.worker):
            return bool(process.is_alive(self.worker, ""))
        return time.time() < self.heartbeat + self.fresh_for_s


def run_key(spec: RunSpec) -> str:
    return f"{spec.name}/{spec.hash[:HASH_DIGITS]}"


def shareable(identity: Any) -> Any:
    """The identity with a digest for each URL that has a password or a signature, which still tells runs apart."""
    if isinstance(identity, dict):
        return {key: shareable(value) for key, value in identity.items()}
    if isinstance(identity, (list, tuple)):
        return list(map(shareable, identity))
    if isinstance(identity, str):
        return _SIGNED_URL.sub(lambda url: "url-" + hashlib.sha256(ascii(url[0]).encode()).hexdigest()[:12], identity)
    return identity


def find_generations(store: Store) -> list[str]:
    """The newest of each run in a store that was opened at its root, an experiment, a run or one generation."""
    *_, parent, own = store.uri.split("/")
    if _HASH.fullmatch(parent) and own.isdecimal() and _is_used(store, ""):
        return [""]

    def runs_in(folder: str) -> list[str]:
        return [join(folder, name) for name in store.children(folder) if _HASH.fullmatch(name)]

    def newest(keys: list[str]) -> list[str]:
        return [prefix for prefix in each(lambda key: next(used_generations(store, key), None), keys) if prefix]

    return (
        newest([""] if _HASH.fullmatch(own) else [])
        or newest(runs_in(""))
        or newest([key for keys in each(runs_in, store.children("")) for key in keys])
    )


def used_generations(store: Store, key: str, below: float = math.inf) -> Iterator[str]:
    """The prefix of each generation of a run that has a record or a claim, newest first."""
    numbers = [name for name in store.children(key) if name.isdecimal() and int(name) < below]
    prefixes = (join(key, number) for number in sorted(numbers, key=int, reverse=True))
    return (prefix for prefix in prefixes if _is_used(store, prefix))


def _is_used(store: Store, prefix: str) -> bool:
    return not {RECORD, "claims"}.isdisjoint(store.children(prefix))


def newest_generation(store: Store, key: str) -> int:
    return max((int(name) for name in store.children(key) if name.isdecimal()), default=0)


def newest_claim(store: Store, key: str, generation: int) -> int:
    return _newest_claim(store, f"{key}/{generation}")


def read_stored(store: Store, key: str, generation: int) -> Optional[StoredRun]:
    return read_generation(store, f"{key}/{generation}") if generation else None


def read_generation(store: Store, prefix: str) -> Optional[StoredRun]:
    record = _read(store, join(prefix, RECORD))
    if record and record.state == State.COMPLETED:
        return record
    claim = _newest_claim(store, prefix)
    if claim > (record.claim if record else 0):  # claimed, and no heartbeat yet
        return _read(store, join(prefix, f"claims/{claim}.json")) or record
    return record


def _newest_claim(store: Store, prefix: str) -> int:
    names = (name.removesuffix(".json") for name in store.children(join(prefix, "claims")))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def _read(store: Store, key: str) -> Optional[StoredRun]:
    return records.parse(store.read(key), StoredRun, f"{store.uri}/{key}")
