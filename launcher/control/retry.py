"""The plan of `launcher retry`: stored runs, as they were last launched."""

import os
from collections import defaultdict
from dataclasses import replace

from launcher.base.problems import Problem, Refused
from launcher.control import query
from launcher.runs.needs import Need
from launcher.runs.plan import Plan
from launcher.runs.status import RunStatus


def retry_plan(runs: list[RunStatus], results_dir: str | None) -> Plan:
    found = query.specs(runs)
    if damaged := [run.id for run, spec in zip(runs, found, strict=False) if spec is None]:
        raise Refused(*(Problem(run_id, "its record is damaged. Repeat the launch command.") for run_id in damaged))
    specs = list(filter(None, found))
    if copies := [spec.run_name or spec.name for spec in specs if not spec.program.target]:
        message = "is a copy from a store. `launcher show STORE ID` gives its command."
        raise Refused(*(Problem(one, message) for one in copies))
    needs: dict[Need, list[int]] = defaultdict(list)
    for index, spec in enumerate(specs):
        needs[Need("dir", "job.workdir", spec.program.workdir)].append(index)
        if spec.program.kind == "script" and os.path.isabs(spec.program.target[0]):
            needs[Need("file", "job.script", spec.program.target[0])].append(index)
    budgeted = {(spec.results_dir, spec.name) for spec in specs if spec.budget}
    retried = {run.dir for run in runs}
    others = [run for run in query.listed(results_dir) if run.dir not in retried] if budgeted else []
    others = [run for run in others if (run.results_dir, run.name) in budgeted]
    spent = sum(run.cost or 0.0 for run in others) + query.idle_cost(others)
    # A stage launches each child once, but a retry is another command.
    again = [replace(spec, origin=spec.origin and replace(spec.origin, command="")) for spec in specs]
    again = [replace(spec, early_stop=spec.early_stop and replace(spec.early_stop, resumes=0)) for spec in again]
    return Plan(again, needs, total=len(runs), spent=spent)
