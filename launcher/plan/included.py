"""The config that a job reads beyond its params and the files that they name: Hydra's groups, and included files."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import field

from launcher.base.frozen import dataclass
from launcher.config.assemble import ScriptConfig
from launcher.config.files import decode
from launcher.config.hydra import app as hydra_app
from launcher.config.hydra.app import App, Composed
from launcher.config.values import Tree, flattened, plain
from launcher.plan.identity import SMALL_BYTES, is_excluded, read_digest
from launcher.plan.paths import ALL_CONFIG_SUFFIXES, CONFIG_SUFFIXES, NamedFiles
from launcher.plan.report import Report
from launcher.plan.templates import Template
from launcher.runs.spec import Program
from launcher.snapshots.copies import digest_of
from launcher.worker.command.arguments import leaves
from launcher.worker.command.notation import override_value

INCLUDE_WORDS = r"(?<![a-z])(?:bases?|extends?|includes?|inherits?|imports?|parents?|defaults|deepspeed)(?![a-z])"
# Such a key, and its value: a list in brackets, or else the rest of the line and the items below it.
_INCLUDE = re.compile(INCLUDE_WORDS + r"""\w*["']?[ \t]*[:= ][ \t]*([\[(][^\])]*|.*(?:\n[ \t]*- .*)*)""", re.I)
_FILE = re.compile(rf"(?<![\w./-])[\w./-]+(?:{'|'.join(map(re.escape, ALL_CONFIG_SUFFIXES))})\b")


@dataclass(frozen=True)
class Included:
    digests: dict[str, str] = field(default_factory=dict)  # for the identity
    files: dict[str, str] = field(default_factory=dict)  # RunSpec.included_files


