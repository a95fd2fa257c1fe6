"""Tab completion. A query reads only this machine's files, writes none, and imports Hydra only for config keys."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from launcher.base.problems import Problem, Refused
from launcher.cli.arguments import COMMANDS, COMPLETION_FLAGS, Parser, command_module, launch_parser, split_command

# Each asks the command as it was typed, and falls back to file names where that has nothing to offer.
_INSTALL = {
    "bash": r"""
_launcher_complete() {
    local reply
    COMPREPLY=()
    while IFS= read -r reply; do COMPREPLY+=("$reply"); done < <(
        COMP_LINE="${COMP_LINE:0:COMP_POINT}" COMP_WORD="$2" "${1/#\~\//$HOME/}" -sc query=bash 2>/dev/null </dev/null
    )
}
complete -o nospace -o default -F _launcher_complete launcher
""",
    "zsh": r"""
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit -D; }
_launcher_complete() {
    local line="${words[1,CURRENT-1]} $PREFIX" program="${words[1]/#\~\//$HOME/}"
    local -a replies=(${(f)"$(COMP_LINE=$line $program -sc query=zsh 2>/dev/null </dev/null)"})
    if (( $#replies )); then
        compadd -S '' -- ${(M)replies:#*[=./]}
        compadd -- ${replies:#*[=./]}
    else
        compset -P 1 '*='
        _files
    fi
}
compdef _launcher_complete launcher
""",
    "fish": r"""
function _launcher_complete
    set -l words (commandline -opc)
    set -l program (string replace -r '^~/' $HOME/ -- $words[1])
    set -lx COMP_LINE (commandline -cp | string collect)
    $program -sc query=fish 2>/dev/null </dev/null | string match -e ''; or __fish_complete_path (commandline -ct)
end
complete -c launcher -e
complete -c launcher -f -a '(_launcher_complete)'
""",
}
_UNINSTALL = {
    "bash": "complete -r launcher; unset -f _launcher_complete",
    "zsh": "compdef -d launcher; unfunction _launcher_complete",
    "fish": "complete -c launcher -e; functions -e _launcher_complete",
}


def main(argv: list[str]) -> int:
    action, _, shell = " ".join(word for word in argv if word not in COMPLETION_FLAGS).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _INSTALL:
        raise Refused(Problem("--shell-completion", "give only install=SHELL or uninstall=SHELL: bash, zsh or fish."))
    if action != "query":
        print((_INSTALL if action == "install" else _UNINSTALL)[shell].strip())
        return 0
    words, quoted = _words(os.environ.get("COMP_LINE", ""))
    try:
        found = [each for each in complete(words) if each.isprintable()]
    except Exception:  # a half-typed line or a broken file; the launch itself will say what is wrong
        found = []
    for each in _for_bash(found, words[-1], quoted) if shell == "bash" else found:
        print(each)
    return 0


def complete(words: list[str]) -> list[str]:
    """What the last of `words` may become. They are the command line up to the cursor, without the program."""
    *before, word = words
    return sorted({each for each in _candidates(before, word) if each.startswith(word)})


def _candidates(before: list[str], word: str) -> Iterable[str]:
    if before == ["help"]:
        return COMMANDS
    command, before = split_command(before)
    module = None if command == "launch" else command_module(command)
    actions: Iterable[str] = getattr(module, "ACTIONS", ())
    action = next((each for each in before if each in actions), None)
    parser = module.make_parser(*filter(None, [action])) if module else launch_parser()
    options = parser.options()
    flag, equals, _ = word.partition("=")
    if equals and flag in options:
        return (f"{flag}={choice}" for choice in options[flag].choices or ())
    if word.startswith("-"):
        return options
    if before and before[-1] in options and options[before[-1]].nargs != 0:
        return options[before[-1]].choices or ()
    if before[-1:] and before[-1] in COMPLETION_FLAGS:
        return (f"{verb}={shell}" for verb in ("install", "uninstall") for shell in _INSTALL)
    if actions and not action:
        return actions
    given, values = _read(parser, [each for each in before if each != action])
    slots = [each for each in parser.arguments if not each.option_strings]
    kind = next((each.dest for index, each in enumerate(slots) if index == len(given) or each.nargs == "*"), None)
    if kind in ("run", "other", "runs"):
        return _runs(word, values.get("results_dir", []), experiments=kind == "runs")
    if kind != "overrides":
        return ()
    from launcher.config.hydra.completion import overrides

    commands = COMMANDS if command == "launch" and not given else ()
    return [*commands, *overrides([each for each in given if "=" in each], word, values.get("config_dir", []))]


def _read(parser: Parser, words: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The positional words and the options' values. The parser itself would refuse an unfinished line."""
    given: list[str] = []
    values: dict[str, list[str]] = {}
    rest = iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        option = parser.options().get(flag)
        if option and option.nargs != 0:
            values.setdefault(option.dest, []).append(value if equals else next(rest, ""))
        elif not word.startswith("-"):
            given.append(word)
    return given, values


def _runs(word: str, results_dirs: list[str], *, experiments: bool) -> Iterator[str]:
    from launcher.control import places
    from launcher.runs.folder import find_ids

    # A remote folder is not asked: what was launched there is noted here.
    found = places.chosen(results_dirs[-1] if results_dirs else None)
    ids = [each for place in found for each in (place.launched if place.tunnel else find_ids(place.results_dir))]
    matching = [each for each in ids if each.startswith(word)]
    names = {each.partition("/")[0] for each in matching if "/" in each}
    if not matching:
        yield from (each.rpartition("/")[2] for each in ids)  # a unique part of an id will do
    elif len(names) > 1:  # one level at a time, as with files
        yield from (name if experiments else f"{name}/" for name in names)
        yield from (each for each in matching if "/" not in each or each.startswith(f"{word}/"))
    else:
        yield from (*(names if experiments else ()), *matching)


def _words(line: str) -> tuple[list[str], bool]:
    """The words after the program, and whether the last is inside an open quote."""
    for closing in ("", "'", '"'):
        try:
            *words, last = shlex.split(f"{line}x{closing}")  # the x makes a word even after a space
        except ValueError:
            continue
        return [*words[1:], last[:-1]], bool(closing)
    return [""], False


def _for_bash(found: list[str], word: str, quoted: bool) -> Iterator[str]:
    """Cut, escape and end the candidates for bash, which replaces only what follows the last = or :."""
    replaced = re.sub(r"\\(.)", r"\1", os.environ.get("COMP_WORD", word))
    kept = len(word) - len(replaced) if word.endswith(replaced) else 0
    for each in found:
        ending = "" if each.endswith(("=", ".", "/")) else " "
        yield each[kept:] if quoted else re.sub(r"([^\w@%+=:,./~-])", r"\\\1", each[kept:]) + ending
