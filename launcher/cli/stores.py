"""The runs in stores that the words of `status`, `logs`, `show` and `fetch` name, and what is said of them."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from launcher.base.problems import Problem, Refused, some
from launcher.cli.arguments import Parser, add_endpoint_url, runs_parser
from launcher.cli.display import text
from launcher.control import query
from launcher.runs.status import RunStatus, as_json

if TYPE_CHECKING:
    from launcher.analysis.results.sources import Found


def parser_for(command: str, *, one: bool = False) -> Parser:
    parser = runs_parser(command, one=one)
    if one:
        parser.add_argument("id", nargs="?", metavar="ID", help="after a store: a run's id in it, or a part of one")
    add_endpoint_url(parser)
    parser.epilog = "A store (a folder, s3:// or hf://) names its runs too. Names after it choose among them."
    return parser


def select(
    words: Sequence[str], results_dir: str | None, endpoint_url: str | None, *, with_stages: bool = True
) -> tuple[list[RunStatus], list["Found"]]:
    """The runs that the words name: those in results folders, as `query.select` finds them, and those in stores."""
    stored, others = _in_stores(words, results_dir, endpoint_url)
    return query.select(others, results_dir, with_stages=with_stages) if others or not stored else [], stored


def _in_stores(
    words: Sequence[str], results_dir: str | None, endpoint_url: str | None
) -> tuple[list["Found"], list[str]]:
    """The runs in the stores among `words`, and the words before the first store, which are for results folders."""
    if not (endpoint_url or any("/" in word or os.path.isdir(word) for word in words)):
        return [], list(words)
    from launcher.analysis.results import sources  # not at start-up

    sources.check_endpoint(words, endpoint_url)
    others: list[str] = []
    groups: list[tuple[list[Found], list[str]]] = []
    for word in words:
        found = sources.in_store(word, endpoint_url)
        if found and (groups or not sources.is_local(word, results_dir)):
            groups.append((found, []))
        elif not (found or groups) and _is_path(word) and not sources.is_local(word, results_dir):
            raise Refused(Problem(word, _why_no_store(word)))
        else:
            (groups[-1][1] if groups else others).append(word)
    if groups and results_dir and not others:
        raise Refused(sources.NO_RESULTS_DIR)
    named = (sources.among(found, names, with_stages=True) for found, names in groups)
    chosen = {one.place: one for found in named for one in sources.current(found)}
    if previous := [one.run.id for one in chosen.values() if one.run.previous]:
        print(f"Previous, as a parent has been started afresh since: {some(previous)}.", file=sys.stderr)
    return list(chosen.values()), others


def select_one(flags: argparse.Namespace) -> "Found | None":
    """The one run in a store that RUN and ID name, or None if RUN is no store."""
    words = [word for word in (flags.run, flags.id) if word is not None]
    found, others = _in_stores(words, flags.results_dir, flags.endpoint_url)
    if others and flags.id is not None:
        raise Refused(Problem(flags.run, "is no store with runs, so no id can follow it. Name one run."))
    if flags.id and len(found) > 1:  # an experiment's name also means the runs of its stages
        found = [one for one in found if one.run.name == flags.id] or found
    if len(found) > 1:
        ids = [one.run.id for one in found]
        names = some(ids if len(set(ids)) == len(ids) else [one.place for one in found], most=6)
        raise Refused(Problem(words[-1], f"this command takes one run. After the store, name one of: {names}"))
    return found[0] if found else None


def stored_json(one: "Found") -> dict[str, Any]:
    """The run as `--json` gives it, with its places in the store. A store does not know what a run has used."""
    log = f"{one.place}/logs/{one.run.attempt_count}.log" if one.run.attempt_count else None
    return {**as_json(one.run), "dir": one.place, "log": log, "gpu_hours": None}


def mention_code(found: Sequence["Found"]) -> None:
    """Say on stderr if the working directory is a project whose code is not that of these runs."""
    todays: dict[str, str | None] = {}
    differing: Counter[tuple[str, str]] = Counter()
    unknown = 0
    for one in found:
        if not (one.spec and _is_project(one.spec.identity)):
            continue
        if not one.run.code:
            unknown += 1
            continue
        program = repr([one.spec.identity.get(key) for key in ("script", "module", "command", "source")])
        if program not in todays:
            from launcher.snapshots.versions import todays_id

            todays[program] = todays_id(".", one.spec)
        if (here := todays[program]) and here != one.run.code:
            differing[here, one.run.code] += 1
    for (here, there), count in differing.items():
        print(f"The code here ({here}) differs from that of {text.count(count, 'run')} ({there}).", file=sys.stderr)
    if unknown:
        print(f"The code here may differ: the store has no code id for {text.count(unknown, 'run')}.", file=sys.stderr)


def _is_path(word: str) -> bool:
    return word.startswith(("/", "./", "../", "~/")) or os.path.isdir(word)


def _why_no_store(path: str) -> str:
    if os.path.isdir(os.path.expanduser(path)):
        return "names no such run or experiment, and is no store with runs. For a results folder, use --results-dir."
    return "names no such run or experiment, and is no folder. Check the path, and that its disk is mounted."


def _is_project(identity: dict[str, Any]) -> bool:
    """Whether the working directory has a conf/, is a repository, or holds the program of a run."""
    module = str(identity.get("module") or "").replace(".", "/")
    words = [identity.get("script") or "", *identity.get("command", ()), module, module and f"{module}.py"]
    programs = (word for word in map(str, words) if not os.path.isabs(word))
    return os.path.isdir("conf") or os.path.exists(".git") or any(map(os.path.isfile, programs))
