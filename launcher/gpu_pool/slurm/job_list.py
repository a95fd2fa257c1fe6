"""A batch's jobs on the shared disk. A job is known by its number.

waiting/N           the request of a job that nobody has taken
taken/JOB/N         one that this Slurm job has. Taking is a rename, so of two allocations exactly one wins
ended/N             its Ending
counts/NAME         a byte for each time that something has happened
logs/N.out, N.err   all that is left once the batch is over
"""

import contextlib
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

from launcher.base import records
from launcher.gpu_pool.live_job import Ending

_TEMPORARY = ("waiting", "taken", "ended", "counts")


@dataclass(frozen=True)
class JobList:
    path: Path

    def create(self) -> None:
        for name in (*_TEMPORARY, "logs"):
            (self.path / name).mkdir(parents=True)

    def clear(self) -> None:
        for name in _TEMPORARY:
            shutil.rmtree(self.path / name, ignore_errors=True)

    def add(self, number: int, request: bytes) -> None:
        (self.path / f"waiting/{number}").write_bytes(request)

    def numbers(self, place: str) -> list[int]:
        return sorted(int(name) for name in records.listing(f"{self.path}/{place}") if name.isdecimal())

    def take(self, number: int, holder: str) -> bytes | None:
        """The job's request, unless another allocation was quicker."""
        taken = self.path / f"taken/{holder}/{number}"
        with contextlib.suppress(FileNotFoundError):  # NFS also says so if it has had to ask twice
            taken.parent.mkdir(exist_ok=True)
            (self.path / f"waiting/{number}").rename(taken)
        return taken.read_bytes() if taken.exists() else None

    def unfinished(self, holder: str) -> list[int]:
        return sorted(set(self.numbers(f"taken/{holder}")) - set(self.numbers("ended")))

    def give_back(self, holder: str) -> None:
        for number in self.unfinished(holder):
            with contextlib.suppress(FileNotFoundError):
                (self.path / f"taken/{holder}/{number}").rename(self.path / f"waiting/{number}")

    def end(self, number: int, holder: str, ending: Ending) -> None:
        records.write_bytes(f"{self.path}/ended/{number}", pickle.dumps(ending))
        (self.path / f"taken/{holder}/{number}").unlink(missing_ok=True)

    def ending(self, number: int) -> Ending:
        ending: Ending = pickle.loads((self.path / f"ended/{number}").read_bytes())
        return ending

    def count(self, event: str) -> int:
        """Note that something has happened, and return how often it has."""
        with open(self.path / "counts" / event, "ab") as file:
            file.write(b".")
            return file.tell()

    def log(self, number: int, stream: str) -> Path:
        return self.path / f"logs/{number}.{stream}"
