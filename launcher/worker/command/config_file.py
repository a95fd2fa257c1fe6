"""The merged config that is written for a job, in the format of the job's own files."""

import json
import math
import os
import re
from typing import Any

from launcher.runs.spec import Program
from launcher.worker.command.notation import Unquoted, yaml_document, yaml_value

Place = tuple[str, ...]


def config_path(program: Program, folder: str) -> str:
    return f"{folder}/config{program.config.suffix}"


def config_text(program: Program, params: dict[str, Any]) -> str:
    form, kind = program.config, program.config.suffix.lower()
    places = set(form.unquoted)

    def restored(node: Any, at: Place) -> Any:
        if isinstance(node, dict):
            return {key(name, at): restored(value, (*at, str(name))) for name, value in node.items()}
        if isinstance(node, list):
            return [restored(item, at) for item in node]
        if isinstance(node, str) and node in form.includes:
            return os.path.normpath(os.path.join(os.path.dirname(program.config_files[form.includes[node]]), node))
        is_date = kind == ".toml" and at in places and re.fullmatch(r"\d\d(\d\d-|:)[\dT:.+Z-]+", str(node))
        return Unquoted(node) if is_date else node

    def key(name: Any, at: Place) -> Any:
        is_typed = (*at, name) in places
        return Unquoted(name) if is_typed and kind != ".toml" else name

    data = restored(params, ()) if places or form.includes else params
    return _json(data) + "\n" if kind == ".json" else _toml(data) if kind == ".toml" else yaml_document(data)


def _json(node: Any) -> str:
    """Write JSON, with floats spelled so that a job that reads it with PyYAML also gets numbers."""
    if isinstance(node, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {_json(value)}" for key, value in node.items()) + "}"
    if isinstance(node, list):
        return "[" + ", ".join(map(_json, node)) + "]"
    return yaml_value(node) if isinstance(node, float) and math.isfinite(node) else json.dumps(node)


def _toml(table: dict[str, Any], header: str = "") -> str:
    """Write a table as TOML. That has no null, so a null is left out."""
    tables = {header + _toml_key(key): value for key, value in table.items() if isinstance(value, dict)}
    lines = [f"{pair}\n" for pair in _toml_pairs({k: v for k, v in table.items() if not isinstance(v, dict)})]
    return "".join(lines + [f"\n[{name}]\n{_toml(value, f'{name}.')}" for name, value in tables.items()])


def _toml_pairs(table: dict[str, Any]) -> list[str]:
    return [f"{_toml_key(key)} = {_toml_value(value)}" for key, value in table.items() if value is not None]


def _toml_key(key: Any) -> str:
    return str(key) if re.fullmatch(r"[\w-]+", str(key), re.ASCII) else _toml_value(str(key))


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_toml_value(item) for item in value if item is not None) + "]"
    if isinstance(value, (float, Unquoted)):
        return str(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
