"""Refuse a sweep that its `fit_mixture` stage could not fit, before the sweep is paid for."""

from collections.abc import Sequence

from launcher.config.mixture.sampling import enough_to_fit
from launcher.host.check import FIT_MIXTURE
from launcher.plan.report import Report
from launcher.plan.stages.drafting import first_draft
from launcher.runs.pending import PlannedChild
from launcher.runs.seeds import may_be_seed
from launcher.runs.spec import RunSpec


def check_study(report: Report, child: PlannedChild, runs: Sequence[RunSpec]) -> None:
    """Check the runs that this child follows, if it fits their mixtures."""
    program, key = first_draft(child).program, f"stages.{child.pending.stage.name}"
    if program.target != (FIT_MIXTURE,):
        return
    mixtures = {tuple(sorted(run.mixture["weights"].items())) for run in runs if run.mixture}
    if not mixtures:
        report.refuse(key, "fits mixtures, but these runs have none. Add mixture=NAME -m 'mixture.draw=range(64)'.")
        return
    domains = max(map(len, mixtures))
    counts, enough = f"{domains} domains, and the sweep has {len(mixtures)}", enough_to_fit(domains)
    if len(mixtures) <= domains:
        fix = f"Sweep about {enough} or more, with -m 'mixture.draw=range({enough})'."
        report.refuse(key, f"needs at least {domains + 1} different mixtures to fit {counts}. {fix}")
    elif len(mixtures) < enough:
        report.notes.append(f"{key}: it takes about {enough} mixtures for a fit to rely on with {counts}.")
    if not (program.params.get("metric") or runs[0].reporting.objective):
        report.refuse(key, f"{runs[0].name} has no job.objective to fit. Set job.objective.metric.")
    for swept in runs[0].point if not program.params.get("ignore") else ():
        is_param = swept.startswith("job.params.") and not may_be_seed(swept)
        if is_param and len({repr(run.point.get(swept)) for run in runs}) > 1:
            report.refuse(key, f"{swept} is swept, but in a fit only mixture and seed may differ. Give it one value.")
