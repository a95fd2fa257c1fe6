"""Hydra's config loader, with our search path and our reading of overrides."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.default_element import ResultDefault
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.base.secrets import masked
from launcher.config import edit
from launcher.config.hydra import job_keys, submitit_keys
from launcher.config.hydra.group_files import PRIMARY, search_path, user_folders
from launcher.config.hydra.overrides import Axis, Setting, parse
from launcher.config.hydra.project import read_defaults, with_defaults
from launcher.config.hydra.quoting import key_of
from launcher.config.resolve.context import Context
from launcher.config.schema import DEFAULTS, GROUPS
from launcher.config.values import Tree, as_text, merge, plain, section

_OURS = "hydra_plugins.launcher_plugin.launchers."
_BY_EXECUTOR = _OURS + "${launcher_class:${cluster.executor}}"
_OPTUNA = "hydra/sweeper=optuna"
_LAUNCHER_KEY = re.compile(r"[+~]*hydra\.launcher[.=]")


@dataclass(frozen=True)
class Base:
    """What the group files say, before any value override."""

    tree: Tree
    choices: dict[str, str | None]
    launcher: submitit_keys.LauncherKeys
    settings: job_keys.JobKeys

    @functools.cached_property
    def hydra(self) -> Tree:
        """The part of Hydra's own config that differs between the points of a sweep."""
        return {"runtime": {"choices": self.choices}}

    def with_hydra_keys(
        self, tree: Tree, settings: Sequence[Setting], context: Context, problems: list[Problem], notes: list[str]
    ) -> Tree:
        """Turn the hydra.* keys into ours. `tree` already holds `settings`."""
        if self.launcher.keys or self.launcher.executor:
            tree = submitit_keys.apply({**tree, "hydra": self.hydra}, self.launcher, settings, context, problems, notes)
        return job_keys.apply(tree, self.settings, problems, notes)


