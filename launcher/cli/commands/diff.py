"""`launcher diff`."""

import json
from collections.abc import Iterator
from typing import Any

from launcher.analysis.diff.runs import choose, difference
from launcher.cli.arguments import Parser, add_endpoint_url, add_json, add_results_dir, command_parser
from launcher.cli.display import text
from launcher.runs.folder import Code
from launcher.runs.status import strict_json


def make_parser() -> Parser:
    parser = command_parser("diff")
    parser.add_argument("run", metavar="A", help="a run, as `launcher results` takes them, or one that was set aside")
    parser.add_argument("other", nargs="?", metavar="B", help="the run to compare it with")
    parser.add_argument("--previous", action="store_true", help="compare one run with the one that it last replaced")
    add_results_dir(parser)
    add_endpoint_url(parser)
    add_json(parser, "one JSON object on stdout")
    return parser


def main(argv: list[str]) -> int:
    parser = make_parser()
    flags = parser.parse_intermixed_args(argv)
    if flags.previous == (flags.other is not None):
        parser.error("name two runs, or one run with --previous")
    names = [flags.run] if flags.previous else [flags.run, flags.other]
    found = difference(*choose(names, flags.results_dir, flags.endpoint_url))
    print(strict_json(found) if flags.json else "\n".join(_lines(found)))
    return 0


def _lines(found: dict[str, Any]) -> Iterator[str]:
    yield from text.table([(side.upper(), found[side]["id"], found[side]["state"]) for side in "ab"])
    for section in ("params", "identity", "hardware"):
        rows = [(key, *(_setting(pair, side) for side in "ab")) for key, pair in found[section].items()]
        yield from _table((section, "A", "B"), rows) if rows else ("", f"{section}: no difference")
    rows = [(name, *_metric(**values)) for name, values in found["metrics"].items()]
    yield from _table(("metrics", "A", "B", "B - A"), rows) if rows else ("", "metrics: none")
    code = found["code"]
    yield from ("", "code: " + {True: "the same", False: "differs", None: "not known to be the same"}[code["same"]])
    yield from (f"  {side.upper()}  {_version(**code[side])}" for side in "ab")
    yield from (f"  {file['change']:<9}{text.plain(file['path'])}" for file in code["files"])
    yield from (f"note: {note}" for note in code["notes"])
    if patch := "".join(file["diff"] or "" for file in code["files"]):
        yield from ("", *map(text.plain, patch.removesuffix("\n").split("\n")))


def _table(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    return ["", *text.table([heading, *((f"  {name}", *cells) for name, *cells in rows)])]


def _setting(pair: dict[str, Any], side: str) -> str:
    return json.dumps(pair[side], ensure_ascii=False) if side in pair else "unset"


def _metric(a: Any, b: Any, change: float | None) -> tuple[str, ...]:
    sign = "+" if change and change > 0 else ""
    shown = ("" if value is None else text.value(value) for value in (a, b))
    return *shown, sign + text.value(change) if change else ""


def _version(id: str | None, commit: str | None, dirty: bool | None, earlier: tuple[str, ...]) -> str:
    before = f", after attempts with {', '.join(earlier)}" if earlier else ""
    return text.code_version(Code("", commit, dirty, id=id)) + before if id else "not recorded"
