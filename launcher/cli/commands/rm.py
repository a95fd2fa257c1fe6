"""`launcher rm`."""

import argparse
import os
from functools import partial

from launcher.analysis.results import sources
from launcher.base.paths import is_below
from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.cli.arguments import INCOMPLETE, Parser, add_endpoint_url, command_parser
from launcher.cli.removing import add_flags, confirm_and_remove
from launcher.control import cleaning
from launcher.control.cleaning import Candidate, Item, Wish
from launcher.runs import states
from launcher.runs.spec import Storage
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.storage.stores import open_store


def make_parser() -> Parser:
    parser = command_parser("rm")
    about = "experiment names, run ids, unique parts of ids, globs, or places in a store"
    parser.add_argument("runs", nargs="*", metavar="RUNS", help=about)
    parser.add_argument("--keep-best", type=int, metavar="N", help="spare each experiment's N best settings")
    about = f"only runs that are {', '.join(states.ENDED)}; several with commas"
    parser.add_argument("--state", action="append", default=[], metavar="S", help=about)
    parser.add_argument("--checkpoints", action="store_true", help="only their checkpoints; the runs stay skipped")
    parser.add_argument("--store", action="store_true", help="also their copies in the store")
    add_endpoint_url(parser, "of a store that RUNS names")
    add_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    wish = _wish(flags)

    def act(approved: list[Item] | None) -> list[Item]:
        return cleaning.remove(*_find(flags), wish, approved)

    items, code = confirm_and_remove(act, flags, partial(_warning, wish))
    asked = [item for item in items if not item.is_chosen]
    is_all_held_back = bool(asked) and all(item.entry.kept for item in asked)
    return INCOMPLETE if is_all_held_back and not (flags.dry_run or flags.checkpoints) else code


def _wish(flags: argparse.Namespace) -> Wish:
    if not flags.runs or not all(word.strip() for word in flags.runs):
        raise Refused(Problem("RUNS", "a name is missing or empty. Name runs or experiments, or give '*' to mean all."))
    for word in flags.runs:
        if is_below(os.getcwd(), os.path.abspath(word).rstrip("/")):  # such as "$UNSET/"
            raise Refused(Problem(word, "is this folder, or one above it. Name runs, or give '*' to mean all."))
    if flags.keep_best is not None and flags.keep_best < 1:
        raise Refused(Problem("--keep-best", f"{flags.keep_best} would keep nothing. Give 1 or more, or drop it."))
    sources.check_endpoint(flags.runs, flags.endpoint_url)
    words = [word for given in flags.state for word in given.split(",")]
    if unended := [word for word in words if word not in states.ENDED]:
        word, live = unended[0], " Live runs are never removed: cancel them first."
        hint = live if word in list(State) else did_you_mean(word, states.ENDED)
        raise Refused(Problem("--state", f"'{word}' is not one of {', '.join(states.ENDED)}.{hint}"))
    return Wish(flags.keep_best, set(map(State, words)), flags.checkpoints, flags.store)


def _find(flags: argparse.Namespace) -> tuple[list[Candidate], list[RunStatus]]:
    """The runs that are named, and those beside them, which may hold their scores."""
    in_stores = {word: _in_store(word, flags.endpoint_url) for word in flags.runs}
    words = [word for word, found in in_stores.items() if not found]
    if flags.results_dir and not words:
        raise Refused(sources.NO_RESULTS_DIR)
    named, beside = cleaning.in_folders(words, flags.results_dir) if words else ([], [])
    stored = {one.place: one for found in in_stores.values() for one in found}
    for storage in {one.storage for one in stored.values() if one.storage and flags.keep_best}:
        beside += [one.run for one in sources.read_store(open_store(storage.uri or "", storage.endpoint_url))]
    return [*named, *stored.values()], beside


def _in_store(word: str, endpoint_url: str | None) -> list[Candidate]:
    found = sources.in_store(word, endpoint_url)
    return [Candidate(one.run, one.spec, one.place, Storage(one.root, endpoint_url)) for one in found]


def _warning(wish: Wish, going: list[Item]) -> str:
    if wish.only_checkpoints:
        restart = " An unfinished one starts from scratch." if set(wish.states) - {State.COMPLETED} else ""
        return f"Completed runs stay completed, and the same command skips them.{restart}"
    if not any(item.entry.kind in ("run", "stored run") for item in going):
        return ""
    unless = "" if wish.with_store else ", unless its store has it completed"
    return f"The same command runs a removed run again{unless}. --checkpoints frees space and keeps it skipped."
