"""A pack: a list of runs, and the allocations that take from it.

.launcher/packs/<token>/
    waiting/ENTRY           a run that nobody has taken. Entries are taken in the order of their names
    taken/JOB/ENTRY         a run that this job has. Taking is a rename, so of two allocations exactly one wins
    slices/JOB.N.json       what the job had and used during its Nth stay on a node
    listed/ID.json          how many runs were listed at once. They share the cost of idle slots
"""

import contextlib
import os
import time
from typing import Optional, TypeVar

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import RECORDS, Launch, RunFolder
from launcher.runs.sweep import Member

T = TypeVar("T")
_AHEAD, _IN_TURN = "0", "1"


@dataclass(frozen=True)
class Slice:
    """One stay of an allocation on a node. A share is of its GPUs, or of its slots if it has no GPU."""

    job_id: str
    host: str
    started: float
    seen: float  # when this was written
    gpus: int
    hourly: Optional[float] = None  # the price of the whole
    runs: int = 0  # at that moment
    share_used: float = 0.0  # at that moment
    idle_s: float = 0.0  # the unused share, summed over time
    has_ended: bool = False


@dataclass(frozen=True)
class Listed:
    runs: int
    run_share: float  # of an allocation, on average
    jobs_per_gpu: int


@dataclass(frozen=True)
class PackFolder:
    results_dir: str
    token: str

    @property
    def path(self) -> str:
        return f"{self.results_dir}/{RECORDS}/packs/{self.token}"

    def create(self) -> None:
        for name in ("waiting", "taken", "slices", "listed"):
            os.makedirs(f"{self.path}/{name}", exist_ok=True)

    def add(self, member: Member, *, needs_gpus: bool, ahead: bool) -> None:
        order = f"{_AHEAD if ahead else _IN_TURN}{time.time_ns():020}-{os.urandom(2).hex()}"
        records.write(f"{self.path}/waiting/{order}.{'gpu' if needs_gpus else 'cpu'}", member)

    def entries(self, holder: Optional[str] = None) -> list[str]:
        """Those that wait, in order, or those that a job has."""
        return [name for name in records.listing(self._place(holder)) if name.endswith((".gpu", ".cpu"))]

    def holders(self) -> list[str]:
        return [job_id for job_id in records.listing(f"{self.path}/taken") if self.entries(job_id)]

    def launch_of(self, entry: str, holder: Optional[str] = None) -> Optional[Launch]:
        """The entry's launch, unless the entry is gone, or its run has ended or gone to another command."""
        member = records.read(f"{self._place(holder)}/{entry}", Member)
        if not member:
            return None
        folder = RunFolder(f"{self.results_dir}/{member.id}")
        listing, launch = folder.look(), folder.launch(member.launch)
        if not (launch and launch.owner and launch.owner.pack == self.token) or listing.launch != member.launch:
            return None
        last = folder.attempt(listing.attempt)
        has_ended = last and last.has_ended_launch(member.launch)
        return None if has_ended or listing.completed or listing.marked("cancel") else launch

    def take(self, entry: str, holder: str) -> bool:
        os.makedirs(self._place(holder), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # NFS also says so if it has had to ask twice
            os.rename(f"{self._place(None)}/{entry}", f"{self._place(holder)}/{entry}")
        return os.path.exists(f"{self._place(holder)}/{entry}")

    def give_back(self, entry: str, holder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self._place(holder)}/{entry}", f"{self._place(None)}/{_AHEAD}{entry[1:]}")

    def strike(self, entry: str, holder: Optional[str] = None) -> None:
        records.remove(f"{self._place(holder)}/{entry}")

    def slices(self) -> list[Slice]:
        return sorted(_read_all(f"{self.path}/slices", Slice), key=lambda each: each.started)

    def note_listed(self, listed: Listed) -> None:
        with contextlib.suppress(OSError):  # no run needs it
            records.write(f"{self.path}/listed/{os.urandom(8).hex()}.json", listed)

    def listed(self) -> list[Listed]:
        return _read_all(f"{self.path}/listed", Listed)

    def _place(self, holder: Optional[str]) -> str:
        return f"{self.path}/taken/{holder}" if holder else f"{self.path}/waiting"


def needs_gpus(entry: str) -> bool:
    return entry.endswith(".gpu")


def _read_all(folder: str, kind: type[T]) -> list[T]:
    names = (name for name in records.listing(folder) if name.endswith(".json"))
    return [found for name in names if (found := records.read(f"{folder}/{name}", kind))]
