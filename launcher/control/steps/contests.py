"""A command's part in early stopping: enter its runs before it submits, and advance their contests afterwards."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from launcher.base.grouping import indices_by
from launcher.control.preflight import Checked, through
from launcher.host import contest
from launcher.host.decision import LAUNCHING
from launcher.runs.spec import Tunnel
from launcher.transport.calls import call


@contextlib.contextmanager
def entered(checked: Checked) -> Iterator[None]:
    """Submit inside the block. After it, the decisions about the runs that were not launched are up to date."""
    decisions = checked.decisions
    for tunnel, results_dir, _, entries in _by_place(checked):
        call(tunnel, contest.enter, results_dir, entries)
    yield
    for tunnel, results_dir, indices, entries in _by_place(checked):
        left = [i for i in indices if decisions[i].action not in LAUNCHING and not decisions[i].status.elsewhere]
        statuses = call(tunnel, contest.refreshed, results_dir, entries, [decisions[i].status.id for i in left])
        for index, status in zip(left, statuses, strict=True):
            decisions[index] = replace(decisions[index], status=replace(status, tunnel=tunnel))


def foresee(checked: Checked) -> None:
    """For a dry run: replace the decisions about the stopped runs that this command's comparison would let go on."""
    for tunnel, results_dir, indices, entries in _by_place(checked):
        index_of = {checked.decisions[index].status.id: index for index in indices}
        for decision in through(tunnel, call(tunnel, contest.foreseen, results_dir, entries)):
            checked.decisions[index_of[decision.status.id]] = decision


def _by_place(checked: Checked) -> Iterator[tuple[Tunnel | None, str, list[int], list[contest.Entry]]]:
    """Each results folder, with the indices of its runs and their entries."""
    for (tunnel, results_dir), indices in indices_by(
        checked.runs, lambda spec: (spec.tunnel, spec.results_dir)
    ).items():
        own = ((checked.runs[index], checked.decisions[index]) for index in indices)
        entries = [contest.Entry(one.status.id, spec.hash, one.action, spec.early_stop) for spec, one in own]
        yield tunnel, results_dir, indices, entries
