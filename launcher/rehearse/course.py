"""The course of a rehearsal. It is two ordinary launches of one run, in a results folder and a store of their own."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace

from launcher.base.frozen import dataclass
from launcher.control import places, query
from launcher.control.launch import Request, launch
from launcher.executors.requests import requests
from launcher.host import rehearsal
from launcher.host.rehearsal import Save, Sight
from launcher.runs import states
from launcher.runs.folder import REHEARSALS
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.storage.checkpoints.layouts import QUIET_S
from launcher.transport.calls import call
from launcher.worker.metrics.collect import step_of

_LOOK_S, _FAR_LOOK_S = 0.2, 1.0
_CLEAR_UP_S = 10.0
_LONGEST_SAVE_S = 60.0

Progress = Callable[[str, RunStatus], None]  # takes what is being waited for


@dataclass(frozen=True)
class Act:
    """How one launch went."""

    run: RunStatus
    sight: Sight
    ran_out: bool = False  # of the rehearsal's time

    @property
    def counter(self) -> str:
        """What the job counts its progress in."""
        return "epoch" if self.sight.attempt and self.sight.attempt.first.keys() == {"epoch"} else "step"

    @property
    def first_step(self) -> float | None:
        return self.sight.attempt.first.get(self.counter) if self.sight.attempt else None

    @property
    def last_step(self) -> float | None:
        metrics = self.sight.attempt.metrics if self.sight.attempt and self.first_step is not None else {}
        return step_of({"step": metrics.get("epoch")} if self.counter == "epoch" else metrics)


@dataclass(frozen=True)
class Rehearsal:
    spec: RunSpec
    before_stop: Act
    stopped: Act
    resumed: Act | None
    elsewhere: list[str]  # the files written outside the run's folder


def rehearse(request: Request, timeout_s: float, progress: Progress) -> Rehearsal:
    """Rehearses the plan's first run. Raises Refused if it could not be launched."""
    plan = request.plan
    assert plan
    spec = _in_scratch(plan.runs[0], timeout_s)
    needs = {need: [0] for need, indices in plan.needs.items() if 0 in indices}
    director = _Director(
        replace(request, plan=replace(plan, runs=[spec], needs=needs, total=1, children=[])), spec, timeout_s, progress
    )
    try:
        return director.direct()
    finally:
        director.clear_up()


def _in_scratch(spec: RunSpec, timeout_s: float) -> RunSpec:
    """The spec with a results folder and a store of its own.

    The short time limit shortens a queue wait, and ends the job even if this process is killed.
    """
    token, limits, storage = os.urandom(4).hex(), spec.limits, spec.storage
    limit_s = min(limits.max_runtime_s or math.inf, timeout_s + 2 * limits.grace_s)
    return replace(
        requests(spec.cluster.executor).with_time_limit(spec, limit_s),
        results_dir=f"{spec.results_dir}/{REHEARSALS}/{token}",
        storage=replace(storage, uri=storage.uri and f"{storage.uri}/rehearsal-{token}", resume="auto"),
        limits=replace(limits, max_runtime_s=limit_s, retries=dict.fromkeys(limits.retries, 0)),
        budget=None,
        early_stop=None,
    )


