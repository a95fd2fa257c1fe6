"""How a run's merged config is to be written, so that it means what the user's files meant."""

import os
import re
from collections.abc import Sequence

from launcher.config.assemble import Assembled
from launcher.config.script_files import Place
from launcher.plan.included import INCLUDE_WORDS
from launcher.plan.paths import NamedFiles
from launcher.runs.spec import ConfigFile

_FORMATS = (".yaml", ".yml", ".json", ".toml")


def build_config_file(
    files: Sequence[str], unquoted: tuple[Place, ...], style: str, named: NamedFiles, workdir: str
) -> ConfigFile:
    """How to write a run's config. `files` are its script configs, and `named` the files that its params name."""
    suffixes = {os.path.splitext(file)[1] for file in files}
    suffix = suffixes.pop() if len(suffixes) == 1 and style != "hydra" else ""
    suffix = suffix if suffix.lower() in _FORMATS else ".yaml"
    return ConfigFile(suffix, unquoted, {} if style == "hydra" else _includes(files, named, workdir))


def unquoted_keys(assembled: Assembled) -> tuple[Place, ...]:
    """The keys to write without quotes, with any whole number that an override adds to a map of numbered keys."""
    places = assembled.unquoted
    numbered = {place[:-1] for place in places if place[-1].isdecimal()}
    if not numbered:
        return places
    paths = [path for setting in assembled.typed for path in setting.param_paths()]
    added = (
        path[: i + 1] for path in paths for i, name in enumerate(path) if name.isdecimal() and path[:i] in numbered
    )
    return (*places, *added)


def _includes(files: Sequence[str], named: NamedFiles, workdir: str) -> dict[str, int]:
    found = {}
    for key, written, _ in named:
        is_include = re.search(INCLUDE_WORDS, key, re.I) and "deepspeed" not in key
        from_workdir = os.path.exists(os.path.join(workdir, written))
        if not written.startswith(("/", "~")) and (is_include or (written.startswith(".") and not from_workdir)):
            for index, file in enumerate(files):
                if os.path.isfile(os.path.join(os.path.dirname(file), written)):
                    found[written] = index
    return found
