"""Copies of a run's checkpoints that its children read, out of the trainer's reach.

.launcher/held/<the run's uid>/
    STEP/         the checkpoint, as it lay in the checkpoint folder
    STEP.json     written last. It stays when the copy is released, so that no step is taken twice
    STEP.users/   a file for each stage that still needs the copy
    sightings     what only the worker that watched the saves can know
"""

import contextlib
import os
import shutil
import tempfile
import time
from typing import Any, Optional

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS
from launcher.storage import transfer
from launcher.storage.checkpoints import naming
from launcher.storage.checkpoints.layouts import Checkpoint
from launcher.storage.checkpoints.pointers import pointers_to, restore_pointers
from launcher.storage.stores.common import stamp

HELD = f"{RECORDS}/held"
# A larger checkpoint with a step in its name is hard-linked. That outlasts deletion, though not an overwrite.
_MOST_COPIED = 256 << 20
_DRAFT, _WORKERS_DRAFT = ".draft-", ".draft-watched-"
_ABANDONED_S = 24 * 3600

Stamps = dict[str, tuple[int, int]]  # each file's size and time, by its path from the checkpoint folder
Pointers = dict[str, Any]


@dataclass(frozen=True)
class Held:
    name: str
    modified_ns: int


@dataclass(frozen=True)
class Sightings:
    unnumbered: Optional[Held] = None  # the latest version of a checkpoint without a step in its name
    step: int = 0  # that version's
    doubted: tuple[Held, ...] = ()  # they look complete, but their save was not seen to end


@dataclass(frozen=True)
class HeldFolder:
    results_dir: str
    uid: str

    @property
    def path(self) -> str:
        return f"{self.results_dir}/{HELD}/{self.uid}"

    def steps(self) -> list[int]:
        return sorted(int(name.removesuffix(".json")) for name in records.listing(self.path) if name.endswith(".json"))

    def record(self, step: int) -> Optional[Held]:
        return records.read(f"{self.path}/{step}.json", Held)

    def checkpoint(self, step: int) -> Optional[str]:
        """The path of a step's copy. None if there is none, or no longer."""
        held = self.record(step)
        path = held and f"{self.path}/{step}/{held.name}"
        return path if path and os.path.exists(path) else None

    def sightings(self) -> Sightings:
        return records.read(f"{self.path}/sightings", Sightings) or Sightings()

    def note(self, sightings: Sightings) -> None:
        os.makedirs(self.path, exist_ok=True)
        records.write(f"{self.path}/sightings", sightings)

    def copy_aside(self, checkpoint: Checkpoint, watched: Optional[Stamps] = None) -> Optional[str]:
        """Copy a checkpoint into a new draft folder, and return that. None if it changed or went meanwhile.

        The run's own worker gives the files as it has `watched` them.
        """
        os.makedirs(self.path, exist_ok=True)
        draft = f"{tempfile.mkdtemp(prefix=_WORKERS_DRAFT if watched else _DRAFT, dir=self.path)}/copy"
        try:
            if _copy(checkpoint, watched or stamps_of(checkpoint), draft):
                return draft
        except FileNotFoundError:
            pass
        except OSError:
            discard(draft)
            raise
        discard(draft)
        return None

    def clear_drafts(self) -> None:
        """Remove what killed processes have left. Call it only while no worker watches the run."""
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                is_old = entry.name.startswith(_DRAFT) and time.time() - entry.stat().st_mtime > _ABANDONED_S
                if is_old or entry.name.startswith(_WORKERS_DRAFT):
                    shutil.rmtree(entry.path, ignore_errors=True)

    def publish(self, draft: str, checkpoint: Checkpoint, step: int, pointers: Optional[Pointers] = None) -> None:
        """Make a draft the copy of this step, unless there is one. `pointers` are its trackers, if read earlier."""
        with contextlib.suppress(FileNotFoundError):  # the trainer has removed its whole folder
            restore_pointers(pointers or pointers_to(checkpoint), draft, as_if_in=f"{self.path}/{step}")
        try:
            os.rename(draft, f"{self.path}/{step}")
        except OSError:
            if not os.path.isdir(f"{self.path}/{step}"):
                raise
        discard(draft)
        if not self.checkpoint(step):
            records.write(f"{self.path}/{step}.json", Held(checkpoint.name, checkpoint.modified_ns))

    def use(self, step: int, user: str) -> None:
        os.makedirs(f"{self.path}/{step}.users", exist_ok=True)
        records.touch(f"{self.path}/{step}.users/{user}")

    def release(self, step: int, user: str) -> None:
        """Remove the copy, if this was its last user."""
        with contextlib.suppress(OSError):
            os.unlink(f"{self.path}/{step}.users/{user}")
            os.rmdir(f"{self.path}/{step}.users")
            going = tempfile.mkdtemp(prefix=_DRAFT, dir=self.path)
            os.rename(f"{self.path}/{step}", f"{going}/copy")  # so that nobody finds half of it
            if os.path.exists(f"{self.path}/{step}.users"):  # a new user may have found it just before
                with contextlib.suppress(OSError):  # or has missed it, and made another
                    os.rename(f"{going}/copy", f"{self.path}/{step}")
            shutil.rmtree(going)


def discard(draft: str) -> None:
    shutil.rmtree(os.path.dirname(draft), ignore_errors=True)


def stamps_of(checkpoint: Checkpoint) -> Stamps:
    files = transfer.local_files(checkpoint.directory, checkpoint.members)
    return {name: stamp(file) for name, file in files.items() if not naming.is_temporary(name)}


def _copy(checkpoint: Checkpoint, stamps: Stamps, target: str) -> bool:
    """Copy the checkpoint's files. Returns whether they are those of the version that was found."""
    if max((at for _, at in stamps.values()), default=None) != checkpoint.modified_ns:
        return False
    size = sum(size for size, _ in stamps.values())
    sources = {name: _linked(f"{checkpoint.directory}/{name}", f"{target}/{name}") for name in stamps}
    is_linked = checkpoint.step is not None and all(source == f"{target}/{name}" for name, source in sources.items())
    if not (is_linked and size > _MOST_COPIED):
        try:
            transfer.require_space(target, 2 * size)  # the trainer's next save must fit too
        except OSError:
            if not is_linked:
                raise
        else:
            for name, source in sources.items():
                shutil.copy2(source, f"{target}.part")
                if stamp(source) != stamps[name]:
                    return False
                os.replace(f"{target}.part", f"{target}/{name}")
    return all(stamp(source) == stamps[name] for name, source in sources.items() if source == f"{target}/{name}")


def _linked(file: str, link: str) -> str:
    """Link a file if that is possible, and return the path to read."""
    os.makedirs(os.path.dirname(link), exist_ok=True)
    return link if transfer.try_link(file, link) else file
