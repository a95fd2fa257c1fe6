"""`launcher after`, and what it shares with `launcher fork`: one stage for runs that exist."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import (
    Parser,
    add_endpoint_url,
    add_launch_flags,
    add_overrides,
    add_results_dir,
    command_parser,
)
from launcher.cli.commands.launch import sweep
from launcher.cli.parents import TO_FOLLOW_A_STAGE, Places, chosen_by, is_override
from launcher.config import schema
from launcher.config.stages import stage_problems
from launcher.control.launch import Request
from launcher.control.machines import Machines
from launcher.plan.stages.after import plan_after


def stage_parser(command: str, runs: str, about: str) -> Parser:
    parser = command_parser(command)
    parser.add_argument("runs", metavar=runs, help=about)
    add_overrides(parser)
    parser.add_argument("--best", type=int, metavar="N", help="only the N best by job.objective, once all have ended")
    parser.add_argument("--allow-failed", type=int, default=0, metavar="N", help="parents that may fail meanwhile")
    add_results_dir(parser, "look for the parents only in this results folder")
    add_endpoint_url(parser, "of the store that the parents are named in")
    add_launch_flags(parser)
    return parser


def make_parser() -> Parser:
    parser = stage_parser("after", "RUNS", "the parents, as `launcher results` takes them")
    about = "a child for each completed run (default), for each checkpoint, or one for all"
    parser.add_argument("--each", choices=["run", "checkpoint", "sweep"], default="run", help=about)
    parser.add_argument("--every", type=int, metavar="N", help="at most one checkpoint in N steps")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    return launch_stage(schema.Stage(each=flags.each, every=flags.every), flags)


def launch_stage(stage: schema.Stage, flags: argparse.Namespace) -> int:
    words, places = [flags.runs, *flags.overrides], Places(flags.results_dir, flags.endpoint_url)
    overrides = [word for word in words if is_override(word, places)]
    stage = replace(stage, set=overrides, best=flags.best, allow_failed=flags.allow_failed)
    names = [word for word in words if word not in overrides]
    return sweep(stage_request(stage, names, flags.multirun, flags.config_dir, places), flags)


def stage_request(
    stage: schema.Stage, names: Sequence[str], multirun: bool, config_dirs: Sequence[str], places: Places
) -> Request:
    problems = [replace(problem, key=problem.key.replace("_", "-")) for problem in stage_problems(stage, "--")]
    if not names:
        problems.append(Problem("RUNS", "is missing. Name the parents first; `launcher status` lists them."))
    if not (stage.set or stage.fork):
        problems.append(Problem("OVERRIDES", "are missing, so nothing says what to run. Add job=NAME, for example."))
    if problems:
        raise Refused(*problems)
    found = (each for word in names for each in chosen_by(word, stage, places))
    chosen, machines = list({(each.run.status.id, each.step): each for each in found}.values()), Machines()
    name = "fork" if stage.fork else "after"
    plan = plan_after(name, stage, chosen, multirun=multirun, config_dirs=config_dirs, look=machines.look)
    for word in filter(places.unstarted, names):
        plan.notes.append(f"{word} is still to start more runs, which get no child. {TO_FOLLOW_A_STAGE}")
    return Request(plan=plan, machines=machines)
