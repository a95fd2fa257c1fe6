"""Lay out the rows of a table."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def without_empty(rows: Sequence[Sequence[T]], blank: str = "") -> list[tuple[T, ...]]:
    """The rows without the columns that hold only `blank` below their heading."""
    kept = [column for column in zip(*rows, strict=True) if any(cell != blank for cell in column[1:])]
    return list(zip(*kept, strict=True))


def padded(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The rows with each cell padded to its column's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The rows as lines for a terminal."""
    return ["  ".join(row).rstrip() for row in padded(rows)]
