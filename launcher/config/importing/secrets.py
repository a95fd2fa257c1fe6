"""Keep the values of secrets out of imported files and messages."""

import os
import re
from collections.abc import Iterator
from typing import Any

from launcher.base.secrets import SHORTEST, is_secret, secret_values
from launcher.config.importing.source import Note, is_open
from launcher.config.values import MISSING, Keys, Tree, dotted, map_scalars, scalars

_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@$]+)@[\w.-]+(?![\w.:-]*sha256)")


def holds_secret(name: str) -> bool:
    return is_secret(name) or name == "WANDB"


def literals(run: Tree) -> list[str]:
    """The secrets that the file spells out, and those of the environment; longest first."""
    found = {*_spelled_out(run), *secret_values(os.environ).values()}
    return sorted((value for value in found if len(value) >= SHORTEST and not is_open(value)), key=len, reverse=True)


def without(tree: Tree, secrets: list[str], notes: list[Note]) -> Tree:
    def cleared(keys: Keys, value: Any) -> Any:
        if isinstance(value, str) and (_URL_PASSWORD.search(value) or any(secret in value for secret in secrets)):
            name = value.partition("=")[0] if "env_vars" in keys and "=" in value else None
            fix = f"Run: export {name}=..." if name else "It is ??? here."
            notes.append(Note(name or dotted(keys), f"its value holds a secret. {fix}", dropped=True))
            return name or MISSING
        return value

    return dict(map_scalars(tree, cleared))


def masked(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def _spelled_out(run: Tree) -> Iterator[str]:
    """The texts that stand beside a secret's name, as NAME=value or under it as their key."""
    for keys, text in scalars(run):
        if isinstance(text, str):
            name, _, value = text.partition("=")
            if holds_secret(name.strip()):
                yield value.strip().strip("\"'")
            key = next(key for key in reversed(keys) if isinstance(key, str))
            if holds_secret(key) and not text.startswith(("/", "~")):  # ssh_key: ~/.ssh/id is a path
                yield text
