"""JSON schemas of the config files, with which editors complete and check them. They accept what check.py accepts."""

import dataclasses
import re
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from launcher.config.check import is_container
from launcher.config.hydra.group_files import built_in
from launcher.config.schema import GROUPS, MOUNT_PREFIX, Config

Schema = dict[str, Any]

_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}  # an interpolation, or a value that must be given
_TEXT = {"type": ["string", "number", "boolean"]}
# Editors read YAML 1.2, in which `1_000` and `yes` are text.
_NUMERAL = {"type": "string", "pattern": r"^[-+]?(\.?\d[\d_]*(\.[\d_]*)?([eE][-+]?\d+)?|0x[\da-fA-F_]+|0b[01_]+)$"}
_TRUTH = {"type": "string", "pattern": "^([Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$"}
_SCALARS: dict[Any, list[Schema]] = {
    str: [_TEXT],
    int: [{"type": "integer"}, _NUMERAL],
    float: [{"type": "number"}, _NUMERAL],
    bool: [{"type": "boolean"}, _TRUTH],
    NoneType: [{"type": "null"}],
}
_DEFAULTS_LIST = {"description": "Hydra's defaults list.", "type": ["array", "object", "string", "null"]}
# The headings of the reference whose tables describe keys, and what those keys lie below.
_SECTIONS = {
    "Top level": "", "Tuning": "job.tune.", "Slurm": "cluster.", "Kubernetes": "cluster.",
    "SSH": "cluster.ssh_tunnel.", "notify": "notify.",
    **{group: f"{group}." for group in GROUPS},
}  # fmt: skip


def file_schemas() -> dict[str, Schema]:
    """The schema of each group's files, and under `launcher` that of launcher.yaml."""
    about = descriptions()
    maps = {name: _forms(kind, f"{name}.", about)[0] for name, kind in get_type_hints(Config).items() if name in GROUPS}
    project = maps["launcher"] = _forms(Config, "", about)[0]
    for group in GROUPS:
        project["properties"][group]["anyOf"].append(_TEXT)  # the name of an option
    project["properties"]["hydra"] = {"description": "Hydra's own settings.", "type": "object"}
    mount = {"description": about.get(f"{MOUNT_PREFIX}<any>", ""), "type": ["string", "null"]}
    project["patternProperties"] = {f"^{MOUNT_PREFIX}": mount}
    return {
        name: {
            "$schema": "http://json-schema.org/draft-07/schema#",
            **keys,
            "type": ["object", "null"],  # a file may hold only comments
            "properties": {"defaults": _DEFAULTS_LIST, **keys.get("properties", {})},
        }
        for name, keys in maps.items()
    }


def descriptions() -> dict[str, str]:
    """What the tables of the configuration reference say of each dotted key."""
    found: dict[str, str] = {}
    prefix = None
    for line in (built_in().parent / "docs/configuration.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("##"):
            prefix = _SECTIONS.get(line.lstrip("# "))
        elif prefix is not None and line.startswith("| `"):
            keys, *default, meaning = (cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1])
            text = f"{meaning} Default: {default[0]}." if any(default) else meaning
            names = re.findall("`(.+?)`", keys)
            for name in names:  # as in `snapshot.enabled`, `.link`
                key = names[0].partition(".")[0] + name if name.startswith(".") else name.removesuffix(".<cause>")
                found.setdefault(prefix + key, re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text).strip())
    return found


def _value(kind: Any, prefix: str, about: dict[str, str]) -> Schema:
    return {} if kind is Any else {"anyOf": [*_forms(kind, prefix, about), _LATER]}


def _forms(kind: Any, prefix: str, about: dict[str, str]) -> list[Schema]:
    """The ways in which a value of this type may be written out."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return [form for option in arguments for form in _forms(option, prefix, about)]
    if origin is Literal:
        return [{"enum": list(arguments)}]
    if origin is list:  # one value stands for a list of one
        return [{"type": "array", "items": _value(arguments[0], prefix, about)}, *_forms(arguments[0], prefix, about)]
    if origin is dict:
        return [{"type": "object", "additionalProperties": _value(arguments[1], prefix, about)}]
    if not dataclasses.is_dataclass(kind):
        return _SCALARS[kind]
    keys = {name: _key(inner, prefix + name, about) for name, inner in get_type_hints(kind).items()}
    return [{"type": "object", "properties": keys, "additionalProperties": False}]


def _key(kind: Any, key: str, about: dict[str, str]) -> Schema:
    if is_container(kind):
        kind = kind | None  # `env:` with nothing below it
    return {**({"description": about[key]} if about.get(key) else {}), **_value(kind, f"{key}.", about)}
