"""`${...}` in the lines of a `setup`, where it is the shell's unless it names a key or a resolver."""

import re

from launcher.config.schema import DEFAULTS, MOUNT_PREFIX
from launcher.config.values import Keys

_KEY = rf"\s*(\.|({'|'.join(DEFAULTS)}|hydra|{MOUNT_PREFIX}\w+)\s*[.\[}}])"
_RESOLVER = r"[a-z][\w.]*:(?![-=+?\d])"
_SHELLS = re.compile(rf"(?<!\\)\$\{{(?!{_KEY}|{_RESOLVER})")


def is_shell_line(keys: Keys) -> bool:
    """Whether `keys`, from the top of the config or of a cluster's or launcher's file, lead to a `setup` line."""
    path = tuple(key for key in keys if not isinstance(key, int))
    return path in (("setup",), ("cluster", "setup"), ("hydra", "launcher", "setup"))


def left_to_shell(line: str) -> str:
    return _SHELLS.sub(r"\\${", line)
