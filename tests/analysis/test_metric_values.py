"""Metrics are numbers, in order, and at their own steps."""

import json

import pytest

from launcher.host import reread
from launcher.runs.folder import RunFolder
from launcher.runs.spec import Reporting
from launcher.worker.metrics import curves
from launcher.worker.metrics.collect import Metrics, result_flaws, result_metrics
from launcher.worker.metrics.matching import Matcher
from launcher.worker.metrics.numerals import number_or_text
from launcher.worker.metrics.scores import Scores

NANOGPT = {"step": r"iter (\d+):", "loss": r"iter \d+: loss (\S+)", "val_loss": r"val loss (\S+)"}
LOSS = {"loss": r"loss'?:? (\S+)"}


def scanned(root, log, regexes):
    (root / ".launcher").mkdir()
    reporting, folder = Reporting(regexes), RunFolder(str(root))
    metrics = Metrics(reporting, folder, {"metrics_file": folder.own("metrics.jsonl")})
    metrics.scan_log(log.encode())
    return metrics, reporting, folder


def drawn(folder, reporting, name):
    [curve] = curves.of_folder(folder, reporting, [name], 300)
    return curve.along, dict(zip(curve.steps, curve.values, strict=True))


@pytest.mark.parametrize(
    ("text", "value", "is_doubted"),
    [
        *((text, 2.5, False) for text in ("2.5,", "2.5.", "'2.5',", "(2.5)", "2.5%", "2.5}", "tensor(2.5)")),
        *((text, 2.5, False) for text in ("tensor(2.5,", "tensor([2.5], device='cuda:0')", "np.float64(2.5),")),
        *((text, text, False) for text in ("done.", "1,2,3", "1.2.3", "12:30", "80ms,", "tensor([1, 2])", "...")),
        ("1,234,567,", 1234567, False), ("-1,234.5", -1234.5, False), ("1.234,5", 1234.5, False),
        ("1,234", 1234, True), ("0,5", 0.5, True), ("0,123", 0.123, True),
        ("nan,", "NaN", False), (str(-(10**400)), "-Infinity", False),
    ],
)  # fmt: skip
def test_a_printed_number(text, value, is_doubted):
    said = []
    with Matcher(said.append):
        assert number_or_text(text) == value
    assert bool(said) == is_doubted


def test_a_table_with_a_doubtful_comma_is_named(tmp_path):
    (tmp_path / "r.csv").write_text('tokens,50%\n"1,234",91.5%\n')
    reporting = Reporting(metrics_from=("r.csv",))
    assert result_metrics(reporting, str(tmp_path)) == {"tokens": 1234, "50%": 91.5}
    assert "1,234 is read as 1234" in next(result_flaws(reporting, str(tmp_path)))


@pytest.mark.parametrize("regexes", [NANOGPT, {"val_loss": NANOGPT["val_loss"]}])
def test_a_value_lies_at_the_step_of_its_line(tmp_path, regexes):
    log = "".join(
        f"iter {step - 10}: loss 3.0, time 8ms\nstep {step}: train loss 2.1, val loss {loss}\niter {step}: loss 2.0,\n"
        for step, loss in ((250, 2.2), (260, 1.5), (500, 1.9))
    )
    metrics, reporting, folder = scanned(tmp_path, log, regexes)
    assert set(metrics.latest) == set(regexes)
    assert metrics.first.get("step") == (240 if "step" in regexes else None)
    assert drawn(folder, reporting, "val_loss") == ("step", {250: 2.2, 260: 1.5, 500: 1.9})
    scores = Scores(reporting, folder, "val_loss")
    scores.refresh()
    assert [scores.of(f"ckpt-{step}.pt", step, 0) for step in (250, 260, 500)] == [2.2, 1.5, 1.9]


@pytest.mark.parametrize(
    ("log", "regexes", "expected"),
    [
        ("{'loss': '3', 'epoch': '0.5'}\n{'loss': 2.5, 'epoch': 1.0}\n", LOSS, ("epoch", {0.5: 3, 1: 2.5})),
        ("epoch 1 loss 3\nepoch 1 loss 2\nepoch 1 loss 1\n", LOSS, ("line", {1: 3, 2: 2, 3: 1})),
        ("loss 3 ms/step 80\nloss 2 step 0.5s\n", LOSS, ("line", {1: 3, 2: 2})),
        ("iter 50:\neval step 3 loss 2\n", {**NANOGPT, **LOSS}, ("step", {50: 2})),
        ("epoch 1\niter 500 loss 2\n", {"step": r"epoch (\d+)", **LOSS}, ("step", {1: 2})),
    ],
)
def test_the_axis_of_a_log(tmp_path, log, regexes, expected):
    _, reporting, folder = scanned(tmp_path, log, regexes)
    assert drawn(folder, reporting, "loss") == expected


def test_numbered_files_and_listed_histories(tmp_path):
    for step in (900, 1000):
        (tmp_path / f"eval_{step}.json").write_text(json.dumps({"score": step}))
    history = [{"loss": 3, "epoch": 0.5, "step": 10}, {"loss": 2, "epoch": 1, "step": 20}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 20, "log_history": history}, indent=2))
    reporting, folder = Reporting(metrics_from=("*.json",)), RunFolder(str(tmp_path))
    assert result_metrics(reporting, folder.path).items() >= {"score": 1000, "loss": 2}.items()
    assert drawn(folder, reporting, "score") == ("step", {900: 900, 1000: 1000})
    assert drawn(folder, reporting, "loss") == ("step", {10: 3, 20: 2})


def test_a_later_regex_and_a_huge_metric_reach_results_and_the_store(project, tmp_path):
    source = """
        import os
        print("step 5: val loss 2.5,\\nstep 9: val loss 1.5,")
        open(os.environ["LAUNCHER_METRICS_FILE"], "a").write('{"huge_loss": %d}' % 10**400)
    """
    store = f"storage.uri={tmp_path}/store"
    project.run(project.job(source), store)
    job = project.job(
        source, metrics={"val_loss": r"val loss (\S+)", "no": "(absent)"}, objective={"metric": "val_loss"}
    )
    assert "job.metrics.no matches nothing" in project.run(job, store).stdout
    assert "stored log" not in project.run(job, store).stdout
    [run] = project.status()
    assert (run["state"], run["attempt_count"]) == ("completed", 1)
    assert run["metrics"] == {"huge_loss": "Infinity", "val_loss": 1.5}
    assert drawn(RunFolder(run["dir"]), Reporting(), "val_loss") == ("step", {5: 2.5, 9: 1.5})
    assert project.json("results", f"{tmp_path}/store", "--html", "page.html")[0]["metrics"] == run["metrics"]


def test_a_slow_regex_on_a_stored_log_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(reread, "_LONGEST_PIECE_S", 0.1)
    (tmp_path / "log").write_text(("a" * 40 + "!\n") * 10_000)
    with pytest.raises(reread._TooSlow):
        reread._scan([str(tmp_path / "log")], {"slow": "(a+)+$"}, False, [])
