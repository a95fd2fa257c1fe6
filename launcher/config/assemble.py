"""One point's config, still unresolved: its groups, its overrides in order, and its params over the script configs."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused
from launcher.config import edit
from launcher.config.checkout import fetch_source
from launcher.config.hydra.app_choices import AppChoices
from launcher.config.hydra.compose import Composition
from launcher.config.hydra.loader import Base
from launcher.config.hydra.overrides import Setting
from launcher.config.mixture.definition import conflicts, with_all_weights, with_unit_weights
from launcher.config.resolve.interpolate import Resolver
from launcher.config.resolve.resolvers import Unresolved, check_run_values
from launcher.config.script_files import Place, read_config, with_counts, written_params
from launcher.config.values import BROKEN, Keys, Tree, Verbatim, as_text, dotted, map_scalars, merge, section
from launcher.runs.spec import Source

PARAMS = ("job", "params")
_MOST_KEPT = 1000


@dataclass(frozen=True)
class ScriptConfig:
    files: tuple[str, ...]  # absolute
    params: Tree
    unread: tuple[str, ...]  # as written: files in the job's own format, which `pass_params: set` only hands on
    problems: tuple[Problem, ...]
    choices: AppChoices | None = None  # for a Hydra app with groups
    unquoted: tuple[Place, ...] = ()


_UNKNOWN = ScriptConfig((), {}, (), ())


@dataclass(frozen=True)
class Assembled:
    tree: Tree
    job_name: str
    script_config: ScriptConfig
    given: list[Setting]  # what was said about params, in order
    mixture_is_default: bool
    notes: list[str]
    source: Source | None  # also None where it could not be fetched
    typed: Sequence[Setting] = ()  # those of `given` that are not from the job file
    undeclared: Sequence[Problem] = ()  # new params without a `+`, which a Hydra app's groups may yet have
    unquoted: tuple[Place, ...] = ()  # see ConfigFile
    stages: Any = None  # as written

    def is_declared(self, setting: Setting) -> bool:
        return not any(setting is each for each in self.typed)


class Assembler:
    def __init__(self, composition: Composition) -> None:
        self.composition = composition
        self._script_configs: dict[str, ScriptConfig] = {}
        self._job_file = functools.cache(self._read_job_file)
        self._sources: dict[str, tuple[Source | None, list[Problem]]] = {}
        self._edited: dict[tuple[int, ...], tuple[tuple[Base, Tree, bool], list[Setting]]] = {}
        self._declared: dict[tuple[int, int, str], tuple[Any, Tree, list[Setting]]] = {}

    def assemble(self, settings: Sequence[Setting], problems: list[Problem]) -> Assembled:
        """Put together one point's config. Raises Refused only if the groups cannot be composed."""
        params = [setting for setting in settings if setting.keys[:2] == PARAMS]
        others = [setting for setting in settings if setting.keys[:2] != PARAMS]
        base, tree, is_default = self._apart_from_params(others, problems)
        notes: list[str] = []
        tree = base.with_hydra_keys(tree, settings, self.composition.context, problems, notes)
        problems += base.settings.in_sweeps if self.composition.multirun else base.settings.in_single_runs
        job_name = (base.choices.get("job") or "script").rpartition("/")[2]
        source = self._source(tree, params, problems)
        script_config = self._script_config(tree, params, source)
        problems += script_config.problems
        undeclared: list[Problem] = []
        spelled, job_unquoted = self._job_file(base.choices.get("job"))
        tree, given = self._with_params(tree, script_config, spelled, params, problems, undeclared)
        tree["hydra"] = base.hydra
        if job_name == "script":
            job_name = self._program_name(tree)
        if tree.get("name") is None:
            tree["name"] = Verbatim(job_name)
        unquoted = (*script_config.unquoted, *job_unquoted)
        stages = tree.pop("stages", None)
        return Assembled(
            tree, job_name, script_config, given, is_default, notes, source, params, undeclared, unquoted, stages
        )

    def _apart_from_params(self, settings: list[Setting], problems: list[Problem]) -> tuple[Base, Tree, bool]:
        """Apply the settings outside the params, and say whether the mixture is the job's default.

        Results are cached by id, as the points of a sweep share their settings.
        """
        if (key := tuple(map(id, settings))) in self._edited:
            return self._edited[key][0]
        known = len(problems)
        values = [setting for setting in settings if not self.composition.loader.is_choice(setting)]
        base = self.composition.base(settings)
        tree = self._with_default_mixture(base.tree, values, problems) if not base.choices.get("mixture") else base.tree
        is_default = tree is not base.tree and not any(setting.keys[0] == "mixture" for setting in values)
        for setting in values:
            try:
                tree = edit.apply(with_unit_weights(tree, setting), setting)
            except Refused as refused:
                problems += refused.problems
        if tree.get("mixture"):
            problems += conflicts(section(tree, "mixture"), values)
            tree = {**tree, "mixture": with_all_weights(tree["mixture"])}
        if len(problems) == known and len(self._edited) < _MOST_KEPT:
            self._edited[key] = (base, tree, is_default), settings  # kept, so that their ids stay their own
            self.composition.context.remember(tree)
        return base, tree, is_default

    def _read_job_file(self, job: str | None) -> tuple[Tree, list[Place]]:
        return written_params(self.composition.project / "conf" / "job" / f"{job}.yaml")

    def _source(self, tree: Tree, params: Sequence[Setting], problems: list[Problem]) -> Source | None:
        if not section(tree, "job").get("source"):
            return None
        given = self._peek(_with_early_params(tree, params), "source")
        if not isinstance(given, dict) or any(value is BROKEN for value in given.values()):
            return None
        if repr(given) not in self._sources:
            self._sources[repr(given)] = fetch_source(given, self.composition.project)
        source, found = self._sources[repr(given)]
        problems += found
        return source

    def _with_default_mixture(self, tree: Tree, values: Sequence[Setting], problems: list[Problem]) -> Tree:
        name = section(tree, "job").get("default_mixture")
        for setting in values:
            name = setting.value if setting.key == "job.default_mixture" else name
        # Domains given in place make a mixture of their own.
        if name is None or section(tree, "mixture").get("domains"):
            return tree
        try:
            mixture = self.composition.mixture(as_text(name))
        except Refused as refused:
            problems += refused.problems
            return {**tree, "mixture": BROKEN}
        return {**tree, "mixture": {**mixture, **tree["mixture"]} if section(tree, "mixture") else mixture}

    def _with_params(
        self,
        tree: Tree,
        script_config: ScriptConfig,
        spelled: Tree,
        settings: Sequence[Setting],
        problems: list[Problem],
        undeclared: list[Problem],
    ) -> tuple[Tree, list[Setting]]:
        """Put the job file's params over the script configs', and `settings` over both. With all that set them."""
        job = section(tree, "job")
        own = job.get("params")
        if not isinstance(tree.get("job", job), dict | None) or not isinstance(own, dict | str | None):
            return dict(tree), []  # the schema reports these
        if isinstance(own, str):
            found = self._peek(tree, "params")
            if not isinstance(found, dict):
                return dict(tree), []
            # `params: ${a}` becomes a reference for each of its keys, so that they can be overridden one by one.
            is_reference = re.fullmatch(r"\$\{\w[\w.]*\}", own)
            own = {name: f"{own[:-1]}.{name}}}" for name in found} if is_reference else found
        beside = job.get("pass_params") != "config"
        key = (id(own), id(script_config), str(job.get("pass_params", "flags")))
        if key not in self._declared:
            given = with_counts(own, spelled) if key[2] == "flags" else own
            # A dotted name in a job file is a path, as it is on the command line.
            declared = [Setting("++", f"job.params.{name}", value) for name, value in (given or {}).items()]
            merged = _apply_params(
                script_config.params, _without_choices(declared, script_config), False, beside, problems
            )
            if problems or len(self._declared) > _MOST_KEPT:
                self._declared.clear()
            self._declared[key] = own, merged, declared  # `own` is kept so that its id stays its own
        _, merged, declared = self._declared.pop(key) if problems else self._declared[key]
        strict = bool(own or script_config.files) and not (script_config.problems or script_config.unread)
        strict = strict and script_config is not _UNKNOWN
        if script_config.choices and (args := script_config.choices.added_to(job.get("args"), [*declared, *settings])):
            job = {**job, "args": args}
        declared, settings = _without_choices(declared, script_config), _without_choices(settings, script_config)
        may_have_groups = job.get("pass_params") in ("hydra", "overrides")
        edited = _apply_params(merged, settings, strict, beside, undeclared if may_have_groups else problems)
        if undeclared:
            edited = _apply_params(merged, settings, False, beside, problems)
            undeclared[:] = [problem for problem in undeclared if problem not in problems]
        return {**tree, "job": {**job, "params": edited}}, [*declared, *settings]

    def _script_config(self, tree: Tree, params: Sequence[Setting], source: Source | None) -> ScriptConfig:
        job = section(tree, "job")
        names, workdir = job.get("script_config"), job.get("workdir")
        if names and job.get("source") and not source:  # what is wrong with the source says it all
            return _UNKNOWN
        if names and "${" in repr((names, workdir)):
            # Its name may depend on a param: configs/${job.params.size}.yaml.
            tree = _with_early_params(tree, params)
            names, workdir = self._peek(tree, "script_config"), self._peek(tree, "workdir")
        style = job.get("pass_params")
        key = repr((names, workdir, style, source)) if names else ""
        if key not in self._script_configs:
            listed = names if isinstance(names, list) else [] if isinstance(names, dict | None) else [names]
            written = [as_text(name) for name in listed if name is not BROKEN and name != "???"]
            self._script_configs[key] = self._read(written, workdir, style, source)
        return self._script_configs[key]

    def _read(self, names: Sequence[str], workdir: Any, style: Any, source: Source | None) -> ScriptConfig:
        files, unread, problems = [], [], []
        params: Tree = {}
        unquoted: list[Place] = []
        not_read = (".py", ".gin", ".ini", ".toml") if style == "set" else (".py", ".gin", ".ini")
        for name in names:
            file = locate(name, self.composition.project, workdir, source)
            files.append(file)
            if not os.path.isfile(file):
                problems.append(Problem("job.script_config", f"{name} not found (looked at {file})."))
            elif not file.lower().endswith(not_read):
                try:
                    data, places = read_config(Path(file))
                    params = merge(params, map_scalars(data, functools.partial(_left_to_job, problems), PARAMS))
                    unquoted += places
                except Refused as refused:
                    problems += refused.problems
            elif style == "set":
                unread.append(name)
            else:
                problems.append(Problem("job.script_config", f"{name} is not YAML, JSON or TOML. Name it in job.args."))
        self.composition.context.remember(params)
        choices = AppChoices(files[0], params) if style == "hydra" and "defaults" in params else None
        return ScriptConfig(tuple(files), params, tuple(unread), tuple(problems), choices, tuple(unquoted))

    def _program_name(self, tree: Tree) -> str:
        for kind in ("script", "module", "command"):
            if given := self._peek(tree, kind):
                return _name_after(kind, tuple(map(as_text, given)) if isinstance(given, list) else as_text(given))
        return "script"

    def _peek(self, tree: Tree, name: str) -> Any:
        """A key of the job, early. What is wrong with it is reported when the whole tree is resolved."""
        value = section(tree, "job").get(name)
        return value and Resolver(tree, self.composition.context).resolve(value, ("job", name))


