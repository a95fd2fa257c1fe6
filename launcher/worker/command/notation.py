"""Write values so that PyYAML, OmegaConf and Hydra's override grammar all read back what was meant."""

import json
import math
import re
from typing import Any

_BARE = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")
_KEYWORDS = {"null", "true", "false", "yes", "no", "on", "off", "y", "n", "inf", "nan"}
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


class Unquoted(str):
    """Text to be written as it is, for the reader to give it a type."""


def yaml_document(data: dict[Any, Any], indent: str = "") -> str:
    lines = []
    for key, value in data.items():
        if isinstance(value, dict) and value:
            lines.append(f"{indent}{yaml_value(key)}:\n{yaml_document(value, indent + '  ')}")
        else:
            lines.append(f"{indent}{yaml_value(key)}: {yaml_value(value)}\n")
    return "".join(lines) or "{}\n"


def yaml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{yaml_value(key)}: {yaml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(yaml_value, value)) + "]"
    if isinstance(value, str):
        if _is_bare(value) or isinstance(value, Unquoted):
            return value
        return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))
    if isinstance(value, float):
        if not math.isfinite(value):
            return repr(value).replace("inf", ".inf").replace("nan", ".nan")
        digits, e, exponent = repr(value).partition("e")
        return f"{digits}.0e{exponent}" if e and "." not in digits else repr(value)  # to PyYAML, 1e-05 is a string
    return json.dumps(value)


def override_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(override_value, value)) + "]"
    if isinstance(value, str) and not _is_bare(value):
        # Backslashes are special only before a quote, the closing one included.
        return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + (match[2] and "\\'"), value) + "'"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return yaml_value(value)


def _is_bare(text: str) -> bool:
    return bool(_BARE.fullmatch(text)) and text.lower() not in _KEYWORDS
