"""The states of a run, and when it goes on by itself."""

from collections.abc import Mapping, Sequence
from typing import Optional

PENDING = "pending"
RUNNING = "running"
COMPLETED = "completed"
FAILED = "failed"
CANCELLED = "cancelled"
INTERRUPTED = "interrupted"
UNKNOWN = "unknown"

ALL = (COMPLETED, RUNNING, PENDING, FAILED, INTERRUPTED, CANCELLED, UNKNOWN)
LIVE = (PENDING, RUNNING)
RESUMABLE = (FAILED, CANCELLED, INTERRUPTED)

MORE_MEMORY = "raise hardware.memory, or use fewer loader workers"


def may_retry(cause: Optional[str], earlier: Sequence[Optional[str]], retries: Mapping[str, int]) -> bool:
    """`earlier` holds the causes that ended the previous attempts of the same launch."""
    return cause is not None and earlier.count(cause) < retries.get(cause, 0)


def when_gone(warned: Optional[str]) -> tuple[str, Optional[str]]:
    """The state and cause of an attempt whose worker died, perhaps while it was stopping the job."""
    if warned == CANCELLED:
        return CANCELLED, None
    return FAILED if warned == "stalled" else INTERRUPTED, warned or "lost"
