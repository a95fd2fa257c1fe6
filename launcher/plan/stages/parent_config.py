"""Compose the config of a run that exists again: from its overrides, with its params as they were then."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.base.codec import altered
from launcher.base.problems import Problem, Refused
from launcher.config.hydra.overrides import Setting
from launcher.config.hydra.quoting import with_point
from launcher.config.values import Tree, Verbatim, flattened
from launcher.executors import registry
from launcher.plan.planner import Planner
from launcher.plan.report import Report
from launcher.plan.sections.program import KINDS
from launcher.plan.stages.drafting import RunConfig
from launcher.runs.folder import HASH_DIGITS
from launcher.runs.pending import ParentRun
from launcher.runs.spec import RunSpec

CONFIG_DIR = "--config-dir="
_FROM_A_PARENT = re.compile(r"\$\{(run:)?after[.:]")
_OF_THE_MACHINE = ("cluster", "results_dir", "mount_", "hydra", "storage", "hardware")


def overrides_of(parent: ParentRun) -> list[str]:
    """The overrides that gave this run. Of one from a store, only those that hold on any machine."""
    spec = parent.spec
    assert spec
    point = {} if spec.origin else spec.point  # a child's overrides are whole, and its point holds its parent's
    dropped = (CONFIG_DIR, "budget", "stages", *(_OF_THE_MACHINE if parent.status.elsewhere else ()))
    return [word for word in with_point(spec.typed or (), point) if not word.lstrip("+~").startswith(dropped)]


def parent_config(planner: Planner, parent: ParentRun, is_fork: bool, report: Report) -> RunConfig:
    """The parent as its child inherits it. The planner's own overrides are the child's."""
    spec, own = parent.spec, planner.composition.first
    assert spec
    axes = planner.composition.loader.read(overrides_of(parent), multirun=False)[0]
    named = {axis.key for axis in planner.composition.axes}  # the child may set what its parent removed
    settings = [each for axis in axes for each in axis.settings() if not (each.prefix == "~" and each.key in named)]
    keeps_job = not any(setting.key == "job" for setting in own)
    if spec.typed is None:
        settings = [*_recorded_job(planner, parent, keeps_job), *_recorded_cluster(parent, own, report), *settings]
    settings = [*_placed(planner, parent, settings), *(setting for setting in own if setting.key == "budget")]
    now = _planned(planner, settings)
    if keeps_job:
        settings += _as_then(planner, settings, spec, now, report)
    if is_fork:  # it starts from the parent's checkpoint, and what the parent started from may be gone
        settings.append(Setting("++", "job.init_from", None))
    if parent.status.elsewhere:  # a store's record says nothing of these
        label = re.sub(rf"-[0-9a-f]{{{HASH_DIGITS}}}$", "", parent.status.id.rpartition("/")[2])
        spec = altered(spec, label=now.label if label == parent.status.id.rpartition("/")[2] else label)
        spec = altered(spec, reporting=replace(now.reporting, objective=spec.reporting.objective))
    return RunConfig(parent.status.id, settings, spec)


def _planned(planner: Planner, settings: Sequence[Setting]) -> RunSpec:
    """What the settings amount to today. What is wrong with them is reported when the child is planned."""
    return planner.plan(settings, {}, "", Report())


def _placed(planner: Planner, parent: ParentRun, settings: list[Setting]) -> list[Setting]:
    """Add where the child goes: into its parent's store, and on the same machine into its results folder."""
    spec = parent.spec
    assert spec
    if parent.status.elsewhere or spec.typed is None:
        given = {f"storage.{key}": getattr(spec.storage, key) for key in ("uri", "endpoint_url", "keep")}
        given["hardware.gpus"] = spec.identity.get("gpus") if parent.status.elsewhere else None
        settings = [*settings, *(Setting("++", key, value) for key, value in given.items() if value)]
    if parent.status.elsewhere:
        return settings
    settings = [setting for setting in settings if setting.key != "results_dir"]
    moves = [setting for setting in planner.composition.first if setting.keys[0] == "cluster"]
    chooses = any(setting.key == "cluster" for setting in moves)
    staying = [setting for setting in settings if not (chooses and setting.keys[0] == "cluster")]
    if moves and _planned(planner, [*staying, *moves]).tunnel != spec.tunnel:
        return settings
    return [*settings, Setting("++", "results_dir", Verbatim(parent.status.results_dir))]


