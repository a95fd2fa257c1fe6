"""What Hydra's own flags show: --cfg, --info and --help's groups."""

import io
import logging
import re
from collections.abc import Sequence
from typing import Any

from hydra._internal import hydra as hydra_module
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf._utils import get_omega_conf_dumper
from omegaconf.errors import OmegaConfBaseException
from yaml import dump

from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.base.secrets import SUFFIXES, is_secret_value, masked
from launcher.config.assemble import Assembler
from launcher.config.check import check
from launcher.config.hydra.compose import Composition
from launcher.config.hydra.group_files import PRIMARY
from launcher.config.hydra.loader import Loader
from launcher.config.hydra.overrides import split_key
from launcher.config.mixture.definition import as_shown
from launcher.config.resolve.interpolate import Resolver
from launcher.config.schema import DEFAULTS, GROUPS, MOUNT_PREFIX, Config, Mixture
from launcher.config.values import Keys, Tree, Verbatim, map_scalars, masked_problem, merge, plain, section

_ASSIGNED_SECRET = re.compile(rf"((?:{'|'.join(SUFFIXES)})\\?[=:])(?!\$\{{)[^\s,\]}}]+")


def show_cfg(composition: Composition, what: str = "job", package: str | None = None, resolve: bool = False) -> str:
    """The first point's config as YAML."""
    node: Any = {} if what == "job" else {"hydra": _hydra_node(composition, resolve)}
    if what != "hydra":
        node.update(_job_node(composition, resolve))
    node, header = map_scalars(node, _hidden), ""
    if package and package != "_global_":
        for key in split_key(package):
            if not isinstance(node, dict) or key not in node:
                hint = did_you_mean(key, node if isinstance(node, dict) else ())
                raise Refused(Problem("--package", f"{package} is not in the config.{hint}"))
            node = node[key]
        header = f"# @package {package}\n"
    if not isinstance(node, dict | list):
        return f"{node}\n"
    return header + str(dump(node, Dumper=get_omega_conf_dumper(), allow_unicode=True, sort_keys=False))


def show_info(composition: Composition, what: str = "all") -> str:
    loader = composition.loader
    hydra = hydra_module.Hydra("launcher", loader)
    overrides = [*loader.choice_overrides(composition.first), *composition.hydra_overrides]
    # Hydra prints these through a logger of its module.
    text = io.StringIO()
    logger = logging.Logger("info")
    logger.addHandler(logging.StreamHandler(text))
    previous, hydra_module.log = hydra_module.log, logger
    try:
        if what in ("all", "plugins"):
            hydra._print_plugins()
        if what in ("all", "config", "searchpath"):
            hydra._print_search_path(PRIMARY, overrides)
        if what in ("all", "config", "defaults-tree"):
            hydra._print_defaults_tree(PRIMARY, overrides)
        if what in ("all", "config", "defaults"):
            hydra._print_defaults_list(PRIMARY, overrides)
    finally:
        hydra_module.log = previous
    config = "\nConfig\n******\n" + show_cfg(composition) if what in ("all", "config") else ""
    return masked(text.getvalue()) + config


def group_options(config_dirs: Sequence[str] = ()) -> dict[str, list[str]]:
    loader = Loader(config_dirs)
    return {group: loader.get_group_options(group) for group in GROUPS}


def _job_node(composition: Composition, resolve: bool) -> Tree:
    problems: list[Problem] = []
    assembled = Assembler(composition).assemble(composition.first, problems)
    tree = assembled.tree
    if section(tree, "mixture").get("draw") is not None:
        mixture = Resolver(tree, composition.context).resolve(tree["mixture"], ("mixture",))
        tree["mixture"] = as_shown(tree["mixture"], check(Mixture, mixture, "mixture", []))
    shown = {key: value for key, value in tree.items() if key != "hydra"}
    if resolve:
        # What only the machine can tell stays as text: showing a config looks at no machine.
        hardware = {**DEFAULTS["hardware"], **section(tree, "hardware")}
        unknown = {key for key, value in hardware.items() if value in (None, "auto", "all")}
        hardware.update({key: Verbatim(f"${{hardware.{key}}}") for key in unknown})
        resolver = Resolver({**tree, "hardware": hardware}, composition.context)
        shown = resolver.spliced(resolver.resolve(shown))
        problems += resolver.problems
    shown.update({"stages": assembled.stages} if assembled.stages else {})
    wrong: list[Problem] = []
    check(Config, {key: value for key, value in shown.items() if not key.startswith(MOUNT_PREFIX)}, "", wrong)
    problems += [problem for problem in wrong if problem.message.startswith("unknown key")]
    if problems:
        raise Refused(*map(masked_problem, problems))
    merged: Tree = merge(DEFAULTS, plain(shown))
    return merged


def _hydra_node(composition: Composition, resolve: bool) -> Any:
    cfg = composition.cfg
    HydraConfig.instance().set_config(cfg)
    OmegaConf.set_readonly(cfg.hydra, None)
    try:
        keys = [key for key in cfg.hydra if key not in ("help", "hydra_help")]
        node: Any = OmegaConf.to_container(cfg.hydra, enum_to_str=True)
        for key in keys if resolve else ():
            # Overrides are text, and the sweep's subfolder has no value before a job has a number.
            if key not in ("overrides", "sweep") and OmegaConf.is_config(child := cfg.hydra.get(key)):
                node[key] = OmegaConf.to_container(child, resolve=True, enum_to_str=True)
    except OmegaConfBaseException as error:
        raise Refused(Problem(str(error.full_key), masked(str(error).splitlines()[0]))) from None
    return {key: node[key] for key in keys}


def _hidden(keys: Keys, value: Any) -> Any:
    """A scalar without the values of secrets, whether from the environment or typed beside a secret's name."""
    name = str(keys[-1])
    if name.isupper() and is_secret_value(name, str(value)) and not str(value).startswith("${"):
        return "***"
    return _ASSIGNED_SECRET.sub(r"\1***", masked(value)) if isinstance(value, str) else value
