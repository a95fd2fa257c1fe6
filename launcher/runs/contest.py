"""A contest: the runs of one experiment that one command has compared under its rule of early stopping.

.launcher/contests/<token>/
    <hash>.json     each run's scores so far. They come from its metrics, so a lost one can be made again
    submitter       the process that has entered the runs, until it has submitted them
    loses-work      a run that was told to pause did not save, so the others pause only when they have just saved
"""

import json
import os
from dataclasses import field
from typing import Optional

from launcher.base import codec, process, records
from launcher.base.frozen import dataclass
from launcher.base.grouping import grouped
from launcher.runs import stop_rule
from launcher.runs.folder import HASH_DIGITS, RECORDS, Launch, RunFolder
from launcher.runs.spec import EarlyStop
from launcher.runs.stop_rule import Course, Verdict

MOVED = "contest"  # a mark on a live launch: the EarlyStop of a later command, or null
_SUBMITTER = "submitter"


@dataclass(frozen=True)
class Entrant:
    id: str
    uid: str
    launch: int
    setting: str
    seeds: int  # runs of this setting
    course: Course = field(default_factory=Course)
    has_started: bool = False


@dataclass(frozen=True)
class Standing:
    entrant: Entrant
    verdict: Verdict  # on its setting
    why_out: Optional[str] = None  # as its cancel mark says it

    @property
    def has_to_wait(self) -> bool:
        return not self.why_out and self.verdict.passed < len(self.entrant.course.scores)


@dataclass(frozen=True)
class Contest:
    results_dir: str
    terms: EarlyStop  # of any of its runs

    def file(self, name: str) -> str:
        return f"{self.results_dir}/{RECORDS}/contests/{self.terms.contest}/{name}"

    def entrant(self, run_hash: str) -> Optional[Entrant]:
        return records.read(self.file(f"{run_hash[:HASH_DIGITS]}.json"), Entrant)

    def enter(self, run_hash: str, entrant: Entrant) -> None:
        os.makedirs(self.file(""), exist_ok=True)
        records.write(self.file(f"{run_hash[:HASH_DIGITS]}.json"), entrant)

    def begin_submitting(self) -> None:
        os.makedirs(self.file(""), exist_ok=True)
        records.write(self.file(_SUBMITTER), process.identify(os.getpid()))

    def end_submitting(self) -> None:
        if records.read(self.file(_SUBMITTER), process.Process) == process.identify(os.getpid()):
            records.remove(self.file(_SUBMITTER))

    def is_being_submitted(self) -> bool:
        return self._submitter_lives() is True

    def _submitter_lives(self) -> Optional[bool]:
        """None if there is none, as after a command that has submitted all its runs."""
        submitter = records.read(self.file(_SUBMITTER), process.Process)
        return None if submitter is None else process.is_alive(submitter, self.file(_SUBMITTER)) is not False

    def hashes(self) -> list[str]:
        """The start of the hash of each run that has an entry, sound or not."""
        return sorted(name[:-5] for name in os.listdir(self.file("")) if name.endswith(".json"))

    def standings(self) -> dict[str, Standing]:
        """By the start of each run's hash. Runs with no entry count as unknown, unless their command has died."""
        has_died = self._submitter_lives() is False  # asked first: once it has, all its entries can be seen
        hashes = self.hashes()
        entrants = {digits: found for digits in hashes if (found := self.entrant(digits))}
        return self.standings_of(entrants, is_all=has_died and len(entrants) == len(hashes))

    def standings_of(self, entrants: dict[str, Entrant], *, is_all: bool = False) -> dict[str, Standing]:
        """`is_all` says that no other run will be entered, so that none is waited for."""
        absent = Course(is_over=is_all)
        settings = grouped(sorted(entrants.values(), key=lambda each: each.setting), lambda each: each.setting)
        courses = [
            stop_rule.of_seeds([*(each.course for each in seeds), *[absent] * (seeds[0].seeds - len(seeds))])
            for seeds in settings.values()
        ]
        verdicts = stop_rule.judge(self.terms.rule, [*courses, *[absent] * (self.terms.size - len(courses))])
        of_setting = dict(zip(settings, zip(courses, verdicts)))
        return {digits: self._standing(entrant, *of_setting[entrant.setting]) for digits, entrant in entrants.items()}

    def _standing(self, entrant: Entrant, course: Course, verdict: Verdict) -> Standing:
        if verdict.lost_at is None:
            return Standing(entrant, verdict)
        rule, mean = self.terms.rule, "mean " * (entrant.seeds > 1)
        value = f"{mean}{rule.objective.metric} {course.scores[verdict.lost_at].value:.4g}"
        better = f"{verdict.better} of {self.terms.size} {'was' if verdict.better == 1 else 'were'} better"
        return Standing(entrant, verdict, f"outranked: {value} at step {rule.at[verdict.lost_at]:,}; {better}")


def terms_of(folder: RunFolder, launch: Launch) -> Optional[EarlyStop]:
    """The contest that a launch is in now, if any."""
    moved = folder.why(launch.number, MOVED)
    try:
        found = json.loads(moved) if moved else launch.run.get("early_stop")
    except ValueError:  # it is being written
        return None
    return codec.decode(EarlyStop, found) if found else None