def _as_then(planner: Planner, settings: list[Setting], then: RunSpec, now: RunSpec, report: Report) -> list[Setting]:
    """The settings that undo what has changed in the job's files since the parent was launched."""
    undoing: list[Setting] = []
    named = {axis.key for axis in planner.composition.axes}
    remixes = any(re.match(r"mixture\b(?!\.weights)", key) for key in named)
    if not remixes and then.mixture and now.mixture and then.mixture["weights"] != now.mixture["weights"]:
        undoing += [Setting("++", "mixture.draw", None), Setting("++", "mixture.weights", then.mixture["weights"])]
        now = _planned(planner, [*settings, *undoing])
    mixed = tuple(f"{key}." for key in (*then.mixture_keys, *now.mixture_keys) if remixes)  # those are the child's
    wanted, today = (
        {key: value for key, value in _params(spec).items() if not f"params.{key}.".startswith(mixed)}
        for spec in (then, now)
    )
    undoing += _earlier_values(planner, [*settings, *undoing], wanted, today)
    for key in sorted({f"job.params.{key}" for key in today.keys() - wanted.keys()} - named):
        removal, trial = Setting("~", key, None), Report()
        planner.plan([*settings, *undoing, removal], {}, "", trial)
        if trial.problems:
            report.notes.append(f"{then.name} was run without {key}, which the job now needs. Today's is used.")
        else:
            undoing.append(removal)
    parts = {*then.identity, *now.identity} - {"params", "after", "gpus", "init_from"}
    if changed := sorted(part for part in parts if then.identity.get(part) != now.identity.get(part)):
        report.notes.append(
            f"{then.name} has other {' and '.join(changed)} now than it was run with. Today's are used."
        )
    return undoing


def _earlier_values(planner: Planner, settings: list[Setting], wanted: Tree, today: Tree) -> list[Setting]:
    """Set the params that differ. A mere reference to another stays one, so that it follows the child's overrides."""
    earlier = {
        key: Setting("++", f"job.params.{key}", value) for key, value in wanted.items() if today.get(key) != value
    }
    for key in list(earlier) if len(earlier) > 1 else ():
        others = [setting for name, setting in earlier.items() if name != key]
        if _params(_planned(planner, [*settings, *others])).get(key) == wanted[key]:
            del earlier[key]
    return list(earlier.values())


def _params(spec: RunSpec) -> Tree:
    """The params that decide its result, by dotted key. What came from its own parent is as it was given."""
    given = dict(flattened(spec.program.params))
    counted = flattened(spec.identity["params"]) if spec.identity.get("params") else []
    params = {key: given.get(key) if _FROM_A_PARENT.search(repr(value)) else value for key, value in counted}
    return {key: value for key, value in params.items() if not _FROM_A_PARENT.search(repr(value))}  # paths stay open


def _recorded_job(planner: Planner, parent: ParentRun, is_needed: bool) -> Iterator[Setting]:
    """The job of a run whose record lacks its overrides: the option that runs its program, and what the record says."""
    spec, loader = parent.spec, planner.composition.loader
    assert spec
    options = sorted(loader.get_group_options("job"), key=lambda name: (name != spec.name, name != spec.label))
    option = next((name for name in options if _runs_program_of(planner, name, spec)), None)
    if is_needed and parent.status.elsewhere and not option:
        fix = "Add its file to conf/job, or choose one with job=NAME."
        raise Refused(Problem(parent.status.id, f"its record does not say how to run it, and no job here does. {fix}"))
    yield Setting("", "job", option or "script")
    now = _planned(planner, [Setting("", "job", option)]).identity if option else {}
    parts = (*KINDS, "args", "env", "inputs")
    values: Tree = {key: spec.identity.get(key) for key in parts if spec.identity.get(key) != now.get(key)}
    if not parent.status.elsewhere:
        program, reporting = spec.program, spec.reporting
        values.update(pass_params=program.pass_params, flags=vars(program.flags), distributed=program.distributed)
        values.update(script_config=list(program.config_files), resume_args=list(program.resume_args))
        values.update(metrics=reporting.metrics, metrics_from=list(reporting.metrics_from))
        for key in ("checkpoints", "objective", "complete_when"):
            values[key] = getattr(reporting, key) and vars(getattr(reporting, key))
    yield from (Setting("++", f"job.{key}", value) for key, value in values.items() if value)


def _runs_program_of(planner: Planner, option: str, spec: RunSpec) -> bool:
    try:
        identity = _planned(planner, [Setting("", "job", option)]).identity
    except Refused:  # a broken file of some other job
        return False
    return all(identity.get(kind) == spec.identity.get(kind) for kind in KINDS)


def _recorded_cluster(parent: ParentRun, own: Sequence[Setting], report: Report) -> Iterator[Setting]:
    """The hardware of a run whose record lacks its overrides. Its cluster's settings are not all there."""
    spec = parent.spec
    assert spec
    if parent.status.elsewhere:
        return
    if spec.identity.get("gpus"):
        yield Setting("++", "hardware.gpus", spec.resources.gpus)
        yield Setting("++", "hardware.nodes", spec.resources.nodes)
    is_scheduled = registry.executor(spec.cluster.executor).traits.is_scheduler
    if (is_scheduled or spec.tunnel) and not any(setting.keys[0] == "cluster" for setting in own):
        fix = "The project's default is used; add cluster=NAME for another."
        report.notes.append(f"The record of {spec.name} does not say which cluster option it ran on. {fix}")
