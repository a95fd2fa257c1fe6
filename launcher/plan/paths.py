"""Mounts, and the paths among a job's params and arguments."""

import fnmatch
import operator
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from launcher.base.codec import NUMBERS
from launcher.base.frozen import dataclass
from launcher.base.paths import is_below
from launcher.base.secrets import SHORTEST_TOKEN, is_literal_token
from launcher.config.values import Spelled, Tree, Verbatim, is_within
from launcher.plan.checks.formats import check_bound
from launcher.plan.report import Report
from launcher.runs.needs import Need
from launcher.runs.outputs import OUTPUT_NAME
from launcher.runs.spec import Mount

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")
ALL_CONFIG_SUFFIXES = (*CONFIG_SUFFIXES, ".gin", ".ini", ".cfg", ".conf", ".jsonnet", ".libsonnet")
NamedFiles = tuple[tuple[str, str, str], ...]  # config files: the key, the path as written, and on the host
_ASSIGNED = re.compile(r"([-+]{0,2}[\w.-]+=)(.*)")
# A file that the job writes must not count in the identity, or the run would change its own hash.
_OUTPUT = re.compile(r"(?<![a-z])(out(put|file)?|save|dump|log(file)?|result|report|metric|summary)s?(?![a-z])", re.I)
_CREATED = re.compile(
    r"(^|[-_.])(save|cache[-_]?dir|default_root_dir|tensorboard[-_]?dir|out(put)?[-_]?(root|prefix))$", re.I
)
_READ = re.compile(r"(^|[-_.])(load|resume|init|pretrained|teacher|input|from|data(set)?|root)[-_]", re.I)
_LONG_TEXT, _MANY_ITEMS = 2000, 50  # from here on, the command line's length is worth a look


def build_mounts(
    report: Report, entries: Sequence[tuple[str, str]], home: str, base: str, runtime: str | None
) -> tuple[Mount, ...]:
    """Check and parse the mounts. A relative source starts at `base`. With a container runtime, they are its binds."""
    mounts: dict[str, Mount] = {}
    for key, text in entries:
        parts = text.split(":")
        if len(parts) < 2 or not all(parts) or parts[2:] not in ([], ["ro"], ["rw"]):
            report.refuse(key, f"{text!r} is not a mount. Write SOURCE:TARGET or SOURCE:TARGET:ro.")
            continue
        source = _normal(posixpath.join(base, expand_home(parts[0], home)))
        target = _normal(expand_home(parts[1], home))
        mount = Mount(source, target, parts[2:] == ["ro"])
        if runtime:
            check_bound(report, key, source, runtime)
            check_bound(report, key, target, runtime)
        if not target.startswith("/") or target == "/":
            report.refuse(key, f"the target {parts[1]} must be an absolute path below /, such as /data.")
        elif mounts.setdefault(target, mount) != mount:
            report.refuse(key, f"{target} is already mounted, from {mounts[target].source}. Keep one of the two.")
        else:
            # "path" would accept a misspelt folder as a prefix, so it is only for what may be a file.
            kind = "path" if posixpath.splitext(source)[1] else "dir"
            written = None if source == parts[0] else parts[0]
            report.needs.append(Need(kind, key, source, written, fix="A mount's source must exist."))
    return tuple(mounts.values())


def expand_home(path: str, home: str) -> str:
    return home.rstrip("/") + path[1:] or "/" if path == "~" or path.startswith("~/") else path


def _normal(path: str) -> str:
    return re.sub("^//", "/", posixpath.normpath(path))


@dataclass(frozen=True)
class Paths:
    """Turns the paths that the user wrote into those that the job gets."""

    mounts: tuple[Mount, ...]
    home: str
    unchecked: tuple[str, ...] = ()
    project: str = ""
    is_far: bool = False  # the job runs at the other end of a tunnel
    is_contained: bool = False

    def translate(self, path: str) -> str:
        """The path as the job sees it. In a container the mounts are binds, and so change nothing."""
        return expand_home(path, self.home) if self.is_contained else self.host(path)

    def is_on_host(self, path: str) -> bool:
        """Whether a path, as the job sees it, is on the host. One that can only be the image's own is not."""
        if not self.is_contained:
            return True
        normal = _normal(path)
        return is_below(normal, self.project) or any(is_below(normal, mount.target) for mount in self.mounts)

    def behind(self, path: str) -> str:
        """The host's path for one that has been translated."""
        return self.host(path) if self.is_contained else path

    def mounted_at(self, path: str) -> str | None:
        """Where a container sees this path of the host."""
        normal = _normal(path)
        under = [mount for mount in self.mounts if is_below(normal, mount.source)]
        mount = max(under, key=lambda each: len(each.source), default=None)
        return _normal(f"{mount.target}/{normal[len(mount.source) :]}") if mount else None

    def host(self, path: str) -> str:
        """The path as the executing machine sees it."""
        path = expand_home(path, self.home)
        if not self.mounts or not path.startswith("/"):
            return path
        normal = _normal(path)
        under = [mount for mount in self.mounts if is_below(normal, mount.target)]
        if not under:
            return path
        mount = max(under, key=lambda each: len(each.target))
        return (mount.source.rstrip("/") + normal[len(mount.target) :] + ("/" if path.endswith("/") else "")) or "/"

    def is_unchecked(self, key: str, *paths: str) -> bool:
        names = (key, key.removeprefix("job.params."))
        for pattern in self.unchecked:
            if pattern.startswith(("/", "~")):
                pattern = expand_home(pattern, self.home)
                if any(is_below(path, pattern) or fnmatch.fnmatchcase(path, pattern) for path in paths):
                    return True
            elif any(_matches_key(pattern, name) for name in names) or any(
                fnmatch.fnmatchcase(p, pattern) for p in paths
            ):
                return True
        return False


