"""Settle a run's mixture, before anything that refers to it is resolved: check it, measure its files, and draw."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from launcher.base.frozen import dataclass
from launcher.config import schema
from launcher.config.check import check
from launcher.config.hydra.quoting import quote
from launcher.config.mixture import definition, sampling
from launcher.config.resolve.interpolate import Resolver
from launcher.config.values import BROKEN, Keys, Tree, section
from launcher.plan.paths import Paths
from launcher.plan.report import Report, Shared, fingerprint
from launcher.plan.sections.program import words

_MOST_FIXED = 1000
_LATE = re.compile(r"\$\{run:after\.metrics\.([^{}]+)\}")
Place = Callable[[], tuple[Paths, str]]  # how the job's paths are found, and its working folder as it sees it


@dataclass(frozen=True)
class SettledMixture:
    tree: Any  # what `${mixture...}` refers to
    record: Tree | None = None


class _SizeUnknown(Exception):
    pass


class Mixtures:
    """Settles each run's mixture. The runs of a sweep share all the work but the draw itself."""

    def __init__(self) -> None:
        self._shared = Shared()
        self._fixed: dict[bytes, SettledMixture] = {}  # sound ones that depend on nothing else in their point

    def settle(self, report: Report, written: Any, resolver: Resolver, place: Place) -> SettledMixture:
        if (key := fingerprint(written)) in self._fixed:
            return self._fixed[key]
        known = len(resolver.problems)
        given = resolver.resolve(written, ("mixture",))
        report.problems += resolver.problems[known:]
        if not isinstance(given, dict):
            return SettledMixture(written)
        is_fixed = given is written
        written = written if isinstance(written, dict) else definition.with_all_weights(given)
        late = _late_weights(given)
        if late:  # until the parent has ended, any numbers will do for the checks
            given = {**given, "weights": {name: 1 if _LATE.fullmatch(str(w)) else w for name, w in late.items()}}
        given = definition.with_all_weights(given)
        is_drawn = given.get("draw") is not None
        settings = {**given, "weights": None, "draw": 0 if is_drawn else None}
        own = Report(resolver.problems[known:])
        mixture = self._shared(_checked, own, settings)
        if not own.problems and definition.needs_sizes(mixture) and not sampling.sizes(mixture):
            mixture, is_fixed = self._shared(_measured, own, mixture, *place()), False
        sampler = None if own.problems else self._shared(_sampler, own, mixture)
        domains = self._shared(_for_jobs, own, written.get("domains"), given.get("domains"), is_drawn)
        tree = {**written, "domains": domains}
        choice = "draw" if is_drawn else "weights"
        chosen = check(schema.Mixture, {choice: given.get(choice)}, "mixture", own.problems)
        weights: Tree = chosen.weights or {}
        if chosen.draw is not None and chosen.draw < 0:
            own.refuse("mixture.draw", f"{chosen.draw} is negative. Draws are counted from 0.")
        elif chosen.draw is not None and sampler:
            tree["weights"] = weights = sampler.draw(chosen.draw)
            mixture = {**mixture, "draw": chosen.draw}
        elif is_drawn:
            tree["weights"] = dict.fromkeys(mixture["domains"], 1)  # so that the other checks can go ahead
        elif mixture["domains"]:
            own.problems += definition.weight_problems(mixture, weights)
            if late and not own.problems:
                weights, tree["weights"] = _awaited(mixture, late)
            elif weights and not own.problems:
                own.problems += definition.weights_out_of_bounds(mixture, weights)
        report.add(own)
        settled = SettledMixture(tree, {**mixture, "weights": weights})
        if is_fixed and own == Report() and len(self._fixed) < _MOST_FIXED:
            self._fixed[key] = settled
            resolver.context.remember(tree)
        return settled


def _late_weights(mixture: Tree) -> Tree:
    """The weights, if any is a metric of a stage's parent. One metric, M, stands for M/DOMAIN of every domain."""
    weights = mixture.get("weights")
    if isinstance(weights, str) and (late := _LATE.fullmatch(weights)):
        return {name: f"${{run:after.metrics.{late[1]}/{name}}}" for name in section(mixture, "domains")}
    is_late = isinstance(weights, dict) and any(_LATE.fullmatch(str(each)) for each in weights.values())
    return section(mixture, "weights") if is_late else {}


def _awaited(mixture: Tree, late: Tree) -> tuple[Tree, Tree]:
    """Each domain's weight as it is recorded, and as it is written for `${mixture.weights}` to resolve."""
    recorded, written = {}, {}
    for name, (_, most) in sampling.bounds(mixture).items():
        recorded[name] = weight = late.get(name, 0) if most else 0  # so that a blend leaves it out
        metric = _LATE.fullmatch(str(weight))
        written[name] = f"${{after:{quote('metrics.' + metric[1])}}}" if metric else weight
    return recorded, written


