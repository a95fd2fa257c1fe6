"""Pick the command, and turn what it raises into an exit code."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.cli.arguments import COMMANDS, COMPLETION_FLAGS, INCOMPLETE, REFUSED, command_module, split_command
from launcher.cli.display import text

_LAUNCHING = ("launch", "after", "fork", "queue", "retry", "tune", "rehearse")
_READING = ("status", "logs", "show", "results", "fetch", "mixture", "diff", "usage")


def run_command(argv: Sequence[str] | None) -> int:
    if argv is None:  # the process is ours. Imports and plans make few cycles, and the exit need not look for any.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    command, arguments = split_command(list(sys.argv[1:] if argv is None else argv))
    try:
        if command == "launch" and arguments and arguments[0].isalpha():
            hint = did_you_mean(arguments[0], COMMANDS) or " `launcher --help` lists them."
            raise Refused(Problem(arguments[0], f"is neither a command nor an override (key=value).{hint}"))
        if command == "launch" and any(word in COMPLETION_FLAGS for word in arguments):
            command = "completion"
        code: int = command_module(command).main(arguments)
        sys.stdout.flush()
        return code
    except Refused as refusal:
        print(text.refusal(refusal, launching=command in _LAUNCHING), file=sys.stderr)
        return REFUSED
    except BrokenPipeError:  # as in `launcher status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if command in _READING else INCOMPLETE
    except OSError as error:
        print(f"launcher: {error}. Once that is mended, the same command can be repeated.", file=sys.stderr)
        return INCOMPLETE
