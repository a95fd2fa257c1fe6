"""`launcher OVERRIDES`: compose, check and run."""

import argparse
import contextlib
import shlex
from dataclasses import replace
from typing import TextIO

from launcher.cli.arguments import COMMANDS, INCOMPLETE, launch_parser
from launcher.cli.display import text
from launcher.cli.display.launch_view import Interrupted, show
from launcher.cli.outcome import finish, latest, output
from launcher.config.hydra import flags as hydra_flags
from launcher.config.hydra.compose import compose
from launcher.control.launch import Request, launch
from launcher.control.search.study import Study, value
from launcher.executors import registry
from launcher.runs.status import RunStatus

_EXAMPLES = """examples:
  launcher job=pretrain
  launcher cluster=pool job=pretrain -m job.params.lr=1e-3,3e-4 mixture=uniform,code_heavy
  launcher job=script job.script=train.py job.params.epochs=3
"""


def main(argv: list[str]) -> int:
    parser = launch_parser()
    flags = parser.parse_intermixed_args(argv)
    if flags.help:
        groups = hydra_flags.group_options(flags.config_dir)
        print(parser.format_help(), "commands:", sep="\n")
        print(*(f"  {name:<13}{about}" for name, about in COMMANDS.items()), "\nconfig groups:", sep="\n")
        print(*(f"  {group:<13}{', '.join(options)}" for group, options in groups.items()), sep="\n")
        print(f"\n{_EXAMPLES}", end="")
    elif flags.version:
        from importlib.metadata import version

        print(f"launcher {version('launcher')}")
    else:
        if (flags.package or flags.resolve) and not flags.cfg:
            parser.error("--package and --resolve go with --cfg")
        only_shows = flags.dry_run or flags.cfg or flags.info
        with contextlib.nullcontext() if only_shows else registry.executor(registry.DEFAULT).warmed_up():
            composition = compose(flags.overrides, multirun=flags.multirun, config_dirs=flags.config_dir)
            if flags.cfg:
                print(hydra_flags.show_cfg(composition, flags.cfg, flags.package, flags.resolve).rstrip("\n"))
            elif flags.info:
                print(hydra_flags.show_info(composition, flags.info).rstrip("\n"))
            else:
                return sweep(Request(composition), flags)
    return 0


def sweep(request: Request, flags: argparse.Namespace) -> int:
    """Launch as the flags say, and show the runs. Returns the exit code."""
    request = replace(
        request, rerun=flags.rerun, rerun_stale=flags.rerun_stale, dry_run=flags.dry_run, detach=flags.detach
    )
    runs: list[RunStatus] = []
    try:
        for launched in launch(request):
            runs += show(launched, flags)
    except KeyboardInterrupt as stop:  # a study may also be between two batches
        runs += stop.runs if isinstance(stop, Interrupted) else []
        if runs:
            finish(latest(runs), flags)
        raise
    finally:
        _print_study(request.study, output(flags))
    if flags.dry_run:
        return 0
    code = finish(latest(runs), flags)
    return INCOMPLETE if request.study.fell_short else code


def _print_study(study: Study, out: TextIO) -> None:
    if study.stopped:
        print(f"\nThe study stopped early: {study.stopped}", file=out)
    if best := study.best():
        point, run = best
        print(f"\nBest of {text.count(len(study.runs), 'run')}: {run.objective} {value(run):.6g}", file=out)
        print(f"  {shlex.join(point)}\n  {text.place(run, run.dir)}", file=out)
    elif study.runs and study.objective:
        print(f"\nNo run completed with a finite {study.objective.metric}, so there is no best.", file=out)
