"""`launcher tune`: find the batch size and loader workers that suit a job and a device."""

import argparse
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.base.problems import Problem
from launcher.cli.arguments import INCOMPLETE, Parser, add_json, add_overrides, command_parser
from launcher.cli.display import text
from launcher.cli.display.launch_view import Interrupted, show
from launcher.cli.outcome import finish, output
from launcher.config import units
from launcher.config.hydra.compose import Composition, compose
from launcher.config.resolve.interpolate import Resolver
from launcher.control.launch import Request, launch
from launcher.control.machines import Machines
from launcher.control.preflight import preflight
from launcher.host.decision import Action
from launcher.plan.planner import Planner
from launcher.plan.points import expand
from launcher.plan.sweep import plan_points, zipped_keys
from launcher.runs import states, tuned
from launcher.runs.needs import Need
from launcher.runs.plan import Plan
from launcher.runs.spec import RunSpec
from launcher.runs.status import RunStatus
from launcher.transport import bundle
from launcher.transport.calls import call
from launcher.tune.driver import read_result
from launcher.tune.page import as_html
from launcher.tune.report import Report, as_json, as_markdown, as_text, build_report
from launcher.tune.search import Result
from launcher.tune.specs import continuation, detached, search_spec

_EXAMPLE = """is not set. Name the params to vary, and the metric that holds samples a second, in the job's file:
tune:
  batch_key: batch_size
  workers_key: num_workers
  metric: samples_per_s"""


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    machines = Machines()
    composition = compose(flags.overrides, multirun=flags.multirun, config_dirs=flags.config_dir)
    plan = _plan(composition, machines)
    preflight(plan, machines.only)
    searches, jobs = {}, {}
    for job in plan.runs:
        search = search_spec(job, bundle.path_in(job.results_dir), flags.time_limit or None)
        place = search.results_dir, search.name, search.hash
        searches[place], jobs[place] = search, job
    searching = _plan_searches(machines, plan, list(searches.values()), flags)
    if not flags.dry_run:
        for tunnel, results_dir in {(job.tunnel, job.results_dir) for job in plan.runs}:
            call(tunnel, bundle.install, results_dir)
    (launched,) = launch(Request(composition, searching, machines, flags.rerun, flags.dry_run))
    try:
        runs = show(launched, flags, stream=len(searches) == 1)
    except Interrupted as stop:
        finish(stop.runs, flags)
        raise
    if flags.dry_run:
        return 0
    if flags.detach and any(run.state in states.LIVE for run in runs):
        print("The same command without --detach gives the report.", file=output(flags))
        return finish(runs, flags)
    return _conclude(list(zip(jobs.values(), runs, strict=True)), flags)


def _plan(composition: Composition, machines: Machines) -> Plan:
    """Plan each point separately, because points that differ only in their device would otherwise be one run."""
    planner = Planner(composition, machines.look)
    first = planner.assembler.assemble(composition.first, []).tree
    points = expand(composition.axes, zipped_keys(Resolver(first, composition.context)))
    plans = [plan_points(planner, replace(points, settings=[settings])) for settings in points.settings]
    problems = [replace(problem, run=index) for index, plan in enumerate(plans) for problem in plan.problems]
    needs: dict[Need, list[int]] = defaultdict(list)
    for index, plan in enumerate(plans):
        if not (plan.runs[0].tune or plan.problems):
            problems.append(Problem("job.tune", _EXAMPLE, index))
        for need in plan.needs:
            needs[need].append(index)
    notes = list(dict.fromkeys(note for plan in plans for note in plan.notes))
    if any(plan.runs[0].early_stop for plan in plans):
        notes.append("early_stop does not apply to tuning.")
    if any(plan.children for plan in plans):
        notes.append("stages do not apply to tuning.")
    return Plan([detached(plan.runs[0]) for plan in plans], needs, problems, notes, len(plans))


