"""Advance a contest: stop the runs that are out, and launch again the paused ones that have passed."""

import contextlib
import time
from collections import defaultdict
from dataclasses import replace
from typing import Optional

from launcher.base import codec
from launcher.base.frozen import dataclass
from launcher.base.problems import Refused
from launcher.executors import registry
from launcher.host.advance import advance_children
from launcher.host.decide import can_resume_here, decide
from launcher.host.decision import LAUNCHING, Action, Decision, Intent
from launcher.host.preview import previewed
from launcher.host.submit import submit_due
from launcher.runs.contest import MOVED, Contest, Entrant, Standing, terms_of
from launcher.runs.folder import HASH_DIGITS, Code, Launch, RunFolder, find_ids
from launcher.runs.spec import EarlyStop
from launcher.runs.states import LIVE, MAYBE_LIVE, PAUSED, State
from launcher.runs.status import RunStatus, read_run, read_status
from launcher.runs.stop_rule import Course
from launcher.worker.command.prepare import missing_variables, variables_of
from launcher.worker.contender import NoSteps, course_of


@dataclass(frozen=True)
class Entry:
    """One run of a command, and what was decided about it."""

    id: str
    hash: str
    action: Action
    terms: Optional[EarlyStop]


def enter(results_dir: str, entries: list[Entry]) -> None:
    """Put a command's runs into its contests, before any is submitted. Live runs leave their earlier one."""
    for contest in _contests(results_dir, entries):
        contest.begin_submitting()
    for entry in entries:
        run, launch, _ = read_run(results_dir, entry.id, registry.presence)
        folder, terms = RunFolder(run.dir), entry.terms
        if launch and entry.action not in LAUNCHING and not _is_same(terms_of(folder, launch), terms):
            if run.state in LIVE:
                folder.mark(launch.number, MOVED, codec.dumps(terms))
            elif run.cause == "outranked":  # it waits, with no job, for the verdict of the new contest
                fields = {**launch.run, "early_stop": terms}
                folder.claim(replace(launch, number=launch.number + 1, created=time.time(), run=fields, owner=None))
                run, launch, _ = read_run(results_dir, entry.id, registry.presence)
        if not terms:
            continue
        contest, blank = Contest(results_dir, terms), Entrant(entry.id, run.uid, run.launch, terms.setting, terms.seeds)
        before = contest.entrant(entry.hash)
        known = before if before and before.uid == run.uid else blank
        if entry.action == Action.RERUN:
            contest.enter(entry.hash, replace(blank, uid="", launch=1))
        elif entry.action in LAUNCHING:
            contest.enter(entry.hash, replace(blank, launch=run.launch + 1, course=Course(known.course.scores)))
        elif not (known is before and (known.launch, known.course.is_over) == (run.launch, run.state not in LIVE)):
            contest.enter(entry.hash, _brought_up_to_date(contest, known, run, launch))


def foreseen(results_dir: str, entries: list[Entry]) -> list[Decision]:
    """For a dry run: the decisions about the stopped runs that `enter` would let go on. It writes nothing."""
    fields: dict[str, tuple[Contest, dict[str, Entrant]]] = {}
    reopened = {}
    for entry in entries:
        if not (terms := entry.terms):
            continue
        contest, entrants = fields.setdefault(terms.contest, (Contest(results_dir, terms), {}))
        run, launch, _ = read_run(results_dir, entry.id, registry.presence)
        entrant = Entrant(entry.id, run.uid, run.launch, terms.setting, terms.seeds)
        if launch and entry.action not in LAUNCHING:
            if run.cause == "outranked" and not _is_same(terms_of(RunFolder(run.dir), launch), terms):
                reopened[entry.id], run = (run, launch), replace(run, state=State.PENDING)
            entrant = _brought_up_to_date(contest, entrant, run, launch)
        entrants[entry.id] = entrant
    decisions = []
    for contest, entrants in fields.values():
        for run_id, standing in contest.standings_of(entrants).items():
            if run_id in reopened and not standing.why_out:
                run, launch = reopened[run_id]
                notes = ("going on depends on scores that rivals have yet to report",) * standing.has_to_wait
                spec = replace(launch.spec(), results_dir=results_dir)
                decisions += previewed([spec], [Decision(Action.CONTINUE, run, notes)], launch.code)
    return decisions


def _contests(results_dir: str, entries: list[Entry]) -> list[Contest]:
    return list({each.terms.contest: Contest(results_dir, each.terms) for each in entries if each.terms}.values())


def _is_same(one: Optional[EarlyStop], other: Optional[EarlyStop]) -> bool:
    return (one and one.contest) == (other and other.contest)


def advance_contests(results_dir: str, ids: list[str]) -> None:
    """Advance the contests that these runs are in. Any number of processes may do so at once."""
    contests: dict[str, tuple[Contest, set[str]]] = {}
    for run_id in ids:
        folder = RunFolder(f"{results_dir}/{run_id}")
        launch = folder.last_launch()
        if terms := launch and terms_of(folder, launch):
            contests.setdefault(terms.contest, (Contest(results_dir, terms), set()))[1].add(run_id)
    for contest, named in contests.values():
        _act(contest, _current_standings(contest, named))


def variables_needed(results_dir: str, ids: list[str]) -> list[str]:
    """The names of the variables that these paused runs take from whoever lets them go on."""
    folders = (RunFolder(f"{results_dir}/{run_id}") for run_id in ids)
    launches = filter(None, (folder.last_launch() for folder in folders))
    return sorted({name for launch in launches for name in variables_of(launch.spec())})


