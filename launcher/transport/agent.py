"""The far end of an ssh connection: calls our functions as it is asked to, one JSON line each way.

It runs from a zip that exists only as an open file, so looking at a machine leaves nothing on it.
"""

import importlib
import inspect
import json
import os
import shutil
import subprocess
import traceback
import typing
from typing import Any

from launcher.base import codec
from launcher.base.problems import Refused

# Starts each answer, to tell it from whatever a shell profile prints.
MARK = b"\x1elauncher\x1e"


def serve(requests: typing.BinaryIO) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _find_slurm()
    for line in requests:
        if not line.endswith(b"\n"):
            return  # the connection broke halfway through a request
        answers.write(b"\n" + MARK + codec.dumps(_answer(json.loads(line))).encode() + b"\n")
        answers.flush()


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    os.environ.update(request["variables"])
    try:
        function = getattr(importlib.import_module(request["module"]), request["function"])
        hints, names = typing.get_type_hints(function), inspect.signature(function).parameters
        return {
            "result": function(*(codec.decode(hints[name], data) for name, data in zip(names, request["arguments"])))
        }
    except Refused as refusal:
        return {"refused": refusal.problems}
    except OSError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


def _find_slurm() -> None:
    """Many sites put Slurm on the PATH of login shells only, and ssh starts none for a command."""
    if shutil.which("sbatch"):
        return
    try:
        command = ["bash", "-lc", r'printf "\0%s\0%s\0%s\0" "$(command -v sbatch)" "$SLURM_CONF" "$LD_LIBRARY_PATH"']
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
        sbatch, conf, libraries = os.fsdecode(output).split("\0")[-4:-1]
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return
    if sbatch.startswith("/"):
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(sbatch)}"
        for name, value in (("SLURM_CONF", conf), ("LD_LIBRARY_PATH", libraries)):
            if value:
                os.environ.setdefault(name, value)
