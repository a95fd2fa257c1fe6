"""Resolve `${...}` on plain data.

Common forms are compiled to templates. The rest go through OmegaConf's grammar with our lookups, and resolvers that
are not handled here through OmegaConf itself.
"""

import functools
import os
import re
import shlex
from collections.abc import Callable
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from launcher.base.problems import Problem, did_you_mean
from launcher.base.secrets import is_harmless, is_secret
from launcher.config.hydra.overrides import split_key
from launcher.config.resolve import resolvers
from launcher.config.resolve.context import Context
from launcher.config.resolve.resolvers import BLEND, TUNED_FIELDS, Unresolved
from launcher.config.resolve.shell import is_shell_line, left_to_shell
from launcher.config.schema import DEFAULTS
from launcher.config.values import BROKEN, MAX_DEPTH, MISSING, Keys, Spelled, Tree, as_text, dotted, plain, shown

# For an identity, these count as text: the same run may continue on another machine.
PORTABLE = ("hardware", "cluster", "storage")
NOW = "\0now"  # what `${now:}` leaves in an identity, so that it can be found and refused
SECRET_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)(,?)\}")  # what a secret leaves; the comma marks it optional

_SIMPLE = re.compile(r"\$\{((?:run|after):\w+(?:\.[\w-]+)?|\.*[A-Za-z_]\w*(?:\.\w+)*)\}", re.ASCII)
_MAX_WORK = 1_000_000
_VARIABLES = (("job", "env"), ("cluster", "env_vars"))
_SPLIT_LATER = (("job", "args"), ("job", "command"), ("job", "resume_args"), ("job", "init_args"))


class _NoSuchKey(Unresolved):
    pass


