"""`launcher usage`."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launcher.analysis import columns
from launcher.analysis.usage import totals
from launcher.analysis.usage.advice import advise
from launcher.analysis.usage.totals import LABELS, Run, Total, hours_text, total
from launcher.cli.arguments import INCOMPLETE, Parser, add_json, runs_parser
from launcher.cli.display import text
from launcher.control import query
from launcher.host.usage import combined
from launcher.runs.pending import is_pending
from launcher.runs.shares import Share
from launcher.runs.status import strict_json

_MOST_RUNS = 20  # that are listed one by one


def make_parser() -> Parser:
    parser = runs_parser("usage")
    add_json(parser, "a JSON object: totals, shares, advice and runs")
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    listed = query.listed(flags.results_dir, with_pending=True, with_previous=True)
    runs = totals.read([run for run in query.among(listed, flags.runs, with_stages=True) if not is_pending(run.id)])
    current, aside = [run for run in runs if not run.status.previous], [run for run in runs if run.status.previous]
    if flags.json:
        whole = {**_sums(current), "set_aside": _sums(aside), "advice": asdict(advise(current))}
        print(strict_json({**whole, "runs": [_as_json(run) for run in runs]}))
    elif runs:
        _print(current, aside)
    else:
        print(text.no_runs(flags.results_dir))
    problems = Counter(run.spent.problem for run in runs if run.spent.problem)
    for why, count in problems.items():
        print(text.plain(f"Not counted: {text.count(count, 'run')} that could not be read: {why}"), file=sys.stderr)
    return INCOMPLETE if problems else 0


def _print(runs: Sequence[Run], aside: Sequence[Run]) -> None:
    whole = total(runs)
    parts = [(LABELS[share], total(runs, share)) for share in totals.shares_shown(runs)]
    rows = [("", "GPU-HOURS", "HOURS", "COST", "SHARE")]
    rows += [(name, *_amounts(part), f"{part.fraction_of(whole):.0%}") for name, part in parts]
    rows.append((f"total of {text.count(len(runs), 'run')}", *_amounts(whole), ""))
    if aside:
        rows.append((f"also {text.count(len(aside), 'run')} set aside", *_amounts(total(aside)), ""))
    _print_table(rows if total([*runs, *aside]).gpu_hours else [(row[0], *row[2:]) for row in rows])
    if runs:
        _print_table(_use_rows(runs))
    for note in _notes(runs, aside):
        print(note)
    print(text.plain(advise(runs).text))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    print(*text.table(rows, sys.stdout), "", sep="\n")


def _amounts(part: Total) -> tuple[str, str, str]:
    return hours_text(part.gpu_hours), hours_text(part.hours), part.cost_text


def _use_rows(runs: Sequence[Run]) -> list[tuple[str, ...]]:
    """What was used, against what was asked for: by run if they are few and of one experiment, else by experiment."""
    groups, first = totals.by_experiment(runs), "EXPERIMENT"
    if len(groups) == 1 and len(runs) <= _MOST_RUNS:
        names = text.short_ids([run.status.id for run in runs], 32)
        if len(set(names)) == len(names):  # two results folders may hold the same id
            groups, first = {name: [run] for name, run in zip(names, runs, strict=True)}, "RUN"
    rows = [(first, "GPU-HOURS", "HOURS", "COST", "GPU BUSY", "PEAK GPU MEMORY", "PEAK HOST MEMORY")]
    for name, own in groups.items():
        used, part = combined([run.spent.used for run in own]), total(own)
        gpu_hours, hours, cost = _amounts(part)
        vram = max(run.spent.resources.vram_bytes or 0 for run in own)
        of_gpus = (
            "unknown" if used.gpu_use is None else f"{used.gpu_use:.0%}",
            _against(used.gpu_memory_bytes, vram, " asked") if vram
            else _against(used.gpu_memory_bytes, used.gpu_capacity_bytes),
        )  # fmt: skip
        host = _against(used.host_memory_bytes, max(run.spent.resources.memory_bytes or 0 for run in own), " asked")
        has_gpus = part.gpu_hours or any(run.spent.resources.gpus for run in own)
        rows.append((name, gpu_hours if has_gpus else "", hours, cost, *(of_gpus if has_gpus else ("", "")), host))
    return columns.without_empty(rows)


def _against(peak: int | None, limit: int | None, word: str = "") -> str:
    return f"{text.size(peak)} of {text.size(limit)}{word}" if limit else text.size(peak)


def _notes(runs: Sequence[Run], aside: Sequence[Run]) -> list[str]:
    notes = list(filter(None, [totals.saving_text(runs)]))
    if total(aside).hours:
        labels = {**LABELS, Share.KEPT: "completed"}
        parts = {labels[share]: total(aside, share).fraction_of(total(aside)) for share in Share}
        listed = ", ".join(f"{fraction:.0%} {label}" for label, fraction in parts.items() if fraction)
        notes.append(f"What --rerun set aside is not in the total: {listed}.")
    measured = [run.spent for run in runs if run.spent.used.sampled_s or run.spent.used.host_memory_bytes]
    counts = {
        "What was redone is an estimate for {}.": sum(run.spent.is_estimated for run in runs),
        "For {} on shared GPUs, the figures are the whole card's.": sum(one.jobs_per_gpu > 1 for one in measured),
        "For {} on several nodes, the figures are the first node's.": sum(one.resources.nodes > 1 for one in measured),
    }
    if any(run.spent.pack_gpus and run.spent.jobs_per_gpu > 1 for run in runs):
        notes.append("Each run or idle slot on a shared GPU counts its full GPU-hours, but only its share of the cost.")
    return notes + [note.format(text.count(count, "run")) for note, count in counts.items() if count]


def _sums(runs: Sequence[Run]) -> dict[str, Any]:
    whole, parts = total(runs), {share.value: total(runs, share) for share in Share}
    shares = {name: {**_total_json(part), "fraction": part.fraction_of(whole)} for name, part in parts.items()}
    return {**_total_json(whole), "shares": shares, "saved": _total_json(totals.saved(runs))}


def _total_json(part: Total) -> dict[str, Any]:
    return {key: getattr(part, key) for key in ("gpu_hours", "hours", "cost", "known_cost", "unpriced_runs")}


def _as_json(run: Run) -> dict[str, Any]:
    status, spent, used, asked = run.status, run.spent, run.spent.used, run.spent.resources
    return {
        **{key: getattr(status, key) for key in ("id", "dir", "name", "state", "cause", "attempt_count")},
        "host": status.tunnel and status.tunnel.host,
        "set_aside": status.previous,
        **_sums([run]),
        "estimated": spent.is_estimated,
        "gpu_utilisation": used.gpu_use,
        "peak_gpu_memory_bytes": used.gpu_memory_bytes,
        "gpu_capacity_bytes": used.gpu_capacity_bytes,
        "peak_host_memory_bytes": used.host_memory_bytes,
        "asked": {key: getattr(asked, key) for key in ("gpus", "nodes", "vram_bytes", "memory_bytes")},
        "jobs_per_gpu": spent.jobs_per_gpu,
        "problem": spent.problem,
    }
