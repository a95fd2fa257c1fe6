"""Keep a run's checkpoints and a store in step."""

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Callable, Optional

from launcher.runs.folder import RunFolder
from launcher.runs.spec import RunSpec
from launcher.storage.checkpoints import keeping, naming, stored_checkpoints
from launcher.storage.checkpoints.layouts import Checkpoint, Memory, resume_order
from launcher.storage.checkpoints.pins import is_pinned, read_pins
from launcher.storage.checkpoints.pointers import named_best
from launcher.storage.checkpoints.pushing import Along, push_checkpoint
from launcher.storage.checkpoints.stored_checkpoints import Copy, Stored
from launcher.storage.stores.protocol import Damaged, Progress, Store
from launcher.worker.command.values import checkpoint_dir
from launcher.worker.metrics.scores import Scores
from launcher.worker.resume import checkpoints_on_disk, is_newer, newest_checkpoint
from launcher.worker.starting_point import is_given
from launcher.worker.sync.restless import RestlessSaves

_ON_DISK = "on disk:"  # starts the key of what is not stored yet


class CheckpointSync:
    def __init__(self, spec: RunSpec, folder: RunFolder, store: Store, prefix: str, say: Callable[[str], None]) -> None:
        self._spec, self._folder, self._store, self._prefix, self._say = spec, folder, store, prefix, say
        self._directory, self._staging = checkpoint_dir(spec, folder), folder.own("staging")
        self._objective = spec.reporting.objective
        self._scores = Scores(spec.reporting, folder, self._objective.metric) if self._objective else None
        self._known: Optional[dict[str, Copy]] = None  # only we write there, so one listing lasts
        self._sent: set[tuple[object, ...]] = set()
        self._damaged: set[str] = set()
        self._pins: frozenset[str] = frozenset()  # as last read; forks add to them at any time
        self._memory: Memory = {}
        self._restless = RestlessSaves()
        self._bests: dict[tuple[str, int], Optional[str]] = {}
        self._scoring = threading.RLock()

    def restore(self) -> bool:
        """Bring to the disk the highest complete step, and what belongs beside it. Returns whether a step was fetched.

        A store that cannot be listed raises.
        """
        listed = self._listed()
        local, fetched = newest_checkpoint(self._spec, self._folder)[0], False
        for stored in resume_order(listed):
            if local and (stored.role > local.role or (stored.role == local.role and not is_newer(stored, local))):
                break
            if not stored.complete:
                self._say(f"passing over {stored.name} in {self._store.uri}: its upload is incomplete")
            elif self._fetch(stored, pointed_at=True):
                local, fetched = newest_checkpoint(self._spec, self._folder)[0], True
                if local and local.name == stored.name:
                    break
        if self._damaged and not local:
            where = f"{self._store.uri}/{self._prefix}"
            raise Damaged(f"every checkpoint in {where} is damaged. To start from zero, add --rerun")
        whole = {name for each in self.on_disk(settled=True) for name in each.members}
        for stored in keeping.spared(self._listed(), 1, self._objective):
            if stored.name not in whole and not os.path.lexists(os.path.join(self._directory, stored.name)):
                self._fetch(stored, pointed_at=False)
        return fetched

    def on_disk(self, *, settled: bool) -> list[Checkpoint]:
        """The complete checkpoints on disk, oldest first."""
        return [each for each in self.look(settled=settled) if each.complete]

    def look(self, *, settled: bool) -> list[Checkpoint]:
        """All checkpoints on the disk, complete or not, oldest first."""
        if settled:
            return checkpoints_on_disk(self._spec, self._folder)
        return self._restless.vouch(checkpoints_on_disk(self._spec, self._folder, settled=False, memory=self._memory))

    def unsent(self, found: list[Checkpoint], *, all_of_them: bool) -> list[Checkpoint]:
        """The checkpoints to upload, first what a resume needs. What storage.keep would drop is left out."""
        found = [*resume_order(found), *(each for each in found if each.role == naming.PART)]
        if not self._spec.storage.uri:  # the run's own folder keeps only what the trainer overwrites in place
            found = [each for each in found[:1] if each.step is None and os.path.isfile(each.path)]
        if self._spec.program.init_args is not None:  # on another machine, it would pass for one of the job's own
            found = [each for each in found if not is_given(each, self._folder)]
        listed = self._listed()
        there = {(each.name, each.modified_ns, each.others) for each in listed if each.complete} | self._sent
        new = [each for each in found if (each.name, each.modified_ns, each.others) not in there]
        # Where writes are rationed, they go to the newest and the best until the run has completed.
        keep = 1 if self._store.pace_s and not all_of_them else self._spec.storage.keep
        if not (new and keep):
            return new
        after = self._with(listed, new)
        wanted = {each.key for each in keeping.spared(after, keep, self._objective)}
        wanted.update(each.key for each in after if is_pinned(each, self._pins))
        return [each for each in new if _ON_DISK + each.name in wanted]

    def send(
        self,
        checkpoint: Checkpoint,
        small: Callable[[], Mapping[str, bytes]] = dict,
        progress: Optional[Progress] = None,
    ) -> bool:
        """Store it, write `small`, and prune. False if it changed or vanished meanwhile."""
        keep, key = self._spec.storage.keep, _ON_DISK + checkpoint.name
        after = self._with(self._listed(), [checkpoint])
        going = stored_checkpoints.to_prune(after, keep, self._objective) if keep else []
        replaced = [each for each in self._listed() if each.name in checkpoint.members]
        self._read_pins([*going, *replaced])
        pruned = [each for each in going if each.key != key and not is_pinned(each, self._pins)]
        scores = {each.name: each.metrics for each in keeping.spared(after, keep or 2, self._objective) if each.metrics}
        try:
            sent = push_checkpoint(
                self._store, self._prefix, checkpoint, staging=self._staging, progress=progress, known=self._known,
                metrics=next(each.metrics for each in after if each.key == key),
                along=Along({"scores": scores}, pruned, small, self._pins),
            )  # fmt: skip
        except OSError:
            self._known = None  # the store may have done more than it said
            raise
        if not sent:
            return False
        self._damaged.discard(sent.key)
        self._sent.add((checkpoint.name, checkpoint.modified_ns, checkpoint.others))
        if self._spec.storage.uri:
            self._say(f"stored {checkpoint.name} in {self._store.uri}")
        return True

    def prune(self) -> None:
        """Delete what storage.keep does not spare. Call it at the end, when the last scores are in."""
        if keep := self._spec.storage.keep:
            going = stored_checkpoints.to_prune(self._listed(), keep, self._objective)
            self._read_pins(going)
            if going := [each for each in going if not is_pinned(each, self._pins)]:
                self._known = None
                stored_checkpoints.delete_checkpoints(self._store, going)

    def stored_names(self) -> set[str]:
        return {each.name for each in self._listed() if each.complete}

    def _read_pins(self, going: list[Stored]) -> None:
        """Ask the store what has been forked, if any of these would otherwise be deleted."""
        if self._spec.storage.uri and not all(is_pinned(each, self._pins) for each in going):
            self._pins = read_pins(self._store, self._prefix)

    def _fetch(self, stored: Stored, *, pointed_at: bool) -> bool:
        try:
            stored_checkpoints.pull_checkpoint(
                self._store, stored, self._directory, staging=self._staging, pointed_at=pointed_at
            )
        except Damaged as error:
            self._say(f"passing over {stored.name} in {self._store.uri}: {error}")
            self._damaged.add(stored.key)
            return False
        self._say(f"fetched {stored.name} from {self._store.uri}")
        return True

    def _listed(self) -> list[Stored]:
        """What the store holds, oldest first. A trainer may evaluate a step after saving it, so scores are fresh."""
        known = self._known
        if known is None:
            known = self._known = {
                copy.stored.key: copy for copy in stored_checkpoints.copies_in(self._store, self._prefix)
            }
        with self._scoring:
            if self._scores and (known or self._spec.storage.uri):
                self._scores.refresh()
        listed = stored_checkpoints.listed(list(known.values()))
        return [self._scored(each) for each in listed if each.key not in self._damaged]

    def _with(self, listed: list[Stored], new: list[Checkpoint]) -> list[Stored]:
        """What the store would hold with these in it."""
        replaced = {name for each in new for name in each.members}
        coming = [
            Stored(
                each.name, _ON_DISK + each.name, each.step, True, 0, modified_ns=each.modified_ns, others=each.others,
                role=each.role, shape=each.shape, best=self._named_best(each),
            )
            for each in new
        ]  # fmt: skip
        staying = (each for each in listed if each.name not in replaced)
        return stored_checkpoints.oldest_first([*staying, *map(self._scored, coming)])

    def _named_best(self, checkpoint: Checkpoint) -> Optional[str]:
        version = checkpoint.name, checkpoint.modified_ns
        if version not in self._bests:
            self._bests[version] = named_best(checkpoint)
        return self._bests[version]

    def _scored(self, stored: Stored) -> Stored:
        with self._scoring:
            value = self._scores.of(stored.name, stored.step, stored.modified_ns) if self._scores else None
        if value is None or not self._objective:
            return stored
        return replace(stored, metrics={self._objective.metric: value})