def _plan_searches(machines: Machines, plan: Plan, searches: list[RunSpec], flags: argparse.Namespace) -> Plan:
    """Plan the searches, continuing each that a lower time limit ended. Raises Refused."""
    ended: dict[int, RunSpec] = {}  # by index: the search before, where it has used all the time that is given now
    settled: set[int] = set()
    while True:
        searching = replace(plan, runs=list(searches), needs={}, total=len(searches))
        checked = preflight(searching, machines.only, rerun=flags.rerun)
        before = list(searches)
        for index, decision in enumerate(checked.decisions):
            run, earlier = decision.status, ended.pop(index, None)
            if earlier and decision.action != Action.SKIP:
                searches[index] = earlier
                settled.add(index)
            elif decision.action == Action.SKIP and index not in settled:
                result = call(run.tunnel, read_result, run.dir)
                if result and result.cut_short_at_s:
                    if 0 < flags.time_limit <= result.cut_short_at_s:
                        ended[index] = searches[index]
                    searches[index] = continuation(searches[index], run)
        if searches == before:
            return searching


def _conclude(ended: list[tuple[RunSpec, RunStatus]], flags: argparse.Namespace) -> int:
    by_job: dict[str, list[Report]] = defaultdict(list)
    failures = []
    for job, run in ended:
        result = call(run.tunnel, read_result, run.dir)
        if result is None:
            failures.append(f"{run.id} is {text.state_of(run)}. Its log is {run.log}. The same command continues it.")
            continue
        tune, has = job.tune, job.resources
        assert tune
        gpus = has.gpus * has.nodes
        by_job[tune.job].append(
            build_report(
                result, job=tune.job, device=tune.device, gpus=gpus, nodes=has.nodes,
                total_samples=tune.total_samples, price_per_hour=has.price_per_hour,
            )
        )  # fmt: skip
        if result.best and result.samples_per_s:
            best = result.best
            found = tuned.Tuned(best.batch_size, best.num_workers, result.samples_per_s, gpus, run.ended or time.time())
            tuned.save(job.project, tune.job, tune.device, found)
        else:
            failures.append(_why_not(run, result))
    reports = [report for group in by_job.values() for report in group]
    if reports:
        print((_json_text(reports) if flags.json else "\n" + as_text(reports)).rstrip("\n"))
    for name, group in ({"": reports} if flags.to and reports else by_job).items():
        folder = Path(flags.to or os.path.join("tuning", re.sub(r"[^\w-]+", "-", name)))
        folder.mkdir(parents=True, exist_ok=True)
        for suffix, render in (("json", _json_text), ("md", as_markdown), ("html", as_html)):
            (folder / f"report.{suffix}").write_text(render(group), encoding="utf-8")
        print(f"\nWrote report.json, report.md and report.html in {folder}.", file=output(flags))
    for failure in failures:
        print(f"\n{failure}", file=sys.stderr)
    return INCOMPLETE if failures else 0


def _json_text(reports: Sequence[Report]) -> str:
    return json.dumps(as_json(reports), indent=2) + "\n"


def _why_not(run: RunStatus, result: Result) -> str:
    trial = result.failure or result.trials[-1]
    heading = f"{run.id} has no recommendation, and nothing was saved. The end of {trial.log}:"
    return f"{heading}\n{trial.log_tail}"


def _duration(given: str) -> float:
    try:
        return units.seconds(given)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_parser() -> Parser:
    parser = command_parser("tune")
    add_overrides(parser)
    about = "where to write the report (default: tuning/JOB)"
    parser.add_argument("--to", type=os.path.expanduser, metavar="DIR", help=about)
    about = "recommend the best so far once the trials have taken this long; 0 for no limit (default: %(default)s)"
    parser.add_argument("--time-limit", type=_duration, default="5m", metavar="T", help=about)
    parser.add_argument("--dry-run", action="store_true", help="check and show each search; write and start nothing")
    parser.add_argument("--detach", action="store_true", help="return once the search is submitted")
    parser.add_argument("--rerun", action="store_true", help="measure afresh; old trials are set aside, not deleted")
    add_json(parser, "the report on stdout, as JSON")
    parser.set_defaults(wait=True)  # for the report, even where a launch would return at once
    return parser
