"""Turn plain data into the schema's dataclasses, collecting every mistake on the way."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from launcher.base.problems import Problem, did_you_mean
from launcher.base.secrets import is_secret
from launcher.config.schema import Config
from launcher.config.values import BROKEN, Spelled, as_text, shown

T = TypeVar("T")
_WRONG = object()
_NAMES = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "a map", NoneType: "null"}
_NAMES[bool] = "true, false"


def check(schema: type[T], data: Any, key: str, problems: list[Problem]) -> T:
    """Convert data to the schema. A wrong value is reported and left at its default, so that checking can go on."""
    value = _convert(schema, {} if data is None else data, key, problems)
    return schema() if value is _WRONG else cast(T, value)


def _convert(kind: Any, value: Any, key: str, problems: list[Problem]) -> Any:
    if value is BROKEN:
        return _WRONG
    for option in _options(kind):
        result = _attempt(option, value, key, problems)
        if result is not _WRONG:
            return result
    options = _options(kind)
    words = [word for option in options if get_origin(option) is Literal for word in get_args(option)]
    names = [_NAMES.get(get_origin(option) or option, "a map") for option in options if get_origin(option) != Literal]
    *most, last = names + words
    expected = f"{', '.join(most)} or {last}" if most else last
    hint = did_you_mean(as_text(value), words)
    if isinstance(value, dict) and str in options:
        hint = " In YAML, quote text that holds a colon and a space."
    elif record := next((option for option in options if dataclasses.is_dataclass(option)), None):
        hint = f" Its keys are {', '.join(get_type_hints(record))}." if get_type_hints(record) else ""
    found = "this value" if is_secret(key) or ".env" in key else shown(value)
    problems.append(Problem(key, f"{found} is not valid; expected {expected}.{hint}"))
    return _WRONG


def _attempt(kind: Any, value: Any, key: str, problems: list[Problem]) -> Any:
    if kind is Any:
        return value
    if kind is NoneType or value is None:
        return None if kind is NoneType and value is None else _WRONG
    is_scalar = not isinstance(value, dict | list)
    if kind is str:
        return as_text(value) if is_scalar else _WRONG
    if kind is bool:
        return {"true": True, "false": False}.get(as_text(value).lower(), _WRONG)
    if kind in (int, float):
        return _number(kind, value.value if isinstance(value, Spelled) else value)
    origin, arguments = _parts(kind)
    if origin is Literal:
        return str(value) if value in arguments else _WRONG
    if origin is list:
        if isinstance(value, dict):
            return _WRONG
        items = enumerate([value] if is_scalar else value)
        converted = (_convert(arguments[0], item, f"{key}[{index}]", problems) for index, item in items)
        return [item for item in converted if item is not _WRONG]
    if not isinstance(value, dict):
        return _WRONG
    if origin is dict:
        entries = ((name, _convert(arguments[1], item, f"{key}.{name}", problems)) for name, item in value.items())
        return {name: item for name, item in entries if item is not _WRONG}
    fields, found = _fields(kind), {}
    for name, item in value.items():
        inner = f"{key}.{name}" if key else name
        if name not in fields:
            problems.append(Problem(inner, _unknown(name, key, fields)))
        elif item is None and is_container(fields[name]):
            continue  # `env:` with nothing below it
        elif (item := _convert(fields[name], item, inner, problems)) is not _WRONG:
            found[name] = item
    return kind(**found)


def _number(kind: type, value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,100}(\.\d*)?([eE][-+]?\d+)?", value):
        value = float(value)  # variables, and so `${oc.env:...}`, are always text
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        return _WRONG
    return kind(value) if kind is float or value == int(value) else _WRONG


def _unknown(name: str, parent: str, fields: dict[str, Any]) -> str:
    prefix = f"{parent}." if parent else ""
    hint = did_you_mean(name, fields).replace("mean ", f"mean {prefix}", 1)
    elsewhere = [key for key in _all_keys(Config, "") if key.rpartition(".")[2] == name]
    if name in elsewhere[:1]:  # "Did you mean samples?" would puzzle whoever wrote just that in a job file
        hint = f" {name} is a top-level key: set it on the command line, or in conf/launcher.yaml."
    elif elsewhere:
        hint = f" Did you mean {elsewhere[0]}?"
    if not hint and parent in ("", "job"):
        hint = f" To pass it to the job, use job.params.{name}."
    return "unknown key." + (hint or f" {parent} takes {', '.join(fields) or 'no keys'}.")


def _all_keys(schema: Any, prefix: str) -> Iterator[str]:
    for name, kind in _fields(schema).items():
        yield prefix + name
        if dataclasses.is_dataclass(inner := _options(kind)[0]):
            yield from _all_keys(inner, f"{prefix}{name}.")


def is_container(kind: Any) -> bool:
    """Whether the type is a section, a list or a map, for which null stands for the default."""
    return dataclasses.is_dataclass(kind) or _parts(kind)[0] in (list, dict)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


@functools.cache
def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


@functools.cache
def _fields(schema: Any) -> dict[str, Any]:
    return get_type_hints(schema)
