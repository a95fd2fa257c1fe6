"""cluster.setup: the lines that run it in the batch script, and what the worker then makes of it."""

import contextlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from typing import Optional

from launcher.base.secrets import masked
from launcher.executors.slurm.submission import SCRIPT
from launcher.runs.spec import RunSpec
from launcher.worker.log import read_tail

RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT")
_OUTPUT_BYTES, _QUOTED_LINES = 1 << 20, 20
# `module` is a shell function that a login defines. Debian's profile resets PATH, so ours is put back in front.
_LOGIN = """\
if ! type module >/dev/null 2>&1; then
    launcher_path=$PATH
    [ ! -r /etc/profile ] || . /etc/profile
    for launcher_file in ~/.bash_profile ~/.bash_login ~/.profile; do
        if [ -r "$launcher_file" ]; then . "$launcher_file"; break; fi
    done
    PATH=$launcher_path:$PATH
fi"""
# A failing line does not end an sbatch script. It is noted by its exit code and line number.
_ON_ERROR = 'launcher_code=$?; [ ${#BASH_SOURCE[@]} -gt 1 ] || LAUNCHER_SETUP_FAILED+=" $launcher_code:$LINENO"'


@dataclass(frozen=True)
class Outcome:
    remarks: tuple[str, ...] = ()  # for the run's log
    failure: Optional[str] = None  # set if setup ended the script


def script_lines(spec: RunSpec, folder: str, worker: str) -> list[str]:
    """What comes before the worker. The output of setup waits in a private file, so that the worker can mask it."""
    assert spec.slurm
    given, text = spec.slurm.setup, "\n".join(spec.slurm.setup)
    if not given:
        return []
    stale = [name for name in RENDEZVOUS if name not in spec.environment.forwarded]
    on_exit = f'export LAUNCHER_SETUP_ENDED="$BASH_COMMAND"; exec {worker} >&198 2>&199'
    return [
        *([f"unset {' '.join(stale)}"] if stale else []),
        f"export LAUNCHER_SETUP_FAILED= LAUNCHER_SETUP_OUTPUT={shlex.quote(folder)}/setup-$SLURM_JOB_ID",
        '(umask 077; : >"$LAUNCHER_SETUP_OUTPUT") && exec 198>&1 199>&2 >>"$LAUNCHER_SETUP_OUTPUT" 2>&1',
        *([_LOGIN] if spec.tunnel or re.search(r"\b(module|ml)\s", text) else []),
        # The launching shell may have activated the very same environment, which then changes nothing.
        # A job that another job submitted has had its setup once already, so it keeps the first answer.
        *(
            []
            if "activate" in text
            else ["export LAUNCHER_SETUP_PYTHON=${LAUNCHER_SETUP_PYTHON-$(command -v python3)}"]
        ),
        f"trap {shlex.quote(_ON_ERROR)} ERR",
        f"trap {shlex.quote(on_exit)} EXIT",
        "",
        "# cluster.setup",
        *given,
        "",
        "trap - ERR EXIT",
        "exec >&198 2>&199 198>&- 199>&-",
    ]


def outcome(folder: str) -> Outcome:
    """Passes the output of setup on to Slurm's log, and says which lines failed."""
    path, failed, ended = (os.environ.pop(f"LAUNCHER_SETUP_{name}", "") for name in ("OUTPUT", "FAILED", "ENDED"))
    if not path:
        return Outcome()
    output = masked(read_tail(path, _OUTPUT_BYTES))
    with contextlib.suppress(OSError):
        os.write(1, output.encode(errors="replace"))
        os.unlink(path)
    script = dict(enumerate(read_tail(f"{folder}/{SCRIPT}", _OUTPUT_BYTES).split("\n"), 1))
    remarks = [
        f"cluster.setup: `{script.get(int(number), '').strip()}` failed with exit code {code}"
        for code, number in dict.fromkeys(re.findall(r"(\d+):(\d+)", failed))
    ]
    last_lines = output.strip().splitlines()[-_QUOTED_LINES:]
    if (remarks or ended) and last_lines:
        remarks.append("\n    ".join(["cluster.setup printed:", *last_lines]))
    said = f", after printing: {last_lines[-1]}" if last_lines else ""
    return Outcome(tuple(remarks), f"cluster.setup ended the job at `{ended}`{said}" if ended else None)


def after_setup(spec: RunSpec) -> RunSpec:
    """With the Python of an environment that setup activated, and the master's address and port if it set them."""
    if not (spec.slurm and spec.slurm.setup):
        return spec
    exported = {name: os.environ[name] for name in RENDEZVOUS if os.environ.get(name)}
    spec = replace(spec, environment=replace(spec.environment, values={**exported, **spec.environment.values}))
    python = shutil.which("python3")
    if spec.slurm and spec.slurm.python_follows_setup and python and python != os.environ.get("LAUNCHER_SETUP_PYTHON"):
        return replace(spec, program=replace(spec.program, python=python))
    return spec
