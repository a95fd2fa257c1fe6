"""`launcher results`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace

from launcher.analysis import conditions
from launcher.analysis.results import groups, names, previous, relatives, scores, sources, table, where
from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import Parser, add_endpoint_url, add_json, check_page_path, runs_parser
from launcher.cli.display import results_cells, results_output, text
from launcher.cli.display.results_output import Report
from launcher.cli.outcome import print_json
from launcher.runs.status import RunStatus


def main(argv: list[str]) -> int:
    flags = _parse(argv)
    if flags.html is not None:
        check_page_path(flags.html)
    found, listed = previous.find_among(flags.runs, flags.results_dir, flags.endpoint_url, previous=flags.previous)
    if not found:
        return _no_rows(flags, text.no_runs(flags.results_dir))
    related = relatives.find(found, listed, flags.endpoint_url)
    scored = scores.by_run(related)
    folded = [] if where.asks_for_a_stage(flags.where) else scores.folded(found, flags.runs)
    places = {one.place for one in folded}
    found = [one for one in found if one.place not in places]
    results = table.build([one.run for one in found], [one.spec for one in found], related, scored)
    order = names.order_of(results, flags.sort)
    warnings: list[str] = []
    if flags.best:
        from launcher.analysis.results.best import at_best

        results, warnings = at_best(results, found, order)
        for warning in warnings:
            print(text.plain(warning), file=sys.stderr)
    if flags.where:
        rows, why_none = where.passing(results, flags.where)
        if not rows:
            return _no_rows(flags, text.plain(why_none))
        found = [found[row.key] for row in rows]
        folded = _scoring(folded, [row.run for row in rows])
        results = table.of_rows([replace(row, key=key) for key, row in enumerate(rows)])
        order = order if flags.sort else table.objective_order(results)
    if flags.replay_stop:
        from launcher.cli.display import replays

        replays.show(results, found, order if flags.sort else None, flags.rule, as_json=flags.format == "json")
        return 0
    results = table.sort_rows(results, order)

    named = [names.group_column(results, word) for word in _words(flags.group_by)]
    keys = groups.group_keys(results, named)
    over_seeds = table.Column(table.PARENT, "param") not in named
    summary = groups.summarise(results, keys, order, over_seeds=over_seeds) if named else []
    shown = results_cells.group_columns(results, keys, summary) if named else results_cells.run_columns(results)
    if flags.columns:
        shown = names.chosen_columns(results, _words(flags.columns), shown, grouped=bool(named))
    report = Report(
        results, found, folded, related, scored, order, keys, summary, shown, bool(flags.columns), flags.best
    )
    if flags.html:  # first, since whoever reads the table may close the pipe
        results_output.write_page(report, flags.html, warnings)
    results_output.print_report(report, flags.format, with_folded=not flags.where)
    return 0


def _no_rows(flags: argparse.Namespace, why: str) -> int:
    unwritten = f" {flags.html} was not written." if flags.html else ""
    print(why + unwritten, file=sys.stdout if flags.format == "table" else sys.stderr)
    if flags.format == "json":
        print_json([])
    return 0


def _scoring(scorers: Sequence[sources.Found], runs: Sequence[RunStatus]) -> list[sources.Found]:
    uids = {run.uid for run in runs}
    return [one for one in scorers if (parent := relatives.only_parent(one.run)) and parent.uid in uids]


def _words(lists: Sequence[str]) -> list[str]:
    return [word for each in lists for word in conditions.split_commas(each)]


def make_parser() -> Parser:
    parser = runs_parser("results")
    parser.add_argument(
        "--sort", metavar="[-]KEY", help="a metric, score or param; - for highest first (default: objective)"
    )
    about = "mean and spread for each value of these params; naming the seed averages over it instead"
    parser.add_argument("--group-by", action="append", default=[], metavar="KEY[,KEY]", help=about)
    parser.add_argument("--best", action="store_true", help="each run's values at its best objective, not its last")
    about = "only these params, metrics, scores and fields, in this order; globs work, and * is all the usual ones"
    parser.add_argument("--columns", action="append", default=[], metavar="NAME[,NAME]", help=about)
    about = "only runs with this value, or one of a,b; also != < <= > >=. Repeat it to ask for several things"
    parser.add_argument("--where", action="append", default=[], metavar="KEY=VALUE", help=about)
    parser.add_argument("--previous", action="store_true", help="also the runs that --rerun has set aside")
    about = "also write a page with the table, curves and swept keys"
    parser.add_argument("--html", type=os.path.expanduser, metavar="FILE", help=about)
    about = "what early stopping would have saved and lost on these finished runs; early_stop.KEY=VALUE sets the rule"
    parser.add_argument("--replay-stop", action="store_true", help=about)
    add_endpoint_url(parser)
    parser.epilog = (
        "RUNS may also be a store: a folder, s3://bucket/prefix or hf://owner/repo/path, with or without /NAME."
    )
    parser.add_argument("--format", choices=("table", "csv", "json", "md"), default="table", one_of="forms")
    add_json(parser, one_of="forms")
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    words: list[str] = []
    for word in argv:  # argparse would take the -loss of `--sort -loss` for a flag
        if words[-1:] == ["--sort"] and not word.startswith("--"):
            words[-1] = f"--sort={word}"
        else:
            words.append(word)
    flags = make_parser().parse_intermixed_args(words)
    flags.format = "json" if flags.json else flags.format
    flags.where = list(map(conditions.parse, flags.where))
    flags.rule = [word for word in flags.runs if re.match(r"\+*early_stop\b.*=", word)]
    flags.runs = [word for word in flags.runs if word not in flags.rule]
    _check_replay(flags)
    return flags


def _check_replay(flags: argparse.Namespace) -> None:
    if flags.rule and not flags.replay_stop:
        raise Refused(Problem(flags.rule[0], "sets the rule of a replay. Add --replay-stop, or drop it."))
    others = {"--best": flags.best, "--group-by": flags.group_by, "--columns": flags.columns, "--html": flags.html}
    others |= {"--previous": flags.previous, f"--format {flags.format}": flags.format in ("csv", "md")}
    if flags.replay_stop and (given := [flag for flag, is_given in others.items() if is_given]):
        raise Refused(*(Problem(flag, "does not apply to --replay-stop. Drop one of them.") for flag in given))
