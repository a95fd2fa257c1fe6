"""What a command will do about a run."""

from dataclasses import dataclass
from typing import Optional

from launcher.runs.status import RunStatus

START, CONTINUE, RERUN, ADOPT, SKIP, LIVE, UNKNOWN = "start", "continue", "rerun", "adopt", "skip", "live", "unknown"
LAUNCHING = (START, CONTINUE, RERUN)


@dataclass(frozen=True)
class Decision:
    action: str
    status: RunStatus
    notes: tuple[str, ...] = ()
    problem: Optional[tuple[str, ...]] = None  # a key and a message
    generation: int = 1  # in the store
    backfill: bool = False  # it is skipped, but its store lacks some of what is now asked for
    reread: bool = False  # it is skipped, but metrics are now asked for that it was not launched with
