"""The commands, their shared flags, and the exit codes."""

import argparse
import importlib
import keyword
import os
from types import ModuleType
from typing import Any, NoReturn

from launcher.base.problems import Problem, Refused, did_you_mean

INCOMPLETE, REFUSED = 1, 2

COMMANDS = {
    "queue": "run the records of a jobs.json on the pool",
    "after": "run a job for each of some runs or their checkpoints, as they come",
    "fork": "train on from the checkpoints of some runs, with other params",
    "rehearse": "start, stop and resume a job in a scratch folder, to prove its job file",
    "tune": "find the best batch size and loader workers, and price the training",
    "status": "list runs and their states",
    "results": "compare runs by their params and metrics",
    "diff": "show how two runs differ in params, code and metrics",
    "usage": "say where the GPU-hours went, and what would save most",
    "mixture": "fit data mixtures to their results, and propose a better one",
    "logs": "print a run's output",
    "show": "print everything known about a run",
    "wait": "follow runs until they end",
    "cancel": "stop runs, giving them time to save",
    "retry": "continue runs that did not complete",
    "shell": "open a terminal in a run's environment, with its command ready to type",
    "rm": "remove runs, or only their checkpoints",
    "clean": "remove snapshots, caches and old runs that nothing needs",
    "fetch": "bring logs, metrics and outputs here, from another machine or a store",
    "checkpoints": "list, copy, prune and convert stored checkpoints",
    "doctor": "describe this machine and check a launch",
    "init": "write a small conf/ to start from",
    "import": "turn a NeMo-style run file into conf/ files",
}
COMPLETION_FLAGS = ("-sc", "--shell-completion")
_FLAGS_WITH_VALUES = ("--results-dir", "--config-dir", "-cd", "--cfg", "-c", "--package", "-p", "--gpus", "--sort",
                      "--group-by", "--format", "--name", "--endpoint-url", "--to", "--metric", "--mixtures",
                      "--losses", "--predict", "--save", "--suggest", "--html", "--min", "--max", "--mode",
                      "--where", "--ignore", "--index", "--attempt", "--keep", "--converter",
                      "--shard-size", "--timeout", "--time-limit", "--each", "--every", "--allow-failed",
                      "--columns", "--keep-best", "--state", "--time")  # fmt: skip


class Parser(argparse.ArgumentParser):
    """A parser that can list its arguments, which argparse keeps to itself."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        self.arguments: list[argparse.Action] = []
        self._choices: dict[str, Any] = {}
        super().__init__(*args, **settings)

    def add_argument(self, *names: str, one_of: str | None = None, **settings: Any) -> argparse.Action:
        """Add an argument. Those with the same `one_of` exclude each other."""
        if one_of and one_of not in self._choices:
            self._choices[one_of] = self.add_mutually_exclusive_group()
        add = self._choices[one_of].add_argument if one_of else super().add_argument
        self.arguments.append(add(*names, **settings))
        return self.arguments[-1]

    def options(self) -> dict[str, argparse.Action]:
        return {flag: argument for argument in self.arguments for flag in argument.option_strings}

    def error(self, message: str) -> NoReturn:
        heading, _, words = message.partition(": ")
        if heading == "unrecognized arguments" and words.startswith("-"):
            hint = did_you_mean(words.split()[0].partition("=")[0], self.options())
            message += f".{hint}" if hint else ""
        super().error(message)


def split_command(argv: list[str]) -> tuple[str, list[str]]:
    """The command's name and the other arguments. Flags may stand before the command."""
    for index, word in enumerate(argv):
        flag = argv[index - 1] if index else ""
        if not word.startswith("-") and not (flag in _FLAGS_WITH_VALUES or (flag == "--best" and word.isdecimal())):
            if word == "help":
                return split_command([*argv[:index], *argv[index + 1 :], "--help"])
            return (word, argv[:index] + argv[index + 1 :]) if word in COMMANDS else ("launch", argv)
    return "launch", argv


