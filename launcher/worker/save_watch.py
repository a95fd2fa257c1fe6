"""Follow a trainer's saves: copy each as soon as it looks whole, and hand it over once that is proven.

A trainer may delete or overwrite a checkpoint long before it has lain quiet for long enough to count as complete.
"""

import contextlib
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Optional

from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.held import Held, Stamps, discard, stamps_of
from launcher.storage.checkpoints.layouts import QUIET_S, Checkpoint, Memory, resume_order
from launcher.storage.checkpoints.pointers import pointers_to
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.metrics.collect import file_metrics, step_of
from launcher.worker.metrics.report_times import JUST_AFTER_S, ReportTimes
from launcher.worker.resume import checkpoints_on_disk
from launcher.worker.saves import PATIENCE_S, Save, age_s
from launcher.worker.sync.restless import is_closed

if TYPE_CHECKING:
    from launcher.worker.holding import Holding


class SaveWatch:
    def __init__(self, holding: "Holding", closed_file: str) -> None:
        """`closed_file` is one that nobody writes, to learn whether this disk can tell so."""
        self._holding, self._held = holding, holding.held
        self._directory = checkpoint_dir(holding.spec, holding.folder)
        self._can_tell = is_closed(closed_file) and os.stat(closed_file).st_dev == os.stat(self._directory).st_dev
        self._reports, self._memory = ReportTimes(holding.folder), Memory()
        self._sightings = self._noted = self._held.sightings()
        self._torn = set(self._sightings.doubted)  # by an earlier attempt
        self._open: list[Save] = []  # not proven yet, oldest first
        self._previous: dict[str, Save] = {}  # the last proven one of each series
        self._done = set(self._held.steps())
        self._stamps: dict[str, Stamps] = {}  # at the last look, by name
        self._lead: Optional[Checkpoint] = None  # of those without a step
        self._has_steps = False
        self.is_unsettled = False  # another look at once would tell more
        self.cost_s = 0.0  # of the last look, without copying

    def look(self, *, is_last: bool = False) -> None:
        started = time.monotonic()
        found = checkpoints_on_disk(self._holding.spec, self._holding.folder, memory=self._memory)
        self._reports.read()
        followed, earlier, self._stamps = self._to_follow(found), self._stamps, {}
        for one in followed:
            with contextlib.suppress(FileNotFoundError):
                self._stamps[one.name] = stamps_of(one)
        self.cost_s, self.is_unsettled = time.monotonic() - started, False
        for one in followed:
            if stamps := self._stamps.get(one.name):
                # Only files that were the same before and after it was inspected are those that were found complete.
                is_still = stamps == earlier.get(one.name)
                self.is_unsettled |= one.complete and not is_still and self._can_tell and self._is_closed(stamps)
                self._follow(one, stamps, one.complete and (is_still or is_last))
        for save in list(self._open):
            own = save.checkpoint
            save.is_over = save.is_over or not os.path.lexists(own.path)
            is_followed = own.step is not None and any(
                (one.step or 0) > own.step and one.modified_ns >= own.modified_ns for one in found
            )
            self._settle(save, is_followed)
        # Others take for complete whatever has lain quiet, so they must hear of what is still open or lacks files.
        sound = [save.version for save in self._open if not save.lacks_files_of(self._previous.get(_series(save)))]
        aging = (one for one in followed if one.complete and age_s(one) > QUIET_S / 2 and not self._is_done(one))
        versions = (Held(one.name, one.modified_ns) for one in aging if one.name in earlier)
        self._note([version for version in versions if version not in sound])

    def pause(self) -> None:
        """Give up what is not proven, since nobody waits any more."""
        for save in list(self._open):
            self._drop(save)
        self._note([])

    def end(self, exit_code: int, was_stopped: bool, ended_at: float) -> None:
        """Take the last look, and decide on what the job saved in its last moments."""
        if exit_code == 0 and not was_stopped:  # it could load what it resumed from
            self._torn = {one for one in self._torn if f"{self._directory}/{one.name}" != self._holding.resumed_from}
        self.look(is_last=True)
        for save in list(self._open):
            previous = self._previous.get(_series(save))
            is_clean = exit_code == 0 and not (was_stopped and previous) and not save.is_behind
            if (is_clean and not (save.is_over and save.lacks_files_of(previous))) or save.survives(previous, ended_at):
                self._hand_over(save)
            else:
                self._drop(
                    save,
                    "the job ended so soon after it that it may be torn. It counts once the job has gone on from it",
                )
                self._torn.add(save.version)
        self._note([])

    def _to_follow(self, found: list[Checkpoint]) -> list[Checkpoint]:
        """One checkpoint for each step that is not done, oldest first, and the chief one without a step."""
        ordered = resume_order(found)
        by_step = {one.step: one for one in reversed(ordered) if one.step is not None}
        self._has_steps = self._has_steps or bool(by_step)
        unnumbered = [one for one in ordered if one.step is None]
        lead = min([*filter(None, [self._lead]), *unnumbered], key=_rank, default=None)
        if lead and self._lead and lead.name != self._lead.name:
            for save in [save for save in self._open if save.checkpoint.step is None]:
                self._drop(save)
        self._lead = lead
        own = [one for one in unnumbered if lead and one.name == lead.name]
        return [*(by_step[step] for step in sorted(by_step) if step not in self._done), *own]

    def _follow(self, one: Checkpoint, stamps: Stamps, looks_whole: bool) -> None:
        """Open a save for a checkpoint that has become whole, or bring its open save up to date."""
        save = next((each for each in self._open if each.checkpoint.step == one.step and not each.is_over), None)
        before = save or (self._previous.get("") if one.step is None else None)
        if before and stamps.items() <= before.stamps.items():  # nothing is new, though some may have been deleted
            if save and stamps == save.stamps:
                self._copy(save)
            elif save and one.step is None:
                save.is_over = True
            return
        if save and one.step is None and save.is_rewritten_in(stamps, may_be_growing=not self._can_tell):
            save.is_over = True
            self._settle(save, False)  # before the next version's copy, which can take long
            save = None
        elif save and one.role <= save.checkpoint.role:
            save.is_behind = any(not naming.is_result(name) for name, _ in stamps.items() - save.stamps.items())
            if one.role == save.checkpoint.role and not stamps.keys() >= save.stamps.keys():
                return
        elif save:  # what is left of its step is a lesser model
            return
        is_written = self._can_tell and age_s(one) < PATIENCE_S and not (looks_whole and self._is_closed(stamps))
        if not looks_whole or is_written or self._is_done(one) or self._is_torn(one):
            return
        grown = Save(one, stamps, save.base if save else before.stamps if before and one.step is None else {})
        if self._copy(grown):
            if save:
                self._drop(save)
            self._open.append(grown)

    def _is_closed(self, stamps: Stamps) -> bool:
        return all(is_closed(f"{self._directory}/{name}") for name in stamps)

    def _is_done(self, one: Checkpoint) -> bool:
        return one.step in self._done or Held(one.name, one.modified_ns) == self._sightings.unnumbered

    def _is_torn(self, one: Checkpoint) -> bool:
        """Whether an earlier attempt left it in doubt. A job that goes on from it shows that it is whole."""
        version = Held(one.name, one.modified_ns)
        if version in self._torn and one.path == self._holding.resumed_from:
            reported = self._reports.step_at(time.time())
            has_gone_on = reported != self._reports.step_at(self._holding.began) and (reported or 0) > (one.step or 0)
            if has_gone_on or any(step > (one.step or 0) for step in self._open_steps()):
                self._torn.discard(version)
        return version in self._torn

    def _open_steps(self) -> list[int]:
        return [save.checkpoint.step for save in self._open if save.checkpoint.step is not None]

    def _copy(self, save: Save) -> bool:
        """Take the provisional copy, if it may be wanted and is not there. False if the save has just changed."""
        one = save.checkpoint
        if not save.draft and not save.has_failed:
            if self._has_steps if one.step is None else not self._holding.users_of(one.step, self._open_steps()):
                return True
            try:
                save.pointers = pointers_to(one)
                save.draft = self._held.copy_aside(one, save.stamps)
                return bool(save.draft)
            except FileNotFoundError:
                return False
            except OSError as error:
                self._holding.say_once(f"{one.name} cannot be held for the stages that wait for it: {error}")
                save.has_failed = True
        elif save.pointers and not save.pointers["trackers"]:  # they are written after the checkpoint
            with contextlib.suppress(OSError):
                save.pointers = pointers_to(one)
        return True

    def _settle(self, save: Save, is_followed: bool) -> None:
        """Hand a save over if it is proven, or drop it if it never can be."""
        previous = self._previous.get(_series(save))
        later = [one for one in self._open[self._open.index(save) + 1 :] if _series(one) == _series(save)]
        if save.lacks_files_of(previous) and any(one.is_over and one.written == save.written for one in later):
            previous = None  # the trainer saves fewer files from here on
        if save.is_proven(previous, is_followed=is_followed):
            self._hand_over(save)
        elif save.is_over and (save.is_behind or any(one.written > save.written for one in later)):
            self._drop(save, "it was gone before all of it could be copied")

    def _hand_over(self, save: Save) -> None:
        step, is_repeat = save.checkpoint.step, False
        if step is None:
            step, is_repeat = self._step_of(save), self._has_steps
            known = self._sightings.step if step is None else step
            self._sightings = replace(self._sightings, unnumbered=save.version, step=known)
        else:
            self._done.add(step)
        self._previous[_series(save)] = save
        if step is not None and save.draft and not is_repeat:
            self._holding.take(save, step)
        self._drop(save)

    def _step_of(self, save: Save) -> Optional[int]:
        """The step of a version that has none in its name. None if that can no longer be told."""
        holding, saved = self._holding, save.checkpoint.modified_ns / 1e9
        if holding.spec.files.init_from and not self._sightings.unnumbered and saved < holding.began:
            self._sightings = replace(self._sightings, step=holding.first_step)
            return None  # it is the one that the run was given
        if self._reports.known_from > saved + JUST_AFTER_S and self._reports.step_at(time.time()) is not None:
            holding.say_once(f"{save.checkpoint.name} was saved at an unknown step; stages begin with its next version")
            return None
        step: Optional[float] = self._reports.step_at(max(saved, self._reports.known_from))
        if step is None:
            step = step_of(file_metrics(holding.spec.reporting, holding.folder.path))
        return max(self._sightings.step, holding.first_step) + 1 if step is None else int(step)

    def _drop(self, save: Save, why: str = "") -> None:
        self._open.remove(save)
        if save.draft:
            discard(save.draft)
            if why:
                self._holding.say_once(f"no stage gets {save.checkpoint.name}: {why}")

    def _note(self, unproven: list[Held]) -> None:
        """Tell those who start the children what they cannot see on the disk."""
        doubted = sorted({*self._torn, *unproven}, key=lambda version: version.modified_ns)
        self._sightings = replace(self._sightings, doubted=tuple(doubted))
        if self._sightings != self._noted:
            self._held.note(self._sightings)
            self._noted = self._sightings


def _series(save: Save) -> str:
    """What a save shares with those that it should resemble."""
    one = save.checkpoint
    return "" if one.step is None else f"{one.role}:{one.kind}"


def _rank(one: Checkpoint) -> tuple[int, bool]:
    return one.role, naming.has_word(one.name, "best")