class Scan:
    """One pass over params or arguments: translates the paths, and notes what must exist and what counts as config."""

    def __init__(self, paths: Paths, *, keep_versions: bool = False, clean_maps: Tree | None = None) -> None:
        # By key, the maps in which an earlier run's scan found nothing. Most runs share most maps.
        self.clean_maps = {} if clean_maps is None else clean_maps
        self.paths, self.keep_versions = paths, keep_versions
        self.needs: list[Need] = []
        self.config_files: list[tuple[str, str, str]] = []  # key, as written, on the host
        self.unmounted: list[tuple[str, str]] = []  # key and path, where a container would not see the host's
        self.unprintable: list[tuple[str, str]] = []  # key and text, where that is not all printable
        self.changed: dict[str, Any] = {}  # key to value, where a path was translated or holds `${run:...}`
        self.has_versions = False  # numbers that reach the job as they were typed
        self.tokens: list[str] = []  # the keys of what looks like a credential
        self.large = 0  # how many long texts and lists
        self.differs = False  # from the plain form of what was scanned

    def value(self, node: Any, key: str) -> Any:
        kind = type(node)
        if kind is dict:
            return self._map(node, key)
        if kind is list:
            before = len(self.changed)
            self.large += len(node) > _MANY_ITEMS
            items = [self.value(item, f"{key}[{index}]") for index, item in enumerate(node)]
            if len(self.changed) > before:
                self.changed = {name: item for name, item in self.changed.items() if not name.startswith(f"{key}[")}
                self.changed[key] = items
            return node if all(map(operator.is_, items, node)) else items
        if kind is Spelled:
            if self.keep_versions and node.may_be_version:
                self.differs = self.has_versions = True
                return node.text
            if self.keep_versions and node.may_be_count:
                self.differs = True
                return int(node.value)
            return self.value(node.value, key)
        if kind is not str and kind is not Verbatim:
            return node
        self.large += len(node) > _LONG_TEXT
        if not node.isprintable():
            self.unprintable.append((key, node))
        text = self.text(str(node), key, key.rpartition(".")[2])
        if text != node or "${run:" in text:
            self.changed[key] = text
            self.differs = self.differs or text != node
        return text

    def _map(self, node: Tree, key: str) -> Tree:
        if id(self.clean_maps.get(key)) == id(node):
            return node
        result, findings = node, self._findings()
        for name, item in node.items():
            if type(name) is str and not name.isprintable():
                self.unprintable.append((f"{key}.{name}", name))
            if type(item) not in NUMBERS and (changed := self.value(item, f"{key}.{name}")) is not item:
                result = node.copy() if result is node else result
                result[name] = changed
        if result is node and findings == self._findings():
            self.clean_maps[key] = node
        return result

    def _findings(self) -> int:
        paths = len(self.needs) + len(self.config_files) + len(self.changed) + len(self.unmounted)
        return paths + len(self.unprintable) + len(self.tokens) + self.large

    def words(self, words: Sequence[tuple[str, str]]) -> tuple[str, ...]:
        """Scan arguments, each given with its key, and return them translated. A path may follow an `=`."""
        result, flag = [], ""
        for key, word in words:
            assigned = _ASSIGNED.fullmatch(word)
            name, value = assigned.groups() if assigned else ("", word)
            result.append(name + self.text(value, key, f"{name or flag} {key.removeprefix('job.args')}"))
            flag = word if word.startswith("-") and not assigned else ""
        return tuple(result)

    def text(self, text: str, key: str, name: str) -> str:
        if len(text) >= SHORTEST_TOKEN and is_literal_token(name, text):
            self.tokens.append(key)
        # Text of several lines is a script or a prompt, unless it starts at a mount.
        is_path = "\n" not in text or any(is_below(text, mount.target) for mount in self.paths.mounts)
        if text.startswith(("/", "~/")) and len(text) > 1 and is_path:
            parts = text.split(",")
            if len(parts) > 1 and all(part.startswith(("/", "~/")) for part in parts):
                return ",".join(self.text(part, key, name) for part in parts)
            seen, path = self.paths.translate(text), self.paths.host(text)
            if not self.paths.is_unchecked(key, text, path):
                self._require("output" if _is_created(name, key) else "path", key, text, seen, path)
        else:
            seen = path = text
        if (
            text.endswith(ALL_CONFIG_SUFFIXES)
            and not _OUTPUT.search(name)
            and not self.paths.is_unchecked(key, text, path)
        ):
            self.config_files.append((key, text, path))
        return seen

    def _require(self, kind: str, key: str, text: str, seen: str, path: str) -> None:
        fixed, is_open, _ = seen.partition("${")
        if self.paths.is_on_host(seen):
            if not is_open:
                self.needs.append(Need(kind, key, path, None if path == text else text))
        elif not (is_open and any(mount.target.startswith(fixed) for mount in self.paths.mounts)):
            self.unmounted.append((key, _normal(seen)))


def _is_created(name: str, key: str) -> bool:
    """Whether a param or a flag is named like a place that the job makes."""
    names = [*name.replace("=", " ").split(), ".".join(key.split(".")[-2:])]
    return any(_CREATED.search(each) or (OUTPUT_NAME.search(each) and not _READ.search(each)) for each in names)


def _matches_key(pattern: str, key: str) -> bool:
    return is_within(key, pattern) or key.startswith(f"{pattern}[") or fnmatch.fnmatchcase(key, pattern)
