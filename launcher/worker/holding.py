"""Hold a running job's checkpoints for the stages that wait for them, and say so to whoever starts their children."""

import collections
import functools
import queue
import threading
import time
from typing import TYPE_CHECKING, Callable, Optional

from launcher.runs.folder import Launch, RunFolder, uid_of
from launcher.runs.pending import Each, PendingFolder, digest, open_pending
from launcher.runs.spec import RunSpec
from launcher.storage.checkpoints.held import HeldFolder
from launcher.storage.stores.common import stamp
from launcher.worker.log import Log

if TYPE_CHECKING:
    from launcher.worker.save_watch import SaveWatch
    from launcher.worker.saves import Save

_SOON_S, _REST_S, _LONGEST_REST_S = 0.004, 0.02, 5.0
_REST_PER_LOOK = 15  # so that looking takes a small share of one core
_ENDED = {"done", "cancel", "failed"}


class Holding:
    def __init__(
        self,
        spec: RunSpec,
        folder: RunFolder,
        launch: Launch,
        began: float,
        resumed_from: Optional[str],
        announce: Optional[Callable[[], None]],
        log: Log,
    ) -> None:
        self.spec, self.folder, self.began, self.resumed_from = spec, folder, began, resumed_from
        self.held = HeldFolder(spec.results_dir, uid_of(launch.uid, spec.name, spec.hash, launch.generation))
        self.first_step = (spec.origin.step or 0) if spec.origin and spec.origin.is_fork else 0
        self._launch, self._announce, self._log = launch, announce, log
        self._remarks: queue.SimpleQueue[str] = queue.SimpleQueue()  # the log has one writer
        self.say_once = functools.cache(self._remarks.put)
        self._waiting: list[PendingFolder] = []
        self._threads: list[threading.Thread] = []
        self._news: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False: there will be no more
        self._over = threading.Event()
        self._ending: Optional[tuple[int, bool, float]] = None

    @property
    def is_watching(self) -> bool:
        return bool(self._threads)

    def serve(self, waiter_ids: list[str]) -> None:
        """Watch the job's saves if any of these waits for them. Call it at each poll."""
        self._report()
        opened = filter(None, (open_pending(self.spec.results_dir, one) for one in waiter_ids))
        marked = [(pending, pending.marks()) for pending in opened if _takes_checkpoints(pending)]
        served, self._waiting = self._waiting, [pending for pending, marks in marked if _ENDED.isdisjoint(marks)]
        for pending, marks in marked:
            if pending in served and not {"cancel", "failed"}.isdisjoint(marks):
                self._give_back(pending, marks)
        if self._waiting and not self._threads:
            from launcher.worker.save_watch import SaveWatch

            self.held.clear_drafts()
            watch = SaveWatch(self, self.folder.of_launch(self._launch.number))
            self._threads = [
                threading.Thread(target=self._watch, args=(watch,), daemon=True),
                threading.Thread(target=self._tell, daemon=True),  # apart, since submitting a child can take long
            ]
            for thread in self._threads:
                thread.start()

    def finish(self, exit_code: int, was_stopped: bool) -> None:
        """Take a last look at what the job has saved. It returns when that is held, which can take long."""
        self._ending = exit_code, was_stopped, time.monotonic()
        self._over.set()
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        self._over.set()
        self._report()

    def users_of(self, step: int, coming: list[int]) -> list[str]:
        """The waiters that choose this step, given those that are held and those `coming`."""
        steps = {*self.held.steps(), *coming, step}
        own = steps - {self.first_step} if self.first_step else steps  # a fork's folder may hold what it was given
        stages = ((pending.record.id, pending.record.stage) for pending in self._waiting)
        return [
            digest(pending_id)
            for pending_id, stage in stages
            if step in stage.chosen_steps(own if stage.step is None else steps, self.first_step)
        ]

    def take(self, save: "Save", step: int) -> None:
        """Publish a save's copy for those that choose its step, unless that step has been held before."""
        users, draft = [] if self.held.record(step) else self.users_of(step, []), save.draft
        if not (users and draft):
            return
        try:
            if any(stamp(f"{draft}/{name}")[0] != size for name, (size, _) in save.stamps.items()):
                raise OSError("it was overwritten")  # which a hard link does not outlast
            for user in users:
                self.held.use(step, user)
            self.held.publish(draft, save.checkpoint, step, save.pointers)
        except OSError as error:
            self.say_once(f"{save.checkpoint.name} cannot be held for the stages that wait for it: {error}")
            for user in users:
                self.held.release(step, user)
        else:
            self._news.put(True)

    def _give_back(self, pending: PendingFolder, marks: list[str]) -> None:
        """Release the copies for which this waiter has started no child, and now never will."""
        for step in self.held.steps():
            if f"{digest(self._launch.id)}.{step}.child" not in marks:
                self.held.release(step, digest(pending.record.id))

    def _watch(self, watch: "SaveWatch") -> None:
        costs: collections.deque[float] = collections.deque(maxlen=8)  # the least counts: a busy machine delays some
        rest_s = 0.0
        try:
            while not self._over.wait(rest_s):
                rest_s = _LONGEST_REST_S / 20
                if self._tried(watch.look if self._waiting else watch.pause) and self._waiting:
                    costs.append(watch.cost_s)
                    rest_s = min(_LONGEST_REST_S, max(_REST_S, _REST_PER_LOOK * min(costs)))
                    rest_s = max(_SOON_S, min(costs)) if watch.is_unsettled else rest_s
            if (ending := self._ending) and self._waiting:
                self._tried(lambda: watch.end(*ending))
            self._tried(watch.pause)
        finally:
            self.held.clear_drafts()
            self._news.put(False)

    def _tried(self, look: Callable[[], None]) -> bool:
        try:
            look()
        except Exception as error:  # no fault here may harm the training
            self.say_once(f"cannot hold checkpoints for the stages that wait for them: {error}")
            return False
        return True

    def _tell(self) -> None:
        while self._news.get():
            if self._announce and self._news.empty():
                self._announce()

    def _report(self) -> None:
        while not self._remarks.empty():
            self._log.remark(self._remarks.get())


def _takes_checkpoints(pending: PendingFolder) -> bool:
    stage = pending.record.stage
    return stage.each == Each.CHECKPOINT and not (stage.best or stage.borrows_checkpoint)