class Loader(ConfigLoaderImpl):
    """Hydra's loader with our reading of overrides, so that other sweepers and launchers accept what we accept."""

    def __init__(self, config_dirs: Sequence[str] = (), project: Path | None = None) -> None:
        if not version.base_at_least("1.2"):
            version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("launcher_class", lambda executor: str(executor).capitalize(), replace=True)
        OmegaConf.register_new_resolver("run", lambda name: f"${{run:{name}}}", replace=True)
        OmegaConf.register_new_resolver("after", lambda name: f"${{after:{name}}}", replace=True)
        self.project = Path(os.path.abspath(project or Path.cwd()))
        self.config_dirs = tuple(config_dirs)
        folders = user_folders(config_dirs, self.project)
        super().__init__(search_path(folders))
        self.defaults = read_defaults(folders)
        self._groups: dict[str, bool] = {}

    def is_group(self, key: str, value: Any = None) -> bool:
        if key not in self._groups:
            group = key.partition("@")[0]
            self._groups[key] = group in GROUPS or ("." not in group and self.repository.group_exists(group))
        return self._groups[key] and not isinstance(value, dict)

    def is_choice(self, setting: Setting) -> bool:
        """Whether the setting chooses a group's option, and is not a value."""
        return self.is_group(setting.key, setting.value)

    def read(self, overrides: Iterable[str], *, multirun: bool) -> tuple[list[Axis], list[str]]:
        """The overrides of the job's config, and those of Hydra's own."""
        axes, hydra = [], []
        problems: list[Problem] = []
        for text in overrides:
            try:
                axis = self._with_options(parse(text))
            except Refused as refused:
                problems += refused.problems
                continue
            is_hydra = axis.key.startswith(("hydra.", "hydra/"))
            if axis.swept and is_hydra:
                problems.append(Problem(axis.key, "Hydra's own settings cannot be swept. Give one value."))
            elif not (axis.values or multirun):
                problems.append(Problem(axis.key, "an interval is for a sweep. Add -m and samples=N."))
            elif axis.swept and not multirun:
                fix = f"Add -m to sweep them, or write {axis.key}=[a,b] for a list or {axis.key}=\"'a,b'\" for text."
                problems.append(Problem(axis.key, f"has several values. {fix}"))
            elif is_hydra:
                hydra.append(text)
            else:
                axes.append(axis)
        if problems:
            raise Refused(*problems)
        return axes, hydra

    def _with_options(self, axis: Axis) -> Axis:
        if not self.is_group(axis.key, next(iter(axis.values), None)):
            if axis.glob:
                raise Refused(Problem(axis.key, "glob() chooses among a group's options, and this is not a group."))
            return axis
        group = axis.key.partition("@")[0]
        if axis.glob:
            options = self.get_group_options(group)
            axis = dataclasses.replace(axis, values=axis.glob.filter(options))
            if not axis.values:
                raise Refused(Problem(axis.key, f"glob() matches none of {', '.join(options)}."))
        names = [name for value in axis.values for name in (value if isinstance(value, list) else [value])]
        problems = [found for name in names if name is not None and (found := self.unknown(group, as_text(name)))]
        if problems:
            raise Refused(*problems[:20])
        return axis

    def unknown(self, group: str, option: str) -> Problem | None:
        if self.repository.config_exists(f"{group}/{option}"):
            return None
        if f"{group}={option}" == _OPTUNA:
            return Problem(group, "optuna is not installed. Add it: pip install hydra-optuna-sweeper")
        options = self.get_group_options(group)
        hint = did_you_mean(option, options)
        return Problem(group, masked(f"there is no option {option!r}.{hint} The options are {', '.join(options)}."))

    def choice_overrides(self, settings: Iterable[Setting]) -> list[str]:
        """The group choices among `settings`, after the project's own, in Hydra's grammar."""
        chosen = {group: Setting("", group, option) for group, option in self.defaults.choices.items()}
        chosen.update({setting.key: setting for setting in settings if self.is_choice(setting)})
        texts = []
        for key, setting in chosen.items():
            if setting.prefix == "~" or setting.value is None:
                texts += [] if key in ("mixture", "stages") else [f"~{key}"]
            else:
                option = plain(setting.value) if isinstance(setting.value, list) else as_text(setting.value)
                texts.append(f"{'' if key in GROUPS else setting.prefix}{key}={option!r}")
        return texts

    def load_groups(self, settings: Sequence[Setting], hydra: Sequence[str]) -> tuple[DictConfig, Base]:
        for group, option in self.defaults.choices.items():
            if problem := self.unknown(group, option):
                raise Refused(Problem(f"launcher.yaml: {group}", problem.message))
        launcher_keys = [text for text in hydra if _LAUNCHER_KEY.match(text)]
        hydra = [text for text in hydra if text not in launcher_keys]
        if _OPTUNA in (text.lstrip("+") for text in hydra) and (problem := self.unknown("hydra/sweeper", "optuna")):
            raise Refused(problem)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about `_self_`, whose default place is the one we document
                cfg = super().load_configuration(PRIMARY, [*self.choice_overrides(settings), *hydra], RunMode.RUN)
            if "hydra" in self.defaults.values:
                if "params" in cfg.hydra.sweeper:  # a map whose keys are the user's own
                    cfg.hydra.sweeper.params = cfg.hydra.sweeper.params or {}
                    OmegaConf.set_struct(cfg.hydra.sweeper.params, False)
                with open_dict(cfg.hydra.launcher), open_dict(cfg.hydra.job.env_set), open_dict(cfg.hydra.callbacks):
                    cfg.hydra.merge_with(_for_sweeper(cfg, self.defaults.values["hydra"]))
                self._apply_overrides_to_config(self._hydra_values(hydra), cfg)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            cause = str(error) or str(error.__cause__)
            message = " ".join(cause.partition("Config search path:")[0].split())
            raise Refused(Problem("config", masked(message))) from None
        except KeyError as error:  # Hydra reads these variables as it composes
            raise Refused(Problem("hydra.job.env_copy", f"{error.args[0]} is not set. Export it.")) from None
        except AssertionError as error:  # OmegaConf's answer to a key inside a null
            raise Refused(*self._inside_null(settings, hydra)) from error
        own = job_keys.take(cfg.hydra)
        launcher = _take_launcher(cfg, launcher_keys, own.job_name)
        tree = OmegaConf.to_container(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]))
        typed = [setting.key for setting in settings if self.is_choice(setting)]
        choices = cast(dict[str, str | None], OmegaConf.to_container(cfg.hydra.runtime.choices))
        return cfg, Base(with_defaults(cast(Tree, tree), self.defaults, typed), choices, launcher, own)

    def _inside_null(self, settings: Sequence[Setting], hydra: Sequence[str]) -> list[Problem]:
        """The typed keys of Hydra's own that lie inside a setting which is null."""
        keys = [key for key in map(key_of, hydra) if key.startswith("hydra.")]
        groups = [text for text in hydra if key_of(text).startswith("hydra/")]
        cfg = super().load_configuration(PRIMARY, [*self.choice_overrides(settings), *groups], RunMode.RUN)
        problems = []
        for key in keys:
            above = (key[: dot.start()] for dot in re.finditer(r"\.", key))
            if null := next((each for each in above if OmegaConf.select(cfg, each, default=key) is None), None):
                sweep = "Type the sweep as an override of its own, as in job.params.lr=0.1,0.2."
                fix = sweep if null == "hydra.sweeper.params" else f"Set {null} as a whole."
                problems.append(Problem(key, f"lies inside {null}, which is null. {fix}"))
        return problems or [Problem(", ".join(keys), "one of these lies inside a null. Set that as a whole.")]

    def _load_single_config(self, default: ResultDefault, repo: Any) -> ConfigResult:
        """Load one config. A stock submitit option gives only its class, so any key that is set is the user's."""
        group, _, option = (default.config_path or "").rpartition("/")
        if group != "hydra/launcher" or option not in submitit_keys.TARGETS:
            return super()._load_single_config(default, repo)
        found = repo.load_config(default.config_path)
        own = {} if found.is_schema_source else found.config
        config = OmegaConf.merge({"_target_": submitit_keys.TARGETS[option]}, own)
        return self._embed_result_config(dataclasses.replace(found, config=config), default.package)

    def _hydra_values(self, hydra: Sequence[str]) -> list[Any]:
        values = [text for text in hydra if text.lstrip("+").startswith("hydra.")]
        return self._parse_overrides_and_create_caching_repo(None, ["++" + text.lstrip("+") for text in values])[0]

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """A config for Hydra's plugins to carry. Mistakes in values are left for the planner to report."""
        axes, hydra = self.read(overrides, multirun=True)
        settings = first_point(axes)
        cfg, base = self.load_groups(settings, hydra)
        return self.filled(cfg, base, settings, [axis.text for axis in axes])

    def filled(self, cfg: DictConfig, base: Base, settings: Sequence[Setting], typed: Sequence[str]) -> DictConfig:
        """`cfg` with the settings' values and the schema's defaults, as far as they can be applied."""
        tree = base.tree
        for setting in itertools.filterfalse(self.is_choice, settings):
            with contextlib.suppress(Refused):
                tree = edit.apply(tree, setting, beside=True)
        tree = base.with_hydra_keys(tree, settings, Context(cfg.hydra), [], [])
        tree = {key: value for key, value in tree.items() if key != "hydra"}
        with open_dict(cfg):
            for key, value in merge(DEFAULTS, plain(tree)).items():
                with contextlib.suppress(OmegaConfBaseException):
                    cfg[key] = value
        cfg.hydra.overrides.task = [text for text in typed if _can_hold(text)]
        return cfg


