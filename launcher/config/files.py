"""Read the user's YAML and JSON files, however they were saved, within fixed limits."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml

from launcher.base.problems import Problem, Refused
from launcher.config.values import MAX_DEPTH, Keys, Tree, spell

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it takes an empty file for a damaged one

MAX_BYTES = 10_000_000
MAX_ALIASED = 100_000

# YAML 1.1 as OmegaConf reads it, less two traps: 4:00:00 is not 14400 and 0123 is not 83.
_INT = re.compile(r"[-+]?(0|[1-9][0-9_]{0,400}|0x[0-9a-fA-F][0-9a-fA-F_]{0,400}|0b[01][01_]{0,400})")
_FLOAT = re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+)")
_MEANINGS = {"null": None, "true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS: dict[str, Any] = {
    **{form: value for word, value in _MEANINGS.items() for form in (word, word.title(), word.upper())},
    **{sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")},
    **dict.fromkeys((".nan", ".NaN", ".NAN"), float("nan")),
    "": None,
    "~": None,
}
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_FENCE = " Remove the ``` lines around the text."

# Given a scalar's place, value and text, returns what to keep.
Keep = Callable[[Keys, Any, str], Any]


def keep_spelling(keys: Keys, value: Any, text: str) -> Any:
    return spell(value, text) if isinstance(value, float) else value


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            refuse(path, "is not a file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        refuse(path, f"cannot be read: {getattr(error, 'strerror', error)}.")
    if len(data) > MAX_BYTES:
        refuse(path, "is over the limit of 10 MB for a config file. Keep data in a file that the job reads itself.")
    try:
        return decode(data)
    except UnicodeError:
        refuse(path, "is not text in a known encoding. Save it as UTF-8.")


def decode(data: bytes) -> str:
    """The text, with plain line ends. Raises UnicodeError for what is not text."""
    from bs4.dammit import UnicodeDammit  # slow to import, and a launch may read no file of the user's

    read = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "windows-1252"])
    if read.unicode_markup is None or (read.unicode_markup and read.contains_replacement_characters):
        raise UnicodeError("not text in a known encoding")
    return read.unicode_markup.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a\0")


def read_map(path: Path, keep: Keep = keep_spelling) -> Tree:
    return parse_map(read_text(path), path, keep)


def parse_map(text: str, path: Path, keep: Keep) -> Tree:
    data = parse_json(text, path) if path.suffix.lower() == ".json" else parse_yaml(text, path, keep)
    if not isinstance(data, dict | None):
        refuse(path, "must hold `key: value` lines, not a list or a lone value. Is a space missing after a colon?")
    return data or {}


def parse_json(text: str, path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> Tree:
        found: Tree = {}
        for key, value in pairs:
            if key in found:
                refuse(path, f"has the key {key!r} twice in one object. Remove one.")
            found[key] = value
        return found

    try:
        data = json.loads(text, object_pairs_hook=unique, parse_float=lambda number: spell(float(number), number))
    except json.JSONDecodeError as error:
        refuse(path, f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}.{_json_hint(error)}")
    except ValueError:
        refuse(path, "holds a number too long to read. Quote it.")
    except RecursionError:
        refuse(path, f"is nested more than {MAX_DEPTH} levels deep.")
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        parents = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [child for parent in parents for child in parent]
    if level:
        refuse(path, f"is nested more than {MAX_DEPTH} levels deep.")
    return data


def _json_hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return " The file is empty."
    if before.endswith(",") and after.startswith(("]", "}")):
        return " Remove the comma after the last item."
    return " JSON has no comments." if after.startswith(("#", "/")) else _FENCE if after.startswith("```") else ""


def parse_yaml(text: str, path: Path, keep: Keep = keep_spelling) -> Any:
    # Text pasted from a web page has no-break spaces before and after keys, which YAML would take as part of them.
    text = re.sub(r"(?m)^[ \xa0-]*(?:\w[\w.-]*:[ \xa0]*)?", lambda start: start[0].replace("\xa0", " "), text)
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events, path, keep)
    try:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [found for _ in starts if (found := builder.build(next(events), ())) is not None]
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a secret.
        line = error.problem_mark.line if error.problem_mark else 0
        found = "".join(text.split("\n")[line : line + 1])
        hint = " Indent with spaces, not tabs." if "\t" in found else _FENCE if found.startswith("```") else ""
        refuse(path, f"line {line + 1}: not valid YAML: {error.problem}.{hint}")
    except yaml.YAMLError:
        refuse(path, "holds control characters, which YAML does not allow. Save it as UTF-8 text.")
    if len(documents) > 1:
        refuse(path, f"holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def scalar(text: str) -> Any:
    """What unquoted YAML text means."""
    if text in _WORDS:
        return _WORDS[text]
    if _INT.fullmatch(text):
        return int(text.replace("_", ""), 0)
    return float(text.replace("_", "")) if _FLOAT.fullmatch(text) else text


class _Builder:
    """Builds from parser events, so that limits apply before anything large or deep exists."""

    def __init__(self, events: Iterator[Any], path: Path, keep: Keep) -> None:
        self.events, self.path, self.keep = events, path, keep
        self.anchors: dict[str, Any] = {}
        self.aliased = 0

    def build(self, event: Any, keys: Keys) -> Any:
        if len(keys) > MAX_DEPTH:
            self.refuse(event, f"nested more than {MAX_DEPTH} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                self.refuse(event, f"*{event.anchor} names no complete anchor above it. Quote text that starts with *.")
            self.count(event, self.anchors[str(event.anchor)], len(keys))
            return self.anchors[str(event.anchor)]
        if event.tag not in (None, "!") and event.tag not in _CORE_TAGS:
            self.refuse(event, f"the tag {event.tag} is not plain YAML. Name such a file in job.args instead.")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag.endswith((":str", "!")) if event.tag else bool(event.style)
            value = event.value if is_text else scalar(event.value)
            if event.tag and event.tag.endswith(":float") and isinstance(value, int):
                value = float(value)
            value = self.keep(keys, value, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build(item, (*keys, index)) for index, item in enumerate(self.children())]
        else:
            value = self.mapping(keys)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def mapping(self, keys: Keys) -> Tree:
        own: Tree = {}
        inherited: Tree = {}
        for event in self.children():
            if not isinstance(event, yaml.ScalarEvent):
                self.refuse(event, "a key must be plain text. Quote a value that starts with { or [.")
            value = self.build(next(self.events), (*keys, event.value))
            if event.value == "<<" and not event.style:
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        self.refuse(event, "<< takes a map or a list of maps.")
                    inherited = {**parent, **inherited}
            elif event.value in own:
                self.refuse(event, f"the key {event.value} appears twice. Remove one.")
            else:
                own[event.value] = value
        return {**inherited, **own}

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def count(self, event: Any, node: Any, depth: int) -> None:
        self.aliased += 1 + (len(node) // 100 if isinstance(node, str) else 0)
        if self.aliased > MAX_ALIASED or depth > MAX_DEPTH:
            self.refuse(event, f"aliases expand to more than {MAX_ALIASED:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                self.count(event, child, depth + 1)

    def refuse(self, event: Any, message: str) -> NoReturn:
        refuse(self.path, f"line {event.start_mark.line + 1}: {message}")


def refuse(where: Path | str, message: str) -> NoReturn:
    """Raise Refused for one mistake in a file, or at a place in it."""
    raise Refused(Problem(str(where), message)) from None
