"""Text that a command line or a bind cannot carry is refused, never altered."""

import re
import shlex
from typing import Any

from launcher.config.values import dotted, scalars
from launcher.plan.report import Report
from launcher.runs.spec import RunSpec

_UNCARRIED = re.compile(r"[\x00\ud800-\udfff]")
# All but Pyxis take a bind as CSV, which can quote commas and colons.
_NOT_IN_BINDS = {"pyxis": ',:"\n', "apptainer": "\n", "singularity": "\n"}


def check_text(report: Report, key: str, text: str) -> None:
    """Refuse text with a NUL or a lone surrogate. The value is not shown, as it may be a variable's."""
    if found := _UNCARRIED.search(text):
        key = key.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
        if found[0] == "\0":
            report.refuse(key, "holds a NUL character, which no command line can carry. Remove it.")
        else:
            report.refuse(key, f"holds {found[0]!a}, a lone surrogate, which is not valid text. Write it in UTF-8.")


def split_words(report: Report, key: str, text: str, fix: str = "Close it, or write a list.") -> list[str]:
    """The words that a shell would make of the text. Text that leaves a quote open is refused, and has none."""
    try:
        return shlex.split(text)
    except ValueError as error:
        report.refuse(key, f"cannot be split into words: {str(error).lower()}. {fix}")
        return []


def check_tree(report: Report, tree: dict[str, Any]) -> None:
    for keys, value in scalars(tree):
        if isinstance(value, str):
            check_text(report, dotted(keys), value)


def check_bound(report: Report, key: str, path: str, runtime: str) -> None:
    if found := [character for character in _NOT_IN_BINDS.get(runtime, "") if character in path]:
        report.refuse(key, f"{path!r} holds {found[0]!r}, which a bind of {runtime} cannot carry. Use another name.")


def check_folders(report: Report, spec: RunSpec) -> None:
    if spec.container:
        check_bound(report, "results_dir", spec.results_dir, spec.container.runtime)
        check_bound(report, "project", spec.project, spec.container.runtime)
