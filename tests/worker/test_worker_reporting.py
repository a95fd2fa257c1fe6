"""What a job gives back: its metrics and its log."""

import math
import venv
from pathlib import Path

import pytest
from harness import files_holding

from launcher.runs.folder import RunFolder
from launcher.runs.spec import CompleteWhen, Reporting
from launcher.worker.log import Log
from launcher.worker.metrics.collect import Metrics, result_flaws, result_metrics
from launcher.worker.outcome import file_says_complete


def watch(root, **reporting):
    (root / ".launcher").mkdir(exist_ok=True)
    return Metrics(Reporting(**reporting), RunFolder(str(root)), {"metrics_file": str(root / "metrics")})


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_metrics_file_with_half_lines_and_nan(tmp_path):
    path = tmp_path / "metrics"
    path.write_text('{"completed": true}\n{"torn": ')
    metrics = watch(tmp_path)
    append(path, '{"step": 1, "val": {"loss": NaN}}\nnoise\n[3]\n{"step": 2')
    assert metrics.poll()
    assert metrics.latest == {"step": 1, "val.loss": "NaN"}
    assert not metrics.poll()
    append(path, "0}")
    metrics.poll(final=True)
    assert metrics.latest["step"] == 20


def test_regexes_see_whole_lines_without_colour(tmp_path):
    metrics = watch(tmp_path, metrics={"loss": r"loss (\S+)"}, complete_when=CompleteWhen(log="^done$"))
    metrics.scan_log(b"loss \x1b[1m2.5\x1b[0m\rloss 1.")
    assert metrics.latest == {"loss": 2.5}
    metrics.scan_log(b"25\n\xff\ndone")
    assert (metrics.latest, metrics.log_says_complete) == ({"loss": 1.25}, False)
    metrics.scan_log(b"\r\nloss nan")
    metrics.poll(final=True)
    assert math.isnan(float(metrics.latest["loss"]))
    assert metrics.log_says_complete


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '{\n"step": 2, "loss": 1.5, "curve": [1], "none": null}'),
        ("r.json", '[{"step": 1, "loss": 1.5}, {"step": 2}]'),
        ("r.jsonl", '{"step": 2, "loss": 1.5}\n{"step": 3, "lo'),
        ("r.csv", "step, loss\r\n1, 1.5\r\n\r\n2,\r\n"),
        ("r.csv", ",step,loss\n0,2,1.5"),
        ("r.csv", "sep=;\nstep;loss\n2;1,5\n"),
        ("r.csv", '# {"t_start": 1.0, "env": "a", "n": 2}\nstep,loss\n2,1.5\n'),
        ("r.csv", "# step,loss\n2,1.5\n"),
        ("r.csv", "Results,\n\nstep,loss\n2,1.5\n"),
        ("r.csv", "step,loss\n1,1.5\nstep,loss\n2,\n"),
        ("r.tsv", "step\tloss\n2\t1.5\n"),
    ],
)
def test_result_files(tmp_path, name, text, encoding):
    run = tmp_path / "run[1]"
    run.mkdir()
    (run / name).write_bytes(text.encode(encoding))
    assert result_metrics(Reporting(metrics_from=("${run:dir}/r.*", "absent")), str(run)) == {"step": 2, "loss": 1.5}
    assert not list(result_flaws(Reporting(metrics_from=("r.*", "absent")), str(run)))


def test_result_files_that_are_not_json_are_named(tmp_path):
    flawed = {"a.json": '{"loss": 1', "b.json": "", "c.json": '[\n{"loss": 1}\n', "d.jsonl": "{'loss': 1}\n"}
    sound = {
        "e.json": "[]",
        "f.json": '{"a": 1}\n{"a": 2}\n',
        "g.jsonl": "",
        "h.jsonl": '{"a\n{"a": 1}\n',
        "i.csv": "{",
    }
    for name, text in {**flawed, **sound}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "folder").mkdir()
    assert [flaw.split()[1] for flaw in result_flaws(Reporting(metrics_from=("*",)), str(tmp_path))] == list(flawed)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("", None, True),
        ('{"a": {"b": true}}', "a.b", True),
        ('{"a.b": 1}', "a.b", True),
        ('{"a": "False"}', "a", False),
        ('{"a": tr', "a", False),
        ("[]", "a", False),
        (None, None, False),
    ],
)
def test_complete_when_file(tmp_path, text, key, expected):
    if text is not None:
        (tmp_path / "status").write_text(text)
    assert file_says_complete(CompleteWhen("status", key), str(tmp_path)) is expected


@pytest.mark.parametrize(
    ("secrets", "text", "expected"),
    [
        (["hunter22"], b"a hunter22hunter22 hunhunter22 hunt", b"a ****** hun*** hunt"),
        (["abcabc"], b"abcabc abcabc", b"*** ***"),
        (["prefix", "prefix-and-more"], b"prefix-and-more prefix prefix-", b"*** *** ***-"),
        (["middle", "a-middle-z"], b"a-middle-z a-middle", b"*** a-***"),
    ],
)
def test_secrets_are_masked_however_the_output_is_split(tmp_path, secrets, text, expected):
    for size in range(1, len(text) + 1):
        log = Log.open(str(tmp_path / str(size)))
        log.hide(secrets)
        passed_on = b"".join(log.write(text[at : at + size]) for at in range(0, len(text), size)) + log.flush()
        log.close()
        assert passed_on == Path(str(tmp_path / str(size))).read_bytes() == expected


def test_metrics_and_secrets_through_the_launcher(project):
    source = """
        import os
        print("loss 0.5 with", os.environ["HUB_TOKEN"])
        os.write(2, os.environ["OTHER_KEY"].encode())
        open(os.environ["LAUNCHER_METRICS_FILE"], "a").write('{"step": 3, "grad": Infinity}')
        open(os.environ["LAUNCHER_RUN_DIR"] + "/scores.csv", "w").write("accuracy\\n0.75\\n")
        open(os.environ["LAUNCHER_RUN_DIR"] + "/scores.json", "w").write('{"f1": 0.')
    """
    metrics = {"loss": r"loss (\S+)", "word": r"with (\S+)"}
    job = project.job(source, env={"HUB_TOKEN": "${oc.env:MY_TOKEN}"}, metrics=metrics, metrics_from=["scores.*"])
    result = project.run(job, env={"MY_TOKEN": "s3cr3t-one", "OTHER_KEY": "s3cr3t-two"})
    [run] = project.status()
    assert run["metrics"] == {"loss": 0.5, "word": "***", "step": 3, "grad": "Infinity", "accuracy": 0.75}
    assert "job.metrics_from: scores.json is not valid JSON" in Path(run["log"]).read_text()
    assert "with ***\n***" in result.stdout
    assert "s3cr3t" not in result.stdout + result.stderr
    assert not files_holding("s3cr3t", project.dir)


def test_a_built_in_job_runs_under_a_python_without_launcher(project, tmp_path):
    venv.create(tmp_path / "bare")
    assert project.json(f"job.python={tmp_path}/bare/bin/python")[0]["state"] == "completed"
