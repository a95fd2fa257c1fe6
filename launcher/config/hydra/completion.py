"""The overrides that a half-typed one may become: group options, keys, and the values of keys that have few."""

import contextlib
import dataclasses
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.base.problems import Refused
from launcher.config.schema import GROUPS, Config
from launcher.config.values import Tree, below


def overrides(given: Sequence[str], word: str, config_dirs: Sequence[str]) -> Iterator[str]:
    key, equals, _ = word.lstrip("+~").partition("=")
    prefix = word[: len(word) - len(word.lstrip("+~"))]
    *parents, last = key.split(".")
    node = below(_shape(Config), parents)
    if equals:
        start = word[: max(word.index("="), word.rfind(",")) + 1]
        values = below(node, [last]) if parents else _options(key, config_dirs)
        return (start + value for value in (values if isinstance(values, tuple | list) else ()))
    if parents and not (isinstance(node, dict) and node):  # a map, whose entries only the config knows
        node = below(_composed(given, config_dirs), parents)
    start = prefix + "".join(f"{parent}." for parent in parents)
    names = [f"{group}=" for group in GROUPS if not parents]
    for name, child in node.items() if isinstance(node, dict) else ():
        names.append(f"{name}{'.' if isinstance(child, dict) else '='}")
    return (start + name for name in names)


def _shape(kind: Any) -> Tree | tuple[str, ...]:
    """For a section its keys' shapes, for a map no keys, and for any other type the values that it names."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return {name: _shape(hint) for name, hint in typing.get_type_hints(kind).items()}
    if origin is dict:
        return {}
    if origin is typing.Literal:
        return arguments
    if origin is list or not arguments:
        return ("true", "false") if kind is bool else ()
    shapes = [shape for shape in map(_shape, arguments) if shape != ()]  # of a union
    return shapes[0] if shapes else ()


def _options(group: str, config_dirs: Sequence[str]) -> list[str]:
    from launcher.config.hydra.loader import Loader

    loader = Loader(config_dirs)
    return loader.get_group_options(group) if loader.is_group(group) else []


def _composed(given: Sequence[str], config_dirs: Sequence[str]) -> Tree:
    from launcher.config.assemble import Assembler
    from launcher.config.hydra.compose import Composition
    from launcher.config.hydra.loader import Loader

    loader, sound = Loader(config_dirs), []
    for text in given:
        with contextlib.suppress(Refused):  # one mistake on the line need not cost the rest
            sound += [axis.text for axis in loader.read([text], multirun=True)[0]]
    # job.source would be fetched, to read its script_config.
    composition = Composition([*sound, "job.source=null"], loader, multirun=True)
    return Assembler(composition).assemble(composition.first, []).tree
