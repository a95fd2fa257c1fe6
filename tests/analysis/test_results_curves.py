import itertools
import json
import re

import pytest

from launcher.analysis.html.plots import Bar, Dot, Line, bars, chart
from launcher.analysis.html.scales import Axis
from launcher.worker.metrics import curves, rows

RARE = "val/é.loss"
# A second attempt goes back to step 4,000 and is killed before it has caught up. Only its values are negative.
STEPS = [*((step, step) for step in range(1, 9001)), *((step, -step) for step in range(4001, 8001))]


def jsonl(step, value):
    rare = {"val/é": {"loss": value}} if step % 1000 == 0 else {}
    return json.dumps({"loss": value, **rare, "step": step}) + "\n" + '{"loss": 1e9, "st\n' * (step % 777 == 0)


def step_on_its_own_line(step, value):
    return f'{{"step": {step}}}\n{{"loss": {value}}}\n' + f'{{"{RARE}": {value}}}\n' * (step % 1000 == 0)


def sheet(step, value):
    header = f"\ufeffA title\r\n\r\nnote;loss;{RARE};step\r\n" * (step == 1)
    return f'{header}"a;b";{value},0;{value if step % 1000 == 0 else ""};{step}\r\n'


@pytest.mark.parametrize(("name", "line"), [("m.jsonl", jsonl), ("m.log", step_on_its_own_line), ("m.csv", sheet)])
def test_a_long_file_is_thinned_unparsed_and_keeps_rare_metrics_and_retries(tmp_path, monkeypatch, name, line):
    path = tmp_path / name
    path.write_text("".join(itertools.starmap(line, STEPS)) + line(8001, 1)[:5], encoding="utf-8")
    whole = {curve.metric: curve for curve in curves.read([str(path)], ["loss", RARE], 10**6)}
    assert whole["loss"].values == [*range(1, 4001), *range(-4001, -8001, -1)]

    parsed, portable = [], rows._portable
    monkeypatch.setattr(rows, "_portable", lambda value: parsed.append(value) or portable(value))
    thin = {curve.metric: curve for curve in curves.read([str(path), str(tmp_path / "gone")], ["loss", RARE], 100)}
    assert len(parsed) < 2000
    assert thin[RARE] == whole[RARE] and thin[RARE].steps == list(range(1000, 8001, 1000))
    loss = thin["loss"]
    assert 50 < len(loss.steps) <= 100 and (loss.along, loss.steps[0], loss.steps[-1]) == ("step", 1, 8000)
    assert all(abs(value) == step for step, value in zip(loss.steps, loss.values, strict=True))
    assert all(value < 0 for step, value in zip(loss.steps, loss.values, strict=True) if step > 4200)


@pytest.mark.parametrize("points", [10, 10**6])
def test_without_a_step_lines_count_and_what_is_no_number_is_left_out(tmp_path, points):
    path = tmp_path / "m.jsonl"
    path.write_text("".join(f'{{"loss": {value}}}\n' for value in [*range(1, 500), "NaN", "null", "true", '"a"']))
    [curve] = curves.read([str(path)], ["loss"], points)
    assert curve.along == "line" and curve.steps == curve.values and curve.steps[-1] == 499


@pytest.mark.parametrize("points", [20, 10**6])
@pytest.mark.parametrize(("more", "along"), [("epoch", "epoch"), ("global_step", "global_step"), ("other", "line")])
def test_a_step_that_restarts_each_epoch_is_no_retry(tmp_path, points, more, along):
    path, retried = tmp_path / "m.jsonl", more == "epoch"  # which alone tells the two apart
    counts = [*range(700), *range(600, 900)] if retried else range(900)
    lines = ({"loss": n, "step": n % 300, more: n // 300 if retried else n} for n in counts)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    [curve] = curves.read([str(path)], ["loss"], points, retried=retried)
    assert (curve.along, curve.values[0], curve.values[-1]) == (along, 0, 899)
    assert curve.values == sorted(set(curve.values)) and len(curve.values) > min(points, 900) * 0.8


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "values",
    [[], [0], [-3, -3], [1, 1 + 1e-15], [1, 1 + 1e-9], [5e-324, 1e-320], [1e-299, 9e299], [-9e299, 9e299], [10**400, 1],
     [float("nan"), float("inf"), 2], [10**18, 10**18 + 1], [9e299]],
)  # fmt: skip
def test_any_values_land_inside_the_plot(values, log):
    dots, line = [Dot(value, value) for value in values], Line([(value, value) for value in values])
    figure = chart("", Axis(log=log), Axis(log=log), dots=dots, lines=[line], diagonal=True)
    figure += bars("", [Bar("a", value) for value in values if abs(value) < 1e30])
    assert all(0 <= float(place) <= 470 for place in re.findall(r' (?:c[xy]|[xy][12])="([^"]*)"', figure))