class _Director:
    def __init__(self, request: Request, spec: RunSpec, timeout_s: float, progress: Progress) -> None:
        self._request, self._spec, self._progress = request, spec, progress
        self._end = time.monotonic() + timeout_s - min(_CLEAR_UP_S, timeout_s / 5)
        self._run: RunStatus | None = None

    def direct(self) -> Rehearsal:
        self._launch()
        started = self._await("the job to start", lambda act: act.sight.attempt is not None, self._end)
        # Some jobs save only when they are told to stop, so the wait for a checkpoint gets half of what is left.
        until = (time.monotonic() + self._end) / 2
        before = self._await("a checkpoint", _has_saved, until)
        if _has_saved(before):  # only its first files may be there, and a stop now could tear the only one
            seen, until = before.sight.save, min(until, time.monotonic() + _LONGEST_SAVE_S)
            before = replace(self._await("a checkpoint", _is_at_rest(seen), until), ran_out=False)
        query.cancel([before.run])
        stopped = self._await("the job to save and exit", lambda act: False, self._end)
        attempt, tunnel, ref = started.sight.attempt, self._spec.tunnel, query.ref_of(stopped.run)
        elsewhere = call(tunnel, rehearsal.written_elsewhere, ref, self._spec, attempt.started) if attempt else []
        if stopped.ran_out or not stopped.sight.save or stopped.run.state == State.COMPLETED:
            return Rehearsal(self._spec, before, stopped, None, elsewhere)
        if self._spec.storage.uri:
            call(tunnel, rehearsal.remove_run, ref)
        self._launch()
        resumed = self._await("the resumed job to go on", lambda act: self._has_shown(act, stopped), self._end)
        return Rehearsal(self._spec, before, stopped, resumed, elsewhere)

    def clear_up(self) -> None:
        if self._run:
            query.cancel([self._run], at_once=True)
            self._await("the job to end", lambda act: False, time.monotonic() + _CLEAR_UP_S)
            call(self._spec.tunnel, rehearsal.clear, self._spec)
            with contextlib.suppress(OSError):
                places.forget(places.Place(self._spec.results_dir, self._spec.tunnel))

    def _launch(self) -> None:
        (launched,) = launch(self._request)
        self._run = launched.runs[0]
        if launched.interrupts:
            raise KeyboardInterrupt

    def _await(self, what: str, condition: Callable[[Act], bool], until: float) -> Act:
        """Watch the run until the condition holds, the run has ended, or the time is up."""
        while True:
            assert self._run
            (self._run,) = query.refresh([self._run])
            act = Act(self._run, call(self._spec.tunnel, rehearsal.look, query.ref_of(self._run), self._spec))
            if act.run.state not in states.MAYBE_LIVE or condition(act):
                return act
            if time.monotonic() > until:
                return replace(act, ran_out=True)
            self._progress(what, act.run)
            time.sleep(_FAR_LOOK_S if self._spec.tunnel else _LOOK_S)

    def _has_shown(self, act: Act, stopped: Act) -> bool:
        """Whether the resumed job has shown where it went on from. A metric not yet seen gets until the next save."""
        if went_on(stopped, act) is False:
            return True
        reported = {**stopped.run.metrics, **act.run.metrics}
        is_past = (act.last_step or 0) > (stopped.last_step or 0) and set(wanted_metrics(self._spec)) <= set(reported)
        lacks_step = stopped.first_step is not None and act.first_step is None  # some save again as they resume
        return is_past or (_has_new_save(stopped, act) and not lacks_step)


def wanted_metrics(spec: RunSpec) -> list[str]:
    objective = spec.reporting.objective
    return list(dict.fromkeys([*spec.reporting.metrics, *([objective.metric] if objective else [])]))


def went_on(stopped: Act, resumed: Act) -> bool | None:
    """Whether the job continued instead of starting again, by its steps or else its checkpoints. None if unknown."""
    first, again, old, new = stopped.first_step, resumed.first_step, stopped.sight.save, resumed.sight.save
    if (
        first is not None
        and again is not None
        and stopped.counter == resumed.counter
        and (again > first or (stopped.last_step or 0) > first)
    ):
        return again > first
    if old and new and old.number is not None and new.number is not None and _has_new_save(stopped, resumed):
        return new.number > old.number and not resumed.sight.rewrote_older
    return None


def _has_saved(act: Act) -> bool:
    """Whether the job has a checkpoint to stop at.

    A checkpoint from the very first step could not tell resuming from starting again.
    """
    save, first = act.sight.save, act.first_step
    if not save or first is None:
        return bool(save)
    is_comparable = save.counts_steps and act.counter == "step"
    return (save.number if save.number is not None and is_comparable else act.last_step or 0) > first


def _is_at_rest(first: Save | None) -> Callable[[Act], bool]:
    """Make a condition: the save has stopped changing, or the job has gone on to a later step or save."""
    last, since, step = first, time.monotonic(), None

    def holds(act: Act) -> bool:
        nonlocal last, since, step
        step = act.last_step if step is None else step
        if act.sight.save != last:
            last, since = act.sight.save, time.monotonic()
        has_next = bool(first and last and (last.number or 0) > (first.number or 0))
        return has_next or (act.last_step or 0) > (step or 0) + 1 or time.monotonic() - since > QUIET_S

    return holds


def _has_new_save(stopped: Act, resumed: Act) -> bool:
    old, new = stopped.sight.save, resumed.sight.save
    return bool(resumed.sight.rewrote_older or (old and new and new.written > old.written))
