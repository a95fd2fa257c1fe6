"""Spell the variables in a run file's values as interpolations."""

import re

from launcher.base.secrets import is_secret

_NAME = r"[A-Za-z_]\w*"
_RESOLVER = r"\$\{[a-z][\w.]*:(?![-=+?])(?:[^{}]|\{[^{}]*\})*\}"
_PIECE = re.compile(rf"{_RESOLVER}|\\?\$\{{(?P<braced>{_NAME})\}}|\$(?P<bare>{_NAME})|\\.|\$[({{]|.", re.DOTALL)


def from_this_machine(text: str) -> str:
    """Make `$NAME`, and `{NAME}` as one side of a mount, read this machine's variable. For paths and logins."""
    text = re.sub(rf"(?<![^:])\{{({_NAME})\}}(?![^:])", r"${oc.env:\1}", text)
    return re.sub(rf"\$({_NAME})", r"${oc.env:\1}", text)


def as_exported(value: str, earlier: dict[str, str]) -> str:
    """What `export NAME=value` makes of a value, after the `earlier` entries, which are by name.

    Raises ValueError where only a shell can tell.
    """
    parts, quote = [], ""
    for match in _PIECE.finditer(re.sub(r"^~(?=/|$)", "${HOME}", value)):
        piece, name = match[0], match["braced"] or match["bare"]
        if piece in ("'", '"') and quote in ("", piece):
            quote = "" if quote else piece
        elif re.fullmatch(_RESOLVER, piece):  # filled in before the shell saw it
            parts.append(piece)
        elif quote == "'":
            parts.append(re.sub(r"\\?\$\{", r"\\${", piece))
        elif "=" in earlier.get(name, ""):
            parts.append(earlier[name].partition("=")[2])
        elif name:
            parts.append(f"${{oc.env:{name}}}" if is_secret(name) or name in earlier else f"${{run:env.{name}}}")
        elif piece in ("$(", "${", "`"):
            raise ValueError("its value is worked out by a shell")
        else:
            is_escape = piece[0] == "\\" and (not quote or piece[-1] in '$`"\\')
            parts.append(piece[-1] if is_escape else piece)
    if quote:
        raise ValueError("its value has a quote that is not closed")
    return "".join(parts)
