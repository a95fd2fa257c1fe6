import csv
import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

from launcher.analysis.mixture import tables
from launcher.base.problems import Refused
from launcher.cli.main import main

MIXTURES = "index,web,café\n1,0.25,0.75\n2,0.5,0.5\n3,1,0\n"
LOSSES = "index,val/web_loss,val/code_loss\n1,3.125,1\n2,2.5,2\n3,2,3\n"
FIT = ["mixture", "fit", "--mixtures", "m.csv", "--losses", "l.csv"]
DOMAINS = ["no", "1e3", "<b>web</b>"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(mixtures=MIXTURES, losses=LOSSES, metrics=("web",)):
    for name, content in (("m.csv", mixtures), ("l.csv", losses)):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.from_tables("m.csv", "l.csv", metrics, None)


def european(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "mixtures, losses",
    [
        (european(MIXTURES).encode("cp1252"), "sep=;\r\n" + european(LOSSES).replace("\n", ";;\r\n;;;;\r\n")),
        (MIXTURES.replace(",", "\t").encode("utf-16"), "\ufeffSweep of May,,\n\n" + LOSSES.replace(",", " , ")),
        ("web,café,Index\n100%,0%,3.0\n25 %,75%,1.0\n50%,50%,2.0\n", LOSSES.removeprefix("index")),
        (',index,web,café\n0,1,25,75\n1,2,"49,8","49,8"\n2,3,100.3,0\n', LOSSES + "Total,7.625,6\n"),
    ],
)
def test_tables_are_read_as_spreadsheets_save_them(mixtures, losses):
    seen = read(mixtures, losses)
    assert (seen.domains, seen.warnings) == (("web", "café"), ())
    assert seen.weights.tolist() == [[0.25, 0.75], [0.5, 0.5], [1, 0]]
    assert seen.values.tolist() == [[3.125], [2.5], [2]]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("2,0.5,0.5", "1.0,0.5,0.5", "m.csv, row 3: the index 1.0 is a duplicate of row 2"),
        ("2,0.5,0.5", "2,,1", "m.csv, row 3, column web: is blank"),
        ("2,0.5,0.5", "2,half,0.5", "m.csv, row 3, column web: 'half' is not a number"),
        ("2,0.5,0.5", "2,1.5,-0.5", "m.csv, row 3, column café: -0.5 is negative"),
        ("2,0.5,0.5", "2,0.5,0.1", "m.csv, row 3: the weights sum to 0.6"),
        ("2,0.5,0.5", "2,0,5,0,5", "m.csv, row 3: has 5 cells for 3 headings"),
        ("3.125", '"3,125"', "l.csv, row 2, column val/web_loss: 3,125 could be 3125"),
        ("café", "web", "repeats the heading web"),
        ("index,web,café\n", "", "m.csv: has no headings"),
        ("val/code_loss", "web2", "web could be val/web_loss, web2"),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, message):
    with pytest.raises(Refused, match=message):
        read(MIXTURES.replace(old, new), LOSSES.replace(old, new))


def test_rows_without_a_partner_or_a_value_are_left_out_aloud():
    seen = read(MIXTURES + "4,0,1\n", LOSSES.replace("2.5", "NaN") + "9,1,1\n", ["*_loss", "web=3"])
    assert (seen.ids, seen.left_out) == (("1", "3"), 3)
    assert seen.metrics == {"val/web_loss": 0.75, "val/code_loss": 0.25}
    assert all(part in " ".join(seen.warnings) for part in ("4 (row 5)", "9 (row 5)", "row 3, column val/web_loss"))


