"""The calls that run a command, and return what it prints."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.api.calls import Path, Problem, Refused, answer_to, project_folder
from launcher.api.handles import Named, names_of
from launcher.api.launching import Sweep


def results(
    *names: Named,
    best: bool = False,
    columns: Iterable[str] = (),
    where: Iterable[str] | Mapping[str, object] = (),
    previous: bool = False,
    sort: str | None = None,
    group_by: Iterable[str] = (),
    replay_stop: bool | Iterable[str] | Mapping[str, object] | None = False,
    project: Path = ".",
) -> Any:
    """The rows of `launcher results --json`. A name may be a store. `where` is like ["lr<1e-3"] or {"lr": 1e-3}.

    `replay_stop` is True for the default rule, or like ["early_stop.keep=0.25"] or {"keep": 0.25}.
    """
    if isinstance(where, Mapping):
        where = [f"{key}={_wanted(value)}" for key, value in where.items()]
    flags = {"columns": columns, "where": where, "sort": sort, "group-by": group_by}
    switches = {"best": best, "previous": previous, "replay-stop": replay_stop not in (False, None)}
    return _command(project, "results", names, {**switches, **flags}, overrides=_stop_rule(replay_stop))


def _stop_rule(given: bool | Iterable[str] | Mapping[str, object] | None) -> list[str]:
    """The keys of early_stop as overrides. They may be given without that prefix."""
    if isinstance(given, bool | None):
        return []
    if isinstance(given, Mapping):
        given = [f"{key}={_wanted(value)}" for key, value in given.items()]
    words = [given] if isinstance(given, str) else given
    return [f"early_stop.{word.removeprefix('early_stop.')}" for word in words]


def _wanted(value: object) -> str:
    """A value as a condition spells it. A Sweep means any of its values."""
    if isinstance(value, Sweep):
        return ",".join(map(_wanted, value.values))
    return json.dumps(value, default=str) if isinstance(value, bool | list | tuple | None) else str(value)


def show(*names: Named, project: Path = ".") -> Any:
    """One run with its attempts and relatives, as `launcher show --json` gives it. A store may precede its name."""
    return _command(project, "show", names, {})[0]


def logs(*names: Named, attempt: int | None = None, all: bool = False, project: Path = ".") -> str:
    """One run's log: that of its last attempt, of `attempt`, or of `all`. A store may precede its name."""
    return str(_command(project, "logs", names, {"attempt": attempt, "all": all}, as_json=False))


def fetch(*names: Named, to: Path = "fetched", checkpoints: bool = False, project: Path = ".") -> Any:
    """Copy runs here from a store or another machine, and return the copies as `launcher fetch --json` does."""
    return _command(project, "fetch", names, {"to": to, "checkpoints": checkpoints})


def diff(first: Named, second: Named = (), *, previous: bool = False, project: Path = ".") -> Any:
    """How two runs differ, or with `previous` a run and its earlier self, as `launcher diff --json` gives it."""
    return _command(project, "diff", (first, second), {"previous": previous})


def usage(*names: Named, project: Path = ".") -> Any:
    """Where the GPU-hours went, as `launcher usage --json` gives it."""
    return _command(project, "usage", names, {})


def remove(
    *names: Named,
    keep_best: int | None = None,
    state: Iterable[str] = (),
    checkpoints: bool = False,
    store: bool = False,
    dry_run: bool = False,
    yes: bool = False,
    project: Path = ".",
) -> Any:
    """Remove runs, or only their checkpoints, as `launcher rm --json`. Nobody is asked, so it takes `yes`."""
    flags = {"keep-best": keep_best, "state": state, "checkpoints": checkpoints, "store": store}
    return _command(project, "rm", names, {**flags, **_consent(dry_run, yes)})


def clean(*, store: bool = False, dry_run: bool = False, yes: bool = False, project: Path = ".") -> Any:
    """Remove what nothing needs, as `launcher clean --json`. Nobody is asked, so it takes `yes`."""
    return _command(project, "clean", (), {"store": store, **_consent(dry_run, yes)})


def _consent(dry_run: bool, yes: bool) -> dict[str, bool]:
    if not (dry_run or yes):
        raise Refused(Problem("yes", "nothing was removed. Pass yes=True, or dry_run=True to list what would go."))
    return {"dry-run": bool(dry_run), "yes": bool(yes)}


def _command(
    project: Path,
    command: str,
    names: Iterable[Named],
    flags: Mapping[str, object],
    as_json: bool = True,
    overrides: Iterable[str] = (),
) -> Any:
    """What a command prints. A flag's value is a switch, one value, or several."""
    words = [word for name in names for word in names_of(name)]
    if names and not words:  # an empty list must not mean all
        raise Refused(Problem("names", "is empty. Name a run, or give no name to mean all."))
    options = [f"--{flag}" for flag, value in {**flags, "json": as_json}.items() if value is True]
    for flag, value in flags.items():
        if value is not None and not isinstance(value, bool):
            values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            options += [f"--{flag}={each}" for each in values]
    return answer_to(project_folder(project), "command", command, [*options, *words, *overrides], as_json)
