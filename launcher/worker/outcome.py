"""Decide what an attempt's ending means."""

import json
import os
from typing import Any, Optional

from launcher.base.frozen import dataclass
from launcher.runs.spec import CompleteWhen
from launcher.runs.states import MORE_MEMORY, STUCK, State
from launcher.worker.command.values import fill_text

YIELD_EXIT = 75
_EXPLANATIONS = {
    "host_oom": f"it was killed for using too much memory; {MORE_MEMORY}",
    "stalled": "it was silent for longer than job.stall_timeout",
    "idle": "its GPUs did nothing for longer than job.idle_timeout",
}


@dataclass(frozen=True)
class EndingSigns:
    exit_code: int
    warned: Optional[str] = None
    complete: Optional[bool] = None  # None: the job has no complete_when, and did not report completion
    progressed: Optional[bool] = None  # wrote a newer checkpoint; None if the job declares none
    gpu_oom: bool = False
    oom_killed: bool = False


def classify(signs: EndingSigns) -> tuple[State, Optional[str]]:
    """The state and its cause. The first match wins."""
    if signs.warned == State.CANCELLED:
        return State.CANCELLED, None
    if signs.exit_code == 0 and (signs.complete or (signs.complete is None and not signs.warned)):
        return State.COMPLETED, None
    if signs.warned in STUCK:
        return State.FAILED, signs.warned
    cause = signs.warned or {0: "timeout", YIELD_EXIT: "yielded"}.get(signs.exit_code)
    if cause == "timeout" and signs.progressed is False:
        return State.FAILED, "no_progress"
    if cause:
        return State.INTERRUPTED, cause
    return State.FAILED, "gpu_oom" if signs.gpu_oom else "host_oom" if signs.oom_killed else "crash"


def file_says_complete(when: CompleteWhen, run_dir: str) -> bool:
    if when.file is None:
        return False
    path = os.path.join(run_dir, fill_text(when.file, {"dir": run_dir}))
    if when.key is None:
        return os.path.exists(path)
    try:
        with open(path, "rb") as file:
            value: Any = json.loads(file.read())
        for part in [when.key] if when.key in value else when.key.split("."):
            value = value[part]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return value.lower() not in ("", "false", "no", "0") if isinstance(value, str) else bool(value)


def explain(signs: EndingSigns, cause: Optional[str]) -> Optional[str]:
    """What to tell the user of a cause, if its name is not enough."""
    unmet = "it exited 0 with job.complete_when unmet"
    if cause == "no_progress":
        return f"{'it reached its time limit' if signs.warned else unmet}, and wrote no newer checkpoint"
    return unmet if cause == "timeout" and not signs.warned else _EXPLANATIONS.get(cause or "")
