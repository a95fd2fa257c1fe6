"""The parents that the words of `launcher after` and `launcher fork` name."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace

from launcher.analysis.results import sources
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, some
from launcher.config import schema
from launcher.control import query
from launcher.host.stages.checkpoints import available_steps
from launcher.plan.stages.after import Chosen
from launcher.runs import states
from launcher.runs.pending import ParentRun, is_pending
from launcher.runs.spec import Storage
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.transport.calls import call

_OVERRIDE = re.compile(r"~\w[\w.]*|[+~]{0,2}[\w.@/\[\]-]+=.*", re.DOTALL)
_STEPS = re.compile(r"(.+)@([0-9]+(?:,[0-9]+)*)")
TO_FOLLOW_A_STAGE = "To follow all its runs, add a stage `after` it to the command that launched it, and repeat that."


@dataclass(frozen=True)
class Places:
    """Where the parents are looked for."""

    results_dir: str | None
    endpoint_url: str | None

    def find(self, word: str) -> list[sources.Found]:
        return sources.find([word], self.results_dir, self.endpoint_url)

    def has(self, word: str) -> bool:
        """Whether the word names runs of a results folder."""
        return sources.is_local(word, self.results_dir)

    def unstarted(self, word: str) -> list[RunStatus]:
        """The pending children that the word names, which cannot be parents until they have started their runs."""
        with contextlib.suppress(Refused):
            named = [] if "://" in word else query.select([word], self.results_dir, with_stages=True)
            return [run for run in named if is_pending(run.id) and run.origin and run.origin.family != word]
        return []


def is_override(word: str, places: Places) -> bool:
    """Whether a word is an override. A run's name may hold a = too."""
    name = with_steps[1] if (with_steps := _STEPS.fullmatch(word)) else word
    is_key = re.split(r"[.=]", word.lstrip("+~"))[0] in (*schema.Config.__dataclass_fields__, "hydra")
    return bool(_OVERRIDE.fullmatch(word)) and (is_key or not (os.path.isdir(name) or places.has(name)))


def chosen_by(word: str, stage: schema.Stage, places: Places) -> Iterator[Chosen]:
    """The parents that one word names, with the step that each child is to start from, if that is settled."""
    with_steps = _STEPS.fullmatch(word)
    name, steps = word, []
    if with_steps and not places.has(word):  # a run's name may end like that
        name, steps = with_steps[1], [int(step) for step in with_steps[2].split(",")]
    if steps and (stage.best or stage.each != "run"):
        raise Refused(Problem(word, "names its checkpoints itself. Leave out @STEP, or else --best and --each."))
    for found in _found(name, places):
        parent = _as_parent(found, places.endpoint_url)
        is_undeclared = stage.each == "checkpoint" and parent.spec and not parent.spec.reporting.checkpoints
        if is_undeclared and not _saved_steps(word, parent):
            fix = "Repeat this once it has saved one in ${run:checkpoint_dir}."
            raise Refused(Problem(word, f"{parent.status.id} has no job.checkpoints, and no checkpoint yet. {fix}"))
        if steps:
            yield from _at_steps(word, parent, steps)
        elif stage.fork and not stage.best and parent.status.state not in states.LIVE:
            newest = _saved_steps(word, parent)[-1]
            yield Chosen(parent) if parent.status.state == State.COMPLETED else Chosen(parent, newest, True)
        else:
            yield Chosen(parent)


def _found(name: str, places: Places) -> list[sources.Found]:
    try:
        return places.find(name)
    except Refused as refused:
        if waiting := places.unstarted(name):
            cause = f"has started no run yet: {some([run.id for run in waiting])} is {waiting[0].state}."
            raise Refused(Problem(name, f"{cause} {TO_FOLLOW_A_STAGE}")) from None
        if "@" in name and places.has(name.rpartition("@")[0]):
            hint = "Steps are whole numbers, as in RUN@100 or RUN@100,200."
        elif "." in name and name.partition(".")[0] in schema.GROUPS:
            hint = f"An override is one word, as in {name}=VALUE."
        else:
            raise
        raise Refused(Problem(name, f"no such run or experiment. {hint}")) from refused


def _at_steps(word: str, parent: ParentRun, steps: list[int]) -> Iterator[Chosen]:
    saved, run = _saved_steps(word, parent), parent.status
    may_come = (step for step in steps if run.state in states.LIVE and step > max(saved, default=-1))
    if missing := sorted(set(steps).difference(saved, may_come)):
        which, has = some(list(map(str, missing))), some(list(map(str, saved[::-1])), 12)
        raise Refused(Problem(word, f"{run.id} has no complete checkpoint of step {which}. It has {has}."))
    return (Chosen(parent, step, step in saved) for step in steps)


def _saved_steps(word: str, parent: ParentRun) -> list[int]:
    """The steps of its checkpoints, oldest first. A parent that has ended without any is refused."""
    run = parent.status
    try:
        saved = call(run.tunnel, available_steps, run.results_dir, parent)
    except OSError as error:
        raise Refused(Problem(word, f"the checkpoints of {run.id} cannot be listed: {error}")) from error
    if not saved and run.state not in states.LIVE:
        torn = "A save that a crash may have torn counts once `launcher retry` has gone on from it."
        raise Refused(
            Problem(word, f"{run.id} has no complete checkpoint. If it saved one, see job.checkpoints. {torn}")
        )
    return saved


def _as_parent(found: sources.Found, endpoint_url: str | None) -> ParentRun:
    run, spec = found.run, found.spec
    if not spec:
        raise Refused(Problem(run.id, "its record cannot be read, so nothing can be made from it."))
    if not found.store:  # its results folder may have been moved since
        return ParentRun(run, replace(spec, results_dir=run.results_dir), query.history(run).launches[-1].generation)
    root, _, _, generation = found.place.rsplit("/", 3)
    return ParentRun(run, replace(spec, storage=Storage(root, endpoint_url)), int(generation))