def _current_standings(contest: Contest, named: set[str]) -> list[Standing]:
    """The standings, once the named runs and those that have ended unseen have been looked at.

    It looks for such runs only up to the first live one, whose own ending will look further.
    """
    is_being_submitted = contest.is_being_submitted()  # asked first: once it is not, all its claims can be seen
    standings, has_live, has_changed = contest.standings(), False, False
    damaged = {*contest.hashes()} - {*standings}
    # A command that has died may have put a run into the contest, and not written its entry.
    unentered = set() if is_being_submitted else named - {each.entrant.id for each in standings.values()}
    if damaged or unentered:
        ids = find_ids(contest.results_dir) if damaged else ()
        _enter_again(contest, unentered.union(run_id for run_id in ids if run_id[-HASH_DIGITS:] in damaged))
        standings = contest.standings()
    for digits, each in sorted(standings.items(), key=lambda pair: pair[1].entrant.id not in named):
        entrant = each.entrant
        if entrant.id in named or not (has_live or entrant.course.is_over):
            run, launch, _ = read_run(contest.results_dir, entrant.id, registry.presence)
            if not (run.launch or is_being_submitted):  # never claimed, or removed since
                run = replace(run, state=State.CANCELLED)
            is_on_its_way = is_being_submitted and run.launch < entrant.launch and not entrant.has_started
            is_active = is_on_its_way or (run.state in MAYBE_LIVE and run.cause != PAUSED)
            has_live = has_live or (is_active and entrant.id not in named)
            is_up_to_date = run.cause == PAUSED and entrant.course.scores and entrant.id not in named
            if not (is_active or is_up_to_date):
                now = _brought_up_to_date(contest, entrant, run, launch)
                if now != entrant:
                    contest.enter(digits, now)
                    has_changed = True
    return list((contest.standings() if has_changed else standings).values())


def _enter_again(contest: Contest, ids: set[str]) -> None:
    for run_id in ids:
        run, launch, _ = read_run(contest.results_dir, run_id, registry.presence)
        terms = launch and terms_of(RunFolder(run.dir), launch)
        if launch and terms and _is_same(terms, contest.terms):
            blank = Entrant(run_id, run.uid, run.launch, terms.setting, terms.seeds)
            contest.enter(launch.run["hash"], _brought_up_to_date(contest, blank, run, launch))


def _brought_up_to_date(contest: Contest, entrant: Entrant, run: RunStatus, launch: Optional[Launch]) -> Entrant:
    course = entrant.course
    if launch:
        folder, rule, is_completed = RunFolder(run.dir), contest.terms.rule, run.state == State.COMPLETED
        with contextlib.suppress(NoSteps):
            course = course_of(folder, launch.spec(), rule, run.metrics, course, is_completed=is_completed)
    is_over = run.state not in MAYBE_LIVE
    course, has_started = replace(course, is_over=is_over), run.attempt_count > 0
    return replace(entrant, uid=run.uid, launch=run.launch, course=course, has_started=has_started)


def _act(contest: Contest, standings: list[Standing]) -> None:
    stopped, passed = list[tuple[RunStatus, Launch]](), list[tuple[RunStatus, Launch, EarlyStop]]()
    for each in standings:
        entrant = each.entrant
        if entrant.course.is_over or each.has_to_wait or not (entrant.course.scores or entrant.has_started):
            continue
        run, launch, _ = read_run(contest.results_dir, entrant.id, registry.presence)
        folder = RunFolder(run.dir)
        terms = terms_of(folder, launch) if launch and run.state in LIVE else None
        if not (launch and terms and _is_same(terms, contest.terms)) or folder.is_marked(launch.number, "cancel"):
            continue
        if each.why_out:
            folder.mark(launch.number, "cancel", each.why_out)
            if run.state == State.PENDING:
                stopped.append((run, launch))
        elif run.cause == PAUSED:
            passed.append((run, launch, replace(terms, passed=each.verdict.passed)))
    _resume(passed)
    for run, launch in stopped:  # no worker will end these
        registry.executor(run.executor).cancel([run])
        advance_children(contest.results_dir, launch)


def _resume(passed: list[tuple[RunStatus, Launch, EarlyStop]]) -> None:
    """Launch paused runs as they were last launched. What cannot be submitted from here is left to the next advance."""
    batches = defaultdict(list)
    for run, launch, terms in passed:
        folder = RunFolder(run.dir)
        spec = replace(launch.spec(), results_dir=run.results_dir, early_stop=replace(terms, resumes=launch.number))
        if not can_resume_here(run.executor, folder.attempt(run.attempt_count)):
            folder.mark(launch.number, "put-off", "it may go on where it ran; to move it, repeat its command")
        elif not missing_variables(spec):
            batches[run.executor, Intent(launch.code or Code("")), launch.budget].append((folder, launch.number, spec))
    for (name, intent, budget), batch in batches.items():
        specs = [spec for _, _, spec in batch]
        try:
            submit_due(name, specs, decide(specs, intent), intent, budget)
        except (OSError, Refused) as error:
            for folder, number, _ in batch:
                folder.mark(number, "put-off", f"it may go on, but was not submitted: {error}")


def refreshed(results_dir: str, entries: list[Entry], ids: list[str]) -> list[RunStatus]:
    """After submitting, advance the contests of the runs that it did not launch, and say how they stand."""
    for contest in _contests(results_dir, entries):
        contest.end_submitting()
    advance_contests(results_dir, ids)
    return [read_status(results_dir, run_id, registry.presence) for run_id in ids]
