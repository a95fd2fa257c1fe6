"""Write a Python value so that an override reads it back unchanged. Nothing here imports Hydra."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence

from launcher.config.values import MAX_DEPTH

BARE_WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z_/][\w/.-]*", re.IGNORECASE | re.ASCII)
_NAME = re.compile(r"[^\x00-\x1f]*\S")


def quote(value: object, depth: int = 0) -> str:
    """A value in override syntax, where `${...}` still interpolates. Raises ValueError if no config can hold it."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, str):
        # Backslashes are special only before a quote, the closing one included.
        escaped = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + (match[2] and "\\'"), value)
        return str.__str__(value) if BARE_WORD.fullmatch(value) else f"'{escaped}'"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_name(name)}:{quote(item, depth + 1)}" for name, item in value.items()) + "}"
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return "[" + ",".join(quote(item, depth + 1) for item in value) + "]"
    raise ValueError(f"a config cannot hold a {type(value).__name__}")


def key_of(override: str) -> str:
    """The key or group that an override names, without its prefix and its value."""
    return override.lstrip("+~").partition("=")[0]


def with_point(typed: Sequence[str], point: Mapping[str, object]) -> list[str]:
    """A run's own overrides, from RunSpec.typed and .point. A swept key gets this run's value."""
    words, keys = [], set()
    for word in [*typed, *(f"++{key}" for key in point)]:
        key = key_of(word)
        is_swept = "=" not in word and key in point
        if not (is_swept and key in keys):
            words.append(f"{word}={quote(point[key])}" if is_swept else word)
        keys.add(key)
    return words


def _name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"{name!r} cannot name an entry of a map")
    return re.sub(r"""([\\()\[\]{}:=,'"\s])""", r"\\\1", name)
