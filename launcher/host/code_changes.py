"""Compare the code that a run has had with the code that it would get now."""

from dataclasses import replace
from typing import Optional

from launcher.base.codec import Word
from launcher.host.decision import Action, Decision
from launcher.runs.folder import OLD_CODE, Code, Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.runs.status import RunStatus
from launcher.snapshots.versions import own_code

_UNPROVEN = (
    "its record does not show whether its code was today's, so --rerun-stale leaves it alone. "
    "If the code has changed, add --rerun"
)


class Freshness(Word):
    FRESH = "fresh"
    STALE = "stale"
    UNKNOWN = "unknown"


def freshness(code_id: str, today: Code) -> Freshness:
    if code_id.startswith(OLD_CODE):
        known = (verdict for old, new, verdict in today.old_verdicts if (old, new) == (code_id, today.id))
        return Freshness(next(known, Freshness.UNKNOWN))
    return Freshness.UNKNOWN if not code_id else Freshness.FRESH if code_id == today.id else Freshness.STALE


def code_that_ran(status: RunStatus, launch: Optional[Launch]) -> Optional[Code]:
    """The code of a run's last attempt. None if that is not recorded."""
    code = launch.code if launch else None
    if not (launch and code) or launch.adopted is not None:
        return code
    if status.completed_elsewhere:  # as its worker found, which ran nothing; only the store has told us of that code
        return Code("", id=code.earlier[-1]) if code.earlier else None
    if not status.attempt_count or status.code == code.shown_id:
        return code if status.attempt_count else None
    return next(reversed(_of_attempts(status)), None)  # it was launched again, and never started


def by_code(decision: Decision, ran: Optional[Code], today: Code, rerun_stale: bool) -> Decision:
    """The decision to skip, adopt or continue a run, once the code of its last attempt has been compared."""
    is_completed = decision.action != Action.CONTINUE  # or stopped for good
    found, note = freshness(ran.shown_id if ran else "", today), None
    if ran and found == Freshness.STALE:
        changed = f"the code has changed since the last attempt ({ran.shown_id} -> {today.id})"
        if rerun_stale and is_completed:
            return Decision(Action.RERUN, decision.status, (changed,), generation=decision.generation, is_stale=True)
        note = f"{changed}. " + ("--rerun-stale starts it afresh" if is_completed else "It goes on with the new code")
    elif found == Freshness.UNKNOWN:
        decision = replace(decision, code=ran) if ran else decision  # for control/preflight/old_code.py to judge
        note = _UNPROVEN if (rerun_stale and is_completed) or (ran and ran.digest != today.digest) else None
    elif ran and rerun_stale and is_completed and (others := [one for one in ran.earlier if one != ran.id]):
        note = f"its last attempt ran today's code, and earlier ones ran {', '.join(others)}. Only --rerun redoes it"
    return replace(decision, notes=(*decision.notes, note)) if note else decision


def to_record(batch: Code, spec: RunSpec, decision: Decision) -> Code:
    """The code of a new launch, with the ids that the run's attempts have had so far, here or as its store says."""
    code = own_code(batch, spec)
    codes = _of_attempts(decision.status) if decision.action == Action.CONTINUE else []
    codes += [decision.code] if decision.code else []
    if not (codes or code.old_verdicts):
        return code
    ids = (one for each in codes for one in (*each.earlier, each.shown_id) if one)
    named = [code.id if freshness(one, code) == Freshness.FRESH else one for one in ids]
    return replace(code, earlier=tuple(reversed(dict.fromkeys(reversed(named)))), old_verdicts=())


def _of_attempts(status: RunStatus) -> list[Code]:
    """The code of each launch that made an attempt."""
    folder = RunFolder(status.dir)
    launches = map(folder.launch, dict.fromkeys(attempt.launch for attempt in folder.attempts(status.attempt_count)))
    return [launch.code for launch in launches if launch and launch.code]