class Resolver:
    """Resolves one point. With `portable`, what depends on the machine or the time stays as text.

    So does `${tuned:...}` without `job`, the name under which its results are stored. With `hides_mixture`, so
    does the mixture. `translate` gets the key and the path of each domain whose path ends up inside a longer text.
    """

    def __init__(
        self,
        tree: Tree,
        context: Context,
        *,
        portable: bool = False,
        job: str | None = None,
        hides_mixture: bool = False,
        translate: Callable[[str, str], str] = lambda key, path: path,
    ) -> None:
        self.tree, self.context, self.portable, self.job = tree, context, portable, job
        self.problems: list[Problem] = []
        self.hides_mixture, self.translate = hides_mixture, translate
        self.mixture_users: dict[Keys, None] = {}  # the job's texts that refer to the mixture
        self._blends_in_lists: dict[Keys, None] = {}
        self.unportable: dict[Keys, str] = {}  # the texts whose value depends on the machine or the time
        self._active: list[Keys] = []
        self._outermost = ""
        self._forwards = False
        self._work = 0

    def resolve(self, node: Any, at: Keys = ()) -> Any:
        """Resolve `node`, which stands at `at`. What cannot be resolved is reported and comes back as BROKEN."""
        kind = type(node)
        if kind is str:
            return self._text(node, at) if "${" in node or node == MISSING else node
        if (kind is not dict and kind is not list) or id(node) in self.context.constant:
            return node
        result = node
        for key, value in node.items() if kind is dict else enumerate(node):
            inner = type(value)
            if inner is str and ("${" in value or value == MISSING):
                resolved = self._text(value, (*at, key))
            elif (inner is dict or inner is list) and id(value) not in self.context.constant:
                resolved = self.resolve(value, (*at, key))
            else:
                continue
            if resolved is not value:
                result = node.copy() if result is node else result
                result[key] = resolved
        return result

    def portable_form(self, resolved: Tree) -> Tree:
        """The resolved tree as an identity sees it."""
        portable = Resolver(self.tree, self.context, portable=True)
        for at, text in self.unportable.items():
            resolved = _replaced(resolved, at, portable.resolve(text, at))
        return resolved

    def spliced(self, resolved: Tree) -> Tree:
        """Spread each blend that is an item of a list into its words. Do this last: it moves items."""
        for *above, index in reversed(self._blends_in_lists):
            items: Any = resolved
            for key in above:
                items = items[key]
            if isinstance(blend := items[index], list):
                resolved = _replaced(resolved, tuple(above), [*items[:index], *blend, *items[int(index) + 1 :]])
        return resolved

    def select(self, key: str, at: Keys = ()) -> Any:
        """The resolved value of a dotted key, which leading dots make relative to `at`."""
        name = key.lstrip(".")
        keys: Keys = split_key(name)
        if dots := len(key) - len(name):
            if dots > len(at):
                raise Unresolved(f"${{{key}}} reaches above the top of the config.")
            keys = (*at[: len(at) - dots], *keys)
        if keys[0] in PORTABLE:
            self._note_unportable()
            if self.portable:
                return f"${{{dotted(keys)}}}"
        elif keys[0] == "mixture" and self.hides_mixture:
            return f"${{{dotted(keys)}}}"
        elif keys[0] == "mixture" and self._active and self._active[0][0] == "job":
            self.mixture_users[self._active[0]] = None
        node: Any = self.tree
        for part in keys:
            if type(node) is not dict or part not in node:
                node = self._find(key, keys)
                break
            node = node[part]
        else:
            node = self.resolve(node, keys)
        if self._active:
            self._spend(node)
        return node.value if type(node) is Spelled and not node.may_be_version else node

    def _find(self, key: str, keys: Keys) -> Any:
        """Look up a key the slow way: through references, lists and the schema's defaults."""
        node: Any = self.tree
        default: Any = DEFAULTS
        resolved = False
        for depth, part in enumerate(keys):
            if type(node) is str and not resolved:
                node, resolved = self.resolve(node, keys[:depth]), True
            default = default.get(part, _NoSuchKey) if isinstance(default, dict) else _NoSuchKey
            if isinstance(node, dict) and part in node:
                node = node[part]
            elif isinstance(node, list) and str(part).isdecimal() and int(part) < len(node):
                node = node[int(part)]
            elif default is not _NoSuchKey:
                node = default
            else:
                raise _NoSuchKey(_no_such_key(key, keys, depth, node))
        return node if resolved else self.resolve(node, keys)

    def _text(self, text: str, at: Keys) -> Any:
        outermost = not self._active
        if outermost:
            self._work, self._outermost = 0, text
            if text == MISSING:
                self.problems.append(Problem(dotted(at), f"is ??? and needs a value. Add {dotted(at)}=..."))
                return BROKEN
            variable = at[2] if at[:2] == ("job", "env") and len(at) == 3 else text.partition("=")[0]
            self._forwards = at[:2] in _VARIABLES and is_secret(str(variable))
        elif text == MISSING:
            raise _NoSuchKey
        elif at in self._active or len(self._active) > MAX_DEPTH:
            raise Unresolved(f"refers to itself, or too deeply: {' -> '.join(map(dotted, [*self._active[:5], at]))}.")
        if "setup" in at and is_shell_line(at):
            text = left_to_shell(text)
        self._active.append(at)
        try:
            return self._evaluate(text, at)
        except Unresolved as error:
            if not outermost:
                raise
            if self.portable:
                return text  # a resolver could not work on the text that stood in for a machine's value
            if error.args and error.args[0]:
                self.problems.append(Problem(dotted(at), error.args[0]))
            return BROKEN
        finally:
            self._active.pop()

    def _evaluate(self, text: str, at: Keys) -> Any:
        if text == BLEND:
            return self._blend(("blend",))
        parts = _template(text)
        if parts is None:
            return self._by_grammar(text, at)
        if len(parts) == 3 and not parts[0] and not parts[2]:
            return self._reference(parts[1], at)
        values = [self._reference(key, at) for key in parts[1::2]]
        return parts[0] + "".join(_in_text(value) + after for value, after in zip(values, parts[2::2], strict=True))

    def _reference(self, key: str, at: Keys) -> Any:
        if key.startswith("after:"):
            return self._call("after", (key[6:],), at)
        return resolvers.run_value(key[4:]) if key.startswith("run:") else self.select(key, at)

    def _by_grammar(self, text: str, at: Keys) -> Any:
        def node(key: str, memo: Any) -> Any:
            value = self.select(key, at)
            return value.text if type(value) is Spelled else plain(value)

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            return self._call(name, args, at)

        try:
            visitor = GrammarVisitor(node, call, memo=None)
            return visitor.visit(_parse(text))
        except (OmegaConfBaseException, RecursionError) as error:
            what = "this value" if self._forwards else f"{shown(text)}: {str(error).splitlines()[0]}"
            raise Unresolved(f"cannot resolve {what}. For a literal ${{, write \\${{.") from None

    def _call(self, name: str, args: tuple[Any, ...], at: Keys) -> Any:
        first = str(args[0]) if args else ""
        if name == "run":
            return resolvers.run_value(",".join(map(str, args)))
        if name == "after":
            if first.startswith("params."):
                self._note_unportable()
            return resolvers.after_value(",".join(map(str, args)), self.context.after, self.portable)
        if name == "oc.env" and len(args) in (1, 2):
            return self._variable(first, args[1:])
        if name == "mixture":
            return self._blend(args)
        if name == "times":
            return resolvers.times(args)
        if name == "by_hardware":
            return resolvers.by_hardware(args, self.context, self.select, self.portable)
        if name == "tuned":
            return self._tuned(args, at)
        if name == "now":
            self._note_unportable()
            return NOW if self.portable else self.context.now.strftime(first)
        if name == "oc.select" and len(args) in (1, 2):
            try:
                return self.select(first, at)
            except _NoSuchKey:
                return args[1] if len(args) > 1 else None
        if name == "hydra":
            if first == "runtime.choices" or first.startswith("runtime.choices."):
                return self.select("hydra." + first)
            return resolvers.hydra_value(first, self.context)
        if name in ("oc.dict.keys", "oc.dict.values") and isinstance(found := self.select(first, at), dict):
            return list(found if name == "oc.dict.keys" else found.values())
        return resolvers.by_omegaconf(name, args, self.context, self.tree)

    def _blend(self, args: tuple[Any, ...]) -> Any:
        """The value of `${mixture:blend}`: a list where it is a whole value, else text."""
        if args != ("blend",):
            fix = f"There is {BLEND}; a key is written with a dot: ${{mixture.weights}}."
            raise Unresolved(f"${{mixture:{','.join(map(as_text, args))}}} is not a form of the mixture. {fix}")
        if self.hides_mixture:
            return BLEND
        if not self.tree.get("mixture"):
            raise Unresolved(f"{BLEND} needs a mixture. Choose one with mixture=NAME.")
        try:
            found = resolvers.blend_parts(self.select("mixture.domains"), self.select("mixture.weights"))
        except ValueError as error:
            raise Unresolved(*error.args) from None
        at, text = self._active[0], self._outermost
        is_variable = at[:2] in _VARIABLES
        if (text == BLEND or _SIMPLE.fullmatch(text)) and not is_variable:
            if isinstance(at[-1], int):
                self._blends_in_lists[at] = None
            return [word for _, weight, path in found for word in (weight, path)]
        if at not in _SPLIT_LATER and not self.portable:  # no later scan would find the paths in here
            self._note_unportable()
            found = [(name, w, self.translate(f"mixture.domains.{name}.path", path)) for name, w, path in found]
        # A variable is split at spaces, with no regard for quotes.
        quote = str if is_variable else _quoted
        return " ".join(f"{weight} {quote(path)}" for _, weight, path in found)

    def _tuned(self, args: tuple[Any, ...], at: Keys) -> Any:
        """The value of `${tuned:...}`. It reads only the hardware, so it may stand in the very param that is tuned."""
        text = f"${{tuned:{','.join(map(as_text, args))}}}"
        if len(args) not in (1, 2) or args[0] not in TUNED_FIELDS:
            hint = did_you_mean(as_text(args[0]), TUNED_FIELDS) if len(args) in (1, 2) else ""
            hint = hint or f" Write {' or '.join(TUNED_FIELDS)}, and at most a default: ${{tuned:batch_size,16}}."
            raise Unresolved(f"{text} is not a tuned value.{hint}")
        self._note_unportable()
        if self.portable or self.job is None:
            return text
        device = resolvers.device_of(self.select)
        try:
            stored = self.context.tuned(self.job, device)
        except OSError as error:
            fix = "Make it readable, or give a number instead."
            raise Unresolved(f"{text} cannot read {error.filename}: {error.strerror}. {fix}") from None
        if stored and (value := getattr(stored, args[0])) is not None:
            return value
        if len(args) == 2:
            return args[1]
        cause = "was tuned without job.tune.workers_key" if stored else "has not been tuned"
        command = resolvers.tune_command(self.select("hydra.runtime.choices"), at, args[0])
        fix = f"Run `{command}` with the job's other overrides, or give a default: ${{tuned:{args[0]},N}}."
        raise Unresolved(f"{text} has no value, as {self.job} {cause} on {device}. {fix}")

    def _variable(self, name: str, default: tuple[Any, ...]) -> Any:
        value = os.environ.get(name)
        is_variable = bool(self._active) and self._active[0][:2] in _VARIABLES
        if (is_secret(name) and (is_variable or not is_harmless(name, value or ""))) or self._forwards:
            if not is_variable:
                raise resolvers.exposed(name)
            if value or not default or not default[0]:
                return f"${{oc.env:{name}{',' if default else ''}}}"
        if not value and not default:
            raise Unresolved(f"the variable {name} is not set. Export it, or give a default: ${{oc.env:{name},VALUE}}.")
        return value or (None if default[0] is None else str(default[0]))

    def _note_unportable(self) -> None:
        if self._active:
            self.unportable[self._active[0]] = self._outermost

    def _spend(self, node: Any) -> None:
        """Count the work of a reference against the limit. References can double a value at each step."""
        self._work += 10 + (len(node) // 10 if isinstance(node, str) else 0)
        if self._work > _MAX_WORK:
            raise Unresolved("its references expand to too much. Refer to fewer or smaller values.")
        if isinstance(node, dict | list):
            self._work += len(node) if id(node) in self.context.constant else 10 * len(node)


def _no_such_key(key: str, keys: Keys, depth: int, node: Any) -> str:
    if node is BROKEN:
        return ""
    hint = did_you_mean(str(keys[depth]), node if isinstance(node, dict) else ())
    if keys[0] == "mixture" and not node:
        hint = " Choose a mixture with mixture=NAME."
    elif key.isupper():
        forms = f"${{oc.env:{key}}} for its value here, or ${{run:env.{key}}} for the node's"
        hint = f" For the variable, write {forms}; to leave it to a shell, \\${{{key}}}."
    elif depth == 0:
        hint = hint or f" A param is ${{job.params.{key}}}; to leave this to the job, write \\${{{key}}}."
    return f"${{{key}}} refers to a key that does not exist.{hint}"


def _replaced(node: Any, at: Keys, value: Any) -> Any:
    if not at:
        return value
    copy = node.copy()
    copy[at[0]] = _replaced(node[at[0]], at[1:], value)
    return copy


def _quoted(path: str) -> str:
    return shlex.quote(path) if re.search(r"""[\s'"\\;&|()<>]""", path) else path


def _in_text(value: Any) -> str:
    return "None" if value is None else as_text(value)


@functools.lru_cache(maxsize=4096)
def _template(text: str) -> list[str] | None:
    """Literal text and references in turn, or None where that would not be the whole story."""
    parts = _SIMPLE.split(text)
    return None if "\\" in text or any("${" in literal for literal in parts[::2]) else parts


_parse = functools.lru_cache(maxsize=4096)(grammar_parser.parse)
