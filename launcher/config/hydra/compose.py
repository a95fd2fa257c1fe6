"""One Hydra composition for each set of group choices. Value overrides are applied afterwards, on plain data."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from hydra._internal.callbacks import Callbacks
from hydra.types import HydraContext, RunMode
from omegaconf import OmegaConf

from launcher.base.problems import Problem, Refused
from launcher.base.secrets import masked
from launcher.config.hydra.loader import Base, Loader, first_point
from launcher.config.hydra.overrides import Setting, is_sampling
from launcher.config.resolve.context import Context
from launcher.config.schema import SAMPLING
from launcher.config.values import Tree, as_text, section
from launcher.runs import tuned


class Composition:
    def __init__(self, overrides: Sequence[str], loader: Loader, *, multirun: bool) -> None:
        self.overrides, self.multirun = tuple(overrides), multirun
        self.loader, self.project = loader, loader.project
        self.axes, self.hydra_overrides = self.loader.read(overrides, multirun=multirun)
        if not multirun and (keys := [axis.key for axis in self.axes if is_sampling(axis)]):
            raise Refused(Problem(keys[0], "takes effect only in a sweep. Add -m, or remove it."))
        self.first = first_point(self.axes)
        cfg, base = self.loader.load_groups(self.first, self.hydra_overrides)
        self.cfg = self.loader.filled(cfg, base, self.first, [axis.text for axis in self.axes])
        self.cfg.hydra.mode = RunMode.MULTIRUN  # Hydra uses a launcher in no other mode
        self.hydra_context = HydraContext(config_loader=self.loader, callbacks=Callbacks(self.cfg))
        stored = functools.cache(functools.partial(tuned.load, str(self.project)))
        self.context = Context(self.cfg.hydra, presets=functools.cache(self._presets), tuned=stored)
        self._bases = {self._key(self.first): self._remembered(base)}
        self._mixtures: dict[str, Tree] = {}

    @functools.cached_property
    def typed(self) -> tuple[str, ...]:
        axes = [axis for axis in self.axes if axis.key not in SAMPLING]  # a run is repeated by its own values
        values = [axis.prefix + axis.key if axis.swept else axis.text for axis in axes]
        folders = [f"--config-dir={name}" for name in self.loader.config_dirs]
        return tuple(map(masked, [*folders, *values, *self.hydra_overrides]))

    @property
    def webhook_env(self) -> str | None:
        """The variable that the command names as a webhook's, which is a secret from the start."""
        notify = cast(Tree, OmegaConf.to_container(OmegaConf.masked_copy(self.cfg, "notify")))
        name = section(notify, "notify").get("webhook_env")
        return name if isinstance(name, str) else None

    def base(self, choices: Sequence[Setting]) -> Base:
        key = self._key(choices)
        if key not in self._bases:
            self._bases[key] = self._remembered(self.loader.load_groups(choices, self.hydra_overrides)[1])
        return self._bases[key]

    def _presets(self) -> list[str]:
        return [name for name in self.loader.get_group_options("hardware") if name != "auto"]

    def mixture(self, name: str) -> Tree:
        """A job's default mixture, read without composing again unless it builds on other files."""
        if name not in self._mixtures:
            if problem := self.loader.unknown("mixture", name):
                raise Refused(Problem("job.default_mixture", problem.message))
            file = self.loader.repository.load_config(f"mixture/{name}")
            if file and not file.defaults_list and not file.header.get("package"):
                self._mixtures[name] = cast(Tree, OmegaConf.to_container(file.config))
            else:
                self._mixtures[name] = section(self.base([Setting("", "mixture", name)]).tree, "mixture")
            self.context.remember(self._mixtures[name])
        return self._mixtures[name]

    def _key(self, settings: Sequence[Setting]) -> tuple[tuple[str, str, str], ...]:
        groups = filter(self.loader.is_choice, settings)
        return tuple((each.prefix, each.key, as_text(each.value)) for each in groups)

    def _remembered(self, base: Base) -> Base:
        self.context.remember(base.tree)
        self.context.remember(base.hydra)
        return base


def compose(
    overrides: Sequence[str], *, multirun: bool, config_dirs: Sequence[str] = (), project: Path | None = None
) -> Composition:
    """Read the command line and compose its first point's groups. Raises Refused."""
    return Composition(overrides, Loader(config_dirs, project), multirun=multirun)
