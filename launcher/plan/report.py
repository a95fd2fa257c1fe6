"""What planning finds, and the cache that lets the runs of a sweep share it."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from launcher.base.problems import Problem
from launcher.runs.needs import Need

T = TypeVar("T")
_CACHED = 4096


@dataclass
class Report:
    problems: list[Problem] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def refuse(self, key: str, message: str) -> None:
        self.problems.append(Problem(key, message))

    def add(self, other: "Report") -> None:
        self.problems += other.problems
        self.needs += other.needs
        self.notes += other.notes


def fingerprint(value: Any) -> bytes:
    """A cache key, equal only for values alike in order and type: 1 is not 1.0. Faster than repr; never loaded."""
    return pickle.dumps(value)


class Shared:
    """Builds a part of a run once for equal arguments, and repeats its findings to every run that uses it."""

    def __init__(self) -> None:
        self._built: dict[tuple[Any, bytes], tuple[Any, Report]] = {}

    def __call__(self, build: Callable[..., T], report: Report, *arguments: Any) -> T:
        key = (build, fingerprint(arguments))
        found = self._built.get(key)
        if found is None:
            if len(self._built) >= _CACHED:
                self._built.clear()
            own = Report()
            found = self._built[key] = build(own, *arguments), own
        report.add(found[1])
        value: T = found[0]
        return value
