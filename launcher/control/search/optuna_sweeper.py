"""Check and set up hydra-optuna-sweeper, whose defaults suit a function and not a job that is costly or may fail."""

import importlib
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Transformer
from hydra.errors import HydraException

from launcher.base.problems import Problem, Refused
from launcher.base.secrets import masked
from launcher.config.hydra.compose import Composition
from launcher.config.values import section
from launcher.control.search.study import Point, require_objective
from launcher.runs.spec import RunSpec

TARGET = "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
_DIRECTIONS = {"min": "minimize", "max": "maximize"}
_MOST_PROBES = 100  # for each key


def split_overrides(composition: Composition) -> tuple[Point, list[str]]:
    """The fixed overrides, which stay with us since we read more than Hydra does, and those that Optuna samples."""
    settings = composition.cfg.hydra.sweeper
    if "max_failure_rate" not in settings:
        fix = "Upgrade it: pip install 'hydra-optuna-sweeper>=1.3,<1.4'"
        raise Refused(Problem("hydra/sweeper", f"this Optuna plugin would end the study at one failed run. {fix}"))
    if settings.get("search_space"):
        raise Refused(Problem("hydra.sweeper.search_space", "is deprecated. Use hydra.sweeper.params."))
    typed = {axis.key for axis in composition.axes}
    params = settings.params.items_ex(resolve=False) if settings.params else ()
    written, own = composition.loader.read([f"{key}={text}" for key, text in params], multirun=True)
    if own:
        raise Refused(Problem("hydra.sweeper.params", f"{masked(own[0])} is a setting of Hydra's own. Move it out."))
    settings.params = None
    axes = [*(axis for axis in written if axis.key not in typed), *composition.axes]
    last = {axis.key: axis for axis in axes}
    space = [
        f"{axis.prefix}{axis.key}=choice({','.join(axis.values)})" if axis.glob else axis.text
        for axis in last.values()
        if axis.swept
    ]
    if not space and not settings.custom_search_space:
        fix = "Add an override such as 'job.params.lr=interval(0.01,0.1)', or set hydra.sweeper.params."
        raise Refused(Problem("hydra/sweeper", f"Optuna has nothing to search. {fix}"))
    return tuple(axis.text for axis in axes if not axis.swept and not last[axis.key].swept), space


def probes(space: Sequence[str]) -> list[Point]:
    """Points that vary one key at a time, so that a mistake in any choice shows before the first trial."""
    options = [_options(text) for text in space]
    first = tuple(each[0] for each in options)
    varied = ((*first[:at], other, *first[at + 1 :]) for at, each in enumerate(options) for other in each[1:])
    return list(dict.fromkeys([first, *varied]))


def _options(text: str) -> list[str]:
    key = text.partition("=")[0]
    try:
        override: Override = OverridesParser.create().parse_override(text)
    except HydraException:
        raise Refused(Problem(key, "Optuna cannot read these choices. Put each in quotes: \"'a=1','a=2'\".")) from None
    sweep = override.value()
    values: list[Any]
    if isinstance(sweep, IntervalSweep):
        low, high = sweep.start, sweep.end
        assert low is not None and high is not None
        if not low < high or ("log" in sweep.tags and low <= 0):
            raise Refused(Problem(key, f"interval({low},{high}) must rise, and with the tag log start above 0."))
        whole = isinstance(low, int) and isinstance(high, int)
        values = [low, high] if whole else [(2 * low + high) / 3, (low + 2 * high) / 3]
    else:
        values = list(override.sweep_iterator(transformer=Transformer.encode))[:_MOST_PROBES]
    return [f"{key}={each}" for each in values]


def configure(composition: Composition, specs: Sequence[RunSpec]) -> None:
    """Check the sweeper's settings, and fit its defaults to the job. `specs` are the planned probes."""
    settings = composition.cfg.hydra.sweeper
    require_objective(specs)
    given = _given(composition)
    objectives = {spec.reporting.objective for spec in specs}
    objective = next(iter(objectives))
    problems = list(_number_problems(settings))
    if composition.cfg.get("zip"):
        problems.append(Problem("zip", "Optuna samples each key by itself. Leave it out."))
    if len(objectives) > 1:
        problems.append(Problem("job.objective", "differs between the choices. A study needs one."))
    elif objective:
        direction = _DIRECTIONS[objective.mode]
        named = getattr(settings.direction, "name", settings.direction)
        if "direction" in given and named not in (direction, [direction]):
            message = f"{named} contradicts job.objective, which is the {objective.mode} of {objective.metric}."
            problems.append(Problem("hydra.sweeper.direction", f"{message} Leave it out."))
        settings.direction = direction
    if settings.storage and _is_unable_to_store():
        problems.append(Problem("hydra.sweeper.storage", "Optuna 2 needs SQLAlchemy 1: pip install 'sqlalchemy<2'"))
    if problems:
        raise Refused(*problems)
    if "max_failure_rate" not in given:
        settings.max_failure_rate = 1.0
    # The same seed and results give the same points, so a repeated command finds its runs. A stored study goes on
    # from its stored trials instead, and would only be offered its first points again.
    is_stored = settings.storage and settings.study_name
    if "seed" in settings.sampler and settings.sampler.seed is None and not is_stored:
        settings.sampler.seed = 0
    log = importlib.import_module("optuna.logging")
    log.set_verbosity(log.WARNING)


def _is_unable_to_store() -> bool:
    return version("optuna").startswith("2.") and not version("sqlalchemy").startswith("1.")


def _given(composition: Composition) -> set[str | None]:
    typed = (re.match(r"\+*hydra\.sweeper\.(\w+)", text) for text in composition.hydra_overrides)
    written = section(section(composition.loader.defaults.values, "hydra"), "sweeper")
    return {*written, *(match[1] for match in typed if match)}


def _number_problems(settings: Any) -> Iterator[Problem]:
    for key in ("n_trials", "n_jobs"):
        if settings[key] < 1:
            yield Problem(f"hydra.sweeper.{key}", f"{settings[key]} is too few. Give 1 or more.")
    if not 0 <= settings.max_failure_rate <= 1:
        yield Problem("hydra.sweeper.max_failure_rate", f"{settings.max_failure_rate} is not between 0 and 1.")
