"""The far end of an ssh connection: calls our functions as it is asked to, one JSON line each way.

It runs from a zip that exists only as an open file, so looking at a machine leaves nothing on it.
"""

import importlib
import inspect
import json
import os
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
        arguments = [codec.decode(hints[name], data) for name, data in zip(names, request["arguments"])]
        return {"result": function(*arguments)}
    except Refused as refusal:
        return {"refused": refusal.problems}
    except OSError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}
