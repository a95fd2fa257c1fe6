"""The command that adds given mixtures to an experiment."""

import os
import re
import shlex
from collections.abc import Sequence

from launcher.analysis.mixture.observations import Observations
from launcher.base.problems import Problem, Refused
from launcher.config.hydra.quoting import quote
from launcher.config.values import Tree
from launcher.runs.folder import HASH_DIGITS
from launcher.runs.spec import RunSpec

_REPLACED = re.compile(r"(name|run_name|zip|mixture\.draw|mixture\.weights(\..*)?)")


def sweep_command(seen: Observations, mixtures: Sequence[dict[str, float]]) -> str:
    """The command that runs the mixtures. Only its end for tables and stores, which do not record the rest."""
    try:
        sweep = ["mixture.draw=null", "-m", "mixture.weights=" + ",".join(map(quote, mixtures))]
    except ValueError as error:
        raise Refused(Problem("--suggest", f"{error}. Rename that domain.")) from None
    if not seen.spec or seen.spec.typed is None:
        return shlex.join(sweep)
    project = seen.spec.project
    elsewhere = os.path.isdir(project) and not os.path.samefile(project, ".")
    command = shlex.join(["launcher", *_overrides(seen.spec, seen.mixture["domains"]), *sweep])
    return f"cd {shlex.quote(project)} && {command}" if elsewhere else command


def _overrides(spec: RunSpec, domains: Tree) -> list[str]:
    """The run's overrides as typed, except that a swept key, such as the seed, keeps this run's value."""
    words, keys = [], set()
    for word in [*(spec.typed or ()), *(f"++{key}" for key in spec.point)]:
        key = word.partition("=")[0].lstrip("+~")
        is_swept = "=" not in word and key in spec.point
        if not _REPLACED.fullmatch(key) and not (is_swept and key in keys):
            words.append(f"{word}={quote(spec.point[key])}" if is_swept else word)
        keys.add(key)
    own = spec.mixture or {}
    if missing := {name: domain for name, domain in domains.items() if name not in own["domains"]}:
        words.append(f"mixture.domains={quote(missing)}")
    if spec.run_name and not spec.run_name.endswith(spec.hash[:HASH_DIGITS]):  # one folder cannot hold them all
        words.append("run_name=null")
    return [*words, f"name={quote(spec.name)}"]
