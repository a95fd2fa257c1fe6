import json
import shlex
import statistics
from types import SimpleNamespace

import pytest
import yaml

from launcher.analysis.mixture.relaunch import sweep_command
from launcher.cli.main import main
from launcher.config.hydra.overrides import parse
from launcher.config.values import plain

TRAIN = """
    # $2 is the seed, $4 the learning rate, and $5 the weight of web.
    [ "$2" = 8 ] && exit 1
    score=$(awk "BEGIN { print 1 - ($5 - 0.7) ^ 2 + $2 / 100 }")
    [ "$2" = 9 ] && score=NaN
    echo "{\\"score\\": $score}" >> "$LAUNCHER_METRICS_FILE"
"""
MIXTURE = """
    domains:
      web: {path: web.txt, tokens: 100, max: 0.9}
      "no": {path: no.txt, tokens: 100}
    strength: 4
    draw: 0
"""


def test_a_sweep_is_fitted_saved_extended_and_fitted_again(project, monkeypatch, capsys):
    def fit(*arguments, code=0):
        assert main(["mixture", "fit", "proxy", "--json", *arguments]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    monkeypatch.chdir(project.dir)
    monkeypatch.setenv("LAUNCHER_CACHE_DIR", project.env["LAUNCHER_CACHE_DIR"])
    project.write("conf/mixture/mine.yaml", MIXTURE)
    words = ["--seed", "${job.env.SEED}", "--lr", "${job.env.LR}", "${mixture.weights.web}"]
    env = {"SEED": 0, "LR": 1}
    job = project.job(TRAIN, suffix=".sh", args=words, env=env, objective={"metric": "score", "mode": "max"})
    launch = [job, "cluster=pool", "mixture=mine", "name=proxy", "job.env.LR=2", "-m"]
    project.run(*launch, "mixture.draw=range(6)", "job.env.SEED=0,1")
    project.run(*launch, "job.env.SEED=8,9", code=1)

    found = fit("--save", "best", "--suggest", "2", "--max", "web=0.8")
    assert (found["runs"], found["mixtures"], found["mode"], found["bounds"]["web"]) == (12, 6, "max", [0, 0.8])
    assert "1 unfinished (failed), 1 with score NaN" in found["warnings"][0]
    assert 0.6 < found["proposed"]["weights"]["web"] <= 0.8
    scores = {run["id"]: run["metrics"].get("score") for run in project.status()}
    best = found["best_run"]
    assert len(best["runs"]) == 2 and best["value"] == pytest.approx(statistics.mean(map(scores.get, best["runs"])))

    saved = yaml.safe_load((project.dir / "conf/mixture/best.yaml").read_text())
    assert "draw" not in saved and saved["domains"]["web"] == {"path": "web.txt", "tokens": 100, "max": 0.8}
    (final,) = project.json(job, "mixture=best")
    assert float(final["command"][-1]) == found["proposed"]["weights"]["web"]

    added = project.json(*shlex.split(found["command"])[1:])
    assert [float(run["command"][-1]) for run in added] == [each["weights"]["web"] for each in found["suggested"]]
    again = fit("--suggest", "1")
    assert (again["runs"], again["mixtures"]) == (14, 8) and again["command"].count("mixture.weights") == 1

    project.run(*launch, "job.env.LR=3", "mixture.domains.web.path=other.txt")
    message = fit(code=2)
    assert all(part in message for part in ("job.args.3.lr: differs", "--where job.env.LR=2", "domains.web.path"))
    assert "SEED" not in message
    assert fit("--where", "LR=2")["runs"] == 14
    assert fit("--ignore", "lr", "--ignore", "LR", "--ignore", "web.path")["runs"] == 15


def test_any_domain_name_survives_the_suggested_command():
    weights = {"a b": 1e-5, "c:d,e": 0.5, "1e3": 0.1, "web/en": 0.2, "c++": 0.1, "it's": 0.1}
    override = shlex.split(sweep_command(SimpleNamespace(spec=None), [weights]))[-1]
    assert [plain(each) for each in parse(override).values] == [weights]
