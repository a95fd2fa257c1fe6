"""The README and docs/ are true: their commands run, their links lead somewhere, and they name what exists."""

import dataclasses
import os
import re
import runpy
import shlex
import typing

import pytest
from manual import PAGES, ROOT, Step, anchors, links, parts, spans, steps
from premises import provide
from reader import LAUNCHER, NOT_RUN, Reader, needs

from launcher.cli.arguments import COMMANDS, command_module, launch_parser, split_command
from launcher.config.schema import GROUPS, Config


def readings():
    """Each page without the rig, and again with the parts of it that the page can use."""
    for page in (part for each in PAGES for part in parts(each)):
        yield pytest.param(page, set(), id=page)
        rig = set().union(*map(needs, steps(page)))
        if any("s3://" in step.text for step in steps(page)):  # without the rig, a folder stands in
            rig.add("s3")
        if rig:
            yield pytest.param(page, rig, id=f"{page}-rig", marks=[getattr(pytest.mark, part) for part in sorted(rig)])


@pytest.mark.parametrize(("page", "rig"), list(readings()))
def test_a_page_can_be_followed(page, rig, request, hub, monkeypatch, capfd):
    bucket = request.getfixturevalue("s3") if "s3" in rig else None
    project = request.getfixturevalue("ssh" if "ssh" in rig else "project")
    reader = Reader(project, rig, hub, bucket, monkeypatch, capfd)
    provide(reader, page)
    for step in steps(page):
        is_launch = LAUNCHER.match(step.text) and split_command(step.text.split()[1:])[0] == "launch"
        is_covered = (is_launch or step.kind == "python") and not needs(step) and "s3://" not in step.text
        if not (rig and is_covered) or page == "docs/tutorial.md":  # whose steps build on each other
            reader.follow(step)
    reader.finish()


def test_a_step_that_is_wrong_or_unprovided_for_fails(project, hub, monkeypatch, capfd):
    reader = Reader(project, set(), hub, None, monkeypatch, capfd)
    for step, why in {
        Step("shell", "make docs"): "Neither run nor exempted",
        Step("shell", f"launcher storage.endpoint_url={hub.url}"): "Needs a stand-in",
        Step("shell", "launcher cluster=slurm job.max_time=1h"): "unknown key",
        Step("file", "scrpit: train.py", name="conf/job/new.yaml"): "unknown key",
    }.items():
        with pytest.raises(AssertionError, match=why):
            reader.follow(step)


def test_every_exemption_is_still_needed():
    lines = [step.text for page in PAGES for step in steps(page) if step.kind == "shell"]
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, line) for line in lines)] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for link in (link for link in links(page) if "://" not in link):
            path, _, anchor = link.partition("#")
            target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
            if not (ROOT / target).exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, link))
        named = (path for span in spans(page) for path in re.findall(r"^(?:scripts|benchmarks|tests)/[\w/.-]+", span))
        broken += [(page, path) for path in named if not (ROOT / path).exists()]
    assert broken == []
    assert (
        sorted(
            re.findall(
                r"\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text().partition("## Docs")[2].partition("\n## ")[0]
            )
        )
        == PAGES[1:]
    )


def flags_of(command):
    if command == "launch":
        parsers = [launch_parser()]
    else:
        module = command_module(command)
        parsers = [module.make_parser(), *map(module.make_parser, getattr(module, "ACTIONS", ()))]
    return {flag for parser in parsers for flag in parser.options()}


def test_the_commands_and_flags_in_the_text_are_those_that_exist():
    shown = [text for page in PAGES for text in (*spans(page), *(step.text for step in steps(page)))]
    flags = {command: flags_of(command) for command in ("launch", *COMMANDS)}
    for words in (shlex.split(text)[1:] for text in shown if text.startswith("launcher ")):
        command = split_command(words)[0]
        assert command != "launch" or not words[0].isalpha(), words
        assert {word for word in words if word.startswith("--")} <= flags[command], words

    long_flags = {flag for each in flags.values() for flag in each if flag.startswith("--")} - {"--shell-completion"}
    assert long_flags - set(re.findall(r"--[\w-]+", " ".join(shown))) == set()


def test_the_page_of_commands_is_what_the_parsers_say():
    script = runpy.run_path(str(ROOT / "scripts/commands_page.py"))
    assert script["page"]() == (ROOT / "docs/commands.md").read_text(), "Run scripts/commands_page.py"


def keys_of(schema, prefix=""):
    """Each key, and whether the schema says what is below it."""
    for name, hint in typing.get_type_hints(schema).items():
        inner = [kind for kind in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(kind)]
        is_section = bool(inner) and typing.get_origin(hint) is not dict
        yield prefix + name, is_section
        if is_section:
            yield from keys_of(inner[0], f"{prefix}{name}.")


def test_the_keys_in_the_text_are_those_that_exist():
    keys = dict(keys_of(Config))
    mention = re.compile(rf"(?<![\w./-])(?:{'|'.join(GROUPS)})(?:\.\w+)+")
    named = {key for page in PAGES for span in spans(page) for key in mention.findall(span)}
    free = tuple(f"{key}." for key, is_section in keys.items() if not is_section)
    assert {key for key in named - keys.keys() if not key.startswith(free)} == set()

    words = set(re.findall(r"\w+", " ".join(spans("docs/configuration.md"))))
    assert {key for key in keys if key.rpartition(".")[2] not in words} == set()
