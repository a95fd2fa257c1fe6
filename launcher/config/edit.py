"""Apply overrides to a tree, copying only the path to each change."""

from typing import Any

from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.config.hydra.overrides import Setting
from launcher.config.values import Keys, Tree, as_text, dotted, plain, shown

_REPLACED_WHOLE = ("mixture", "weights")


def apply(tree: Tree, setting: Setting, *, strict: bool = False, beside: bool = False) -> Tree:
    """The tree with one setting applied. With `strict`, a new key needs a `+`.

    With `beside`, `a.b=1` after `a=x` keeps both: on a Hydra app's command line, `a=x` chooses a group.
    """
    edited: Tree = _edit(tree, setting.keys, (), setting, strict and not setting.prefix, beside)
    return edited


def _edit(node: Any, rest: tuple[str, ...], at: Keys, setting: Setting, strict: bool, beside: bool) -> Any:
    if isinstance(node, list):
        if not (rest[0].isdecimal() and len(rest[0]) < 10 and int(rest[0]) < len(node)):
            raise _refusal(setting, f"{dotted(at)} is a list of {len(node)}, counted from 0. Give the whole list.")
        key: Any = int(rest[0])
        edited: Any = list(node)
        child, rest = node[key], rest[1:]
    else:
        edited = dict(node or {})
        key, rest = _next_key(edited, rest)
        child = edited.get(key)
        if rest and child is not None and not isinstance(child, (dict, list)):
            if not beside or "${" in as_text(child):
                parent = dotted((*at, key))
                raise _refusal(setting, f"{parent} is {shown(child)}, which has no keys. Give all of {parent}.")
            key, rest, child, strict = ".".join((key, *rest)), (), None, False
        if key not in edited:
            if setting.prefix == "~":
                raise _refusal(setting, f"is not set, so it cannot be removed.{did_you_mean(key, edited)}")
            if strict:
                raise _new_key(setting, (*at, key), edited)
    if rest:
        edited[key] = _edit(child, rest, (*at, key), setting, strict and bool(child), beside)
    elif setting.prefix != "~":
        edited[key] = _merge(child, setting.value, (*at, key), setting, strict)
    elif setting.value is None or plain(setting.value) == plain(child):
        del edited[key]
    else:
        raise _refusal(setting, f"does not have the value given. To remove it anyway, write ~{setting.key}.")
    return edited


def _next_key(node: Tree, rest: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Split off the next key from `rest`. A key that exists may hold dots itself."""
    for length in range(len(rest), 1, -1):
        if (key := ".".join(rest[:length])) in node:
            return key, rest[length:]
    return rest[0], rest[1:]


def _merge(old: Any, new: Any, at: Keys, setting: Setting, strict: bool) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)) or at == _REPLACED_WHOLE:
        return new
    merged = dict(old)
    for key, value in new.items():
        if strict and old and key not in old:
            raise _new_key(setting, (*at, key), old)
        merged[key] = _merge(old.get(key), value, (*at, key), setting, strict)
    return merged


def _new_key(setting: Setting, at: Keys, known: Tree) -> Refused:
    hint = did_you_mean(str(at[-1]), known).replace("mean ", f"mean {dotted(at[:-1])}.", 1)
    return Refused(Problem(dotted(at), f"the job has no such param.{hint} To add it, write +{setting.key}=..."))


def _refusal(setting: Setting, message: str) -> Refused:
    return Refused(Problem(setting.key, message))
