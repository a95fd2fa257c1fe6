import csv
import io
import sys

import pytest

from launcher.analysis.html import markdown
from launcher.analysis.results import export

TRAIN = """
    import argparse, json, os, sys
    parser = argparse.ArgumentParser()
    for name in ("lr", "seed", "width"):
        parser.add_argument("--" + name, type=float)
    given = parser.parse_args()
    score = float("nan") if (given.lr, given.seed) == (3, 0) else given.lr * 10 + given.seed
    with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
        print(json.dumps({"score": score}), file=file)
    sys.exit((given.lr, given.seed) == (3, 1))
"""


def table(project, *arguments):
    return list(csv.DictReader(io.StringIO(project.run("results", "--format", "csv", *arguments).stdout)))


def test_a_sweep_is_ranked_marked_and_grouped(project):
    job = project.job(TRAIN, params={"lr": 1, "seed": 0, "width": 8}, objective={"metric": "score", "mode": "max"})
    project.run(job, "cluster=pool", "-m", "job.params.lr=1,2,3", "job.params.seed=0,1", code=1)

    rows = table(project)
    assert list(rows[0]) == ["run", "state", "lr", "seed", "score", "note"]
    assert [row["score"] for row in rows] == ["21.0", "20.0", "11.0", "10.0", "31.0", "NaN"]
    assert [row["note"] for row in rows[3:]] == ["", "unfinished", "score is NaN"]
    assert table(project, "--sort", "score")[0]["score"] == "10.0"
    assert [row["lr"] for row in table(project, "--sort", "-job.params.lr")] == list("332211")
    assert [run["id"] for run in project.json("results", "train")] == [row["run"] for row in rows]

    groups = table(project, "--group-by", "seed")
    assert groups == table(project, "--group-by", "lr")
    assert [(group["lr"], group["score_mean"]) for group in groups] == [("2", "20.5"), ("1", "10.5"), ("3", "")]
    assert groups[2]["note"] == "left out: 1 failed, 1 with score NaN"
    assert "20.5 ± 0.7071" in project.run("results", "--group-by", "lr").stdout
    assert project.json("results", "--group-by", "lr")[0]["metrics"]["score"]["n"] == 2
    assert project.run("results", "--format", "md").stdout.startswith("| run | state | lr | seed | score | note |\n")
    assert "Did you mean score?" in project.refused("results", "--sort", "scor")
    imports = project.run("results", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "launcher.analysis" in imports and "hydra" not in imports


def test_a_swept_group_is_a_column(project):
    for name in ("a", "b"):
        project.write(f"conf/job/{name}.yaml", f"command: [{sys.executable}, -c, '{name} = 1']")
    project.run("-m", "job=a,b")
    assert sorted(row["job"] for row in table(project)) == ["a", "b"]


def test_no_runs(project):
    assert project.json("results") == []
    assert "No runs" in project.run("results").stdout


@pytest.mark.parametrize(
    ("value", "written"),
    [("=1+1", "'=1+1"), (" @x", "' @x"), ("-a", "'-a"), ("a;=1", "a;'=1"), (-1.5, "-1.5"), ('a,"b"\rc', 'a,"b"\rc')],
)
def test_a_cell_is_never_a_formula(value, written):
    assert list(csv.reader(io.StringIO(export.as_csv([[value]]), newline=""))) == [[written]]


def test_markdown_stays_text():
    line = markdown.table([["val_loss", "a|b", "<b>_x_", "[a](b)"]]).splitlines()[0]
    assert line == r"| val_loss | a\|b | &lt;b&gt;\_x\_ | \[a\](b) |"
