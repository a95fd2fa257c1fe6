"""Get a job's process ready to start, and read its exit code."""

import os
import sys
from dataclasses import field
from typing import Any, Callable, Optional

from launcher.base.frozen import dataclass
from launcher.base.secrets import secret_values
from launcher.runs.folder import Attempt, Code
from launcher.runs.spec import RunSpec
from launcher.snapshots.relocate import relocated
from launcher.transport import bundle
from launcher.worker.command.arguments import CONFIG, RANK_EXITS, build_command
from launcher.worker.command.config_file import config_path, config_text
from launcher.worker.command.environment import job_variables
from launcher.worker.command.values import Values, fill, with_node_variables
from launcher.worker.log import Log, read_tail
from launcher.worker.outcome import YIELD_EXIT, EndingSigns
from launcher.worker.processes.tree import Box

ORDERS = "task.json"


@dataclass(frozen=True)
class Placement:
    """What the executor has given the run."""

    devices: tuple[str, ...] = ()
    gpu_name: Optional[str] = None
    variables: dict[str, str] = field(default_factory=dict)
    threads: Optional[int] = None
    locks: tuple[int, ...] = ()
    job_id: Optional[str] = None  # the scheduler's
    master_addr: str = "127.0.0.1"
    spread: tuple[str, ...] = ()  # the command that carries out the Orders on each node, or for each rank
    passed: tuple[str, ...] = ()  # prefixes of the scheduler's variables, which a container is to have too
    node_cards: tuple[str, ...] = ()  # the GPUs by the node's numbers, where the job's own count from 0
    # Why the scheduler wants the job to stop, given the signals caught and whether the job has already ended.
    interruption: Optional[Callable[[set[int], bool], Optional[str]]] = None
    announce: Optional[Callable[[], None]] = None  # to be called, in any thread, when a checkpoint has been held
    review: Optional[Callable[[Attempt, EndingSigns], Attempt]] = None  # the executor's last word on the ending
    is_packed: bool = False  # the scheduler's job has more GPUs than the run's
    remarks: tuple[str, ...] = ()  # for the head of the log
    failure: Optional[str] = None  # why the job must not be started
    shell: tuple[str, ...] = ()  # started in place of the job's command, and given our input


@dataclass(frozen=True)
class Orders:
    """What the attempt's worker tells the other nodes, in the file ORDERS of the attempt's folder."""

    spec: RunSpec
    values: dict[str, Any]
    threads: Optional[int]
    snapshot: Optional[str] = None


@dataclass(frozen=True)
class Prepared:
    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    config: Optional[str] = None
    box: Optional[Box] = None
    refusal: Optional[str] = None  # why it cannot be started


def as_launched(spec: RunSpec, code: Optional[Code]) -> RunSpec:
    return relocated(spec, code.snapshot) if code and code.snapshot else spec


def describe(
    spec: RunSpec, values: Values, folder: str, placement: Placement, snapshot: Optional[str] = None
) -> Prepared:
    """How the job would be started. Writes nothing."""
    command = build_command(spec.program, values, folder, spread=bool(placement.spread))
    argv, config = placement.shell or command.argv, command.config
    has_file = config is not None or CONFIG in repr((spec.program, spec.environment.values))
    values = {**values, "config": config_path(spec.program, folder) if has_file else None}
    if has_file and config is None:
        config = config_text(spec.program, fill(spec.program.params, values))
    inherited = dict(os.environ)
    changes = {**job_variables(spec, values, placement.threads, inherited), **placement.variables}
    archive = bundle_for(spec, install=False)
    if archive:
        before = changes.get("PYTHONPATH", None if spec.container else inherited.get("PYTHONPATH"))
        changes["PYTHONPATH"] = f"{archive}:{before}" if before else archive
    if not spec.container:
        env = {name: value for name, value in {**inherited, **changes}.items() if value is not None}
        return Prepared(argv, env, spec.program.workdir, config)
    from launcher.worker.containers import binds, enclosure, runtimes

    runtime, name = spec.container.runtime, enclosure.name_for(folder)
    fetched = [path for key, path in values.items() if path and key.startswith(("input.", "resume_from"))]
    if spec.origin:  # its parents' folders, their list and the held checkpoint
        fetched += filter(None, [spec.results_dir, values["after.dir"], values["after.checkpoint"]])
    mounts = binds.binds(spec, values["dir"], snapshot, [*filter(None, [archive]), *fetched])
    variables = enclosure.variables_inside(spec, values["dir"], changes, inherited, placement.passed)
    argv, env = enclosure.enclose(spec, name, argv, variables, mounts, inherited, placement)
    return Prepared(argv, env, values["dir"], config, Box(runtime, name), runtimes.refusal(runtime, mounts))


def prepare(
    spec: RunSpec, values: Values, folder: str, placement: Placement, log: Log, snapshot: Optional[str] = None
) -> Prepared:
    """Write the job's config file into `folder`, hide its secrets in the log, and return how to start it."""
    job = describe(with_node_variables(spec), values, folder, placement, snapshot)
    if job.refusal:
        raise ValueError(job.refusal)
    bundle_for(spec, install=True)
    if job.config is not None:
        with open(config_path(spec.program, folder), "w", encoding="utf-8") as file:
            file.write(job.config)
    if job.box:
        from launcher.worker.containers.enclosure import home_in

        os.makedirs(home_in(values["dir"]), exist_ok=True)
    log.hide([*secret_values(os.environ).values(), *secret_values(job.env).values()])
    return job


def bundle_for(spec: RunSpec, *, install: bool) -> Optional[str]:
    """The zip that a built-in job needs on its PYTHONPATH, where its Python may lack the launcher."""
    program = spec.program
    if program.kind != "module" or not program.target[0].startswith("launcher.jobs."):
        return None
    archive = bundle.running_from()
    if archive:
        return os.path.abspath(archive)
    if not (spec.container or spec.tunnel or program.python != sys.executable):
        return None
    return bundle.install(spec.results_dir) if install else bundle.path_in(spec.results_dir)


def variables_of(spec: RunSpec) -> set[str]:
    """Those that a run takes from whoever starts it."""
    given, hook = spec.environment, spec.notify and spec.notify.webhook_env
    return {*given.forwarded.values(), *given.required, *([hook] if hook else [])}


def missing_variables(spec: RunSpec) -> list[str]:
    given = spec.environment
    return [
        name
        for name in given.required
        if not (given.values.get(name) or os.environ.get(given.forwarded.get(name, name)))
    ]


def true_exit_code(folder: str, outer: int) -> int:
    """The exit code of the first rank to fail, which torchrun and srun both hide; else `outer`."""
    ranks = [int(word) for word in read_tail(f"{folder}/{RANK_EXITS}", 1 << 16).split() if word.isdecimal()]
    return next((code for code in ranks if code != YIELD_EXIT), outer or YIELD_EXIT) if ranks else outer
