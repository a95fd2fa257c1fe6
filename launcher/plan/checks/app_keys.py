"""Check what a Hydra app is given against its composed config."""

import difflib
from collections.abc import Sequence
from typing import Any

from launcher.base.problems import did_you_mean
from launcher.config.assemble import Assembled
from launcher.config.hydra.app import Composed
from launcher.config.values import Tree, flattened, is_within, merge
from launcher.plan.paths import Paths
from launcher.plan.report import Report
from launcher.runs.spec import Program
from launcher.worker.command.arguments import OVERRIDE

_TYPO_LIKENESS = 0.8


def check_keys(report: Report, assembled: Assembled, program: Program, composed: Composed | None, paths: Paths) -> None:
    """Refuse keys that the app's config lacks. Where it cannot be known from here, a new param needs a `+`."""
    if composed is None and program.pass_params == "hydra" and assembled.script_config.params:
        composed = Composed(assembled.script_config.params)
    if composed is None or composed.failure:
        report.problems += assembled.undeclared
        return
    if _refuse_options(report, program, composed, paths):
        return
    if any(not name.startswith("hydra/") for name in composed.missing):
        report.problems += (
            each for each in assembled.undeclared if _absent(composed.config, each.key.removeprefix("job.params."))
        )
        return
    if program.pass_params == "hydra":
        _check_params(report, assembled, composed, paths)
    words = [("job.args", word) for word in program.args] + [("job.resume_args", word) for word in program.resume_args]
    words += [("job.init_args", word) for word in program.init_args or ()]
    if program.pass_params == "overrides":
        words += [(f"job.params.{name}", f"{name}=") for name, _ in flattened(program.params)]
    known = merge(composed.config, program.params) if program.pass_params == "hydra" else composed.config
    _check_overrides(report, words, known, composed, paths)


def _refuse_options(report: Report, program: Program, composed: Composed, paths: Paths) -> bool:
    """Refuses each chosen option that has no file, and says whether there was one."""
    before = len(report.problems)
    for name in composed.missing:
        group, _, option = name.rpartition("/")
        options = composed.options.get(group)
        if options and not group.startswith("hydra/") and not paths.is_unchecked(f"job.params.{group}"):
            given = [word.partition("=")[2] for word in program.args] + [str(program.params.get(group))]
            if any(option in each.strip("[]").split(",") for each in given):
                hint = did_you_mean(option, options) or f" There are {', '.join(options)}."
                fix = f"If the app's code registers it, list {group} in job.unchecked."
                report.refuse(f"job.params.{group}", f"the app's group {group} has no option {option}.{hint} {fix}")
    return len(report.problems) > before


def _check_params(report: Report, assembled: Assembled, composed: Composed, paths: Paths) -> None:
    added: set[str] = set()
    named = [(each, ".".join(path)) for each in assembled.given if each.prefix != "~" for path in each.param_paths()]
    forced = {name for setting, name in named if setting.prefix == "++" and not assembled.is_declared(setting)}
    for setting, name in named:
        absent = _absent(composed.config, name)
        if not absent or name in added or name in forced or paths.is_unchecked(f"job.params.{name}"):
            continue
        added.add(name)
        above, part, known = absent
        known = known if above else [*known, *composed.options]
        if setting.prefix and not _is_typo(part, known):
            continue
        hint = did_you_mean(part, known).replace("mean ", f"mean job.params.{above}", 1)
        fix = f"list {name} in job.unchecked" if assembled.is_declared(setting) else f"write ++job.params.{name}=..."
        report.refuse(f"job.params.{name}", f"the app's config has no such key.{hint} To add it, {fix}")


def _check_overrides(
    report: Report, words: Sequence[tuple[str, str]], known: Tree, composed: Composed, paths: Paths
) -> None:
    """Refuse overrides of unknown keys. Hydra would too, but after the queue, or for resume_args in attempt 2."""
    found = [(key, match[1], match[2]) for key, word in words if (match := OVERRIDE.match(word))]
    added = {name for _, prefix, name in found if prefix}
    for key, _, name in found:
        is_added = any(is_within(name, each) for each in added)
        is_group = name.partition("@")[0] in composed.options or name in composed.chosen
        if is_added or is_group or paths.is_unchecked(key) or not (absent := _absent(known, name)):
            continue
        above, part, near = absent
        hint = did_you_mean(part, near).replace("mean ", f"mean {above}", 1)
        where = key if key in ("job.resume_args", "job.init_args") else "job.args"
        report.refuse(key, f"the app's config has no key {name}.{hint} To add it, write ++{name}=... in {where}.")


def _absent(config: Tree, name: str) -> tuple[str, str, list[str]] | None:
    """Where a dotted name leaves the config: the path so far, the part that is not there, and those that are."""
    if name.startswith(("hydra.", "hydra/", "defaults")):
        return None
    node: Any = config
    above, rest = "", name
    while rest and isinstance(node, dict):  # what lies below a reference, a list or a null is not known
        children = {str(key): value for key, value in node.items()}
        key = max((key for key in children if is_within(rest, key)), key=len, default=None)
        if key is None:
            return above, rest.partition(".")[0], list(children)
        node, above, rest = children[key], f"{above}{key}.", rest[len(key) + 1 :]
    return None


def _is_typo(word: str, known: list[str]) -> bool:
    is_shuffled = any(sorted(word) == sorted(each) for each in known)
    return is_shuffled or bool(difflib.get_close_matches(word, known, n=1, cutoff=_TYPO_LIKENESS))
