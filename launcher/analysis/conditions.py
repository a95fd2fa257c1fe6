"""The conditions of --where."""

import json
import operator
import re
from collections.abc import Sequence
from typing import Any

from launcher.analysis.results.table import canonical, is_number
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.config.files import scalar

# A score's name may hold an operator in brackets, as in acc[task=arc]>0.5.
_CONDITION = re.compile(r"((?:\[[^\]]*\]|[^=<>\[])+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    key: str
    operator: str
    wanted: str

    @property
    def choices(self) -> list[str]:
        return split_commas(self.wanted)

    def holds_for(self, values: Sequence[Any]) -> list[bool]:
        """For each run's value, whether it passes."""
        if compare := _ORDERS.get(self.operator):
            bound = scalar(self.wanted)
            return [is_number(number) and compare(number, bound) for number in map(_as_number, values)]
        matches = [_equal(values, word) for word in (self.wanted, *self.choices)]
        return [any(each) != (self.operator == "!=") for each in zip(*matches, strict=True)]


def parse(text: str) -> Condition:
    found = _CONDITION.fullmatch(text.strip())
    if not found:
        raise Refused(Problem("--where", f"{text} is not KEY=VALUE. It also takes !=, <, <=, > and >=, in quotes."))
    key, sign, wanted = found.groups()
    if sign in _ORDERS and not is_number(scalar(wanted)):
        raise Refused(Problem("--where", f"{text} needs one number after {sign}."))
    return Condition(key, "=" if sign == "==" else sign, wanted)


def split_commas(text: str) -> list[str]:
    """The parts between commas, other than commas in brackets."""
    return [part.strip() for part in re.split(r",(?![^\[]*\])", text)]


def as_text(value: Any) -> str:
    """A value as it can be typed in a condition."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return value if isinstance(value, str) else canonical(whole)


def _equal(values: Sequence[Any], word: str) -> list[bool]:
    meant = _meaning(word)
    exact = [as_text(value) == word or value == meant for value in values]
    if not is_number(meant) or any(value == word for value in values):  # version 1.10 is not 1.1, if a run has that
        return exact
    return [same or _as_number(value) == meant for same, value in zip(exact, values, strict=True)]


def _meaning(word: str) -> Any:
    if not word.startswith("["):
        return scalar(word)
    try:
        return json.loads(word)
    except ValueError:
        return [scalar(part.strip()) for part in word.strip("[]").split(",")]


def _as_number(value: Any) -> Any:
    """The number that a text spells, since variables and arguments hold theirs as text. Else the value."""
    return scalar(value) if isinstance(value, str) else value
