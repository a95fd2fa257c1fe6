"""A plan: the runs that a command asks for, as data."""

from dataclasses import dataclass, field
from typing import Optional

from launcher.base.problems import Problem
from launcher.runs.needs import Need
from launcher.runs.spec import RunSpec


@dataclass(frozen=True)
class Plan:
    runs: list[RunSpec]
    needs: dict[Need, list[int]]  # to indices in `runs`
    problems: list[Problem] = field(default_factory=list)  # nothing may start, or be written, unless this is empty
    notes: list[str] = field(default_factory=list)
    total: int = 0  # points; more than `runs` where some were repeated
    halt_after: Optional[int] = None
    run_of_point: list[int] = field(default_factory=list)  # indices in `runs`
    spent: float = 0.0  # by other runs that share the budget
