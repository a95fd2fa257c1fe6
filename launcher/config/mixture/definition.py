"""A mixture as written, and what is wrong with it."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.base.problems import Problem, did_you_mean
from launcher.config import schema
from launcher.config.hydra.overrides import Setting
from launcher.config.mixture import sampling
from launcher.config.values import Tree, section

_SAMPLER_ONLY = ("bytes", "min", "max")  # a job does not get these, so they are no part of an identity
_RANGES = {"temperature": (1e-3, 1e9), "strength": (1e-6, 1e9)}


def with_unit_weights(tree: Tree, setting: Setting) -> Tree:
    """Give every domain the weight 1 before a setting such as `mixture.weights.code=3`, if none has a weight."""
    mixture = section(tree, "mixture")
    if setting.keys[:2] != ("mixture", "weights") or len(setting.keys) == 2 or mixture.get("weights") is not None:
        return tree
    return {**tree, "mixture": {**mixture, "weights": dict.fromkeys(section(mixture, "domains"), 1)}}


def with_all_weights(mixture: Any) -> Any:
    """Every domain gets a weight, in the domains' order: equal shares if none is given, else 0 where one is not."""
    domains = section(mixture, "domains") if isinstance(mixture, dict) else None
    if not domains or not isinstance(weights := mixture.get("weights"), dict | None):
        return mixture
    if weights is None:
        return {**mixture, "weights": dict.fromkeys(domains, 1 / len(domains))}
    if list(weights) == list(domains):
        return mixture
    return {**mixture, "weights": {**dict.fromkeys(domains, 0), **weights}}


def conflicts(mixture: Tree, settings: Sequence[Setting]) -> Iterator[Problem]:
    """A problem for each typed weight that a draw would replace. A draw may replace only a file's weights."""
    for setting in settings if mixture.get("draw") is not None else ():
        is_inside = setting.key == "mixture" and isinstance(setting.value, dict) and setting.value.get("weights")
        if is_inside or (setting.keys[:2] == ("mixture", "weights") and setting.value is not None):
            fix = "Remove one of the two, or add mixture.draw=null."
            yield Problem(setting.key, f"would be replaced by the weights that mixture.draw samples. {fix}")


def for_jobs(domains: Any) -> Any:
    if not isinstance(domains, dict) or not any(key in section(domains, n) for n in domains for key in _SAMPLER_ONLY):
        return domains
    return {
        name: {key: value for key, value in section(domains, name).items() if key not in _SAMPLER_ONLY}
        for name in domains
    }


