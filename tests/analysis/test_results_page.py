import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from launcher.analysis.results import sources
from launcher.base.problems import Refused
from launcher.cli.main import main
from launcher.storage import stored_runs

HOSTILE = '</title></svg><img src=x onerror="alert(1)">{0}'
TRAIN = f"""
    import json, os, sys
    lr, folder = float(sys.argv[sys.argv.index("--lr") + 1]), os.environ["LAUNCHER_RUN_DIR"]
    with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file, open(folder + "/m.csv", "w") as sheet:
        print("step,csv_loss", file=sheet)
        for step in range(1, 6):
            score = float("nan") if lr > 5 and step > 3 else lr / step
            print(json.dumps({{"step": step, "score": score, "gain": step, {HOSTILE!r} + "loss": step}}), file=file)
            print(step, lr, sep=",", file=sheet)
            print("step", step, "loss", lr)
"""
KEYS = {
    "objective": {"metric": "score"},
    "metrics": {"step": r"step (\d+)", "log_loss": r"loss (\S+)"},
    "metrics_from": ["m.csv"],
}
CURVES = {"score", "log_loss", "csv_loss", HOSTILE + "loss"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        whole = Path(path).read_text(encoding="utf-8")
        # A store records no hours, and test_usage.py covers that section.
        self.text, self.tags = re.sub(r"(?s)\n<h2>Where the [\w-]+ went.*?(?=\n<script>)", "", whole), []
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def all(self, tag, attribute):
        return [found[attribute] for name, found in self.tags if name == tag and attribute in found]

    @property
    def plots(self):
        return set(self.all("svg", "aria-label"))


def test_a_page_is_the_same_from_run_folders_from_the_store_and_after_a_skip(project, tmp_path, monkeypatch, capsys):
    job = project.job(TRAIN, params={"lr": 1, "tag": "a", "data": str(project.write("a.txt", ""))}, **KEYS)
    store, page = tmp_path / "store", tmp_path / "new" / "page.html"
    sweep = [
        job,
        "cluster=pool",
        f"storage.uri={store}",
        "-m",
        "job.params.lr=0.1,1,10",
        "zip=[job.params.lr,job.params.tag]",
    ]
    sweep.append("job.params.tag=a,b,'<img src=x>'")
    project.run(*sweep)
    monkeypatch.chdir(project.dir)

    def results(*arguments):
        assert main(["--html", str(page), "results", *map(str, arguments)]) == 0
        return Page(page)

    local = results("train")
    assert local.plots == CURVES | {"lr", "tag"} and "log scale" in local.text
    assert local.all("tr", "class") == ["best", "", "bad"]
    assert sorted(len(points.split()) for points in local.all("polyline", "points")) == [2, 3, *[5] * 11]
    assert [tag for tag, _ in local.tags if tag in ("img", "script", "link")] == ["script"]
    assert not any(name in ("src", "href", "onerror") for _, found in local.tags for name in found)
    assert results("--group-by", "tag").all("tr", "class") == ["best", "", "faint", "best", "", "bad"]
    assert results("train", store).text == local.text
    specs = [one.spec for one in sources.find(["train"])]

    shutil.rmtree(project.dir / "runs")
    assert results(store).text == results(store / "train").text == local.text
    assert "gain" in results(store, "--sort", "-gain").plots
    kept = [one.spec for one in sources.find([str(store)])]
    assert [(spec.identity, spec.point) for spec in kept] == [(spec.identity, spec.point) for spec in specs]
    capsys.readouterr()
    main(["results", str(store), "--json"])
    runs = json.loads(capsys.readouterr().out)
    assert all(Path(run["log"]).is_file() for run in runs)
    assert {run["params"]["data"] for run in runs} == {str(project.dir / "a.txt")}  # not its copy in a snapshot

    project.run(*sweep)
    assert results("train").text == local.text
    for path in (tmp_path, "", page / "below"):
        assert main(["results", "--html", str(path)]) == 2
    assert main(["results", "--endpoint-url", "http://127.0.0.1:1"]) == 2


def test_the_gpu_hours_of_a_run_that_only_a_store_has_are_unknown(project, tmp_path):
    store = str(tmp_path / "store")
    project.run(project.job(TRAIN, params={"lr": 1}), f"storage.uri={store}")
    assert [run["gpu_hours"] for run in project.json("results", store)] == [None]
    assert project.json("results", store, "--columns", "gpu_hours") == [{"gpu_hours": None}]
    assert project.json("results", store, "--where", "gpu_hours<1") == []
    assert [run["gpu_hours"] for run in project.json("results", "train", store)] == [0]
    sides = project.json("diff", "train", store)
    assert (sides["a"]["gpu_hours"], sides["b"]["gpu_hours"]) == (0, None)


def test_every_store_gives_each_runs_newest_generation(any_store, monkeypatch, tmp_path):
    def record(generation, state):
        worker = {"host": "gone", "pid": 1, "started": "", "boot": "", "namespace": ""}
        return json.dumps({
            "format": 1, "id": "7/a", "hash": "1" * 64, "generation": generation, "claim": 1, "worker": worker,
            "state": state, "started": 0, "heartbeat": 0, "fresh_for_s": 1, "metrics": {"loss": generation},
        }).encode()  # fmt: skip

    monkeypatch.chdir(tmp_path)
    run = "7/" + "1" * 12  # a name and a hash may both look like a generation
    any_store.write({
        f"{run}/9/run.json": record(9, "completed"),
        f"{run}/10/claims/1.json": record(10, "running"),
        f"{run}/10/metrics.jsonl": b'{"step": 1, "loss": 3}\n{"step": 2, "loss": 2}\n{"ste',
        f"7/{'a' * 12}/1/run.json": b"{",
    })  # fmt: skip
    for below in ("", "/7/"):
        found = sources.find([any_store.uri + below, f"{any_store.uri}/{run}"])
        assert [(one.run.name, one.run.state) for one in found] == [("7", "interrupted"), ("7", "unknown")]
    [[curve], []], problems = sources.read_curves(found, ["loss"], 10)
    assert (curve.values, problems) == ([3, 2], [])
    assert [one.run.metrics for one in sources.find([f"{any_store.uri}/{run}/9"])] == [{"loss": 9}]
    with pytest.raises(Refused, match=r"holds no runs|no such run"):
        sources.find([any_store.uri + "/other"])


def test_a_signed_url_stays_out_of_the_stored_identity():
    urls = ["https://u:pw@host/a", "--data=https://host/a?sig=pw", "s3://bucket/a"]
    kept = stored_runs.shareable({"args": urls})["args"]
    assert "pw" not in str(kept) and re.fullmatch(r"--data=url-\w+", kept[1]) and kept[2] == urls[2]


def test_curves_come_over_ssh_and_a_lost_connection_shows(ssh):
    ssh.run(ssh.job(TRAIN, params={"lr": 1}, **KEYS), "cluster=far", "--wait")
    ssh.run("results", "--html", "page.html")
    assert Page(ssh.dir / "page.html").plots == CURVES
    ssh.disconnect()
    ssh.run("results", "--html", "page.html")
    assert "unknown" in Page(ssh.dir / "page.html").text
