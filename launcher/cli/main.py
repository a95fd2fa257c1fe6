"""The entry point. It imports next to nothing until Ctrl-C is taken care of."""

from __future__ import annotations

import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    interrupts: list[int] = []
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _heed_interrupts(interrupts)
    try:
        from launcher.cli.run_command import run_command

        return run_command(argv)
    except BaseException as error:
        if interrupts or isinstance(error, KeyboardInterrupt):  # libraries turn it into errors of their own
            return INTERRUPTED
        raise
    finally:
        if argv is None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # all that is left is to exit


def _heed_interrupts(interrupts: list[int]) -> None:
    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def unraisable(event: sys.UnraisableHookArgs) -> None:
        if isinstance(event.exc_value, KeyboardInterrupt):  # it hit a finaliser, where Python would only print it
            os._exit(INTERRUPTED)
        sys.__unraisablehook__(event)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable
