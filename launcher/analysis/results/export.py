"""Cells as CSV, in which names and values stay text."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# Where the list separator is a semicolon, a spreadsheet starts a new cell there, whatever the quotes.
_LATER_FORMULA = re.compile(r"""([;\t\r\n])(?=[ "]*[=+\-@])""")


def cell(value: Any) -> str:
    """A value in full."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def param(value: Any) -> str:
    """A param as text: in full if someone may have typed it, and rounded if it was computed or sampled."""
    return f"{value:.4g}" if isinstance(value, float) and len(repr(value)) > 12 else cell(value)


def as_csv(rows: Sequence[Sequence[Any]]) -> str:
    output = io.StringIO()
    csv.writer(output).writerows([_inert(cell(value)) for value in row] for row in rows)
    return output.getvalue()


def _inert(text: str) -> str:
    text = _LATER_FORMULA.sub(r"\1'", text)
    return f"'{text}" if _FORMULA.match(text) and not NUMBER.fullmatch(text) else text
