"""The start of an executor's own process, such as a dispatcher or a batch step: `work MODULE ARGUMENT...`."""

import importlib
import sys

from launcher.host.advance import advance


def main() -> int:
    code: int = importlib.import_module(sys.argv.pop(1)).main(advance)
    return code
