"""Sort things into groups, which keep the order in which they came."""

from collections.abc import Iterable, Sequence
from typing import Callable, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def indices_by(items: Sequence[T], key: Callable[[T], K]) -> dict[K, list[int]]:
    """The groups as indices into `items`."""
    return grouped(range(len(items)), lambda index: key(items[index]))
