"""What `launcher shell` asks for, and the run as that shell has it."""

import hashlib
import os
import sys
from dataclasses import replace
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.paths import is_below
from launcher.base.problems import Problem, Refused
from launcher.base.secrets import masked
from launcher.runs.folder import RECORDS, Launch, RunFolder
from launcher.runs.spec import RunSpec
from launcher.worker.command.batch_size import halved
from launcher.worker.command.values import checkpoint_dir

SHELLS = f"{RECORDS}/shells"  # below a results folder


@dataclass(frozen=True)
class Shell:
    results_dir: str
    id: str  # the run's
    launch: int
    token: str  # names the scratch folder
    time_s: Optional[float] = None
    current_code: bool = False  # the project's files, in place of the run's snapshot

    @property
    def folder(self) -> RunFolder:
        return RunFolder(f"{self.results_dir}/{self.id}")

    @property
    def scratch(self) -> RunFolder:
        return RunFolder(f"{self.results_dir}/{SHELLS}/{self.token}")

    @property
    def own_dir(self) -> str:
        """Holds the shell's commands, and the job's config and stop file."""
        return self.scratch.attempt_dir(1)


def launch_of(shell: Shell) -> Launch:
    launch = shell.folder.launch(shell.launch)
    if not launch:
        raise Refused(Problem(shell.id, "its record is damaged or gone. Repeat the launch command."))
    return launch


def spec_of(shell: Shell) -> RunSpec:
    """The run as its last attempt had it, with the shell's time."""
    spec, last = launch_of(shell).spec(), shell.folder.last_attempt()
    spec, limits = halved(spec, last.halvings if last else 0)[0], spec.limits
    if shell.time_s:
        limits = replace(limits, max_runtime_s=shell.time_s, grace_s=min(limits.grace_s, shell.time_s / 2))
    return replace(spec, results_dir=shell.results_dir, limits=limits)


def snapshot_of(shell: Shell) -> Optional[str]:
    """The snapshot that the shell gets a copy of. It has moved with its results folder."""
    code = launch_of(shell).code
    if shell.current_code or not (code and code.snapshot):
        return None
    return f"{shell.results_dir}/{RECORDS}/snapshots/{os.path.basename(code.snapshot)}"


def in_scratch(spec: RunSpec, shell: Shell) -> RunSpec:
    """The spec for one node, with nothing left by which a job could find the run's files or its tracker run."""
    reporting, scratch = spec.reporting, shell.scratch
    if reporting.checkpoints and not is_below(checkpoint_dir(spec, scratch), scratch.path):
        reporting = replace(reporting, checkpoints=replace(reporting.checkpoints, dir="checkpoints"))
    return replace(
        spec,
        hash=hashlib.sha256(f"{spec.hash} {shell.token}".encode()).hexdigest(),
        reporting=reporting,
        resources=replace(spec.resources, nodes=1),
        storage=replace(spec.storage, resume="auto"),
    )


def say(text: str) -> None:
    print(f"launcher: {masked(text)}", file=sys.stderr, flush=True)