def record(mixture: schema.Mixture) -> Tree:
    """The mixture as plain data, with what is unset left out."""
    return dataclasses.asdict(mixture, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


def setting_problems(mixture: Tree) -> Iterator[Problem]:
    """What is wrong with a recorded mixture, apart from its weights and its draw."""
    if not mixture["domains"]:
        yield Problem("mixture.domains", "is empty. Choose a mixture with mixture=NAME, or give {NAME: {path: ...}}.")
    real = {name: domain for name, domain in mixture["domains"].items() if domain.get("path")}
    for name, domain in mixture["domains"].items():
        if name not in real:
            hint = did_you_mean(name, real) or " Give the domain's files, as a path or a glob."
            others = f" The domains with one are {', '.join(real)}." if real else ""
            yield Problem(f"mixture.domains.{name}.path", f"is not set.{others}{hint}")
        yield from _domain_problems(f"mixture.domains.{name}", domain)
    for key, (low, high) in _RANGES.items():
        given = mixture.get(key, 1)
        for value in given if isinstance(given, list) else [given]:
            if not low <= value <= high:
                yield Problem(f"mixture.{key}", f"{value:g} is out of range. Give a number from {low:g} to {high:g}.")
    if isinstance(ends := mixture.get("strength"), list) and (len(ends) != 2 or ends[0] > ends[1]):
        yield Problem("mixture.strength", f"{ends} is not a range. Give one number, or [LOW,HIGH] such as [0.1,5].")
    for key in ("max_repeats", "total_tokens"):
        if mixture.get(key, 1) <= 0:
            yield Problem(f"mixture.{key}", f"{mixture[key]:g} must be above 0. For no cap on repeats, use null.")
    uncounted = [name for name, domain in real.items() if "tokens" not in domain]
    if "total_tokens" in mixture and "max_repeats" not in mixture:
        yield Problem("mixture.total_tokens", "only serves the cap on repeats. Add mixture.max_repeats, or remove it.")
    elif uncounted and needs_sizes(mixture) and ("total_tokens" in mixture or len(uncounted) < len(real)):
        cause = "mixture.total_tokens is given" if "total_tokens" in mixture else "other domains have theirs"
        for name in uncounted:
            fix = "File sizes cannot be compared with tokens, so give its count; an estimate will do."
            yield Problem(f"mixture.domains.{name}.tokens", f"is not set, but {cause}. {fix}")


def needs_sizes(mixture: Tree) -> bool:
    return "draw" in mixture or "max_repeats" in mixture


def _domain_problems(key: str, domain: Tree) -> Iterator[Problem]:
    for name in ("tokens", "bytes"):
        if domain.get(name, 1) < 1:
            yield Problem(f"{key}.{name}", f"{domain[name]} is too small. Give 1 or more.")
    outside = [name for name in ("min", "max") if not 0 <= domain.get(name, 0) <= 1]
    for name in outside:
        yield Problem(f"{key}.{name}", f"{domain[name]:g} is not a share of the mixture. Give a number from 0 to 1.")
    if not outside and domain.get("min", 0) > domain.get("max", 1):
        yield Problem(f"{key}.min", f"{domain['min']:g} is above its max, {domain['max']:g}. Lower it, or raise max.")


def bound_problems(mixture: Tree) -> Iterator[Problem]:
    """The bounds that cannot be met, in a mixture with sound settings and with its sizes if it needs them."""
    limits = sampling.bounds(mixture)
    for name, (low, high) in limits.items():
        if low > high + 1e-9:
            fix = "Lower it, or raise mixture.max_repeats."
            yield Problem(f"mixture.domains.{name}.min", f"{low:g} is above {_upper(mixture, name, high)}. {fix}")
    if (total := math.fsum(low for low, _ in limits.values())) > 1 + 1e-9:
        each = ", ".join(f"{name} {low:g}" for name, (low, _) in limits.items() if low)
        yield Problem("mixture.domains", f"the min values add up to {total:.9g}, over 1 ({each}). Lower some of them.")
    if (total := math.fsum(high for _, high in limits.values())) < 1 - 1e-9:
        each = ", ".join(f"{name} {high:g}" for name, (_, high) in limits.items())
        if any(_is_capped(mixture, name, high) for name, (_, high) in limits.items()):
            cause = f"{mixture['max_repeats']:g} lets the weights add up to only {total:.9g} ({each})."
            yield Problem("mixture.max_repeats", f"{cause} Raise it, or train on fewer tokens.")
        else:
            yield Problem("mixture.domains", f"the max values add up to only {total:.9g} ({each}). Raise some of them.")


def weight_problems(mixture: Tree, weights: dict[str, float]) -> Iterator[Problem]:
    domains = mixture["domains"]
    for name, weight in weights.items():
        if name not in domains:
            hint = did_you_mean(name, domains)
            yield Problem(f"mixture.weights.{name}", f"is not one of the domains, {', '.join(domains)}.{hint}")
        elif weight < 0:
            yield Problem(f"mixture.weights.{name}", f"{weight:g} is negative. Use 0 to leave the domain out.")
    if weights.keys() == domains.keys() and not any(weights.values()):
        yield Problem("mixture.weights", "are all zero. Give at least one domain a weight.")


def weights_out_of_bounds(mixture: Tree, weights: dict[str, float]) -> Iterator[Problem]:
    """A problem for each share of the weights that is out of bounds by more than rounding to six decimals."""
    total, tolerance = math.fsum(weights.values()), 1.001 / sampling.UNITS
    for name, (low, high) in sampling.bounds(mixture).items():
        share = weights.get(name, 0) / total
        if not low - tolerance <= share <= high + tolerance:
            where = f"below its min, {low:g}" if share < low else f"above {_upper(mixture, name, high)}"
            fix = "Change the weight or the bound, or sample weights with mixture.draw=N."
            yield Problem(f"mixture.weights.{name}", f"is {share:g} of the mixture, {where}. {fix}")


def _is_capped(mixture: Tree, name: str, high: float) -> bool:
    return bool(high < mixture["domains"][name].get("max", 1))


def _upper(mixture: Tree, name: str, high: float) -> str:
    return f"the {high:g} that mixture.max_repeats allows" if _is_capped(mixture, name, high) else f"its max, {high:g}"


def as_shown(written: Tree, checked: schema.Mixture) -> Tree:
    """The mixture for --cfg, which looks at no files: with its draw, if the sizes are written down."""
    mixture = record(checked)
    if checked.draw is None:
        return written
    if any(setting_problems(mixture)) or not sampling.sizes(mixture) or any(bound_problems(mixture)):
        return {**written, "weights": dict.fromkeys(checked.domains, "(drawn at launch)")}
    domains = dict(sorted(section(written, "domains").items())) or written["domains"]
    return {**written, "domains": domains, "weights": sampling.Sampler(mixture).draw(checked.draw)}
