"""What a command will do about a run."""

from typing import Optional

from launcher.base.codec import Word
from launcher.base.frozen import dataclass
from launcher.runs.folder import Code
from launcher.runs.states import State
from launcher.runs.status import RunStatus


class Action(Word):
    START = "start"
    CONTINUE = "continue"
    RERUN = "rerun"
    ADOPT = "adopt"
    SKIP = "skip"
    LIVE = "live"
    UNKNOWN = "unknown"
    WAIT = "wait"  # a pending child
    TAKEN = "taken"  # a different run has the folder; deciding goes on with the next one, so no command sees this


LAUNCHING = (Action.START, Action.CONTINUE, Action.RERUN)


@dataclass(frozen=True)
class Intent:
    """What a command brings to its decisions, beside the runs."""

    code: Code
    rerun: bool = False
    rerun_stale: bool = False


@dataclass(frozen=True)
class Decision:
    action: Action
    status: RunStatus
    notes: tuple[str, ...] = ()
    problem: Optional[tuple[str, ...]] = None  # a key and a message
    generation: int = 1  # in the store
    backfill: bool = False  # it is skipped, but its store lacks some of what is now asked for
    reread: bool = False  # it is skipped, but metrics are now asked for that it was not launched with
    uid: str = ""  # where the store has one for it
    code: Optional[Code] = None  # of its last attempt, where that comes from the store or has no id
    is_stale: bool = False  # it starts afresh because its code differs
    count: int = 1  # of the runs that a pending child will start

    @property
    def is_skipped_as_completed(self) -> bool:
        return self.action == Action.SKIP and not self.problem and self.status.state == State.COMPLETED
