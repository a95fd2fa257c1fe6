"""Let a built-in job run under a Python that does not have the launcher installed."""

import os
import sys
from typing import Optional

from launcher.runs.spec import RunSpec
from launcher.transport import bundle


def bundle_for(spec: RunSpec, *, install: bool) -> Optional[str]:
    """The zip that the job needs on its PYTHONPATH, if any."""
    program = spec.program
    if program.kind != "module" or not program.target[0].startswith("launcher.jobs."):
        return None
    archive = bundle.running_from()
    if archive:
        return os.path.abspath(archive)
    if not (spec.container or spec.tunnel or program.python != sys.executable):
        return None
    return bundle.install(spec.results_dir) if install else bundle.path_in(spec.results_dir)
