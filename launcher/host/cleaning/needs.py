"""Which runs must stay because of others, and which mean nothing without a run that goes."""

import fnmatch
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Callable, Optional

from launcher.host.cleaning.known import Known, real_path
from launcher.runs.pending import is_pending
from launcher.runs.states import State
from launcher.snapshots.copies import parents


class Needs:
    """Who needs whom among some runs. `with_store` counts paths into a run's store, and not only into its folder."""

    def __init__(self, everyone: Sequence[Known], *, with_store: bool) -> None:
        self._with_store = with_store
        self._children: dict[str, list[Known]] = defaultdict(list)  # by the parent's id, and by its uid
        self._below: dict[str, list[Known]] = defaultdict(list)  # those given this path, or one below it
        self._given: dict[str, list[Known]] = defaultdict(list)
        for one in everyone:
            for name in {name for parent in one.parents for name in (parent.id, parent.uid) if name}:
                self._children[name].append(one)
            for path in one.paths:
                self._given[path].append(one)
            for folder in {folder for path in one.paths for folder in (path, *parents(path))}:
                self._below[folder].append(one)
        self._globs = [path for path in self._given if "*" in path or "?" in path]

    def children(self, run: Known) -> list[Known]:
        found = {one.place: one for name in (run.id, run.uid) for one in self._children.get(name, ())}
        return [one for one in found.values() if any(map(run.is_parent, one.parents))]

    def forks(self, run: Known) -> list[Known]:
        return [child for child in self.children(run) if child.is_fork]

    def readers(self, run: Known) -> Iterator[Known]:
        """Those whose job is given the run's folder, something in it, or its experiment's folder."""
        stored = [f"{run.storage.uri}/{run.key}"] if self._with_store and run.storage.uri and run.key else []
        for place in map(real_path, [run.place, *stored]):
            yield from self._below.get(place, ())
            if "/" in run.id:  # the runs of an experiment may all be told where it lies
                above = os.path.dirname(place)
                outside = self._given.get(above, ())
                yield from (one for one in outside if os.path.dirname(one.id) != os.path.dirname(run.id))
            for pattern in self._globs:
                parts, depth = pattern.split("/"), place.count("/") + 1
                if len(parts) >= depth and all(map(fnmatch.fnmatchcase, place.split("/"), parts)):
                    yield from self._given[pattern]

    def settle(
        self, named: Sequence[Known], held_back: Callable[[Known], Optional[str]], *, only_checkpoints: bool = False
    ) -> tuple[list[Known], dict[str, str]]:
        """The runs that go, children first, and by place why each of the other named ones stays.

        Completed scorers and previous children go with their parent. `held_back` gives reasons of a run's own.
        """
        going = {run.place: run for run in named}
        along: dict[str, str] = {}  # the place of what each one scored
        turn = [] if only_checkpoints else list(named)
        while turn:
            run = turn.pop()
            for child in self.children(run):
                goes_along = child.is_previous or (child.is_scorer and child.state == State.COMPLETED)
                if goes_along and child.place not in going:
                    going[child.place], along[child.place] = child, run.place
                    turn.append(child)
        kept = {place: why for place, run in going.items() if (why := held_back(run))}
        while True:
            going = {place: run for place, run in going.items() if place not in kept}
            users = {} if only_checkpoints else going  # a run that loses its checkpoints still needs its parent's
            more = {place: why for place, run in going.items() if (why := self._why(run, users, only_checkpoints))}
            more.update({place: "" for place in going if place in along and along[place] not in going})
            if not more:
                break
            kept.update(more)
        return self._children_first(going), {place: why for place, why in kept.items() if place not in along}

    def why_needed(self, run: Known) -> Optional[str]:
        """Why a run must stay if no other goes."""
        return self._why(run, {run.place: run}, only_checkpoints=False)

    def stranded(self, going: Sequence[Known]) -> list[Known]:
        """The pending children that cannot start, and lose all of their parents."""
        waiting = {one.place: one for run in going for one in self.children(run) if is_pending(one.id)}
        return [one for one in waiting.values() if _is_stranded(one, going)]

    def _why(self, run: Known, going: dict[str, Known], only_checkpoints: bool) -> Optional[str]:
        for child in (one for one in self.children(run) if one.place not in going):
            if child.is_live:
                return f"its child {child.id} is {child.state}"
            if child.is_previous and only_checkpoints:
                continue
            if is_pending(child.id):
                if run.state == State.COMPLETED and not _is_stranded(child, list(going.values())):
                    return f"{child.id} has yet to start from it. Retry that, or remove it too"
            elif child.state != State.COMPLETED:
                return f"its child {child.id} is {child.state}, and needs it to go on"
            elif child.is_fork and not only_checkpoints:
                return f"its fork {child.id} stays, whose curves and lineage begin with it"
            elif child.is_scorer and not only_checkpoints:
                return f"its scorer {child.id} stays"
        for reader in self.readers(run):
            is_itself = reader.place == run.place or (run.uid and reader.uid == run.uid)
            if not (is_itself or reader.place in going or _is_stranded(reader, list(going.values()))):
                return f"{reader.id} names it in its job.init_from, job.inputs or params"
        return None

    def _children_first(self, going: dict[str, Known]) -> list[Known]:
        """So that a command that is interrupted leaves no run without one that it needs."""
        ordered, seen = [], set()

        def add(run: Known) -> None:
            if run.place in going and run.place not in seen:
                seen.add(run.place)
                for user in (*self.children(run), *self.readers(run)):
                    add(user)
                ordered.append(run)

        for run in going.values():
            add(run)
        return ordered


def why_irreplaceable(old: Known, successor: Optional[Known]) -> Optional[str]:
    """Why a run that --rerun has replaced still holds the only result."""
    if successor and old.state == State.COMPLETED != successor.state:
        return f"it completed, and the run that replaced it is {successor.state}"
    return None


def _is_stranded(child: Known, going: Sequence[Known]) -> bool:
    if child.is_live or not is_pending(child.id):
        return False
    return {parent.id for parent in child.parents} <= {run.id for run in going}
