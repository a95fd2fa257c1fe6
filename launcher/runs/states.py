"""The states of a run, and when it goes on by itself."""

from collections.abc import Mapping, Sequence
from typing import Optional

from launcher.base.codec import Word


class State(Word):
    """A run's state. They stand in the order in which they are counted for the user."""

    COMPLETED = "completed"
    RUNNING = "running"
    PENDING = "pending"
    STOPPED = "stopped"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"


LIVE = (State.PENDING, State.RUNNING)
MAYBE_LIVE = (*LIVE, State.UNKNOWN)
RESUMABLE = (State.FAILED, State.CANCELLED, State.INTERRUPTED)
ENDED = (State.COMPLETED, State.STOPPED, *RESUMABLE)
STUCK = ("stalled", "idle")  # the causes for which the worker stops a job, and counts it as failed
LOST_CONTEST = ("outranked", "diverged")  # the causes of a stopped run
PAUSED = "paused"  # the cause of an attempt that ended to wait for a comparison, and of its run while that is pending

MORE_MEMORY = "raise hardware.memory, or use fewer loader workers"


def may_retry(cause: Optional[str], earlier: Sequence[Optional[str]], retries: Mapping[str, int]) -> bool:
    """Whether a retry is left for this cause. `earlier` holds the causes of the launch's previous attempts."""
    return cause is not None and earlier.count(cause) < retries.get(cause, 0)


def when_gone(warned: Optional[str]) -> tuple[State, Optional[str]]:
    """The state and cause of an attempt whose worker died, perhaps while it was stopping the job."""
    if warned == State.CANCELLED:
        return State.CANCELLED, None
    return State.FAILED if warned in STUCK else State.INTERRUPTED, warned or "lost"


def when_cancelled(why: Optional[str]) -> tuple[State, Optional[str], Optional[str]]:
    """The state, cause and detail of a run with this text on its cancel mark. Early stopping uses that mark too."""
    cause, _, detail = (why or "").partition(": ")
    return (State.STOPPED, cause, detail) if cause in LOST_CONTEST else (State.CANCELLED, None, why)
