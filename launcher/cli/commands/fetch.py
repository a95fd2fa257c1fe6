"""`launcher fetch`."""

import os
import sys
from dataclasses import replace
from typing import TextIO

from launcher.analysis.results.sources import Found
from launcher.base.problems import Problem, Refused
from launcher.cli import stores
from launcher.cli.arguments import INCOMPLETE, Parser, add_json
from launcher.cli.display import text
from launcher.cli.outcome import output, print_json
from launcher.control import query, stored_fetch
from launcher.host.fetch import fetch
from launcher.runs.status import RunStatus, as_json
from launcher.storage.transfer import Moved


def make_parser() -> Parser:
    parser = stores.parser_for("fetch")
    parser.add_argument("--to", default="fetched", metavar="DIR", help="where the runs go (default: fetched)")
    parser.add_argument("--checkpoints", action="store_true", help="bring the checkpoints too")
    add_json(parser)
    return parser


def main(argv: list[str]) -> int:
    parser = make_parser()
    flags = parser.parse_intermixed_args(argv)
    in_folders, stored = stores.select(flags.runs, flags.results_dir, flags.endpoint_url, with_stages=False)
    remote = [run for run in in_folders if run.tunnel]
    target, out = os.path.abspath(os.path.expanduser(flags.to)), output(flags)
    ids = [run.id for run in remote]
    if len(set(ids)) < len(ids):
        parser.error("runs in different results folders have the same id. Choose one folder with --results-dir.")
    _check_target(stored, ids, target)
    fetched = _fetch_remote(remote, target, flags.checkpoints, out)
    if stored:
        fetched += _fetch_stored(stored, target, flags.checkpoints, out)
        stores.mention_code(stored)
    elif not remote:
        print("Nothing to fetch: no run is on another machine.", file=out)
    if fetched and not flags.checkpoints:
        print("Checkpoints were left out. Add --checkpoints to bring them too.", file=out)
    if flags.json:
        print_json(map(as_json, fetched))
    return 0 if len(fetched) == len(remote) + len(stored) else INCOMPLETE


def _check_target(stored: list[Found], other_ids: list[str], target: str) -> None:
    taken = set(other_ids)
    for one in stored:
        root, folder = one.root, f"{target}/{one.run.id}"
        if "://" not in root and f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(root)}/"):
            raise Refused(Problem("--to", f"{folder} would lie in the store. Choose a folder outside {root}."))
        if stored_fetch.is_taken(folder):
            raise Refused(Problem("--to", f"{folder} exists, and was not fetched from a store. Choose another folder."))
        if one.run.id in taken:
            raise Refused(Problem(one.run.id, f"is the id of several runs. Fetch each to its own folder: {one.place}"))
        taken.add(one.run.id)


def _fetch_remote(runs: list[RunStatus], target: str, checkpoints: bool, out: TextIO) -> list[RunStatus]:
    """Returns the runs that have arrived. A machine that fails does not hold up the others."""
    copies: list[RunStatus] = []
    for tunnel, indices in query.by_tunnel(runs).items():
        assert tunnel
        own = [runs[index] for index in indices]
        try:
            files = fetch(tunnel, own, target, checkpoints)
        except OSError as error:
            print(f"launcher: {error}. The same command fetches what is missing.", file=sys.stderr)
            continue
        copies += [replace(run, results_dir=target, tunnel=None) for run in own]
        amount = f"{text.count(len(files), 'new file')}, {text.size(sum(file.size for file in files))}"
        print(f"{text.count(len(own), 'run')} from {tunnel.host} in {text.short_path(target)}: {amount}.", file=out)
    return copies


def _fetch_stored(stored: list[Found], target: str, checkpoints: bool, out: TextIO) -> list[RunStatus]:
    """Returns the runs that have arrived. One that fails does not hold up the others."""
    copies: list[RunStatus] = []
    moved: list[Moved] = []
    for one in stored:
        try:
            if not (one.store and one.record):
                raise OSError(one.run.detail)
            moved += stored_fetch.fetch(one.store, one.prefix, one.record, one.run.name, target, checkpoints)
            copies.append(replace(one.run, results_dir=target))
        except OSError as error:
            print(f"launcher: {one.run.id}: {error}. The same command fetches what is missing.", file=sys.stderr)
    files, size = sum(each.files for each in moved), sum(each.bytes for each in moved)
    amount = f"{text.count(files, 'new file')}, {text.size(size)}"
    print(f"{text.count(len(copies), 'run')} from the store in {text.short_path(target)}: {amount}.", file=out)
    return copies
