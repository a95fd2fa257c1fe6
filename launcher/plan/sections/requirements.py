"""job.requirements, read at planning so that every attempt installs the same lines."""

import os
import re
from pathlib import Path

from launcher.base.problems import Refused
from launcher.base.secrets import masked
from launcher.config.files import read_text
from launcher.plan.report import Report
from launcher.runs.spec import Requirements

KEY = "job.requirements"
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(?!\S*://)([^\s=].*)")
# pip fills in ${NAME} from the environment, so a password written that way is none.
_CREDENTIALS = re.compile(r"://[^/\s@:]*:(?!\$\{\w+\}@)[^/\s]*@|https?://(?!\$\{\w+\}@)[^/\s:@]+@")


def build_requirements(report: Report, given: str | list[str], folders: list[str]) -> Requirements:
    """Read the requirements, with the files that they include. A file is looked for in each of `folders`."""
    lines: list[str] = []
    constraints: list[str] = []
    seen: set[tuple[str, bool]] = set()

    def include(name: str, bases: list[str], into: list[str]) -> None:
        paths = [os.path.normpath(os.path.join(base, os.path.expanduser(name))) for base in bases]
        path = next(filter(os.path.isfile, paths), None)
        if path is None:
            fix = f"Give a requirements file, or a list of packages: {KEY}=[einops,tqdm]."
            report.refuse(KEY, f"{name} not found (looked at {', '.join(dict.fromkeys(paths))}). {fix}")
        elif path.endswith((".toml", ".yml", ".yaml", "setup.py", ".cfg")):
            report.refuse(KEY, f"{name} is not a requirements file of pip. To install the project, write {KEY}=[.].")
        elif (path, into is lines) not in seen:
            seen.add((path, into is lines))
            try:
                add(re.sub(r"\\\r?\n", "", read_text(Path(path))).splitlines(), [os.path.dirname(path)], into)
            except Refused as refused:
                report.problems += refused.problems

    def add(texts: list[str], bases: list[str], into: list[str]) -> None:
        for line in filter(None, (re.sub(r"(^|\s)#.*", "", text).strip() for text in texts)):
            if found := _INCLUDE.fullmatch(line):
                include(found[2], bases, constraints if found[1] in ("-c", "--constraint") else into)
            elif _CREDENTIALS.search(line) or masked(line) != line:
                report.refuse(KEY, "holds credentials. Export them, and write ${NAME} in their place in the file.")
            else:
                into.append(line)

    if isinstance(given, str):
        include(given, folders, lines)
    else:
        add([f"-r {item}" if re.fullmatch(r"[^-\s]\S*\.txt", item) else item for item in given], folders, lines)
    return Requirements(tuple(lines), tuple(constraints))
