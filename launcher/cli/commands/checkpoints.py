"""`launcher checkpoints`."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict

from launcher.analysis import columns
from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import INCOMPLETE, REFUSED, Parser, add_endpoint_url, add_json, command_parser
from launcher.cli.display import text
from launcher.cli.main import INTERRUPTED
from launcher.cli.outcome import output, print_json
from launcher.storage import transfer
from launcher.storage.checkpoints import inventory, stored_checkpoints
from launcher.storage.checkpoints.inventory import Found
from launcher.storage.stores import open_store
from launcher.storage.stores.protocol import Progress, Store, StoreError

ACTIONS = {
    "list": ("URI", "show the checkpoints at or below URI"),
    "pull": ("URI DIR", "copy a stored folder here, redoing only what differs"),
    "push": ("DIR URI", "copy a folder to a store, redoing only what differs"),
    "prune": ("URI", "delete all but the newest checkpoints, the best and those that were forked"),
    "convert": ("URI", "turn the ZeRO checkpoints of step folders into safetensors"),
}
_PLACES = {"URI": "a folder, s3://bucket/prefix or hf://owner/repo/path", "DIR": "a folder on this machine"}


def main(argv: list[str]) -> int:
    flags = _parse(argv)
    if "://" in flags.uri and not flags.uri.startswith(("s3://", "hf://")):
        raise Refused(Problem(flags.uri, f"is not {_PLACES['URI']}."))
    return {"list": _list, "pull": _pull, "push": _push, "prune": _prune, "convert": _convert}[flags.action](flags)


def _parse(argv: list[str]) -> argparse.Namespace:
    # Flags may stand anywhere, which subparsers cannot take: the action is found first.
    finder = Parser("launcher checkpoints", add_help=False, allow_abbrev=False)
    _add_shared(finder)
    shared, words = finder.parse_known_args(argv)
    shared.action = next((word for word in words if word in ACTIONS), None)
    if shared.action is None:
        return make_parser().parse_args(argv)
    words.remove(shared.action)
    return make_parser(shared.action).parse_intermixed_args(words, shared)


def make_parser(action: str | None = None) -> Parser:
    """The parser of an action or, with none, the one that lists the actions."""
    if action is None:
        parser = command_parser("checkpoints")
        _add_shared(parser)
        actions = parser.add_subparsers(dest="action", required=True)
        for name, (_, about) in ACTIONS.items():
            actions.add_parser(name, help=about)
        return parser
    places, about = ACTIONS[action]
    parser = command_parser(f"checkpoints {action}", about)
    for place in places.split():
        parser.add_argument(place.lower(), metavar=place, help=_PLACES[place])
    if action == "prune":
        parser.add_argument("--keep", type=int, required=True, metavar="N", help="how many of the newest stay, a run")
        parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    if action == "convert":
        parser.add_argument("steps", nargs="*", metavar="STEP", help="numbers or folder names (default: all)")
        parser.add_argument("--force", action="store_true", help="convert steps that are already converted")
        parser.add_argument("--to", metavar="DIR", help="also leave the model, tokenizer and adapter in DIR/<step>")
        parser.add_argument("--converter", metavar="CMD", help="run this on a copy of each step folder instead")
        parser.add_argument("--shard-size", metavar="SIZE", help="the most in one output file (default: 5G)")
    _add_shared(parser)
    return parser


def _add_shared(parser: Parser) -> None:
    add_endpoint_url(parser)
    add_json(parser, "a JSON list on stdout")


def _open(flags: argparse.Namespace, *, write: bool) -> Store:
    try:
        store = open_store(flags.uri, flags.endpoint_url)
        store.check(write=write)
    except StoreError as error:
        raise Refused(Problem(flags.uri, str(error))) from error
    return store


def _list(flags: argparse.Namespace) -> int:
    store = _open(flags, write=False)
    found = [one for each in inventory.survey(store).values() for one in each]
    if flags.json:
        print_json(_as_json(store, one) for one in found)
    else:
        print(_table(found) if found else f"No checkpoints in {store.uri}.")
    return 0


def _pull(flags: argparse.Namespace) -> int:
    store = _open(flags, write=False)
    with _bar("pull") as (progress, total):
        moved = transfer.pull_folder(store, "", flags.dir, progress=progress, total=total)
    if not moved.files and not moved.skipped:
        raise Refused(Problem(flags.uri, "holds no files."))
    return _report("Pulled", store.uri, os.path.abspath(flags.dir), moved, flags.json)


def _push(flags: argparse.Namespace) -> int:
    if not os.path.exists(flags.dir):
        raise Refused(Problem(flags.dir, "does not exist."))
    store, source = _open(flags, write=True), os.path.realpath(flags.dir)
    if "://" not in store.uri and os.path.commonpath([source, os.path.realpath(store.uri)]) == source:
        raise Refused(Problem(flags.uri, f"lies in {flags.dir}, which would be copied into itself."))
    with _bar("push") as (progress, total):
        moved = transfer.push_folder(store, "", flags.dir, progress=progress, total=total)
    return _report("Pushed", os.path.abspath(flags.dir), store.uri, moved, flags.json)


def _prune(flags: argparse.Namespace) -> int:
    if flags.keep < 1:
        raise Refused(Problem("--keep", f"is {flags.keep}, but at least 1 checkpoint must stay."))
    store = _open(flags, write=True)
    going = [
        one
        for folder, found in inventory.survey(store).items()
        for one in inventory.to_prune(store, folder, found, flags.keep, flags.endpoint_url)
    ]
    stream = output(flags)
    amount = f"{text.count(len(going), 'checkpoint')} ({text.size(sum(one.stored.size for one in going))})"
    if going:
        print(f"To be deleted from {store.uri}:\n{_table(going)}", file=stream, flush=True)
        if any(one.state == inventory.UNVERIFIED for one in going):
            print("No manifest says that those which stay are whole.", file=stream, flush=True)
    unasked = Problem("prune", "there is no terminal to ask on, so nothing was deleted. Add --yes.")
    agreed = not going or flags.yes or text.agrees(f"Delete {amount}?", unasked)
    if going and agreed:
        stored_checkpoints.delete_checkpoints(store, [one.stored for one in going])
    print(f"Deleted {amount}." if going and agreed else "Nothing was deleted.", file=stream)
    if flags.json:
        print_json(_as_json(store, one) for one in going if agreed)
    return 0 if agreed else INCOMPLETE


def _convert(flags: argparse.Namespace) -> int:
    """Run the convert job in a process of its own, since only jobs import torch."""
    values = {name: getattr(flags, name) for name in ("uri", "to", "converter", "shard_size", "endpoint_url")}
    words = [f"--{name}={value}" for name, value in values.items() if value is not None]
    words += [f"--{name}" for name in ("force", "json") if getattr(flags, name)]
    job = subprocess.Popen([sys.executable, "-m", "launcher.jobs.convert", *words, "--steps", *flags.steps])
    before = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
    try:
        code = job.wait()
    except KeyboardInterrupt:
        job.terminate()
        job.wait()
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    if code < 0:
        print(f"launcher: the conversion was ended by signal {-code}.", file=sys.stderr)
    return code if code in (0, REFUSED, INTERRUPTED) else INCOMPLETE


@contextlib.contextmanager
def _bar(label: str) -> Iterator[tuple[Progress | None, Progress | None]]:
    if not text.is_terminal(sys.stderr):
        yield None, None
        return
    from rich import console, progress

    parts = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    with progress.Progress(label, *parts, progress.TimeRemainingColumn(), console=console.Console(stderr=True)) as bar:
        task = bar.add_task(label, total=None)
        yield (lambda size: bar.advance(task, size)), (lambda size: bar.update(task, total=size))


def _report(verb: str, source: str, target: str, moved: transfer.Moved, wants_json: bool) -> int:
    if wants_json:
        print_json([{"from": source, "to": target, **asdict(moved)}])
    else:
        amount = f"{text.count(moved.files, 'file')} ({text.size(moved.bytes)})"
        print(f"{verb} {amount} to {text.short_path(target)}; {moved.skipped:,} already there.")
    return 0


def _as_json(store: Store, one: Found) -> dict[str, object]:
    own = {name: getattr(one.stored, name) for name in ("name", "step", "size", "metrics")}
    return {"uri": f"{store.uri}/{one.stored.key}", **own, "state": one.state, "converted": one.converted}


def _table(found: list[Found]) -> str:
    rows = [["checkpoint", "step", "size", "state", "converted", "metrics"]]
    for one in found:
        stored = one.stored
        metrics = " ".join(f"{name}={text.value(value)}" for name, value in stored.metrics.items())
        step = "" if stored.step is None else str(stored.step)
        rows.append([stored.key, step, text.size(stored.size), one.state, "yes" if one.converted else "no", metrics])
    return "\n".join(text.table(columns.without_empty(rows)))
