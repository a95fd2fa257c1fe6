"""Params that choose an option of a Hydra app's group, such as `experiment=big`, become arguments of the app."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from launcher.config.hydra import app
from launcher.config.hydra.overrides import Setting
from launcher.config.values import Tree, as_text, plain


class AppChoices:
    """Turns params into group choices for `pass_params: hydra`, where a value in the config file chooses nothing."""

    def __init__(self, file: str, primary: Tree) -> None:
        self._app = app.app_in([os.path.dirname(file)], "config")
        self._primary = plain(primary)
        self._defaults: Tree | None = None

    def is_choice(self, setting: Setting) -> bool:
        return setting.param.partition("@")[0] in self._app.groups and not isinstance(setting.value, dict)

    def added_to(self, args: Any, settings: Sequence[Setting]) -> Any:
        """job.args, in whichever of its forms, with the last choice for each group."""
        last = {setting.param: setting for setting in settings if self.is_choice(setting)}
        words = [word for group in sorted(last) if (word := self._word(group, last[group]))]
        if not words:
            return args
        if isinstance(args, dict):
            return {**args, "group choices": words}
        return [*(args or ()), *words] if isinstance(args, list | None) else f"{as_text(args)} {shlex.join(words)}"

    def _word(self, group: str, setting: Setting) -> str | None:
        if self._defaults is None:
            self._defaults = app.compose_app(self._app, (), self._primary).chosen
        value = setting.value
        if setting.prefix == "~" or value is None:
            return f"~{group}" if self._defaults.get(group) else None
        option = f"[{','.join(map(as_text, value))}]" if isinstance(value, list) else as_text(value)
        is_listed = group in self._defaults if self._defaults else setting.prefix != "+"
        return f"{'' if is_listed else '+'}{group}={option}"
