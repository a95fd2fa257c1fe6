"""Which variables are secrets, and which text looks like one."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Optional

SUFFIXES = ("TOKEN", "KEY", "SECRET", "PASSWORD")
# Shorter values are switches such as USE_TOKEN=1, and hiding every "1" would wreck a log.
SHORTEST = 6
SHORTEST_TOKEN = 16
# How the tokens of well-known services look. Patterns are compiled on first use.
_TOKEN_SHAPES = (
    r"hf_[A-Za-z0-9]{30}", r"gh[pousr]_[A-Za-z0-9]{30}", r"github_pat_\w{30}", r"glpat-[\w-]{20}", r"wandb_v1_\w{30}",
    r"sk-(?<![\w-]sk-)(?:(?:proj|ant)-[\w-]{30}|[A-Za-z0-9]{30})", r"AKIA[A-Z0-9]{16}\b", r"AIza[\w-]{35}",
    r"xox[bpa]-[\w-]{20}", r"-----BEGIN [A-Z ]*PRIVATE KEY",
)  # fmt: skip
_CREDENTIAL = (
    r"API|ACCESS|SECRET|PRIVATE|AUTH|LICEN[CS]E|PASS|CRYPT|SIGN|MASTER|SESSION|ADMIN|CLIENT|SERVICE|ACCOUNT|APP_"
    r"|HF_|HUB|WANDB|OPENAI|ANTHROPIC|KAGGLE|COMET|NEPTUNE|SSH"
)
_OF_DATA = (
    r"(^|_)(INPUT|OUTPUT|TEXT|LABEL|TARGET|PROMPT|ANSWER|IMAGE|METRIC|SORT|GROUP|CACHE|PRIMARY|PARTITION|OBJECT"
    r"|COLUMN|FIELD|SPLIT|EOS|BOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL)_(KEY|TOKEN)$"
)


_declared: set[str] = set()


def declare_secret(name: Optional[str]) -> None:
    """Treat this variable as a secret, whatever it is called."""
    _declared.update([name] if name else [])


def is_secret(name: str) -> bool:
    return name in _declared or name.upper().endswith(SUFFIXES)


def is_harmless(name: str, value: str) -> bool:
    """Whether a name that ends like a secret's holds the key of a map or a tokeniser's token: INPUT_KEY=prompt."""
    if name in _declared:
        return False
    name = name.upper()
    if re.search(_CREDENTIAL, name) or value.startswith(("hf_", "${oc.env:")) or _is_random(value):
        return False
    is_word = name.endswith("KEY") and re.fullmatch(r"[a-z]{1,15}([_./][a-z]{1,15})*", value)
    return bool(is_word or re.search(_OF_DATA, name) or re.fullmatch(r"<.*>|\[[A-Z]+\]", value))


def is_secret_value(name: str, value: str) -> bool:
    return is_secret(name) and len(value) >= SHORTEST and not is_harmless(name, value)


def holds_token(text: str) -> bool:
    """Whether the text holds what has the shape of a well-known service's token."""
    return any(re.search(shape, text) for shape in _TOKEN_SHAPES)


@functools.lru_cache(maxsize=4096)  # the runs of a sweep share most of their text
def is_literal_token(name: str, text: str) -> bool:
    """Whether the text is a secret written out. `name` is that of the param or the flag that has it."""
    is_named = is_secret(name.partition(" ")[0].rstrip("=")) and not text.startswith(("/", "~", "$"))
    return holds_token(text) or (is_named and (_is_random(text) or bool(re.search(_CREDENTIAL, name.upper()))))


def _is_random(text: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9]{16,}", text.replace("-", ""))
    return holds_token(text) or any(len(re.findall(r"[0-9]+|[A-Z]+", run)) > 3 for run in runs)


def secret_values(env: Mapping[str, str]) -> dict[str, str]:
    """Name to value, for the secrets that are long enough to be recognised in text."""
    return {name: env[name] for name in filter(is_secret, env) if is_secret_value(name, env[name])}


def masked(text: str, env: Mapping[str, str] = os.environ) -> str:
    """The text with the value of each secret in `env` replaced by ***."""
    for secret in sorted(secret_values(env).values(), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
