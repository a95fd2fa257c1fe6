"""A fit as one HTML page."""

from launcher.analysis.html import document
from launcher.analysis.html.plots import Bar, Dot, Rule, bars, chart
from launcher.analysis.html.scales import Axis
from launcher.analysis.mixture.report import EFFECT, Report, domain_rows, suggestion_rows, summary


def render(report: Report, command: str | None) -> str:
    parts = [
        *map(document.warning, report.warnings),
        document.definitions(summary(report)),
        document.grid([_validation(report), _effects(report), *_mixtures(report)]),
        document.table(domain_rows(report)),
        document.note(f"An effect is the {EFFECT}. Green ones help."),
    ]
    if command:
        parts += [document.heading("Worth running next"), document.table(suggestion_rows(report))]
        parts.append(document.preformatted(command))
    parts += [
        document.heading("Each domain's weight"),
        document.note("A dot is a run. The best mixture run is green, and the dashed line is the proposed weight."),
        document.grid((_against_weight(report, name) for name in report.effects), small=len(report.effects) > 4),
    ]
    return document.page(f"Mixture fit: {report.seen.source}", *parts)


def _dots(report: Report, across: list[float], up: list[float]) -> list[Dot]:
    return [
        Dot(x, y, f"{run}: {report.shown(value)}", "best" if run in report.best_run.runs else "")
        for x, y, run, value in zip(across, up, report.seen.ids, report.actual.tolist(), strict=True)
    ]


def _validation(report: Report) -> str:
    dots = _dots(report, report.actual.tolist(), report.validated.tolist())
    axes = Axis(f"actual {report.metric}"), Axis("predicted without that run")
    return chart("Predicted against actual", *axes, dots=dots, diagonal=True)


def _effects(report: Report) -> str:
    values = [
        Bar(_short_name(report, name), effect, kind="best" if (effect > 0) == (report.mode == "max") else "bad")
        for name, effect in report.effects.items()
    ]
    return bars("Effect of more of each domain", values, report.better, show=lambda value: report.shown(value, "+"))


def _mixtures(report: Report) -> list[str]:
    proposed, best = report.proposed.weights, report.best_run.weights
    figures = []
    for caption, weights, kind in (("Proposed mixture", proposed, ""), ("Best mixture run", best, "best")):
        values = [Bar(_short_name(report, name), weights[name], kind=kind) for name in report.effects]
        figures.append(bars(caption, values, show=_percent, reach=max(*proposed.values(), *best.values())))
    return figures


def _against_weight(report: Report, name: str) -> str:
    weights = report.seen.weights[:, report.seen.domains.index(name)]
    dots = _dots(report, weights.tolist(), report.actual.tolist())
    rule = Rule(report.proposed.weights[name], f"proposed: {_percent(report.proposed.weights[name])}", "c1")
    return chart(name, Axis("weight", zero=True), Axis(report.metric), dots=dots, rules=[rule])


def _percent(weight: float) -> str:
    return f"{weight:.1%}"


def _short_name(report: Report, name: str) -> str:
    """A domain's name without the words that all domains start with, which would fill a bar's label."""
    cuts = [place + 1 for place, char in enumerate(name) if char in "_/ "]
    shared = [cut for cut in cuts if all(each[:cut] == name[:cut] and each[cut:] for each in report.seen.domains)]
    return name[max(shared, default=0) :]
