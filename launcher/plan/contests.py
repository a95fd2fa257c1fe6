"""Under early stopping, the runs of each experiment form a contest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from launcher.base.codec import altered
from launcher.base.grouping import indices_by
from launcher.base.problems import Problem
from launcher.host.stages.best import setting_of
from launcher.runs.pending import digest
from launcher.runs.spec import RunSpec

_WITHOUT_CURVES = tuple(f"launcher.jobs.{name}" for name in ("convert", "evaluate", "probe", "report"))


def into_contests(runs: list[RunSpec]) -> Iterator[Problem]:
    """Give each of the runs its place in the contest of its experiment."""
    for indices in indices_by(runs, lambda spec: (spec.tunnel, spec.results_dir, spec.name)).values():
        terms = runs[indices[0]].early_stop
        if any(runs[index].early_stop != terms for index in indices):
            cause = "differs between runs that would be compared, or job.objective does."
            yield Problem("early_stop", f"{cause} Give one rule, or give each group its own name.")
        elif terms and (module := runs[indices[0]].program.target[0]) in _WITHOUT_CURVES:
            yield Problem("early_stop.steps", f"needs a curve of steps, which {module} does not report. Remove it.")
        elif terms:
            settings = {index: digest(setting_of(runs[index])) for index in indices}
            seeds = Counter(settings.values())
            token = digest(terms.rule, runs[indices[0]].name, sorted(runs[index].hash for index in indices))
            for index, setting in settings.items():
                own = replace(terms, contest=token, size=len(seeds), setting=setting, seeds=seeds[setting])
                runs[index] = altered(runs[index], early_stop=own)
