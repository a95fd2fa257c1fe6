"""What `rm` and `clean` share: list what would go, ask, remove, and report."""

import argparse
from collections.abc import Callable
from typing import Any, TextIO

from launcher.base.problems import Problem
from launcher.cli.arguments import INCOMPLETE, Parser, add_json, add_results_dir
from launcher.cli.display import text
from launcher.cli.outcome import output, print_json
from launcher.control.cleaning import Item

Act = Callable[[list[Item] | None], list[Item]]  # lists, or removes those that were approved
_UNASKED = Problem("--yes", "there is no terminal to ask on, so nothing was removed. Add --yes.")


def add_flags(parser: Parser) -> None:
    add_results_dir(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    parser.add_argument("--dry-run", action="store_true", help="only list what would go")
    add_json(parser, "a JSON list on stdout, one object a thing")


def confirm_and_remove(
    act: Act, flags: argparse.Namespace, warning: Callable[[list[Item]], str]
) -> tuple[list[Item], int]:
    """Returns what went or would go and what stays, and the exit code."""
    out, items = output(flags), act(None)
    going = _going(items)
    _show(items, out)
    print(f"This {_frees(going)}. {warning(going)}".rstrip() if going else "Nothing to remove.", file=out, flush=True)
    is_removed, is_short = False, False
    if going and not flags.dry_run:
        is_removed = flags.yes or text.agrees("Remove?", _UNASKED)
        if is_removed:
            listed, items = items, act(going)
            shown = set(map(_key, listed))
            late = [item for item in items if item.entry.kept and _key(item) not in shown]
            _show(late, out)
            gone = _going(items)
            print(f"Removed. That {_frees(gone, 'freed')}." if gone else "Nothing was removed.", file=out)
            is_short = len(gone) < len(going)
        else:
            print("Nothing was removed.", file=out)
            is_short = True
    if flags.json:
        print_json(_as_json(item, is_removed) for item in items)
    return items, INCOMPLETE if is_short or any(item.entry.has_failed for item in items) else 0


def _going(items: list[Item]) -> list[Item]:
    return [item for item in items if not item.entry.kept]


def _key(item: Item) -> tuple[object, ...]:
    return item.tunnel, item.root, item.entry.kind, item.entry.name, bool(item.entry.kept)


def _frees(going: list[Item], verb: str = "frees") -> str:
    size, freed = sum(item.entry.size for item in going), sum(item.entry.freed for item in going)
    shared = f"; {text.size(size - freed)} more stays in other hard links or a repo's history" if size > freed else ""
    return f"{verb} {text.size(freed)}{shared}"


def _show(items: list[Item], out: TextIO) -> None:
    by_place: dict[str, list[Item]] = {}
    for item in items:
        root = item.entry.store or item.root or "the cache"
        host = f"{item.tunnel.host}:" if item.tunnel and "://" not in root else ""
        by_place.setdefault(host + (root if host else text.short_path(root)), []).append(item)
    for place, there in by_place.items():
        entries = [item.entry for item in there]
        rows = [("remove", one.kind, one.name, text.size(one.size), one.note or "") for one in entries if not one.kept]
        lines = text.table(rows)
        lines += [f"keep    {one.kind}  {one.name}: {one.kept}" for one in entries if one.kept]
        print(f"In {place}:", *(f"  {text.plain(line)}" for line in lines), sep="\n", file=out)


def _as_json(item: Item, is_removed: bool) -> dict[str, Any]:
    entry, going = item.entry, "removed" if is_removed else "would remove"
    return {
        "kind": entry.kind,
        "id": entry.name,
        "action": "failed" if entry.has_failed else "kept" if entry.kept else going,
        "reason": entry.kept,
        "size": None if entry.kept else entry.size,
        "freed": 0 if entry.kept else entry.freed,
        "paths": [f"{entry.store}/{path}" if entry.store else path for path in entry.paths],
        "host": item.tunnel and item.tunnel.host,
    }