class Includes:
    """Reads each file, and composes each set of group choices, once for the sweep."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._apps: dict[object, App | None] = {}
        self._composed: dict[object, Composed] = {}
        self._found: dict[object, Included] = {}
        self._included_by = functools.cache(_included_by)

    def find(
        self, report: Report, template: Template, program: Program, named: NamedFiles, config: ScriptConfig
    ) -> Included:
        """The config that the run includes. `named` are the config files that its params and arguments name."""
        found = _NOTHING
        if named:
            if (key := (named, config.files, template.workdir, *template.exclude)) not in self._found:
                self._found[key] = self._files(named, config.files, template)
            found = self._found[key]
        composed = self.composed(template, program, config)
        if composed is None:
            return found
        if composed.failure:
            fix = "To make an edit to its files a new run, list them in job.identity.files."
            report.notes.append(f"the job's Hydra config could not be composed ({composed.failure}). {fix}")
            return found
        own = self._groups(composed, template, program, config)
        return Included({**found.digests, **own.digests}, {**found.files, **own.files}) if found.digests else own

    def composed(self, template: Template, program: Program, config: ScriptConfig) -> Composed | None:
        """A Hydra app's config with this run's group choices, before its other overrides. None for other jobs."""
        app = self._app(template, program)
        if app is None:
            return None
        words = list(program.args)
        if program.pass_params == "overrides":
            params = (
                (key, value) for key, value in leaves(program.params) if key.strip("+~").split("@")[0] in app.groups
            )
            words += [f"{key}={override_value(value)}" for key, value in params]
        choices, is_ours = app.choices(words), program.pass_params == "hydra"
        defaults = program.params["defaults"] if is_ours else None
        if (key := (app, choices, is_ours and config.files, repr(defaults))) not in self._composed:
            primary = {**plain(config.params), "defaults": defaults} if is_ours else None
            self._composed[key] = hydra_app.compose_app(app, choices, primary)
        return self._composed[key]

    def _app(self, template: Template, program: Program) -> App | None:
        if program.pass_params == "hydra":
            if not ("defaults" in program.params and program.config_files):
                return None
            folder = os.path.dirname(template.paths.behind(program.config_files[0]))
            if folder not in self._apps:
                self._apps[folder] = hydra_app.app_in([folder], "config")
            return self._apps[folder]
        flags = hydra_app.config_flags(program.target + program.args) if program.args or program.target[1:] else {}
        if (key := (program.target, template.workdir, *flags.items())) not in self._apps:
            apps = (hydra_app.declared_app(script, flags, template.workdir) for script in _scripts(template, program))
            self._apps[key] = next(filter(None, apps), None)
        return self._apps[key]

    def _groups(self, composed: Composed, template: Template, program: Program, config: ScriptConfig) -> Included:
        """What counts of a composed config: the values that neither the params hold nor an override replaces."""
        given = {"hydra": program.overrides, "overrides": program.params}.get(program.pass_params, {})
        replaced = (
            *(key for key, _ in leaves(given)),
            *(word.partition("=")[0] for word in program.args if "=" in word),
        )
        if (key := (id(composed), replaced, *template.exclude)) not in self._found:
            held: Tree = dict(flattened(plain(config.params))) if program.pass_params == "hydra" else {}
            overridden = {name.lstrip("+~") for name in replaced}
            values = sorted(
                (name, repr(value))
                for name, value in flattened(composed.config)
                if name not in overridden
                and not (name in held and held[name] == value)
                and not is_excluded(f"job.params.{name}", template.exclude)
            )
            digest = hashlib.sha256(ascii(values).encode()).hexdigest()
            self._found[key] = Included({"hydra": digest}, self._recorded(composed.files)) if values else _NOTHING
        return self._found[key]

    def _files(self, named: NamedFiles, script_configs: Sequence[str], template: Template) -> Included:
        paths: dict[str, str] = {}  # to the name that counts; empty for a file that `files` of the identity holds
        for key, written, path in named:
            if is_excluded(key, template.exclude):
                continue
            beside = map(os.path.dirname, script_configs) if re.search(INCLUDE_WORDS, key, re.I) else ()
            if found := _first(path, [template.workdir]):
                paths.setdefault(found, "" if not key or written.endswith(CONFIG_SUFFIXES) else written)
            elif found := _first(path, list(beside)):
                paths.setdefault(found, written)
        waiting = list(paths.items())
        for path, chain in waiting:
            for name in self._included_by(path):
                found = _first(name, [os.path.dirname(path), template.workdir])
                if found and found not in paths and not template.paths.is_unchecked("", name, found):
                    paths[found] = f"{chain or os.path.basename(path)} > {name}"
                    waiting.append((found, paths[found]))
        counted = {path: name for path, name in paths.items() if name}
        digests: dict[str, str] = {}
        for path, name in counted.items():  # two files may go by one name
            digests[name] = digests.get(name, "") + read_digest(path)
        return Included(digests, self._recorded(list(counted)))

    def _recorded(self, paths: Sequence[str]) -> dict[str, str]:
        root = os.path.realpath(self._project)
        return {os.path.relpath(os.path.realpath(path), root): digest_of(path) for path in paths}


_NOTHING = Included()


def _included_by(path: str) -> list[str]:
    """The config files that a file names after a word such as `include` or `extends`."""
    with contextlib.suppress(OSError, UnicodeError), open(path, "rb") as file:
        text = re.sub(r"(?m)(^|\s)#.*", "", decode(file.read()))
        return [name for value in _INCLUDE.findall(text) for name in _FILE.findall(value)]
    return []


def _first(name: str, folders: Sequence[str]) -> str | None:
    """The small, readable file of this name in the first of the folders that has one."""
    paths = (os.path.normpath(os.path.join(folder, name)) for folder in folders)
    readable = (path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))
    return next((path for path in readable if os.path.getsize(path) <= SMALL_BYTES), None)


def _scripts(template: Template, program: Program) -> Iterator[str]:
    """The Python files that the program may start."""
    words = ("-m", *program.target) if program.kind == "module" else program.target
    for before, word in zip(("", *words), words, strict=False):
        if before == "-m":
            stems = (os.path.join(template.workdir, root, word.replace(".", "/")) for root in ("", "src"))
            yield from (stem + ending for stem in stems for ending in (".py", "/__main__.py"))
        elif word.endswith(".py"):
            yield os.path.join(template.workdir, template.paths.behind(word))
