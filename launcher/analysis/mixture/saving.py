"""A proposal as a conf/mixture file."""

import contextlib
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from launcher.analysis.mixture.report import Report
from launcher.base.problems import Problem, Refused, some
from launcher.base.records import write_bytes
from launcher.config.files import read_map, scalar
from launcher.config.hydra.group_files import built_in
from launcher.config.values import Tree, plain, section

FOLDER = Path("conf", "mixture")
PLACEHOLDER = "/path/to/"
_NAME = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z0-9][\w.-]{0,99}(?<!\.)(?<!\.yaml)(?<!\.yml)", re.I | re.A)
_SIGNED = "# Written by launcher mixture fit. Checksum, by which edits are noticed: "


def target(name: str) -> Path:
    if not _NAME.fullmatch(name):
        fix = "Use letters, digits, _, - and ., with no folder or suffix, such as best."
        raise Refused(Problem("--save", f"{name!r} cannot be chosen as mixture=NAME. {fix}"))
    path = FOLDER / f"{name}.yaml"
    if path.is_dir():
        raise Refused(Problem("--save", f"{path} is a folder. Choose another name."))
    for folder in path.parents:
        if folder.exists() and not folder.is_dir():
            raise Refused(Problem("--save", f"{folder} is a file, so {path} cannot be written. Move it away."))
    return path


def save(path: Path, report: Report) -> list[str]:
    """Write the proposal, and return notes for the user. A file that was edited by hand is kept beside the new one."""
    seen, proposed, notes = report.seen, report.proposed, []
    known = seen.mixture or _filled_in(path)
    domains = {
        name: {
            "path": PLACEHOLDER + name,
            **section(section(known, "domains"), name),
            **report.limits.given.get(name, {}),
        }
        for name in seen.domains
    }
    about = f"{report.metric} is predicted at {report.shown(proposed.value)} +- {report.shown(proposed.std)}"
    lines = [f"# From {len(seen.ids):,} runs of {seen.source}: {about}."]
    if unknown := [name for name, domain in domains.items() if domain["path"] == PLACEHOLDER + name]:
        lines.append(f"# Fill in each {PLACEHOLDER}... with the domain's files; the tables did not name them.")
        notes.append(f"The tables name no files. In {path}, fill in the path of {some(unknown, 5)}.")
    lines = ["".join(char if char.isprintable() else " " for char in line) for line in lines]
    for key, entries in (("domains", domains), ("weights", proposed.weights)):
        lines += [f"{key}:", *(f"  {_yaml(name)}: {_yaml(value)}" for name, value in entries.items())]
    rest = {key: value for key, value in seen.mixture.items() if key not in ("domains", "weights", "draw")}
    body = "".join(f"{line}\n" for line in [*lines, *(f"{key}: {_yaml(value)}" for key, value in rest.items())])

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        old = path.read_bytes()
        if old != _signed(old.partition(b"\n")[2]):
            notes.append(f"{path} was written or edited by hand. It is kept as {_back_up(path, old)}.")
    elif hidden := [each for each in (path.with_suffix(".yml"), built_in() / "mixture" / path.name) if each.exists()]:
        notes.append(f"mixture={path.stem} now means {path}, no longer {hidden[0]}.")
    write_bytes(str(path.resolve()), _signed(body.encode()))
    return notes


def _filled_in(path: Path) -> Tree:
    """Paths and sizes that the user added to an earlier save."""
    with contextlib.suppress(Refused):
        domains = section(plain(read_map(path)), "domains")
        kept = ("path", "tokens", "bytes")
        return {"domains": {name: {k: v for k, v in section(domains, name).items() if k in kept} for name in domains}}
    return {}


def _signed(body: bytes) -> bytes:
    return f"{_SIGNED}{hashlib.sha256(body).hexdigest()[:12]}\n".encode() + body


def _back_up(path: Path, content: bytes) -> Path:
    for number in itertools.count(1):
        backup = path.with_name(f"{path.name}.{number}.bak")
        with contextlib.suppress(FileExistsError), backup.open("xb") as file:
            file.write(content)
            break
    return backup


def _yaml(value: Any) -> str:
    """A value as YAML. Readers disagree on no, 1e3 and 1e-05, so such text is quoted and numbers have no exponent."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w-]+", value, re.ASCII) and scalar(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False)
