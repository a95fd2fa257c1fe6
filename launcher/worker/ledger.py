"""The spending of one command's runs, with a file for each attempt so that no two writers meet."""

import os
import time

from launcher.base import records
from launcher.base.frozen import dataclass
from launcher.runs.folder import Attempt, Budget

_EVERY_S = 2.0


@dataclass(frozen=True)
class Entry:
    cost: float
    closed: bool = False


class Ledger:
    def __init__(self, budget: Budget, attempt: Attempt) -> None:
        self._budget, self._attempt = budget, attempt
        self._name = f"{os.urandom(8).hex()}.json"
        self._closed: dict[str, float] = {}
        self._due, self._is_spent = 0.0, False
        self._began = time.monotonic()  # which no change of the clock moves

    def is_spent(self) -> bool:
        if not self._is_spent and time.monotonic() >= self._due:
            began = time.monotonic()
            try:
                self._is_spent = self.enter() + self._others() >= self._budget.left
            except OSError:  # what we have spent ourselves is known all the same
                self._is_spent = self._own() >= self._budget.left
            self._due = began + max(_EVERY_S, 100 * (time.monotonic() - began))
        return self._is_spent

    def enter(self, *, closed: bool = False) -> float:
        """Write down what this attempt has cost so far, and return it."""
        cost = self._own()
        os.makedirs(self._budget.ledger, exist_ok=True)
        records.write(f"{self._budget.ledger}/{self._name}", Entry(cost, closed))
        return cost

    def _own(self) -> float:
        return (time.monotonic() - self._began) / 3600 * (self._attempt.hourly or 0.0)

    def _others(self) -> float:
        running = 0.0
        for name in os.listdir(self._budget.ledger):
            unread = name.endswith(".json") and name != self._name and name not in self._closed
            entry = records.read(f"{self._budget.ledger}/{name}", Entry) if unread else None
            if entry and entry.closed:
                self._closed[name] = entry.cost
            elif entry:
                running += entry.cost
        return running + sum(self._closed.values())
