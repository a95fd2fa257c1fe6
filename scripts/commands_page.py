"""Writes the part of docs/commands.md that the parsers know: `.venv/bin/python scripts/commands_page.py`."""

import argparse
from pathlib import Path

from launcher.cli.arguments import COMMANDS, command_module, launch_parser

PAGE = Path(__file__).resolve().parents[1] / "docs/commands.md"
MARK = "<!-- What follows is written by scripts/commands_page.py. -->\n"
SHARED = ("-h", "--results-dir", "--json")  # described once, above the mark


def parsers() -> dict[str, argparse.ArgumentParser]:
    found: dict[str, argparse.ArgumentParser] = {"launcher": launch_parser()}
    for command in COMMANDS:
        module = command_module(command)
        actions = {f"{command} {action}": module.make_parser(action) for action in getattr(module, "ACTIONS", ())}
        found.update(actions or {command: module.make_parser()})
    return found


def row(action: argparse.Action) -> str:
    value = "\\|".join(map(str, action.choices)) if action.choices else action.metavar or action.dest.upper()
    names = [f"{name} {value}" if action.nargs != 0 else name for name in action.option_strings[-1:]] or [value]
    spans = ", ".join(f"`{name}`" for name in [*action.option_strings[:-1], *names])
    about = (action.help or "") % {**vars(action), "prog": "launcher"}
    return f"| {spans} | {about.replace('|', '&#124;').replace('*', '&#42;')} |"


def section(name: str, parser: argparse.ArgumentParser) -> str:
    shown = [action for action in parser.arguments if action.help != argparse.SUPPRESS]
    shared = [flag for action in shown for flag in action.option_strings if flag in SHARED[1:]]
    rows = [row(action) for action in shown if not set(action.option_strings) & set(SHARED)]
    also = f" It takes {' and '.join(f'`{flag}`' for flag in shared)}." if shared else ""
    table = ["", "| Argument | Meaning |", "| --- | --- |", *rows] if rows else []
    return "\n".join([f"### `{name}`", "", f"{parser.description}{also}", *table, ""])


def page() -> str:
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return "\n".join([written + MARK, *(section(name, parser) for name, parser in parsers().items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
