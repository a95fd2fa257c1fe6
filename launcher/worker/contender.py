"""Early stopping, seen from one run: enter its scores, and say when it is to pause or to stop."""

import contextlib
import math
import os
import signal
import time
from dataclasses import replace
from typing import Any, Callable, Optional

from launcher.base import records
from launcher.runs import stop_rule
from launcher.runs.contest import Contest, Entrant, terms_of
from launcher.runs.folder import Attempt, Launch, RunFolder
from launcher.runs.spec import RunSpec, StopRule
from launcher.runs.states import PAUSED, State
from launcher.runs.stop_rule import Course
from launcher.worker.metrics import curves
from launcher.worker.metrics.steps import STEP_NAMES, step_of
from launcher.worker.processes import tree
from launcher.worker.processes.trainers import has_handler
from launcher.worker.resume import newest_checkpoint

_LOOK_S = 1.0
_MOST_LOST = 0.2  # of an attempt's time, by a pause
_PATIENCE = 0.1  # of an attempt's time, for rivals that are running too: a pause may cost a queue wait
_LOSES_WORK = "loses-work"


class NoSteps(Exception):
    pass


def course_of(
    folder: RunFolder, spec: RunSpec, rule: StopRule, latest: dict[str, Any], known: Course, *, is_completed: bool
) -> Course:
    """The known scores, and those that the run's metrics now give. A run that ended short keeps its last value."""
    found = curves.of_folder(folder, spec.reporting, [rule.objective.metric], curves.ALL_POINTS)
    if not found:
        return known
    curve = found[0]
    if curve.along == curves.UNSTEPPED:
        raise NoSteps
    now = latest.get("epoch") if curve.along == "epoch" else step_of(latest)
    beyond = math.inf if is_completed else now if isinstance(now, (int, float)) else 0
    due = [at for at in rule.at if curve.steps[-1] >= at or beyond > at][len(known.scores) :]
    return replace(known, scores=(*known.scores, *(stop_rule.score(rule, curve.steps, curve.values, at) for at in due)))


