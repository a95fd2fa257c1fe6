"""Read a job's own config files, with what their plain data would forget: which keys were not text."""

import datetime
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from launcher.base.problems import Refused
from launcher.config.files import read_map, read_text, refuse, scalar
from launcher.config.values import MAX_DEPTH, Spelled, Tree, section

Place = tuple[str, ...]  # keys from the top; lists are passed through


def written_params(job_file: Path) -> tuple[Tree, list[Place]]:
    """What composing a job file loses of its params: the spelling of their numbers, and which keys were not text."""
    try:
        data, places = read_config(job_file)
    except Refused:  # a built-in job has no file in the project
        return {}, []
    inside = [place[place.index("params") + 1 :] for place in places if "params" in place[:2]]
    return section(data, "params") or section(section(data, "job"), "params"), inside


def with_counts(node: Any, written: Any) -> Any:
    """`node`, with its spelling given back to each number that was written like 1e5."""
    if isinstance(node, dict) and isinstance(written, dict):
        return {key: with_counts(value, written.get(key)) for key, value in node.items()}
    if isinstance(node, list) and isinstance(written, list) and len(node) == len(written):
        return list(map(with_counts, node, written))
    is_count = isinstance(written, Spelled) and written.may_be_count
    return written if is_count and isinstance(node, float) and node == written.value else node


def read_config(path: Path) -> tuple[Tree, list[Place]]:
    """The file's data, and its places for ConfigFile.unquoted."""
    suffix = path.suffix.lower()
    if suffix == ".toml":
        dates: list[Place] = []
        return _dates_as_text(_read_toml(path), (), dates, path), dates
    data = read_map(path)
    return data, [] if suffix == ".json" else _typed_keys(path, data)


def _typed_keys(path: Path, data: Tree) -> list[Place]:
    """The keys of a YAML file, which has been read as `data`, that are numbers, booleans, nulls or dates."""
    if not _may_have_typed_keys(data):
        return []
    try:
        documents = list(yaml.compose_all(read_text(path), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.YAMLError as error:  # our own reader allows more, such as an anchor that is defined twice
        refuse(path, f"is not valid YAML: {getattr(error, 'context', None) or 'check its spaces'}.")
    return [place for document in documents for place in _typed_below(document, ())]


def _may_have_typed_keys(node: Any) -> bool:
    if isinstance(node, dict):
        return any(_looks_typed(str(key)) or _may_have_typed_keys(value) for key, value in node.items())
    return isinstance(node, list) and any(map(_may_have_typed_keys, node))


def _looks_typed(text: str) -> bool:
    return bool(text) and (not isinstance(scalar(text), str) or bool(re.fullmatch(r"\d[\d-]*\d", text)))


def _typed_below(node: yaml.Node, at: Place) -> Iterator[Place]:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _typed_below(item, at)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if not key.style and _looks_typed(key.value):
                yield (*at, key.value)
            yield from _typed_below(value, at if key.tag.endswith(":merge") else (*at, key.value))


def _read_toml(path: Path) -> Tree:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib  # type: ignore[import-not-found, unused-ignore]
    try:
        data: Tree = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        refuse(path, f"is not valid TOML: {error}.")
    return data


def _dates_as_text(node: Any, at: Place, dates: list[Place], path: Path) -> Any:
    if len(at) > MAX_DEPTH:
        refuse(path, f"is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(node, dict):
        return {key: _dates_as_text(value, (*at, key), dates, path) for key, value in node.items()}
    if isinstance(node, list):
        return [_dates_as_text(item, at, dates, path) for item in node]
    if isinstance(node, datetime.date | datetime.time):
        dates.append(at)
        return node.isoformat()
    return node
