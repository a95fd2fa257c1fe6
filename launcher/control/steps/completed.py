"""Bring completed runs up to date with metrics or a store that the command has added since."""

from dataclasses import replace

from launcher.control.preflight import Checked, through
from launcher.host.backfill import backfill
from launcher.host.reread import reread
from launcher.transport.calls import call


def catch_up(checked: Checked) -> None:
    """Replaces those runs' decisions with ones that hold the new metrics, and notes on what was done."""
    decisions = checked.decisions
    for batch in checked.batches:
        if indices := [index for index in batch.indices if decisions[index].reread]:
            specs = [checked.runs[index] for index in indices]
            asked = [replace(decisions[i], status=replace(decisions[i].status, tunnel=None)) for i in indices]
            answers = through(specs[0].tunnel, call(specs[0].tunnel, reread, specs, asked))
            for index, decision in zip(indices, answers, strict=False):
                decisions[index] = decision
    for index, (spec, decision) in enumerate(zip(checked.runs, decisions, strict=False)):
        if decision.backfill:
            notes = call(spec.tunnel, backfill, spec, replace(decision.status, tunnel=None))
            decisions[index] = replace(decision, notes=(*decision.notes, *notes))
