"""An attempt's run in the store: the claim, the heartbeat, and the metrics, log and outputs."""

import contextlib
import glob
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Optional

from launcher.base import records
from launcher.base.process import CLOCK_SKEW_S
from launcher.runs.folder import Attempt, Launch, RunFolder, uid_of
from launcher.runs.spec import RunSpec
from launcher.runs.states import State, when_cancelled
from launcher.storage import stored_runs
from launcher.storage.stored_runs import RECORD, StoredRun
from launcher.storage.stores.common import join
from launcher.storage.stores.protocol import Store
from launcher.storage.transfer import push_folder
from launcher.worker.command.working_folder import WORKING_FOLDER
from launcher.worker.log import read_tail
from launcher.worker.metrics import stored_curves
from launcher.worker.metrics.collect import HISTORIES

_HEARTBEAT_S = 20.0
_MISSED_HEARTBEATS = 4
_LOG_BYTES = 4 << 20
_SMALL_HISTORY = 256 << 10
PIECES = "metrics-since"  # what a history has gained since it was last sent whole, by offset


def read_history(store: Store, prefix: str, name: str) -> Optional[bytes]:
    """A stored metrics file, with the pieces that it has gained since it was sent whole."""
    data = store.read(join(prefix, name))
    pieces = set(store.children(join(prefix, PIECES))) if data else set()
    while data and (piece := f"{len(data)}-{name}") in pieces:
        pieces.remove(piece)
        data += store.read(join(prefix, PIECES, piece)) or b""
    return data


