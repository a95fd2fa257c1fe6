"""The report as one HTML page that loads nothing and runs nothing."""

import statistics
from collections.abc import Callable, Sequence
from typing import Optional

from launcher.analysis.html import document
from launcher.analysis.html.plots import Dot, Line, Rule, chart
from launcher.analysis.html.scales import Axis
from launcher.tune import report as words
from launcher.tune.report import Report
from launcher.tune.trial import OK, Setting, Trial

KEY = (
    "Green: recommended. Filled: trials that differ only in what the axis shows. "
    "Hollow: other trials. Dashed red: a trial that did not finish."
)


def as_html(reports: Sequence[Report]) -> str:
    parts = [document.heading("Devices"), document.table(words.comparison_rows(reports))] if len(reports) > 1 else []
    return document.page(f"Tuning {reports[0].job}", *parts, *map(_section, reports))


def _section(report: Report) -> str:
    tail, plots = "\n".join(words.log_tail(report)), _plots(report)
    return (
        document.heading(words.title(report))
        + document.definitions(words.summary_rows(report))
        + (document.preformatted(tail) if tail else "")
        + (document.grid(plots) + document.note(KEY) if plots else "")
        + document.heading("Trials", 3)
        + document.table(words.trial_rows(report))
    )


def _plots(report: Report) -> list[str]:
    trials = report.result.trials
    measures: dict[str, Callable[[Trial], Optional[float]]] = {
        "Samples per second": lambda trial: trial.samples_per_s,
        "Peak GPU memory (GiB)": lambda trial: trial.gpu_memory_bytes and trial.gpu_memory_bytes / 2**30,
        "Peak host memory (GiB)": lambda trial: trial.host_memory_bytes and trial.host_memory_bytes / 2**30,
    }
    axes = [False, True] if any(trial.setting.num_workers is not None for trial in trials) else [False]
    plots = []
    for name, measure in measures.items():
        points = [(trial.setting, value) for trial in trials if trial.outcome == OK and (value := measure(trial))]
        if points:
            plots += [_plot(report, name, points, by_workers) for by_workers in axes]
    return plots


def _plot(report: Report, name: str, points: list[tuple[Setting, float]], by_workers: bool) -> str:
    def along(setting: Setting) -> int:
        return setting.num_workers or 0 if by_workers else setting.batch_size

    def across(setting: Setting) -> int:
        return setting.batch_size if by_workers else setting.num_workers or 0

    trials = report.result.trials
    series: dict[int, dict[int, list[float]]] = {}
    for setting, value in points:
        series.setdefault(across(setting), {}).setdefault(along(setting), []).append(value)
    held = max(series, key=lambda key: len(series[key]))
    line = Line([(at, statistics.mean(values)) for at, values in sorted(series[held].items())])
    dots = []
    for setting, value in points:
        best = Setting(setting.batch_size, setting.num_workers) == report.result.best
        kind = "best" if best else "" if across(setting) == held else "hollow"
        dots.append(Dot(along(setting), value, f"{words.described(setting)}: {words.number(value)}", kind))
    failed = [trial for trial in trials if trial.outcome != OK and not by_workers]
    rules = [Rule(along(trial.setting), words.OUTCOMES.get(trial.outcome, trial.outcome)) for trial in failed]
    key = "workers" if by_workers else "batch size"
    fixed = f" (line: batch size {held})" if by_workers else f" (line: workers {held})" if len(series) > 1 else ""
    x = Axis(key, log=not by_workers, ticks=list({along(trial.setting) for trial in trials}))
    return chart(f"{name} by {key}{fixed}", x, Axis(zero=True), dots=dots, lines=[line], rules=rules)
