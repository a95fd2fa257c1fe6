"""Everything an attempt does with a store: claim and restore before the job, upload during it, and finish after it.

With no store configured, the run's own folder serves as one, to keep the last complete copy of a checkpoint that the
trainer overwrites in place.
"""

import contextlib
import functools
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Any, Callable, Optional

from launcher.base.problems import some
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.storage.checkpoints.layouts import Checkpoint, resume_order
from launcher.storage.checkpoints.pushing import Superseded
from launcher.storage.stored_runs import StoredRun
from launcher.storage.stores import open_store
from launcher.storage.stores.common import join
from launcher.storage.stores.protocol import Damaged, StoreError
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.resume import newest_checkpoint
from launcher.worker.sync import other_files
from launcher.worker.sync.checkpoint_sync import CheckpointSync
from launcher.worker.sync.other_sync import OtherSync
from launcher.worker.sync.record_sync import RecordSync
from launcher.worker.sync.result_sync import ResultSync

_LOOK_S = 1.0
_LONGEST_LOOK_S = 5.0
_AFTER_FAILURE_S = 30.0


class Sync:
    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        launch: Launch,
        current: Callable[[], Attempt],
        say: Callable[[str], None],
    ) -> None:
        self.overtaken = False
        self._spec, self._folder, self._directory = spec, folder, checkpoint_dir(spec, folder)
        self._sending: Optional[Checkpoint] = None
        self._given_up = threading.Event()
        self._current, self._say, self._kept = current, say, folder.own("kept")
        self._store = open_store(spec.storage.uri or self._kept, spec.storage.endpoint_url)
        self._record = RecordSync(spec, folder, launch, current(), self._store) if spec.storage.uri else None
        prefix = self._record.prefix if self._record else ""
        self._checkpoints = CheckpointSync(spec, folder, self._store, join(prefix, "checkpoints"), say)
        self._results = ResultSync(spec, folder, self._store, prefix)
        self._others = OtherSync(self._store, prefix, self._directory, folder.own("staging"))
        self._job_ended, self._closed = threading.Event(), threading.Event()
        self._uploader = threading.Thread(target=self._upload_while_running, daemon=True)
        self._has_claimed = False

    @property
    def uid(self) -> str:
        """The uid under which the store has the run, once `begin` has looked; else empty."""
        return self._record.stored_uid if self._record else ""

    def begin(self) -> Optional[StoredRun]:
        """Claim the run, restore its files and start uploading; or return the record of who completed or holds it."""
        if self._record:
            other = self._record.claim()
            if other:
                return other
            threading.Thread(target=self._beat, args=(self._record,), daemon=True).start()
            self._has_claimed = True
            with contextlib.suppress(StoreError):  # many keys may write, but not list unfinished uploads
                self._store.abort_uploads(self._record.prefix)
            self._record.restore_metrics()
            self._results.restore()
        was_empty = not any(other_files.other_files(self._directory)[0])
        fetched = self._checkpoints.restore()
        if self._record and (fetched or was_empty):
            self._restore_others(self._record.prefix)
        self._uploader.start()
        return None

    def flush(self, ending: Attempt) -> None:
        """Upload what is left. Raises OSError if that fails."""
        self._job_ended.set()
        if not self._uploader.ident:
            return
        if self._record:
            if ending.state != State.COMPLETED:
                self._store.hurry()
            self._send_the_rest(self._record, completed=ending.state == State.COMPLETED)
            return
        self._uploader.join()
        if ending.state == State.COMPLETED:
            shutil.rmtree(self._kept, ignore_errors=True)

    def store_completed(self, ending: Attempt) -> None:
        """Upload what the store lacks of a run that completed earlier. Raises OSError if that fails."""
        if self._record:
            self._record.take_as_completed()
            self._send_the_rest(self._record, completed=True)
            self._record.beat(ending.metrics, ending=ending)

    def _restore_others(self, prefix: str) -> None:
        try:
            if count := other_files.restore(self._store, prefix, self._directory):
                self._say(f"fetched {count} more of the checkpoint folder's files from {self._store.uri}")
        except Damaged as error:
            self._say(f"the checkpoint folder's other files were not all fetched: {error}")

    def _send_the_rest(self, record: RecordSync, *, completed: bool) -> None:
        """Upload what the store lacks, the last save first: an upload of any other is given up, not waited for."""
        found = self._checkpoints.on_disk(settled=True)
        if self._sending in [None, *resume_order(found)[:1]] and self._uploader.ident:
            self._uploader.join()
        self._given_up.set()
        for checkpoint in self._checkpoints.unsent(found, all_of_them=completed):
            self._check_claim()
            if not self._checkpoints.send(checkpoint, lambda: record.files_and_record(self._metrics())):
                found.remove(checkpoint)  # it goes with the other files instead
        if self._uploader.ident:
            self._uploader.join(None if completed else _LOOK_S)
        self._check_claim()
        self._checkpoints.prune()
        self._results.send_all()
        torn = [] if completed else newest_checkpoint(self._spec, self._folder)[1]
        names, odd = other_files.other_files(self._directory, {name for one in (*found, *torn) for name in one.members})
        names = names if completed else other_files.without_drafts(names)
        if names:
            self._others.send_all(names)
            self._say(f"stored {some(names)} in {self._store.uri}")
        for one in torn:
            self._say(f"{one.name} was not stored: {one.why}")
        for name in odd:
            self._say(f"{name} in the checkpoint folder was not stored: it is no readable file, or links out of it")
        if completed:
            sent = self._checkpoints.stored_names()
            if dropped := [one.name for one in found if one.name not in sent]:
                self._say(f"storage.keep leaves out {', '.join(dropped)}")
            for pattern in record.send_outputs():
                self._say(f"job.outputs: {pattern} matches nothing")

    def close(self, ending: Attempt) -> None:
        """End the heartbeat, and record the ending in the store."""
        self._closed.set()
        if self._record and self._has_claimed:
            self._check_claim()
            self._record.beat(ending.metrics, ending=ending)

    def _check_claim(self) -> None:
        self.overtaken = self.overtaken or bool(self._record and self._record.is_overtaken())
        if self.overtaken:
            raise StoreError("another machine has taken the run over")

    def _metrics(self) -> dict[str, Any]:
        return self._current().metrics

    def _beat(self, record: RecordSync) -> None:
        # In a thread of its own, since one checkpoint's upload can outlast many heartbeats.
        while not self._closed.wait(record.period_s) and not self.overtaken:
            try:
                self._check_claim()
                record.beat(self._metrics())
            except OSError as error:
                self._say(f"no heartbeat reached {self._store.uri}: {error}")

    def _send_while_running(self, checkpoint: Checkpoint) -> None:
        def go_on(_: int = 0) -> None:
            if self._given_up.is_set():
                raise Superseded

        def small() -> Mapping[str, bytes]:
            go_on()
            if not self._record:
                return {}
            return {**self._results.changed(), **self._record.files_and_record(self._metrics())}

        self._sending = checkpoint
        try:
            if not self._job_ended.is_set():
                self._check_claim()
                if self._checkpoints.send(checkpoint, small, go_on):
                    self._results.mark_sent()
        finally:
            self._sending = None

    def _send_others_while_running(self, found: list[Checkpoint]) -> None:
        check_claim_once = functools.cache(self._check_claim)  # a round with no files asks the store nothing

        def go_on(_: int) -> None:
            if self._job_ended.is_set():
                raise Superseded
            check_claim_once()

        with contextlib.suppress(Superseded):
            if self._record and (new := self._others.send_if_due(found, go_on)):
                self._say(f"stored {some(new)} in {self._store.uri}")

    def _upload_while_running(self) -> None:
        pause = _LOOK_S
        while not self._job_ended.wait(pause) and not self.overtaken:
            try:
                began = time.monotonic()
                found = self._checkpoints.look(settled=False)
                unsent = self._checkpoints.unsent([one for one in found if one.complete], all_of_them=False)
                pause = min(max(_LOOK_S, 20 * (time.monotonic() - began)), _LONGEST_LOOK_S)
                # A store that is not paced is looked at again after each, in case a newer one has come.
                for checkpoint in unsent if self._store.pace_s else unsent[:1]:
                    self._send_while_running(checkpoint)
                    pause = self._store.pace_s or (0.05 if len(unsent) > 1 else pause)
                self._send_others_while_running(found)
            except Exception as error:  # the training matters more: it goes on, and the last upload reports failure
                self._say(f"a checkpoint was not stored in {self._store.uri}, and will be tried again: {error}")
                if self._record:
                    self._record.forget_sent()
                pause = max(_AFTER_FAILURE_S, self._store.pace_s)
