"""Find and compose the config of a job that is itself a Hydra app, without running any of its code."""

import ast
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import field
from pathlib import Path
from typing import cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf

from launcher.base.frozen import dataclass
from launcher.config.hydra.quoting import key_of
from launcher.config.values import Tree

_FLAGS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}


@dataclass(frozen=True)
class App:
    folders: tuple[str, ...]  # searched in this order
    name: str  # of the primary config
    groups: frozenset[str]

    def choices(self, words: Iterable[str]) -> tuple[str, ...]:
        """The overrides among `words` that choose a group's option."""
        return tuple(word for word in words if key_of(word).partition("@")[0] in self.groups)


@dataclass(frozen=True)
class Composed:
    config: Tree  # unresolved, and without Hydra's own node
    files: tuple[str, ...] = ()  # that it was made from
    missing: tuple[str, ...] = ()  # configs taken as empty: the app's code or its plugins may register them
    failure: str | None = None
    chosen: Tree = field(default_factory=dict)  # each group of the defaults lists, with its option or None
    options: dict[str, list[str]] = field(default_factory=dict)  # by group, those that have a file


def app_in(folders: Sequence[str], name: str) -> App:
    groups = (os.path.relpath(parent, folder) for folder in folders for parent in _folders_below(folder))
    return App(tuple(folders), name, frozenset(groups))


def _folders_below(folder: str, depth: int = 4) -> Iterable[str]:
    """The folders below that hold YAML. A config may lie at the top of a project, beside folders of data."""
    for child in Path(folder).glob("[!.]*/") if depth else ():
        if os.path.isdir(child) and (any(child.glob("*.yaml")) or any(child.glob("*/*.yaml"))):
            yield str(child)
            yield from _folders_below(str(child), depth - 1)


def config_flags(args: Sequence[str]) -> dict[str, str]:
    """Hydra's flags among `args` that say where the config is, by their long names."""
    found = {}
    for word, following in zip(args, [*args[1:], ""], strict=False):
        flag, assigned, value = word.partition("=")
        if (flag := _FLAGS.get(flag, flag)) in _FLAGS.values():
            found[flag] = value if assigned else following
    return found


def declared_app(script: str, flags: dict[str, str], workdir: str) -> App | None:
    """The app that a script declares with `@hydra.main`. None if it has none, or computes where its config is."""
    given = _decorator_arguments(script)
    if given is None:
        return None
    path = flags.get("--config-path", given.get("config_path"))
    name = flags.get("--config-name", given.get("config_name"))
    folders = [] if path is None else [os.path.join(os.path.dirname(os.path.realpath(script)), path)]
    folders += [os.path.join(workdir, flags["--config-dir"])] if "--config-dir" in flags else []
    folders = [os.path.normpath(folder) for folder in folders if os.path.isdir(folder)]
    return app_in(folders, name) if folders and name else None


def _decorator_arguments(script: str) -> dict[str, str] | None:
    try:
        source = Path(script).read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(source))) if b"hydra" in source else []
    except (OSError, SyntaxError, ValueError):
        return None
    constants = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for call in (each for node in nodes if isinstance(node, ast.FunctionDef) for each in node.decorator_list):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("main", "hydra_runner")):
            given = dict(zip(("config_path", "config_name"), call.args, strict=False))
            given.update({keyword.arg or "": keyword.value for keyword in call.keywords})
            values = {key: constants.get(ast.unparse(node), node) for key, node in given.items()}
            texts = {key: node.value for key, node in values.items() if isinstance(node, ast.Constant)}
            return {key: text for key, text in texts.items() if isinstance(text, str)}
    return None


def compose_app(app: App, choices: Sequence[str], primary: Tree | None = None) -> Composed:
    """Compose an app's config, with `primary` for its primary file. This takes a tenth of a second, so keep it."""
    missing: list[str] = []
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folders = [*app.folders, f"{scratch}/missing"]
        if primary is not None:
            folders.insert(0, f"{scratch}/primary")
            _write(f"{folders[0]}/{app.name}.yaml", primary)
        while True:
            try:
                config, names, chosen = _load(folders, app.name, list(choices))
            except Exception as error:  # the files are the user's, and Hydra lets errors of many kinds through
                name = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
                if not name or name in missing or ".." in name:
                    return Composed({}, failure=str(error).strip().partition("\n")[0])
                missing.append(name)
                _write(f"{folders[-1]}/{name.removesuffix('.yaml')}.yaml", {})
            else:
                paths = (f"{folder}/{name.removesuffix('.yaml')}.yaml" for name in names for folder in app.folders)
                files = tuple(filter(os.path.isfile, paths))
                return Composed(config, files, tuple(missing), chosen=chosen, options=_options(app))


def _options(app: App) -> dict[str, list[str]]:
    return {
        group: sorted({file.stem for folder in app.folders for file in Path(folder, group).glob("*.yaml")})
        for group in app.groups
    }


def _load(folders: list[str], name: str, choices: list[str]) -> tuple[Tree, list[str], Tree]:
    """The config, the names of those that went into it, and each group's option."""
    search_path = create_config_search_path(folders[0])
    for folder in folders[1:]:
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    config = loader.load_configuration(name, choices, RunMode.RUN, from_shell=False)
    defaults = loader.compute_defaults_list(name, choices, RunMode.RUN).defaults
    tree = cast(Tree, OmegaConf.to_container(config))
    chosen = tree.pop("hydra")["runtime"]["choices"]
    own = (each for each in defaults if (each.package or "").partition(".")[0] != "hydra")
    return tree, [each.config_path for each in own if each.config_path], chosen


def _write(path: str, config: Tree) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(path).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