def _checked(report: Report, settings: Tree) -> Tree:
    mixture = definition.record(check(schema.Mixture, settings, "mixture", report.problems))
    if not report.problems and settings.get("domains") is not BROKEN:
        report.problems += definition.setting_problems(mixture)
    return mixture


def _sampler(report: Report, mixture: Tree) -> sampling.Sampler | None:
    report.problems += definition.bound_problems(mixture)
    return sampling.Sampler(mixture) if "draw" in mixture and not report.problems else None


def _for_jobs(report: Report, written: Any, resolved: Any, is_drawn: bool) -> Any:
    domains = definition.for_jobs(written if isinstance(written, dict) else resolved)
    # A draw comes in the order of the names, whatever the file's, and a job may pair the two by position.
    return dict(sorted(domains.items())) if is_drawn and isinstance(domains, dict) else domains


def _measured(report: Report, mixture: Tree, paths: Paths, workdir: str) -> Tree:
    domains = {}
    for name, domain in mixture["domains"].items():
        patterns = domain["path"] if isinstance(domain["path"], list) else [domain["path"]]
        try:
            domains[name] = {**domain, "bytes": domain.get("bytes") or _size(patterns, paths, workdir)}
        except _SizeUnknown as error:
            fix = "Give every domain its tokens; estimates will do."
            report.refuse(f"mixture.domains.{name}.tokens", f"is not set, and its size is unknown: {error}. {fix}")
    return {**mixture, "domains": domains} if not report.problems else mixture


def _size(patterns: list[str], paths: Paths, workdir: str) -> int:
    """The bytes in the files that the patterns name. A file that is named twice counts once."""
    found: dict[str, int] = {}
    for pattern in patterns:
        seen = os.path.join(workdir, paths.translate(pattern))
        if "${" in pattern or ":" in pattern.partition("/")[0]:
            raise _SizeUnknown(f"{pattern} is not a file of this machine")
        if paths.is_far:
            raise _SizeUnknown(f"{pattern} lies on the far side")
        if not paths.is_on_host(seen):
            raise _SizeUnknown(f"{pattern} is under no mount of the container")
        folder, path = paths.behind(workdir), paths.host(pattern)
        try:
            sizes = {os.path.realpath(file): os.path.getsize(file) for file in _files(path, folder)}
        except OSError as error:
            raise _SizeUnknown(f"{error.filename} cannot be read ({error.strerror})") from None
        if not any(sizes.values()):
            raise _SizeUnknown(f"{pattern} holds no data (looked at {os.path.join(folder, path)})")
        found.update(sizes)
    return sum(found.values())


def _files(path: str, folder: str) -> Iterator[str]:
    """The files of a path, a folder, a glob, or a prefix such as Megatron's, for PREFIX.bin and PREFIX.idx."""
    patterns = (glob.escape(path), path, f"{glob.escape(path)}.*")
    matches = next(filter(None, (glob.glob(each, root_dir=folder, recursive=True) for each in patterns)), [])
    left, entered = [os.path.join(folder, match) for match in matches], set()
    while left:
        if not os.path.isdir(each := left.pop()):
            yield each
        elif (real := os.path.realpath(each)) not in entered:
            entered.add(real)
            left += [os.path.join(each, name) for name in os.listdir(each) if not name.startswith(".")]


def derived_keys(resolver: Resolver, identity: Tree) -> tuple[str, ...]:
    """The identity's keys that come from the mixture. A list counts whole, except the command line."""
    keys: list[Keys] = []
    for at in resolver.mixture_users:
        if at[1:2] in (("args",), ("command",)):
            keys += [(at[1], index) for index in _derived_words(resolver, str(at[1]), identity.get(str(at[1]), []))]
        elif len(at) > 1 and at[1] in identity:
            keys.append(at[1 : next((depth for depth, part in enumerate(at) if isinstance(part, int)), None)])
    keys += [("include", key) for key in identity.get("include", ()) if key.partition(".")[0] == "mixture"]
    return tuple(dict.fromkeys(".".join(map(str, each)) for each in keys))


def _derived_words(resolver: Resolver, key: str, actual: list[str]) -> Iterator[int]:
    """The places that are left when the words that would be there with any mixture are struck out."""
    blind = Resolver(resolver.tree, resolver.context, portable=True, hides_mixture=True)
    job = check(schema.Job, {key: blind.select(f"job.{key}")}, "job", [])
    fixed = [word for _, word in reversed(words(Report(), "", getattr(job, key))) if "${mixture" not in word]
    for index, word in enumerate(actual):
        if word in fixed[-1:]:
            fixed.pop()
        else:
            yield index