def bowl(count=24):
    """`loss` is least, and `gain` greatest, at 0.6, 0.3, 0.1."""
    random = np.random.default_rng(0)
    weights = random.dirichlet([1, 1, 1], count)
    loss = 2 + ((weights - [0.6, 0.3, 0.1]) ** 2).sum(axis=1)
    values = np.column_stack([loss, 10 - loss, random.normal(size=count)])
    for name, headings, rows in (("m.csv", DOMAINS, weights), ("l.csv", ["loss", "gain", "noise"], values)):
        lines = [["index", *headings], *([index, *row] for index, row in enumerate(rows.tolist()))]
        Path(name).write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return loss


def fit(capsys, *arguments):
    assert main([*FIT, "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_optimum_is_found_in_either_direction_and_doubts_are_voiced(capsys):
    loss = bowl()
    found = fit(capsys, "--metric", "gain", "--mode", "max", "--html", "out/fit.html")
    assert list(found["proposed"]["weights"].values()) == pytest.approx([0.6, 0.3, 0.1], abs=0.05)
    assert found["proposed"]["value"] == pytest.approx(8, abs=0.02)
    assert (found["best_run"]["id"], found["best_run"]["value"]) == (str(loss.argmin()), 10 - loss.min())
    assert found["spearman"] > 0.9 and found["effects"]["no"] > 0 > found["effects"][DOMAINS[2]]
    page = Path("out/fit.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;web" in page and page.count("<figure>") == 7

    bowl(8)
    warnings = " ".join(fit(capsys, "--metric", "noise")["warnings"])
    assert "Too few runs" in warnings and "no better than chance" in warnings


def test_predictions_follow_the_files_rows_and_columns(capsys):
    bowl()
    Path("new.csv").write_text(f"{DOMAINS[2]};index;1e3;no\n0,6;z;0,2;0,2\n0,1;a;0,3;0,6\n")
    assert main([*FIT, "--metric", "loss", "--predict", "new.csv"]) == 0
    out, err = capsys.readouterr()
    heading, *rows = csv.reader(io.StringIO(out))
    assert heading == ["index", "predicted"] and "Rank correlation" in err
    assert [(index, pytest.approx(float(value), abs=0.03)) for index, value in rows] == [("z", 2.42), ("a", 2)]


def test_a_saved_file_reads_alike_everywhere_and_edits_survive(capsys):
    bowl(12)
    arguments, path = ["--metric", "loss", "--save", "best", "--max", "no=0.00001"], Path("conf/mixture/best.yaml")
    proposed = fit(capsys, *arguments)["proposed"]["weights"]
    saved = yaml.safe_load(path.read_text())
    assert saved == OmegaConf.to_container(OmegaConf.load(path))
    assert saved["weights"] == proposed and math.fsum(proposed.values()) == 1
    assert saved["domains"]["no"]["max"] == 1e-5 >= proposed["no"]
    fit(capsys, *arguments)
    assert list(path.parent.iterdir()) == [path]

    edited = path.read_text().replace("/path/to/no", "/data/no") + "# mine\n"
    path.write_text(edited)
    assert "best.yaml.1.bak" in " ".join(fit(capsys, *arguments)["warnings"])
    assert Path(f"{path}.1.bak").read_text() == edited
    assert yaml.safe_load(path.read_text())["domains"]["no"]["path"] == "/data/no"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--save ../best", "cannot be chosen as mixture=NAME"),
        ("--min no=0.7 --min 1e3=0.4", "(no=0.7, 1e3=0.4) sum to 1.1"),
        ("--min no=0.5 --max no=0.4", "no must be at least 0.5 and at most 0.4"),
        ("--max books=0.5", "books is not one of the domains"),
        ("--metric gain=-1", "not a weight"),
        ("--predict l.csv", "has no column for the domain no"),
        ("--html m.csv", "is one of the tables"),
    ],
)
def test_bad_options_are_refused_with_nothing_written(capsys, arguments, message):
    bowl()
    assert main([*FIT, "--metric", "loss", "--save", "best", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not Path("conf").exists()


def test_a_missing_extra_is_explained(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert main(FIT) == 2
    assert 'pip install ".[analysis]"' in capsys.readouterr().err
