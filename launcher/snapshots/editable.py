"""Find where editable installs make a job import from, without starting its interpreter."""

import ast
import functools
import glob
import os
import re
import shutil
from collections.abc import Iterator
from typing import Optional

from launcher.base.records import read_text
from launcher.runs.spec import RunSpec


def import_roots(spec: RunSpec) -> tuple[str, ...]:
    """The editable installs' folders in each environment that the job may use, even by shell script or `uv run`."""
    path, user = (spec.environment.values.get(name, os.environ.get(name)) for name in ("PATH", "PYTHONUSERBASE"))
    command = spec.program.target[:1] if spec.program.kind == "command" else ()
    others = (f"{spec.project}/.venv", user or os.path.expanduser("~/.local"))
    return _search((spec.program.python, *command, "python3"), path, others)


@functools.lru_cache(maxsize=16)
def _search(programs: tuple[str, ...], path: Optional[str], others: tuple[str, ...]) -> tuple[str, ...]:
    found = filter(None, (shutil.which(name, path=path) for name in programs))
    roots: list[str] = []
    for prefix in dict.fromkeys([*(os.path.dirname(os.path.dirname(program)) for program in found), *others]):
        for site in glob.glob(f"{glob.escape(prefix)}/lib/python*/*-packages"):
            for file in sorted(glob.glob(f"{glob.escape(site)}/*.pth")):
                roots += _roots(file)
    return tuple(dict.fromkeys(roots))


def _roots(path: str) -> Iterator[str]:
    """The folders that a .pth file adds: those it lists, or those of a setuptools finder that it imports."""
    for line in read_text(path).splitlines():
        finder = re.match(r"import (__editable__\w+)", line)
        if finder:
            source = read_text(f"{os.path.dirname(path)}/{finder[1]}.py")
            mapping = re.search(r"^MAPPING\b[^=]*= *(\{.*\})$", source, re.M)
            try:
                packages = ast.literal_eval(mapping[1]) if mapping else {}
            except (ValueError, SyntaxError):
                continue
            for name, place in packages.items():
                ending = "/" + name.replace(".", "/")
                if place.endswith(ending):
                    yield place[: -len(ending)]
        elif line.strip() and not line.startswith(("#", "import ", "import\t")):
            yield os.path.normpath(os.path.join(os.path.dirname(path), line.rstrip()))