def locate(name: str, project: Path, workdir: Any, source: Source | None = None) -> str:
    """A file of the job's code: relative to the project, or else to job.workdir. A source comes first."""
    if source:
        inside, own = locate(name, Path(source.folder), workdir), locate(name, project, None)
        return own if os.path.exists(own) and not os.path.exists(inside) else inside
    name = os.path.expanduser(name)
    path = os.path.normpath(os.path.join(project, name))
    if isinstance(workdir, str) and not os.path.exists(path):
        other = os.path.normpath(os.path.join(project, os.path.expanduser(workdir), name))
        return other if os.path.exists(other) else path
    return path


@functools.lru_cache(maxsize=64)
def _name_after(kind: str, given: str | tuple[str, ...]) -> str:
    words = list(given) if isinstance(given, tuple) else given.split() if kind == "command" else [given]
    scripts = [word for word in words if re.fullmatch(r"\S+\.(py|sh)", word)]
    first = next(iter(scripts + words), "")
    name = first.rpartition(".")[2] if kind == "module" else Path(first).stem
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "script"


def _without_choices(settings: Sequence[Setting], config: ScriptConfig) -> list[Setting]:
    """The settings that do not choose an option of a Hydra app's group."""
    return [setting for setting in settings if not (config.choices and config.choices.is_choice(setting))]


def _with_early_params(tree: Tree, settings: Sequence[Setting]) -> Tree:
    """The tree with the params as far as they are known before the script configs are read."""
    job = section(tree, "job")
    return {**tree, "job": {**job, "params": _apply_params(section(job, "params"), settings, False, True, [])}}


def _apply_params(
    params: Tree, settings: Sequence[Setting], strict: bool, beside: bool, problems: list[Problem]
) -> Tree:
    for setting in settings:
        try:
            edited = edit.apply({"job": {"params": params}}, setting, strict=strict, beside=beside)
        except Refused as refused:
            problems += refused.problems
            continue
        found = edited["job"].get("params")
        if isinstance(found, dict | None):
            params = found or {}
        else:
            problems.append(Problem("job.params", "must be a map. Set one param with job.params.NAME=VALUE."))
    return params


def _left_to_job(problems: list[Problem], at: Keys, node: Any) -> Any:
    if isinstance(node, str) and "${" in node:
        try:
            check_run_values(node)
        except Unresolved as error:
            problems.append(Problem(dotted(at), str(error)))
        return Verbatim(node)
    return node
