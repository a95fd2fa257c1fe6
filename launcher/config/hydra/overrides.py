"""Hydra's override grammar, and also the values that it takes only inside quotes: ~/données, epoch=3, f(x)."""

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.base.secrets import is_secret, masked
from launcher.config.hydra.quoting import BARE_WORD, quote
from launcher.config.schema import SAMPLING
from launcher.config.values import MAX_DEPTH, Spelled, leaves, plain, shown, spell

MAX_POINTS = 100_000

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([^\s=+~][^\s=]*)(?:=(.*))?", re.DOTALL)
_CALL = re.compile(r"(\w+)\s*\(.*", re.DOTALL)
_ENTRY = re.compile(r"""('[^']*'|"[^"]*"|(?:\\.|[^\\:])*):(.*)""", re.DOTALL)
_ESCAPED = re.compile(r"""\\([\\()\[\]{}:=,'"\s])""")  # before anything else, a backslash is itself
_FUNCTIONS = ("choice", "range", "interval", "glob", "sort", "shuffle", "tag", "int", "float", "str", "bool")
_INT = re.compile(r"-?(0|[1-9][0-9]{0,400})")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?e-?(0|[1-9][0-9]*))")


@dataclass(frozen=True)
class Setting:
    """One value for one key or group."""

    prefix: str  # "", "+", "++" or "~"
    key: str
    value: Any
    keys: tuple[str, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", split_key(self.key))

    @property
    def param(self) -> str:
        """Its dotted name below job.params."""
        return ".".join(self.keys[2:])

    def param_paths(self) -> list[tuple[str, ...]]:
        """The keys below job.params of each value that it sets. A map sets its leaves."""
        return [(*self.keys[2:], *map(str, keys)) for keys, _ in leaves(self.value)]


@dataclass(frozen=True)
class Axis:
    """One override as typed."""

    text: str
    prefix: str
    key: str
    values: Sequence[Any]  # none for an interval, which can only be sampled
    swept: bool = False
    glob: Glob | None = None
    sweep: Any = None  # what Hydra made of a function, with its tags and an interval's bounds

    def settings(self) -> list[Setting]:
        return [Setting(self.prefix, self.key, value) for value in self.values]


def is_sampling(axis: Axis) -> bool:
    """Whether the override asks for sampled points, as samples=null does not."""
    return axis.key in SAMPLING and axis.prefix != "~" and plain(next(iter(axis.values), 0)) is not None


@functools.lru_cache(maxsize=4096)
def split_key(key: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[(\d+)\]", r".\1", key).split("."))


def parse(text: str) -> Axis:
    match = _OVERRIDE.fullmatch(text)
    if not match or (match[3] is None and match[1] != "~"):
        raise Refused(
            Problem(masked(text) or "''", "is not an override. Write key=value, with no spaces around the =.")
        )
    prefix, key, rest = match.groups()
    try:
        if "" in split_key(key) or len(split_key(key)) > MAX_DEPTH:
            raise ValueError(f"a key has 1 to {MAX_DEPTH} parts, with one dot between them")
        if rest is None:
            return Axis(text, prefix, key, [None])
        pieces = _split(rest)
        if key == "zip" and len(pieces) > 1:
            return Axis(text, prefix, key, [[_element(piece) for piece in pieces]])
        if len(pieces) > 1:
            if not all(pieces):
                raise ValueError("one of its choices is empty")
            return Axis(text, prefix, key, [_element(piece) for piece in pieces], swept=True)
        call = _CALL.fullmatch(pieces[0])
        if call and call[1] in _FUNCTIONS and (parsed := _hydra(pieces[0])).is_sweep_override():
            if isinstance(parsed._value, Glob):
                return Axis(text, prefix, key, [], swept=True, glob=parsed._value)
            return Axis(text, prefix, key, _sweep_values(key, parsed), swept=True, sweep=parsed.value())
        return Axis(text, prefix, key, [_element(pieces[0])])
    except (ValueError, ArithmeticError, HydraException, RecursionError) as error:
        cause = masked(str(error).strip().split("\n")[-1].rstrip("."))
        what = "its value" if is_secret(key) or "env_vars" in key else f"{shown(rest)}: {cause}"
        raise Refused(Problem(key, f"cannot read {what}. To pass it as text, quote it: {key}=\"'...'\"")) from None


def as_override(setting: Setting) -> str:
    """The text that `parse` reads as this setting."""
    value = setting.value
    if setting.prefix == "~" and value is None:
        return f"~{setting.key}"
    return f"{setting.prefix}{setting.key}={value.text if isinstance(value, Spelled) else quote(plain(value))}"


def _sweep_values(key: str, parsed: Override) -> Sequence[Any]:
    if parsed.is_interval_sweep():
        return []
    sweep = parsed._value
    if isinstance(sweep, RangeSweep) and sweep.start is not None and sweep.stop is not None:
        if not sweep.step:
            raise ValueError("the step is zero")
        count = -((sweep.start - sweep.stop) // sweep.step)
        if not count <= MAX_POINTS:
            raise too_many(key, count)
    values = [Override._convert_value(value) for value in parsed.sweep_iterator()]
    if not values:
        raise Refused(Problem(key, f"{parsed.get_value_string()} holds no values, so there is nothing to run."))
    return values


def too_many(key: str, count: float) -> Refused:
    points = f"{count:,.0f}" if count < 1e18 else "over 10^18"
    return Refused(Problem(key, f"the sweep has {points} points, and the limit is {MAX_POINTS:,}. Split it."))


def _element(text: str, depth: int = 0) -> Any:
    # Hydra's parser takes a millisecond a value, so the common ones are read here.
    if _INT.fullmatch(text):
        return spell(int(text), text)
    if _FLOAT.fullmatch(text):
        return spell(float(text), text)
    if not text or BARE_WORD.fullmatch(text):
        return text
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if text[0] + text[-1] in ("[]", "{}"):
        items = _split(text[1:-1]) if text[1:-1].strip() else []
        if not all(items):
            raise ValueError("one of its items is empty")
        if text[0] == "[":
            return [_element(item, depth + 1) for item in items]
        pairs = [match.groups() for item in items if (match := _ENTRY.fullmatch(item))]
        if len(pairs) < len(items):
            raise ValueError("a map is written {name:value,name:value}")
        return {_map_key(_trim(name)): _element(_trim(value), depth + 1) for name, value in pairs}
    call = _CALL.fullmatch(text)
    try:
        parsed = _hydra(text)
    except HydraException:
        if call and (close := difflib.get_close_matches(call[1], _FUNCTIONS, n=1, cutoff=0.8)):
            if close[0] == call[1]:
                raise
            raise ValueError(f"there is no function {call[1]}; did you mean {close[0]}") from None
        if text[0] in "[{'\"":
            raise ValueError(f"its opening {text[0]} is not closed at the end") from None
        return text
    if parsed.is_sweep_override():
        raise ValueError("a sweep cannot stand inside a list or another sweep")
    value = parsed.value()
    return spell(value, text) if isinstance(value, int | float) and not call else value


def _map_key(text: str) -> str:
    return text[1:-1] if text[:1] in ("'", '"') and text[-1] == text[0] else _ESCAPED.sub(r"\1", text)


def _split(text: str) -> list[str]:
    """Cut at the commas that no bracket, quote or backslash protects."""
    pieces, start, depth, inside, escaped, previous = [], 0, 0, "", False, ","
    for index, char in enumerate(text):
        if escaped or char == "\\":
            escaped = not escaped
        elif inside:
            inside = "" if char == inside else inside
        elif char in "'\"" and previous in ",:=[{(":
            inside = char
        elif char in "[{(":
            depth += 1
        elif char in "]})":
            depth = max(0, depth - 1)
        elif char == "," and not depth:
            pieces.append(text[start:index])
            start = index + 1
        previous = previous if char.isspace() else char
    pieces.append(text[start:])
    return list(map(_trim, pieces))


def _trim(text: str) -> str:
    """Strip spaces and tabs. A backslash keeps the space after it, unless it is itself escaped."""
    text = text.lstrip(" \t")
    bare = text.rstrip(" \t")
    return text[: len(bare) + (len(bare) - len(bare.rstrip("\\"))) % 2]


def _hydra(value: str) -> Override:
    return _parser().parse_override(f"key={value}")


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()
