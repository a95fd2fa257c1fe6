"""What every store can do. Keys are relative paths with forward slashes, and a prefix always means a folder.

Every method retries transient faults a bounded number of times, and then raises StoreError with the fault as it was.
"Absent" is only ever answered when the store has said so. Methods may be called from several threads.
"""

from collections.abc import Mapping, Sequence
from typing import Callable, Optional, Protocol

from launcher.base.frozen import dataclass

Progress = Callable[[int], None]  # takes the bytes just moved
Seal = Callable[[dict[str, str]], Mapping[str, bytes]]  # makes small files of the SHA-256s of those sent, by key


class StoreError(OSError):
    """The store could not be asked, or refused."""


class Damaged(StoreError):
    """What the store holds is not what its manifest says, even after fetching it again."""


@dataclass(frozen=True)
class Item:
    key: str
    size: int
    version: str = ""  # changes when the content does
    sha256: Optional[str] = None  # where the store itself knows it


class Store(Protocol):
    uri: str  # with no trailing slash
    pace_s: float = 0.0  # how long a run should leave between its writes; 0 where writes are not rationed

    def check(self, *, write: bool) -> None:
        """Raise StoreError, naming the cause and the fix, if access is lacking. Creates nothing."""

    def children(self, prefix: str) -> list[str]:
        """The names of the files and folders directly in a folder; none if it is absent."""

    def items(self, prefix: str) -> list[Item]:
        """Every file below a folder, or the file of exactly that key. "" is the store's root."""

    def read(self, key: str) -> Optional[bytes]:
        """A small file, or None if it is absent."""

    def create(self, key: str, data: bytes) -> bool:
        """Write a small file that must not exist yet. Of racing callers with different data, one gets True."""

    def write(self, small: Mapping[str, bytes]) -> None:
        """Write small files in order, each atomically."""

    def upload(
        self, files: Mapping[str, str], seal: Seal, progress: Optional[Progress] = None, *, delete: Sequence[str] = ()
    ) -> None:
        """Send `files` (key to path), then write what `seal` makes of their SHA-256s: last, or in the same commit.

        The keys in `delete` go once all that is in: last, or in that commit too. One that is absent, or that this call
        writes, is passed over. If `seal` raises, nothing of its own is written and nothing is deleted.
        """

    def download(
        self, items: Sequence[Item], paths: Sequence[str], progress: Optional[Progress] = None, *, resume: bool = False
    ) -> list[Optional[str]]:
        """Fetch each item to its path, making folders. Returns the SHA-256 of what arrived, or None if it is absent.

        With `resume`, what lies at a path was left by a download of that same item, and need not be fetched again.
        """

    def delete(self, keys: Sequence[str]) -> None:
        """Delete files. Absent keys are no error."""

    def unfinished_uploads(self, prefix: str) -> list[int]:
        """The size of each thing that `abort_uploads` would drop."""
        return []

    def abort_uploads(self, prefix: str) -> None:
        """Drop what killed uploads left below a folder, unlisted but billed. Only for the folder's one writer."""
        return  # where the store has no call for it, as the Hub has not

    def hurry(self) -> None:
        """Stop waiting for turns to write, also in calls that wait now: the process is about to be killed."""
        return  # where writes are not rationed
