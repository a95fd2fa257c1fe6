"""Plan and launch runs, from overrides that are text or Python values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from launcher.api.calls import Path, Paths, Problem, Refused, path_texts
from launcher.api.handles import Named, Runs, ask, names_of
from launcher.config.hydra.quoting import quote

Overrides = str | Mapping[str, object] | Iterable[str]


@dataclass(frozen=True, init=False)
class Sweep:
    """As a value in a mapping of overrides: one run for each of these. A plain list is one value."""

    values: tuple[object, ...]

    def __init__(self, values: Iterable[object]) -> None:
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise Refused(Problem("Sweep", f"takes a list of values, not a {type(values).__name__}."))
        object.__setattr__(self, "values", tuple(values))


@dataclass(frozen=True)
class Interval:
    """As a value in a mapping of overrides: the numbers from `low` to `high`, of which `samples` takes some."""

    low: float
    high: float
    log: bool = field(default=False, kw_only=True)
    integer: bool = field(default=False, kw_only=True)


def plan(
    *overrides: Overrides,
    multirun: bool = False,
    rerun: bool = False,
    rerun_stale: bool = False,
    project: Path = ".",
    config_dir: Paths | None = None,
) -> Runs:
    """Make every check of `launch`, and return its runs, having written and started nothing."""
    return _sweep(overrides, multirun, rerun, rerun_stale, project, config_dir, dry_run=True)


def launch(
    *overrides: Overrides,
    multirun: bool = False,
    rerun: bool = False,
    rerun_stale: bool = False,
    project: Path = ".",
    config_dir: Paths | None = None,
) -> Runs:
    """Skip what is complete, leave what is live, start the rest, and return without waiting for it.

    An override is text as on the command line, or a mapping of keys to Python values. `multirun` is -m, which a
    Sweep or an Interval implies.
    """
    return _sweep(overrides, multirun, rerun, rerun_stale, project, config_dir, dry_run=False)


def after(
    parents: Named,
    *overrides: Overrides,
    each: str = "run",
    every: int | None = None,
    best: int | None = None,
    allow_failed: int = 0,
    multirun: bool = False,
    rerun: bool = False,
    rerun_stale: bool = False,
    dry_run: bool = False,
    project: Path = ".",
    config_dir: Paths | None = None,
) -> Runs:
    """Run a job for each parent as it completes, for each of its checkpoints, or once for all, as `launcher after`.

    A child that does not exist yet is returned as a pending run. Waiting for it gives the runs that it has started.
    """
    stage = names_of(parents), {"each": each, "every": every, "best": best, "allow_failed": allow_failed}
    return _sweep(overrides, multirun, rerun, rerun_stale, project, config_dir, dry_run, stage)


def fork(
    parents: Named,
    *overrides: Overrides,
    step: int | Iterable[int] | None = None,
    best: int | None = None,
    allow_failed: int = 0,
    multirun: bool = False,
    rerun: bool = False,
    rerun_stale: bool = False,
    dry_run: bool = False,
    project: Path = ".",
    config_dir: Paths | None = None,
) -> Runs:
    """Train on from each parent's last checkpoint, or from those of `step`, as `launcher fork`."""
    at = "" if step is None else "@" + ",".join(map(str, step if isinstance(step, Iterable) else [step]))
    stage = [name + at for name in names_of(parents)], {"fork": True, "best": best, "allow_failed": allow_failed}
    return _sweep(overrides, multirun, rerun, rerun_stale, project, config_dir, dry_run, stage)


def _sweep(
    overrides: Iterable[Overrides],
    multirun: bool,
    rerun: bool,
    rerun_stale: bool,
    project: Path,
    config_dir: Paths | None,
    dry_run: bool,
    stage: tuple[list[str], Mapping[str, object]] | None = None,
) -> Runs:
    texts: list[str] = []
    problems: list[Problem] = []
    for given in overrides:
        if isinstance(given, Mapping):
            for key, value in given.items():
                multirun = multirun or isinstance(value, Sweep | Interval)
                try:
                    texts.append(_override(key, value))
                except ValueError as error:
                    problems.append(Problem(str(key), f"{error}. Give text, a number, a bool, None, a list or a map."))
            continue
        for text in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
            if isinstance(text, str):
                texts.append(text)
            else:
                problems.append(Problem("overrides", f"got a {type(text).__name__}. Give 'key=value' or a mapping."))
    if problems:
        raise Refused(*problems)
    switches = map(bool, (multirun, rerun, rerun_stale, dry_run))
    return ask(project, "sweep", texts, path_texts(config_dir or ()), *switches, stage)


def _override(key: object, value: object) -> str:
    if not isinstance(key, str) or "=" in key:
        raise Refused(Problem(str(key), "is not a key. Write it as on the command line, such as 'job.params.lr'."))
    if isinstance(value, Sweep) and not value.values:
        raise Refused(Problem(key, "its Sweep holds no values, so there is nothing to run."))
    if isinstance(value, Interval):
        text = f"interval({quote(value.low)},{quote(value.high)})"
        text = f"int({text})" if value.integer else text
        return f"{key}=tag(log,{text})" if value.log else f"{key}={text}"
    if key.startswith("~") and value is None:
        return key
    return f"{key}={','.join(map(quote, value.values if isinstance(value, Sweep) else [value]))}"
