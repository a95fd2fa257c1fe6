import re

import pytest

from launcher.cli.arguments import COMMANDS, command_module, split_command
from launcher.cli.main import main


def test_any_flag_with_a_value_may_stand_before_its_command():
    for command in COMMANDS:
        module = command_module(command)
        for parser in [module.make_parser(), *map(module.make_parser, getattr(module, "ACTIONS", ()))]:
            assert set(re.findall(r"^  (--?[\w-]+)", parser.format_help(), re.MULTILINE)) <= set(parser.options())
            for flag, option in parser.options().items():
                if option.nargs != 0:
                    assert split_command([flag, "1", command]) == (command, [flag, "1"])


def test_an_empty_name_does_not_mean_every_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["cancel", ""]) == 2
    assert "RUNS: one of the names is empty" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["results"], ["mixture", "fit"]])
@pytest.mark.parametrize("page", ["~/file/page.html", "folder/"])
def test_a_page_that_cannot_be_written_is_refused_before_any_work(tmp_path, monkeypatch, capsys, command, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "file").touch()
    assert main([*command, f"--html={page}"]) == 2
    assert capsys.readouterr().err.startswith("--html: ")