def first_point(axes: Iterable[Axis]) -> list[Setting]:
    return [Setting(axis.prefix, axis.key, axis.values[0]) for axis in axes if axis.values]


def _for_sweeper(cfg: DictConfig, written: Any) -> Any:
    """The project's hydra settings, without those for a sampling sweeper unless one is chosen."""
    if isinstance(written, dict) and cfg.hydra.runtime.choices.get("hydra/sweeper") == "planned":
        sweeper = section(written, "sweeper")
        return written if "_target_" in sweeper else {key: each for key, each in written.items() if key != "sweeper"}
    return written


def _take_launcher(cfg: DictConfig, overrides: Sequence[str], job_name: str | None) -> submitit_keys.LauncherKeys:
    """Move hydra.launcher's keys out of `cfg`, and put our launcher in the place of a stock submitit one."""
    keys = cast(Tree, OmegaConf.to_container(cfg.hydra.launcher)) if cfg.hydra.get("launcher") else {}
    is_from_file = bool(keys.keys() - {"_target_"})
    tree = {"hydra": {"launcher": keys}}
    for setting in first_point(map(parse, overrides)):
        tree = edit.apply(tree, setting)
    keys = dict(section(tree["hydra"], "launcher"))
    target = as_text(keys.pop("_target_", _BY_EXECUTOR))
    executor = submitit_keys.EXECUTORS.get(target)
    if not executor and not target.startswith(_OURS):
        cfg.hydra.launcher = {**plain(keys), "_target_": target}
        return submitit_keys.LauncherKeys()
    cfg.hydra.launcher = {"_target_": _BY_EXECUTOR if executor else target}
    if job_name and executor == "slurm" and keys.get("name") in (None, "${hydra.job.name}"):
        keys["name"] = job_name
    return submitit_keys.LauncherKeys(executor, keys, is_from_file)


def _can_hold(text: str) -> bool:
    """Whether OmegaConf can store the text. It refuses a malformed `${`."""
    try:
        return "${" not in text or bool(OmegaConf.create([text]))
    except OmegaConfBaseException:
        return False
