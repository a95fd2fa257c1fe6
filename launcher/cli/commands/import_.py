"""`launcher import`."""

from pathlib import Path

from launcher.cli.arguments import Parser, command_parser
from launcher.cli.display import text
from launcher.config.importing.convert import convert, write


def make_parser() -> Parser:
    parser = command_parser("import")
    parser.add_argument("file", type=Path, metavar="FILE", help="the run file")
    parser.add_argument("--name", help="what to call the cluster and the job (default: the file's name)")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_args(argv)
    imported = convert(flags.file, flags.name)
    write(imported)
    for path in imported.files:
        print(f"wrote {path}")
    sections = {
        "Not carried over": [f"{note.key}: {note.message}" for note in imported.notes if note.dropped],
        "Worth checking": [f"{note.key}: {note.message}" for note in imported.notes if not note.dropped],
        "Still ???, to be set in the files or on the command line": list(imported.missing),
    }
    for heading, lines in sections.items():
        if lines:
            print(f"\n{heading}:", *map(text.plain, lines), sep="\n  ")
    print(f"\nTry: launcher cluster={imported.name} job={imported.name} --dry-run")
    return 0