class Contender:
    def __init__(
        self, folder: RunFolder, launch: Launch, spec: RunSpec, announce: Optional[Callable[[], None]]
    ) -> None:
        self._folder, self._launch, self._spec, self._announce = folder, launch, spec, announce
        self._contest: Optional[Contest] = None
        self._entrant: Optional[Entrant] = None
        self._began, self._reached_at = time.time(), 0.0
        self._look_at = self._read_at = 0.0
        self._seen: dict[str, Any] = {}
        self.error: Optional[str] = None
        self.is_to_pause = False

    def poll(self, latest: dict[str, Any], box: Optional[tree.Box] = None, *, has_job: bool = True) -> None:
        """Look at what the job has reported. A run that is out is marked, as if cancelled."""
        with contextlib.suppress(OSError):  # tried again at the next poll
            began = time.monotonic()
            is_due = began >= self._look_at
            if is_due:
                self._follow_terms()
            if not (self._contest and self._entrant) or self.error or self.is_to_pause:
                return
            has_news = self._enter_scores(self._contest, self._entrant, latest)
            if has_news or (is_due and self._reached_at):
                self._heed(self._contest, box, has_job)
            if has_news and self._announce:
                self._announce()
            if is_due:
                self._look_at = began + max(_LOOK_S, 100 * (time.monotonic() - began))

    def review(self, attempt: Attempt, latest: dict[str, Any]) -> Attempt:
        """The ending of a job that has run. If a pause has lost its work, the others are told."""
        with contextlib.suppress(OSError):
            if self._contest and attempt.cause == PAUSED and not self._has_just_saved():
                records.touch(self._contest.file(_LOSES_WORK))
            if self._contest and self._entrant and attempt.state == State.COMPLETED:
                self._read_at = 0.0
                self._enter_scores(self._contest, self._entrant, latest)
        if not self.error:
            return attempt
        state = State.FAILED if attempt.cause == "crash" else attempt.state
        return replace(attempt, state=state, detail=self.error)

    def _follow_terms(self) -> None:
        """Enter the contest that now applies to the run, if that has changed."""
        terms = terms_of(self._folder, self._launch)
        if terms == (self._contest and self._contest.terms):
            return
        contest = Contest(self._spec.results_dir, terms) if terms else None
        if contest and terms:
            launch, before = self._launch, contest.entrant(self._spec.hash)
            scores = before.course.scores if before and before.uid == launch.uid else ()
            self._entrant = Entrant(
                launch.id, launch.uid, launch.number, terms.setting, terms.seeds, Course(scores), True
            )
            contest.enter(self._spec.hash, self._entrant)
            self._seen, self._reached_at = {}, time.time() if scores else 0.0
        self._contest = contest

    def _enter_scores(self, contest: Contest, entrant: Entrant, latest: dict[str, Any]) -> bool:
        """Returns whether the run has reached another comparison."""
        rule, step, began = contest.terms.rule, step_of(latest), time.monotonic()
        name, ahead = rule.objective.metric, rule.at[len(entrant.course.scores) :]
        if str(latest.get(name)).lower().lstrip("-") in ("nan", "inf", "infinity"):
            self._put_out(f"diverged: {name} was {latest[name]}{'' if step is None else f' at step {step:,.0f}'}")
            return False
        is_near = ahead and name in latest and (step is None or step >= ahead[0])
        is_known = step is not None and latest == self._seen  # a step that is only in a log's lines may move unseen
        if not is_near or is_known or began < self._read_at:
            return False
        try:
            course = course_of(self._folder, self._spec, rule, latest, entrant.course, is_completed=False)
        except NoSteps:
            fix = f"Report one beside it, named {' or '.join(STEP_NAMES[:2])}, or remove early_stop.steps"
            self.error = f"early_stop.steps: the job reports {name} without a step. {fix}"
            return False
        self._seen, self._read_at = dict(latest), began + 50 * (time.monotonic() - began)  # a long history, rarely
        if course == entrant.course:
            return False
        contest.enter(self._spec.hash, replace(entrant, course=course))
        self._entrant, self._reached_at = replace(entrant, course=course), time.time()
        return True

    def _heed(self, contest: Contest, box: Optional[tree.Box], has_job: bool) -> None:
        """Act on the standings: put the run out, or decide whether it is to pause for its rivals."""
        standings = contest.standings()
        own = next((each for each in standings.values() if each.entrant.id == self._launch.id), None)
        if own and own.why_out:
            self._put_out(own.why_out)
        has_to_wait = own and own.has_to_wait and len(own.entrant.course.scores) > contest.terms.passed
        if not (has_to_wait and self._spec.reporting.checkpoints):
            self._reached_at = 0.0  # if it is put out later, it is told
            return
        have_all_started = all(each.entrant.has_started or each.entrant.course.is_over for each in standings.values())
        is_patient = have_all_started and time.time() < self._reached_at + _PATIENCE * (self._reached_at - self._began)
        self.is_to_pause = not has_job or (not is_patient and (self._has_just_saved() or self._will_save(contest, box)))

    def _put_out(self, why: str) -> None:
        if not self._folder.is_marked(self._launch.number, "cancel"):
            self._folder.mark(self._launch.number, "cancel", why)

    def _has_just_saved(self) -> bool:
        newest, torn = newest_checkpoint(self._spec, self._folder)
        since = self._reached_at - _MOST_LOST * (self._reached_at - self._began)
        recent = time.time() - _MOST_LOST * (time.time() - self._began)
        return bool(newest and not torn and newest.modified_ns / 1e9 >= (since if self.is_to_pause else recent))

    def _will_save(self, contest: Contest, box: Optional[tree.Box]) -> bool:
        """Whether the job is likely to save when told to stop. What cannot be looked at is tried once."""
        name = self._spec.limits.stop_signal
        if os.path.exists(contest.file(_LOSES_WORK)):
            return False
        is_elsewhere = self._spec.resources.nodes > 1 or self._spec.program.distributed == "ranks"
        return not name or is_elsewhere or has_handler(*tree.of_job(box), signal.Signals[f"SIG{name}"])
