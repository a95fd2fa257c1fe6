"""On a rented machine: where results go, and whether anything outlives it."""

import os

from launcher.base.paths import is_below
from launcher.hardware.platform import Platform
from launcher.plan.report import Report
from launcher.runs.spec import RunSpec


def default_results_dir(platform: Platform | None, project: str, is_far: bool) -> str | None:
    """A results folder on the platform's lasting disk, or None where the usual one is as good as any."""
    if not (platform and platform.disk) or (is_below(project, platform.disk) and not is_far):
        return None
    return os.path.join(platform.disk, "launcher", os.path.basename(project), "runs")


def note_survival(report: Report, spec: RunSpec, platform: Platform | None) -> None:
    store = spec.storage.uri
    if store and not store.startswith("/"):
        return
    folders = [spec.results_dir, *([store] if store else [])]
    fix = "To keep them, add storage=hub storage.uri=hf://OWNER/REPO or storage=s3 storage.uri=s3://BUCKET/PREFIX."
    if platform and platform.disk and any(is_below(folder, platform.disk) for folder in folders):
        if platform.caveat:
            cause = f"on {platform.name}, {platform.disk} {platform.caveat}"
            report.notes.append(f"Results may not survive this machine: {cause}. {fix}")
        return
    cause = f"no disk of {platform.name} that lasts holds" if platform else "no disk that is known to last holds"
    report.notes.append(f"Results may not survive this machine: {cause} {' or '.join(folders)}. {fix}")