class RecordSync:
    def __init__(self, spec: RunSpec, folder: RunFolder, launch: Launch, attempt: Attempt, store: Store) -> None:
        self.period_s = max(_HEARTBEAT_S, store.pace_s)
        self._spec, self._folder, self._store, self._attempt = spec, folder, store, attempt.number
        self._key = stored_runs.run_key(spec)
        self.prefix = f"{self._key}/{launch.generation}"
        params = launch.run["program"]["params"]  # as launched: in `spec`, paths have moved into the snapshot
        fresh_for_s = self.period_s * _MISSED_HEARTBEATS + CLOCK_SKEW_S  # it is judged by another machine's clock
        self._record = StoredRun(
            launch.id, spec.hash, launch.generation, 0, attempt.worker, State.RUNNING, attempt.started, time.time(),
            fresh_for_s, None, spec.reporting.objective, params, spec.point,
            {}, stored_runs.shareable(spec.identity), spec.mixture, spec.mixture_keys, launch.uid,
            spec.typed and tuple(stored_runs.shareable(spec.typed)), spec.origin,
            launch.code and replace(launch.code, snapshot=None),
        )  # fmt: skip
        self._sizes: dict[str, int] = {}  # of each history, as far as it has been sent
        self._whole_sizes: dict[str, int] = {}
        self._completed_before = False
        self.stored_uid = ""
        self._writing = threading.Lock()

    def claim(self) -> Optional[StoredRun]:
        """Claim the run and return None; or return the record of whoever has completed it or holds it."""
        store, key = self._store, self._key
        ended = [attempt.worker for attempt in self._folder.attempts(self._attempt - 1)]
        may_take = self._spec.storage.take_over
        while True:
            generation = max(self._record.generation, stored_runs.newest_generation(store, key))
            number = stored_runs.newest_claim(store, key, generation) + 1  # before the record, which is then no older
            other = stored_runs.read_stored(store, key, generation)
            if other and generation == self._record.generation:  # of two machines, the first to start has named it
                self.stored_uid = uid_of(other.uid, self._spec.name, other.hash, generation)
                self._record = replace(self._record, uid=self.stored_uid)
            if other and (other.state == State.COMPLETED or generation > self._record.generation):
                return other
            if other and other.is_live(ended) and not may_take:
                return other
            self._record = replace(self._record, claim=number, heartbeat=time.time())
            if store.create(f"{self.prefix}/claims/{number}.json", records.encoded(self._record)):
                return None
            may_take = False

    def restore_metrics(self) -> None:
        for name in HISTORIES:
            path = self._folder.own(name)
            is_here = os.path.exists(path) and os.path.getsize(path)
            if not is_here and (data := read_history(self._store, self.prefix, name)):
                records.write_bytes(path, data)

    def take_as_completed(self) -> None:
        """Take over the newest claim without making one, since no job is going to run."""
        number = stored_runs.newest_claim(self._store, self._key, self._record.generation)
        self._record = replace(self._record, claim=max(number, 1))
        self._completed_before = True

    def is_overtaken(self) -> bool:
        mine = self._record
        claim = stored_runs.newest_claim(self._store, self._key, mine.generation)
        return claim > mine.claim or stored_runs.newest_generation(self._store, self._key) > mine.generation

    def beat(self, metrics: dict[str, Any], *, ending: Optional[Attempt] = None) -> None:
        with self._writing:
            if self._record.state != State.RUNNING:
                return  # a late heartbeat must not undo the ending
            record = replace(self._record, heartbeat=time.time(), metrics=metrics)
            if ending:
                cause = when_cancelled(ending.detail)[1] if ending.state == State.CANCELLED else ending.cause
                record = replace(record, state=ending.state, cause=cause)
            small = self._changed_files(metrics, whole=True) if ending else {}
            small[f"{self.prefix}/{RECORD}"] = records.encoded(record)
            pieces = self._store.items(f"{self.prefix}/{PIECES}") if ending else []
            self._store.upload({}, lambda _: small, delete=[item.key for item in pieces])
            self._record = record

    def files_and_record(self, metrics: dict[str, Any]) -> dict[str, bytes]:
        """What to write along with a checkpoint, by key."""
        record = replace(self._record, heartbeat=time.time(), metrics=metrics)
        files = self._changed_files(metrics, whole=False)
        if self._completed_before or record.state != State.RUNNING:
            return files
        return {**files, f"{self.prefix}/{RECORD}": records.encoded(record)}

    def send_outputs(self) -> list[str]:
        """Upload job.outputs, and return the patterns that matched nothing."""
        root, unmatched = self._folder.path, []
        names: set[str] = set()
        for pattern in self._spec.files.outputs:
            places = (f"{glob.escape(top)}/{pattern}" for top in (root, f"{root}/{WORKING_FOLDER}"))
            matches = [Path(path) for place in places for path in glob.glob(place, recursive=True)]
            unmatched += [] if matches else [pattern]
            paths = (path for match in matches for path in (match, *match.rglob("*")) if path.is_file())
            names.update(os.path.relpath(path, root) for path in paths)
        own = sorted(name for name in names if not name.startswith(".launcher/"))
        if own:
            push_folder(self._store, f"{self.prefix}/outputs", root, only=own)
        return unmatched

    def _changed_files(self, metrics: dict[str, Any], *, whole: bool) -> dict[str, bytes]:
        """The log, histories and curves by key. A long history goes whole only once doubled, to keep saves cheap."""
        log = read_tail(self._folder.of_attempt(self._attempt, "log"), _LOG_BYTES)
        files, in_pieces = {f"logs/{self._record.claim}.log": log.encode()}, False
        for name in HISTORIES:
            with contextlib.suppress(FileNotFoundError), open(self._folder.own(name), "rb") as file:
                size, sent = os.fstat(file.fileno()).st_size, self._sizes.get(name, 0)
                if not whole and _SMALL_HISTORY < sent <= size < 2 * self._whole_sizes.get(name, 0):
                    in_pieces = True
                    file.seek(sent)
                    files.update({f"{PIECES}/{sent}-{name}": file.read(size - sent)} if size > sent else {})
                elif size:
                    files[name], self._whole_sizes[name] = file.read(size), size
                self._sizes[name] = size
        if metrics and not in_pieces:
            with contextlib.suppress(OSError):  # a result file that cannot be read must not fail the run
                curves = stored_curves.encoded(self._folder, self._spec.reporting, list(metrics), has_ended=whole)
                files[stored_curves.FILE] = curves
        return {f"{self.prefix}/{name}": data for name, data in files.items()}

    def forget_sent(self) -> None:
        """Have the histories sent whole next time, since a failed upload may have lost a piece."""
        self._sizes.clear()
