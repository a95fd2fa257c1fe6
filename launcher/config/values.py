"""Config as plain dicts and lists. Trees share their unchanged parts, so nothing here modifies one."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem
from launcher.base.secrets import masked

Tree = dict[str, Any]
Keys = tuple[str | int, ...]

MISSING = "???"
MAX_DEPTH = 50
_PLAIN = frozenset({str, int, float, bool, type(None)})


@dataclass(frozen=True)
class Spelled:
    """A value with the text it was read from, so that `1.10` can still reach a job as 1.10."""

    value: Any
    text: str

    @property
    def may_be_version(self) -> bool:
        """Whether the spelling may matter: 1e-3 loses nothing by becoming 0.001, but 1.10 may by becoming 1.1."""
        return re.fullmatch(r"\d+\.\d+0", self.text) is not None

    @property
    def may_be_count(self) -> bool:
        """Whether it is like 1e5 or 2.5e5, which int and float parsers both take in digits. 1.0e5 asks for a float."""
        is_whole = isinstance(self.value, float) and self.value.is_integer() and abs(self.value) < 1e16
        return is_whole and re.search(r"(?<!\.0)[eE]", self.text) is not None


class Verbatim(str):
    """Text whose `${...}` are the job's own business."""


# Stands where a value could not be worked out and that has been reported, so one mistake makes one message.
BROKEN = Verbatim("(unresolved)")


def spell(value: Any, text: str) -> Any:
    return value if str(value) == text else Spelled(value, text)


def plain(node: Any) -> Any:
    """`node` as JSON can hold it. Parts that are so already are shared, not copied."""
    kind = type(node)
    if kind is not dict and kind is not list:
        return plain(node.value) if kind is Spelled else str(node) if kind is Verbatim else node
    result = node
    for key, value in node.items() if kind is dict else enumerate(node):
        if type(value) not in _PLAIN and (changed := plain(value)) is not value:
            result = node.copy() if result is node else result
            result[key] = changed
    return result


def as_text(value: Any) -> str:
    return value.text if isinstance(value, Spelled) else "null" if value is None else str(plain(value))


def shown(value: Any) -> str:
    """A value for a message."""
    text = repr(str(value)) if isinstance(value, str) else as_text(value)
    text = masked(text)  # before cutting, which could leave half a secret
    return text if len(text) <= 80 else text[:77] + "..."


def masked_problem(problem: Problem) -> Problem:
    return Problem(masked(problem.key), masked(problem.message), problem.run)


def dotted(keys: Sequence[str | int]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def is_within(key: str, above: str) -> bool:
    """Whether a dotted key is `above`, or lies in that map."""
    return key == above or key.startswith(f"{above}.")


def leaves(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Everything below the maps; a list is one leaf."""
    if isinstance(node, dict) and (node or not keys):
        for key, value in node.items():
            yield from leaves(value, (*keys, key))
    else:
        yield keys, node


def flattened(tree: Tree) -> list[tuple[str, Any]]:
    """The leaves, each under its keys joined by dots."""
    return [(".".join(map(str, keys)), value) for keys, value in leaves(tree)]


def scalars(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Everything below the maps and the lists."""
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from scalars(value, (*keys, key))
    else:
        yield keys, node


def map_scalars(node: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A copy of `node` in which each scalar is what `change` makes of its keys and its value."""
    if isinstance(node, dict):
        return {key: map_scalars(value, change, (*keys, key)) for key, value in node.items()}
    if isinstance(node, list):
        return [map_scalars(value, change, (*keys, index)) for index, value in enumerate(node)]
    return change(keys, node)


def merge(under: Any, over: Any) -> Any:
    """Merge `over` into `under`. Maps merge and everything else is replaced, as in Hydra."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return {**under, **{key: merge(under.get(key), value) for key, value in over.items()}}


def below(node: Any, keys: Sequence[str]) -> Any:
    """The value that `keys` lead to through maps, or None."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def section(tree: Tree, name: str) -> Tree:
    """A map of `tree`, or an empty one where it is unset or of a type that the schema will refuse."""
    found = tree.get(name)
    return found if isinstance(found, dict) else {}
