"""Refuse a command line or a variable that Linux would not start a program with."""

from collections.abc import Iterable

from launcher.config.values import flattened
from launcher.plan.report import Report
from launcher.runs.spec import Program
from launcher.worker.command.arguments import build_command

_MOST_IN_ONE = 128 * 1024 - 1  # the kernel's limit for one argument or variable
_MOST_IN_ALL = 2_000_000  # of its usual 2 MiB, which the inherited variables share
_POINTER_BYTES = 8
_TO_FILE = "Put it in a file and pass the file's path"


def check_words(report: Report, words: Iterable[tuple[str, str]], fix: str = f"{_TO_FILE}.") -> None:
    """Refuse arguments or NAME=VALUE variables that are too long. Each comes after its key."""
    sizes = [(len(word.encode(errors="replace")), key) for key, word in words]
    largest, key = max(sizes, default=(0, ""))
    total = sum(size + 1 + _POINTER_BYTES for size, _ in sizes)
    if largest > _MOST_IN_ONE:
        report.refuse(key, f"is {largest:,} bytes, and an argument or a variable holds at most {_MOST_IN_ONE:,}. {fix}")
    elif total > _MOST_IN_ALL:
        report.refuse(key, f"makes a command of {total:,} bytes, and one holds at most {_MOST_IN_ALL:,}. {fix}")


def check_params(report: Report, program: Program) -> None:
    """Refuse params that make the command too long, naming the largest."""
    argv = build_command(program, {"resume_from": None, "world_size": 1}, "").argv if program.target else ()
    name, _ = max(flattened(program.params), key=lambda pair: len(str(pair[1])))
    words = [(f"job.params.{name}", word) for word in argv]
    check_words(report, words, f"{_TO_FILE}, or hand the params over in a file with job.pass_params=config.")
