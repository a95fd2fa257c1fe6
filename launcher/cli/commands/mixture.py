"""`launcher mixture fit`."""

import argparse
import importlib.util
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from launcher.analysis.results import export
from launcher.base.problems import Problem, Refused
from launcher.base.records import write_bytes
from launcher.cli.arguments import Parser, add_endpoint_url, add_json, check_page_path, runs_parser
from launcher.cli.display import text

if TYPE_CHECKING:
    from launcher.analysis.mixture.observations import Observations
    from launcher.analysis.mixture.report import Report

MOST_SUGGESTED = 256
ACTIONS = ("fit",)
_NEEDED = ("numpy", "scipy")


def main(argv: list[str]) -> int:
    flags = _parse(argv)
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        fix = 'Install the analysis extra: pip install ".[analysis]" in a clone of launcher.'
        raise Refused(Problem("mixture fit", f"needs {' and '.join(missing)}. {fix}"))
    if "numpy" not in sys.modules:  # on busy cores, BLAS threads wait for each other and make small fits far slower
        for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
            os.environ.setdefault(name, "1")
    from launcher.analysis.mixture import limits, page, relaunch, report, saving, tables

    # All that can be refused comes before the fit, which takes a while.
    target = None if flags.save is None else saving.target(flags.save)
    html = None if flags.html is None else _page_path(flags)
    seen = _observe(flags)
    bounds = limits.read_limits(seen, flags.min, flags.max)
    candidates = None if flags.predict is None else tables.read_candidates(flags.predict, seen.domains, flags.index)
    found = report.analyse(seen, bounds, flags.mode, flags.suggest or 0)

    command = relaunch.sweep_command(seen, [each.weights for each in found.suggested]) if found.suggested else None
    if target:
        found = replace(found, warnings=(*found.warnings, *saving.save(target, found)))
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(str(html.resolve()), page.render(found, command).encode())
    out = sys.stderr if flags.json or candidates else sys.stdout
    if flags.json:
        print(json.dumps({**report.as_json(found), "command": command, "saved": target and str(target)}, indent=2))
    else:
        _print_report(found, command, out)
    if candidates:
        rows = zip(candidates[0], found.predict(candidates[1]).tolist(), strict=True)
        sys.stdout.write(export.as_csv([("index", "predicted"), *rows]).replace("\r\n", "\n"))
    if target:
        print(f"\nSaved {target}. Train on it with mixture={flags.save}.", file=out)
    if html:
        print(f"Wrote {html}.", file=out)
    sys.stdout.flush()
    for warning in found.warnings:
        print(f"warning: {text.plain(warning)}", file=sys.stderr)
    return 0


def make_parser(action: str = "fit") -> Parser:
    parser = runs_parser("mixture")
    parser.prog = f"launcher mixture {action}"
    parser.usage = "launcher mixture fit (RUNS | --mixtures CSV --losses CSV) [--metric NAME] [options]"
    add = parser.add_argument
    add_endpoint_url(parser, "of the S3 store, where RUNS is an s3:// address")
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="fit only the runs with this setting")
    add("--ignore", action="append", default=[], metavar="KEY", help="let the runs differ in this setting")
    add("--mixtures", metavar="CSV", help="instead of RUNS: an index column, and a column of weights a domain")
    add("--losses", metavar="CSV", help="with --mixtures: the same indexes, and a column a metric")
    add("--index", metavar="COLUMN", help="the tables' index column, if it is not found")
    about = "a name, a glob, or a weighted set such as a=2,b=1 (default: job.objective)"
    add("--metric", action="append", default=[], metavar="NAME", help=about)
    add("--mode", choices=("min", "max"), help="which way is better (default: the objective's, else min)")
    add("--min", action="append", default=[], metavar="DOMAIN=X", help="propose at least this weight")
    add("--max", action="append", default=[], metavar="DOMAIN=X", help="propose at most this weight")
    add("--save", metavar="NAME", help="write the proposal to conf/mixture/NAME.yaml")
    add("--suggest", type=int, metavar="N", help="the next N mixtures worth running, and a command that runs them")
    add("--html", type=os.path.expanduser, metavar="FILE", help="write a page with plots")
    parser.add_argument(
        "--predict", metavar="CSV", one_of="printed", help="print only index,predicted for these mixtures on stdout"
    )
    add_json(parser, "one JSON object on stdout", one_of="printed")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = make_parser()
    flags = parser.parse_intermixed_args(argv)
    if flags.runs[:1] != ["fit"]:
        parser.error("the word after `mixture` must be `fit`")
    del flags.runs[0]
    if (flags.mixtures is None) != (flags.losses is None):
        parser.error("--mixtures and --losses go together")
    if flags.mixtures is not None and any(
        (flags.runs, flags.results_dir, flags.endpoint_url, flags.where, flags.ignore)
    ):
        parser.error("RUNS, --results-dir, --endpoint-url, --where and --ignore are for runs, not for --mixtures")
    if flags.index and not (flags.mixtures or flags.predict):
        parser.error("--index goes with --mixtures or --predict")
    if flags.suggest is not None and not 1 <= flags.suggest <= MOST_SUGGESTED:
        parser.error(f"--suggest takes 1 to {MOST_SUGGESTED}, not {flags.suggest}")
    return flags


def _page_path(flags: argparse.Namespace) -> Path:
    path = Path(flags.html)
    if path.exists() and not path.is_file():
        raise Refused(Problem("--html", f"{flags.html!r} is not a file. Name one, such as fit.html."))
    check_page_path(flags.html)
    tables = (Path(name).expanduser().resolve() for name in (flags.mixtures, flags.losses, flags.predict) if name)
    if path.resolve() in tables:
        raise Refused(Problem("--html", f"{flags.html} is one of the tables. Name another file, such as fit.html."))
    return path


def _observe(flags: argparse.Namespace) -> "Observations":
    from launcher.analysis.mixture import runs, tables
    from launcher.analysis.results import sources

    if flags.mixtures is not None:
        return tables.from_tables(flags.mixtures, flags.losses, flags.metric, flags.index)
    found = sources.find(flags.runs, flags.results_dir, flags.endpoint_url)
    if not found:
        raise Refused(Problem("RUNS", "there are none here. Name an experiment, or give --mixtures CSV --losses CSV."))
    statuses, specs = [one.run for one in found], [one.spec for one in found]
    return runs.from_runs(statuses, specs, flags.metric, flags.where, flags.ignore)


def _print_report(found: "Report", command: str | None, out: TextIO) -> None:
    from launcher.analysis.mixture import report

    print(*text.table(report.summary(found)), "", *text.table(report.domain_rows(found)), sep="\n", file=out)
    print(f"\nAn effect is the {report.EFFECT}.", file=out)
    if command:
        print("\nWorth running next:", *text.table(report.suggestion_rows(found)), sep="\n", file=out)
        is_whole = found.seen.spec and found.seen.spec.typed is not None and found.seen.spec.project
        lead = "Run them, then fit again:" if is_whole else "To run them, end your launch command with:"
        print(f"\n{lead}\n{command}", file=out)
