"""Split what a run has spent by what became of the work."""

from collections.abc import Sequence
from typing import Optional

from launcher.base.codec import Word
from launcher.base.frozen import dataclass
from launcher.runs.folder import Attempt
from launcher.runs.states import MAYBE_LIVE, State


class Share(Word):
    KEPT = "kept"
    REDONE = "redone"
    FAILED = "failed"
    STOPPED = "stopped_early"
    LIVE = "live"
    IDLE = "idle"  # the empty slots of its allocations


@dataclass(frozen=True)
class Amount:
    hours: float = 0.0  # on the clock
    gpu_hours: float = 0.0
    cost: Optional[float] = 0.0  # None: unknown

    def __add__(self, other: "Amount") -> "Amount":
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Amount(self.hours + other.hours, self.gpu_hours + other.gpu_hours, cost)

    def times(self, factor: float) -> "Amount":
        return Amount(self.hours * factor, self.gpu_hours * factor, None if self.cost is None else self.cost * factor)


@dataclass(frozen=True)
class Split:
    shares: dict[str, Amount]  # by Share; only those that it has
    longest_redone_s: float = 0.0  # in one attempt


def share_of(state: State) -> Share:
    """Where the work goes that a run in this state has not lost. Any ending short of the end is an early stop."""
    if state in MAYBE_LIVE:
        return Share.LIVE
    return {State.COMPLETED: Share.KEPT, State.FAILED: Share.FAILED}.get(state, Share.STOPPED)


def split(attempts: Sequence[Attempt], state: State, gpu_hours: float, cost: Optional[float]) -> Split:
    """Split a run's totals. Each attempt must have its `ended`, and its `resumed_saved_at` if it resumed.

    It goes from the last attempt to the first. Each has what the totals before the next one exceed its own by, so the
    parts add up even where a record between them is damaged.
    """
    outcome, shares, longest_s = share_of(state), dict[str, Amount](), 0.0
    kept_until = float("inf")  # what was done later than this, a later attempt did not go on from
    for attempt in reversed(attempts):
        is_first = attempt is attempts[0]
        gpu_hours_before = 0.0 if is_first else min(gpu_hours, attempt.earlier_gpu_hours)
        cost_before = 0.0 if is_first else min(cost or 0.0, attempt.earlier_cost or 0.0)
        length_s = max(0.0, (attempt.ended or attempt.started) - attempt.started)
        whole = Amount(length_s / 3600, gpu_hours - gpu_hours_before, None if cost is None else cost - cost_before)
        gpu_hours, cost = gpu_hours_before, None if cost is None else cost_before

        kept_s = min(length_s, max(0.0, kept_until - attempt.started))
        kept = kept_s / length_s if length_s else 1.0
        # Saving more often would not have helped a run that fails every time, or before its first save.
        is_futile = attempt.state == State.FAILED and (outcome == Share.FAILED or not kept_s)
        lost_to = Share.FAILED if is_futile else Share.REDONE
        for share, factor in ((outcome, kept), (lost_to, 1 - kept)):
            if factor:
                shares[share] = shares.get(share, Amount()) + whole.times(factor)
        if lost_to == Share.REDONE:
            longest_s = max(longest_s, length_s - kept_s)
        if attempt.command:  # one that started no job says nothing of what can be resumed
            kept_until = min(kept_until, attempt.resumed_saved_at or 0.0)
    return Split(shares, longest_s)
