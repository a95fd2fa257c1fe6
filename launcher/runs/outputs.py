"""Recognise where a program is told to write."""

import re
from collections.abc import Iterator
from typing import Any

from launcher.runs.spec import Program

OUTPUT_NAME = re.compile(
    r"(^|[-_.])(out(put)?|save|log(ging)?|result|checkpoint|ckpt|work|run|exp(eriment)?|root)s?[-_.]?(dir|folder)$"
    r"|(^|[-_.])(out(put)?|save|log|result)s?[-_.]?(path|file)$|^-*(out|outputs?|save[-_]to)$",
    re.I,
)


def named_outputs(program: Program) -> Iterator[tuple[str, str]]:
    """The name and the path of each param or argument that is named like a place to write to."""
    yield from _in_params(program.params, "") if program.pass_params != "none" else ()
    words = (*program.target[1:], *program.args)
    for word, following in zip(words, (*words[1:], "")):
        name, assigned, path = word.partition("=")
        path = path if assigned else following if name.startswith("-") else ""
        if path and not path.startswith("-") and OUTPUT_NAME.search(name):
            yield name, path


def _in_params(params: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in params.items():
        if isinstance(value, dict):
            yield from _in_params(value, f"{prefix}{key}.")
        elif value and isinstance(value, str) and OUTPUT_NAME.search(f"{prefix}{key}"):
            yield f"{prefix}{key}", value
