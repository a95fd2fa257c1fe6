"""Read a number as a job printed it."""

import json
import math
import re
import sys
from typing import Any

from launcher.worker.metrics.matching import remark_once

_LONGEST_TEXT = 200
_WRAPPED = re.compile(r"(?:\w+\.)*(?:tensor|array|(?:float|int)\d+)\(([^,]*)(?:,(?: *\w+=.*)?)?", re.IGNORECASE)
_BEFORE, _AFTER = " \t'\"([{=:", " \t'\")]},;:.!|%"
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,' \u00a0\u202f])\d{3}(?:\1\d{3})*(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+),\d+(?:[eE][-+]?\d+)?")
_COMMAS = (
    "a metric has one comma and no point: a value like 1,234 is read as 1234, and one like 0,5 or 1,25 as 0.5 or 1.25. "
    "If the job means something else, have it print plain numbers"
)


def number_or_text(text: str) -> Any:
    """The number in a text, without the quotes, punctuation, percent sign or tensor() around it. Else the text."""
    value = bare_value(text)
    if not isinstance(value, str) or len(text) > _LONGEST_TEXT:
        return portable(value)
    core = text.lstrip(_BEFORE)
    if wrapped := _WRAPPED.fullmatch(core):
        core = wrapped[1].lstrip(_BEFORE)
    core = core.rstrip(_AFTER).replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(core):
        plain = core.replace(grouped[1], "")
    elif _DECIMAL_COMMA.fullmatch(core):
        plain = re.sub(r"[.\s]", "", core).replace(",", ".")
    else:
        plain = core
    if plain != core and core.count(",") == 1 and "." not in core:
        remark_once(_COMMAS)
    value = bare_value(plain)
    return text if isinstance(value, str) else portable(value)


def bare_value(text: str) -> Any:
    """The number or truth value that is all of the text. Else the text."""
    for kind in (float,) if "." in text else (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def portable(value: Any) -> Any:
    """A value that strict JSON and a float can hold. Others become "NaN" or "Infinity", which float() reads back."""
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    if not isinstance(value, (int, float)) or abs(value) <= sys.float_info.max:
        return value
    return json.dumps(value if isinstance(value, float) else math.inf if value > 0 else -math.inf)