def command_module(command: str) -> ModuleType:
    """Import a command's module, which has `main(argv)` and `make_parser()`, or `make_parser(action)` with ACTIONS."""
    return importlib.import_module(f"launcher.cli.commands.{command}{'_' if keyword.iskeyword(command) else ''}")


def command_parser(command: str, about: str | None = None) -> Parser:
    """A parser without arguments. `about` describes an action of a command, such as `checkpoints list`."""
    about = about or COMMANDS[command]
    return Parser(f"launcher {command}", description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False)


def runs_parser(command: str, *, one: bool = False) -> Parser:
    parser = command_parser(command)
    if one:
        parser.add_argument("run", nargs="?", metavar="RUN", help="a run id, or a unique part of one")
    else:
        about = "experiment names, run ids, unique parts of ids, or globs (default: all launched from here)"
        parser.add_argument("runs", nargs="*", metavar="RUNS", help=about)
    add_results_dir(parser)
    return parser


def add_results_dir(parser: Parser, about: str = "look only in this results folder") -> None:
    parser.add_argument("--results-dir", metavar="DIR", help=about)


def add_endpoint_url(parser: Parser, about: str = "another S3 or Hub server") -> None:
    parser.add_argument("--endpoint-url", metavar="URL", help=about)


def add_json(parser: Parser, what: str = "a JSON list on stdout, one object a run", one_of: str | None = None) -> None:
    parser.add_argument("--json", action="store_true", one_of=one_of, help=f"print only {what}")


def add_launch_flags(parser: Parser, *, rerun: bool = True) -> None:
    parser.add_argument("--dry-run", action="store_true", help="check and show each run; write and start nothing")
    parser.add_argument("--detach", action="store_true", one_of="following", help="return once the runs are submitted")
    parser.add_argument("--wait", action="store_true", one_of="following", help="follow the runs until they end")
    if rerun:
        parser.add_argument(
            "--rerun", action="store_true", one_of="afresh", help="start afresh; old runs are set aside, not deleted"
        )
        about = "start afresh those completed runs whose code differs from today's"
        parser.add_argument("--rerun-stale", action="store_true", one_of="afresh", help=about)
    add_json(parser)


def add_overrides(parser: Parser, *, sweeps: bool = True) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDES", help="group=option or key=value, as in Hydra")
    if sweeps:
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma lists, range() and glob()")
    about = "another folder of config groups"
    parser.add_argument("-cd", "--config-dir", action="append", default=[], metavar="DIR", help=about)


def launch_parser() -> Parser:
    usage = "launcher [OVERRIDES] [options]\n       launcher COMMAND [--help]"
    about = "Compose, check and run machine-learning jobs. Repeating a command is always safe."
    parser = Parser("launcher", usage, about, add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument("--version", action="store_true", help="show the version")
    add_overrides(parser)
    add_launch_flags(parser)
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config instead of running")
    parser.add_argument("-p", "--package", help="with --cfg: only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    topics = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
    parser.add_argument("-i", "--info", nargs="?", const="all", choices=topics, metavar="TOPIC", help="Hydra's report")
    parser.add_argument(*COMPLETION_FLAGS, action="store_true", help="with install=bash, zsh or fish: tab completion")
    return parser


def duration_s(flag: str, given: str) -> float:
    """The seconds that a flag's value stands for. Raises Refused."""
    from launcher.config.units import seconds  # not at start-up

    try:
        return seconds(given)
    except ValueError as error:
        raise Refused(Problem(flag, str(error))) from None


def check_page_path(path: str) -> None:
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not os.path.basename(path) or os.path.isdir(path):
        raise Refused(Problem("--html", f"'{path}' is not a file name. Give one, such as results.html."))
    if not (os.path.isdir(folder) and os.access(path if os.path.exists(path) else folder, os.W_OK)):
        raise Refused(Problem("--html", f"{path} cannot be written in {folder}. Choose another place."))
