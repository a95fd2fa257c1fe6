"""The course of a claimed attempt: get ready, run the job, judge its ending, and store what it made."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Optional, TypeVar

from launcher.base import process, records
from launcher.base.secrets import masked
from launcher.hardware.limits import oom_kills
from launcher.runs import states
from launcher.runs.folder import Attempt, Launch, RunFolder, is_compared, uid_of
from launcher.runs.pending import waiters
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.storage.stores.protocol import Damaged
from launcher.worker import ending_signs, unrecorded
from launcher.worker.attempt_record import AttemptRecord
from launcher.worker.bootstrap.readiness import made_ready
from launcher.worker.command.batch_size import halved
from launcher.worker.command.environment import reserve_port
from launcher.worker.command.prepare import (
    ORDERS,
    Orders,
    Placement,
    as_launched,
    missing_variables,
    prepare,
    true_exit_code,
)
from launcher.worker.command.values import Values, run_values, unset_node_variables, with_rendezvous
from launcher.worker.command.working_folder import working_folder
from launcher.worker.ledger import Ledger
from launcher.worker.metrics.collect import Metrics, last_step, step_of
from launcher.worker.outcome import EndingSigns, classify, explain
from launcher.worker.processes import keeper, tree
from launcher.worker.processes.signals import Signals
from launcher.worker.resume import newest_checkpoint, restart_warning, why_not_resumed
from launcher.worker.starting_point import StartingPoint, is_given, starting_point
from launcher.worker.supervise import Ending, Stop, Supervisor, Watch
from launcher.worker.trackers.joining import join_tracker
from launcher.worker.usage_watch import UsageWatch

if TYPE_CHECKING:
    from launcher.worker.contender import Contender
    from launcher.worker.holding import Holding
    from launcher.worker.sync.attempt_sync import Sync

T = TypeVar("T")
_SAVE_METRICS_S = 1.0
_FINISHED = "finished"  # the job is done, and only the last upload may be missing
_HURRIED_S = 3.0


class _Stopped(Exception):
    def __init__(self, reason: str) -> None:
        self.reason = reason


class RunningAttempt:
    def __init__(
        self,
        folder: RunFolder,
        launch: Launch,
        spec: RunSpec,
        placement: Placement,
        record: AttemptRecord,
        signals: Signals,
    ) -> None:
        self.folder, self.launch, self.spec = folder, launch, spec
        self.snapshot = launch.code.snapshot if launch.code else None
        self._marker = {tree.MARKER: tree.marker(record.current.worker)}
        self.placement = replace(placement, variables={**placement.variables, **self._marker})
        self.record, self.log, self.signals = record, record.log, signals
        self.number, self.dir = record.current.number, folder.attempt_dir(record.current.number)
        self._sync: Optional[Sync] = None
        self._holding: Optional[Holding] = None
        self._contender: Optional[Contender] = None
        self._box: Optional[tree.Box] = None
        self._ledger = Ledger(launch.budget, record.current) if launch.budget else None
        limit = spec.limits.max_runtime_s
        # Only a scheduler's limit also counts the time spent fetching and storing.
        self._hard_end = time.monotonic() + limit if limit and placement.job_id else math.inf

    @property
    def uid(self) -> str:
        return uid_of(self.launch.uid, self.spec.name, self.spec.hash, self.launch.generation)

    def run_values(self, start: StartingPoint, port: int) -> Values:
        return run_values(
            self.spec, self.launch.id, self.folder, self.number, now=time.time(), resume_from=start.resume_from,
            port=port, inputs=start.inputs, parent_checkpoint=start.parent_checkpoint, uid=self.uid,
        )  # fmt: skip

    def execute(self, locks: Sequence[int]) -> Attempt:
        for remark in self.placement.remarks:
            self.log.remark(remark)
        if self.placement.failure:
            return self.record.ended_early(State.FAILED, "crash", self.placement.failure)
        # Checked before, as far as can be: a cluster can drop variables on the way, and has some only on its nodes.
        missing = missing_variables(self.spec) + unset_node_variables(self.spec)
        if missing:
            why = f"{', '.join(missing)} did not reach {self.record.current.worker.host}; the job was not started"
            return self.record.ended_early(State.FAILED, "crash", why)
        self.spec, change = halved(as_launched(self.spec, self.launch.code), self.record.current.halvings)
        if change:
            self.log.remark(f"going on with {change}")
            self.record.update(detail=f"with {change}")
        try:
            if self._ledger and self._ledger.is_spent():
                raise _Stopped("budget")
            ending = self._ready_and_run(locks)
        except _Stopped as stop:
            marked = self.folder.why(self.launch.number, "cancel") if stop.reason == State.CANCELLED else None
            ending = self.record.ended_early(*states.when_gone(stop.reason), marked)
        self.record.check_folder()
        ending = self._store(self._sync, ending) if self._sync else ending
        if self._ledger:
            with contextlib.suppress(OSError):
                self._ledger.enter(closed=True)
        return ending

    def _ready_and_run(self, locks: Sequence[int]) -> Attempt:
        spec = self.spec
        if spec.storage.uri or spec.files.inputs or spec.files.init_from:
            from launcher.storage.stores.retry import report_waits_to

            report_waits_to(self.log.remark)
        try:
            ending = self._claim_in_store() if spec.storage.uri or spec.reporting.checkpoints else None
            if ending := ending or self._finished_before():
                return ending
            find_start = partial(starting_point, spec, self.folder, self.log.remark)
            fetches = spec.files.inputs or spec.files.init_from or (spec.origin and spec.origin.is_stored)
            start = self._wait_for(find_start) if fetches else find_start()
        except OSError as error:
            state = State.FAILED if isinstance(error, Damaged) else State.INTERRUPTED
            return self.record.ended_early(state, "storage", str(error))
        try:
            if spec.source or spec.requirements:
                self.spec = self._wait_for(partial(made_ready, spec, self.log.remark))
        except OSError as error:
            return self.record.ended_early(State.FAILED, "crash", str(error))
        return self._run_job(start, locks)

    def _claim_in_store(self) -> Optional[Attempt]:
        """Claim the run in its store and restore its files. Returns an ending if there is no job to run."""
        from launcher.worker.sync.attempt_sync import Sync

        self._sync = Sync(self.spec, self.folder, self.launch, lambda: self.record.current, self.log.remark)
        other = self._wait_for(self._sync.begin)
        self.launch = self.record.with_uid(self._sync.uid)
        if other and other.state == State.COMPLETED:
            self.record.update(metrics=other.metrics)
            return self.record.ended_early(State.COMPLETED, None, f"completed on {other.worker.host}")
        if other:
            return self.record.ended_early(State.CANCELLED, None, f"{other.worker.host} has taken it")
        if os.path.exists(self.folder.own(_FINISHED)):
            self.log.remark("the job has finished before; only its last upload is redone")
            return replace(self.record.current, state=State.COMPLETED, exit_code=0)
        return None

    def _finished_before(self) -> Optional[Attempt]:
        """The ending of a run whose job has exited 0 after its worker's death, or just before."""
        number = unrecorded.finished_attempt(self.folder, self.spec, self.number)
        if not number:
            return None
        metrics = {**self.record.current.metrics, **unrecorded.last_metrics(self.folder, self.spec)}
        self.record.update(metrics=metrics, exit_code=0)
        return self.record.ended_early(State.COMPLETED, None, f"its job had finished in attempt {number}")

    def _run_job(self, start: StartingPoint, locks: Sequence[int]) -> Attempt:
        folder, limits, left = self.folder, self.spec.limits, self._hard_end - time.monotonic()
        if limits.max_runtime_s and left < limits.max_runtime_s - 1:
            self.spec = replace(self.spec, limits=replace(limits, max_runtime_s=max(1.0, left)))
        if start.resume_args is not None:
            self.spec = replace(self.spec, program=replace(self.spec.program, resume_args=start.resume_args))
        if start.resume_from:
            self.log.remark(f"attempt {self.number} resumes from {start.resume_from}")
            own = start.own if start.own and not is_given(start.own, folder) else None
            self.record.update(resumed_saved_at=own.modified_ns / 1e9 if own else 0.0)
        self.record.warn(start.warning)
        resumes = start.own or self.spec.reporting.checkpoints or self.spec.program.resume_args
        stopped = (step_of(self.record.current.metrics) or last_step(folder)) if resumes else None
        self._restart_warning = partial(restart_warning, stopped=stopped, resumed=start.own)
        kills = oom_kills()
        own_folder = working_folder(self.spec, folder, self.number, self.snapshot, self.record.mention)
        with own_folder as self.spec, reserve_port() as port:
            if self.spec.tracker and (refusal := join_tracker(self, start)):
                return refusal
            values = {**self.run_values(start, port), "master_addr": self.placement.master_addr}
            self.spec, values = with_rendezvous(self.spec, values)
            ending = self._supervise(values, locks)
        return self._judge(ending, start, kills)

    def _judge(self, ending: Ending, start: StartingPoint, kills: Optional[int]) -> Attempt:
        """The record of a job that has ended. `kills` is the kernel's count of kills for memory before it began."""
        folder = self.folder
        self.record.check_folder()
        self.metrics.poll(final=True)
        self._note_first_step()
        for flaw in self.metrics.flaws():
            self.log.remark(flaw)
        # A scheduler's TERM reaches the job too, which may have exited before we noticed ours.
        # And the reason that the job was given may have been a guess.
        late, warned = self.why_stop(final=True), ending.warned
        if late and (warned in (None, "preempted", "timeout") or late.reason == State.CANCELLED):
            warned = late.reason
        exit_code = true_exit_code(self.dir, ending.exit_code)
        signs = EndingSigns(
            exit_code,
            warned,
            ending_signs.said_complete(self.spec, folder, self.metrics),
            ending_signs.made_progress(self.spec, folder, start.own, self.record.current.started),
            *ending_signs.out_of_memory(f"{self.dir}/log", exit_code, kills),
        )
        state, cause = classify(signs)
        if state != State.COMPLETED:
            keeper.withdraw()
        if state != State.COMPLETED and not start.warning and not newest_checkpoint(self.spec, folder)[0]:
            self.record.warn(why_not_resumed(self.spec, folder))
        self.record.update(exit_code=exit_code, metrics={**self.record.current.metrics, **self.metrics.latest})
        detail = folder.why(self.launch.number, "cancel") if state == State.CANCELLED else explain(signs, cause)
        detail = "; ".join([detail, *self.record.warnings]) if detail else self.record.current.detail
        ended = replace(self.record.current, state=state, cause=cause, detail=detail)
        ended = self._contender.review(ended, self.metrics.latest) if self._contender else ended
        return self.placement.review(ended, signs) if self.placement.review else ended

    def _note_first_step(self) -> None:
        if self.metrics.first != self.record.current.first:
            self.record.update(first=self.metrics.first)
            if warning := self._restart_warning(self.metrics.first.get("step")):
                self.record.warn(warning)
                self.record.update(resumed_saved_at=0.0)

    def _supervise(self, values: Values, locks: Sequence[int]) -> Ending:
        spec, placement = self.spec, self.placement
        os.makedirs(values["checkpoint_dir"], exist_ok=True)
        job = prepare(spec, values, self.dir, placement, self.log, self.snapshot)
        self.record.update(command=job.argv, resumed_from=values["resume_from"])
        self.record.save()
        self._box = job.box
        self._compare({}, has_job=False)
        stop = self.why_stop()
        # A cancel that saw no attempt has said that none will run.
        if stop and stop.reason in (State.CANCELLED, states.PAUSED):
            raise _Stopped(stop.reason)
        argv, env = job.argv, job.env
        if placement.spread:
            records.write(f"{self.dir}/{ORDERS}", Orders(spec, values, placement.threads, self.snapshot))
            argv, env = (*placement.spread, self.dir), {**os.environ, **self._marker}
        self.metrics = Metrics(spec.reporting, self.folder, values, labelled=bool(placement.spread))
        scan = self.metrics.scan_log if self.metrics.has_regexes else None
        spread_in = self.folder.path if placement.spread else None
        self._usage = UsageWatch(spec, placement.devices, self.log.remark, job.box, spread_in)
        watch = Watch(scan, self._poll, self.why_stop, self.record.note_stop, partial(self._usage.is_idle, self.dir))
        supervisor = Supervisor(spec.limits, values["stop_file"], self.log, self.signals, watch)
        self._began = time.time()
        if not (scan or job.box):  # what no worker has read of the log is lost, and a container's client may not wait
            keeper.expect(self.folder, self.launch, self.number)
        self._serve_waiters()
        try:
            ending = supervisor.run(argv, job.cwd, env, locks, relay=bool(placement.spread), box=job.box)
            if used := self._usage.close(ending.largest_process_bytes):
                self.record.update(usage=used)
            if self._holding:
                self.metrics.poll(final=True)  # its last save may need the step of its last event
                self._serve_waiters()
                with contextlib.suppress(_Stopped):
                    code = true_exit_code(self.dir, ending.exit_code)
                    self._wait_for(partial(self._holding.finish, code, bool(ending.warned)), finishing=True)
        finally:
            self._usage.close()
            if self._holding:
                self._holding.close()
        return ending

    def _compare(self, latest: dict[str, Any], *, has_job: bool = True) -> None:
        """Take part in early stopping, if it applies."""
        if not self._contender and is_compared(self.spec.results_dir, self.launch):
            from launcher.worker.contender import Contender

            self._contender = Contender(self.folder, self.launch, self.spec, self.placement.announce)
        if self._contender:
            self._contender.poll(latest, self._box, has_job=has_job)

    def _serve_waiters(self) -> None:
        """Have checkpoints held for the stages that wait for them. A run without any pays one listing."""
        with contextlib.suppress(OSError):  # tried again at the next poll
            ids = waiters(self.spec.results_dir, self.launch.id)
            if ids and not self._holding:
                from launcher.worker.holding import Holding

                resumed, announce = self.record.current.resumed_from, self.placement.announce
                self._holding = Holding(self.spec, self.folder, self.launch, self._began, resumed, announce, self.log)
            if self._holding:
                self._holding.serve(ids)
                if self._holding.is_watching:  # only a worker can hold the last save
                    keeper.withdraw()

    def _store(self, sync: "Sync", ending: Attempt) -> Attempt:
        """Make the last upload. A run is complete only once that is; any other ending stands even if it fails."""
        is_complete = ending.state == State.COMPLETED
        if is_complete and self.spec.storage.uri:
            records.touch(self.folder.own(_FINISHED))
            self.record.try_save()
        if self.placement.job_id and ending.cause == "preempted":  # the requeue must not be cut off
            self._hard_end = time.monotonic()
        for step in (sync.flush, sync.close):
            try:
                self._wait_for(partial(step, ending), finishing=True)
            except (OSError, _Stopped) as error:
                why = f"the last upload {f'failed: {error}' if isinstance(error, OSError) else 'was cut short'}"
                self.log.remark(why)
                if is_complete and self.spec.storage.uri:
                    ending = replace(ending, state=State.INTERRUPTED, cause="storage", detail=masked(why))
        return replace(ending, detail="another machine has taken it over") if sync.overtaken else ending

    def _wait_for(self, work: Callable[[], T], *, finishing: bool = False) -> T:
        """Do slow work in a thread and return its result, while keeping the heartbeat and heeding a stop."""
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append(work())
            except BaseException as error:
                outcome.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        give_up = max(self._hard_end, time.monotonic() + _HURRIED_S) if finishing else self._hard_end
        while thread.is_alive():
            self.record.beat()
            thread.join(0.25)
            stop = self.why_stop() if thread.is_alive() else None
            if stop and (stop.at_once or not finishing):
                raise _Stopped(stop.reason)
            if thread.is_alive() and time.monotonic() > give_up:
                raise _Stopped("timeout")
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def _poll(self) -> bool:
        """Take in what the job has done since the last call. Returns whether it showed a sign of life."""
        self.record.check_folder()
        self._serve_waiters()
        alive = self.metrics.poll()
        self._compare(self.metrics.latest)
        self._note_first_step()
        used, since = self._usage.poll(), self.record.age_s
        if used is not self.record.current.usage:
            self.record.update(usage=used)  # saved with the next heartbeat
        metrics = {**self.record.current.metrics, **self.metrics.latest}
        if since > process.HEARTBEAT_S or (since > _SAVE_METRICS_S and metrics != self.record.current.metrics):
            self.record.update(metrics=metrics)
            self.record.try_save()  # tried again at the next poll
        return alive

    def why_stop(self, *, final: bool = False) -> Optional[Stop]:
        """Why the job is to stop, if it is. With `final` it has ended, and only the scheduler is asked."""
        folder, number, caught = self.folder, self.launch.number, self.signals.caught
        self.record.check_folder()
        if not final:
            # A newer launch or claim means that another machine took us for dead: two must never write one run.
            is_taken = os.path.exists(folder.of_launch(number + 1)) or (self._sync and self._sync.overtaken)
            if is_taken or folder.is_marked(number, "kill"):
                return Stop(State.CANCELLED, at_once=True)
            if signal.SIGINT in caught or folder.is_marked(number, "cancel"):
                state, _, why = states.when_cancelled(folder.why(number, "cancel"))
                return Stop(State.CANCELLED, label=f"stopped early ({why})" if state == State.STOPPED else "")
            if self._ledger and self._ledger.is_spent():
                return Stop("budget")
            if self._contender and (self._contender.error or self._contender.is_to_pause):
                return Stop("crash" if self._contender.error else states.PAUSED)
        ask = self.placement.interruption
        reason = ask(caught, final) if ask else "preempted" if signal.SIGTERM in caught else None
        return Stop(reason, at_once=reason == "lost") if reason else None
