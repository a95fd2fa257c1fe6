"""The time that a search has used, against its limit, and the lines that show it."""

import contextlib
import json
import math
import time
from typing import Optional

from launcher.tune.search import OutOfTime
from launcher.tune.trial import OK, Setting, Trial

_SAY_EVERY_S = 10.0


class Progress:
    def __init__(self, limit_s: Optional[float], metrics_file: str) -> None:
        self._limit_s, self._metrics_file = limit_s or math.inf, metrics_file
        self._trials: list[Trial] = []
        self._began = self._said = time.monotonic()

    def finished(self, trial: Trial, *, earlier: bool) -> None:
        """Counts a trial. Those of earlier commands count too, so that a limit is one of the whole search."""
        self._trials.append(trial)
        self._began = time.monotonic()
        found = f"{trial.samples_per_s:,.1f} samples/s" if trial.samples_per_s else trial.outcome
        print(f"{_named(trial.setting)}: {found}{' (as before)' if earlier else ''}", flush=True)

    def is_out_of_time(self) -> bool:
        """Whether the limit is reached. Never before a trial has worked, since there would be nothing to recommend."""
        return self._used_s() >= self._limit_s and any(trial.outcome == OK for trial in self._trials)

    def check_time(self) -> None:
        if self.is_out_of_time():
            print(f"the time limit of {clock(self._limit_s)} is reached", flush=True)
            raise OutOfTime(self._limit_s)

    def starting(self, setting: Setting) -> None:
        self._began = time.monotonic()
        self._say(setting, "starting")

    def running(self, setting: Setting, step: Optional[float]) -> None:
        if time.monotonic() - self._said >= _SAY_EVERY_S:
            self._say(setting, "no step yet" if step is None else f"at step {step:g}")

    def _used_s(self) -> float:
        return sum(trial.seconds or 0 for trial in self._trials) + time.monotonic() - self._began

    def _say(self, setting: Setting, state: str) -> None:
        self._said, number, used_s = time.monotonic(), len(self._trials) + 1, self._used_s()
        limit = f" of {clock(self._limit_s)}" if self._limit_s < math.inf else ""
        print(f"  [{clock(used_s)}{limit}] trial {number}, {_named(setting)}, {state}", flush=True)
        # For `launcher status`, and for the table that follows several searches.
        with contextlib.suppress(OSError), open(self._metrics_file, "a") as file:
            print(json.dumps({"trial": number, "batch": setting.batch_size, "seconds": round(used_s)}), file=file)


def clock(seconds: float) -> str:
    """A duration in a form that --time-limit takes."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{rest}s" if not minutes else f"{minutes}m{rest:02}s" if rest else f"{minutes}m"


def _named(setting: Setting) -> str:
    return f"batch {setting.batch_size}" + ("" if setting.num_workers is None else f", workers {setting.num_workers}")
