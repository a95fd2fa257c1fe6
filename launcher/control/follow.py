"""Watch runs until none is live, at a cost that does not grow with the length of the queue."""

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Generator, Iterator

from launcher.control import query
from launcher.executors.interface import news
from launcher.host.query import advance_sweep
from launcher.runs.pending import has_given_way
from launcher.runs.states import LIVE, PAUSED, State
from launcher.runs.status import RunStatus
from launcher.transport.calls import call, forward, is_denied

_SLOWEST_S = 0.5
_SLOWEST_REMOTE_S = 2.0
_LONGEST_PAUSE_S = 4.0
_SHARE = 1 / 500  # of a core, for looking
_PATIENCE_S = 300.0  # with a connection or a scheduler that has stopped answering
_ADVANCE_S = 20.0
_LEFT_TO_WORKER_S = 2.0  # a child that is due for longer may be one that no worker can start
_AHEAD = 3
_TURNS = 8


def hurry() -> None:
    """Make `follow` look now, and often for a while. Safe in a signal handler."""
    news.ring()


def advance_waiting(runs: list[RunStatus]) -> None:
    """Advance the sweeps that these runs wait for, in case no worker is left to do it."""
    for tunnel, results_dir, token in {(run.tunnel, run.results_dir, run.awaited_sweep) for run in runs}:
        if token:
            with contextlib.suppress(OSError):  # following says when a machine is out of reach
                call(tunnel, advance_sweep, results_dir, token)
    paused = [run for run in runs if run.cause == PAUSED and run.state == State.PENDING]
    for (tunnel, results_dir), ids in query.ids_by_place(paused).items():
        from launcher.host.contest import advance_contests, variables_needed

        with contextlib.suppress(OSError):
            if tunnel:
                forward(tunnel, call(tunnel, variables_needed, results_dir, ids))
            call(tunnel, advance_contests, results_dir, ids)
    with contextlib.suppress(OSError):
        query.advance_pending([run for run in runs if run.is_due])


def follow(runs: list[RunStatus]) -> Generator[list[int], None, None]:
    """Keeps `runs` up to date, and after each look yields the indices of those that changed.

    The runs that a pending child starts are appended. Once it has started them all, it is taken out at the end.
    """
    try:
        yield from _follow(runs)
    finally:
        runs[:] = [run for run in runs if not has_given_way(run)]


def wait_for(runs: list[RunStatus]) -> None:
    for _ in follow(runs):
        pass


def _follow(runs: list[RunStatus]) -> Iterator[list[int]]:
    began = time.monotonic()
    index_of = {(run.tunnel, run.dir): index for index, run in enumerate(runs)}
    running = {index for index, run in enumerate(runs) if run.state == State.RUNNING and not run.elsewhere}
    pending = OrderedDict.fromkeys(index for index, run in enumerate(runs) if run.state == State.PENDING)
    retried: set[int] = set()
    rota = deque(pending)
    out_of_reach: dict[int, float] = {}  # since when
    slowest = _SLOWEST_REMOTE_S if any(run.tunnel for run in runs) else _SLOWEST_S

    def started_by(run: RunStatus) -> Iterator[int]:
        """Where its runs stand, but for those that are being followed already."""
        for run_id in run.started_runs:
            new = RunStatus(run_id, run.results_dir, State.UNKNOWN, tunnel=run.tunnel)
            index = index_of.setdefault((new.tunnel, new.dir), len(runs))
            if index == len(runs):
                runs.append(new)
            if runs[index].state not in (*LIVE, State.COMPLETED):
                yield index

    def look(indices: list[int]) -> list[int]:
        changed, started = [], list[int]()
        for index, run in zip(indices, query.refresh([runs[index] for index in indices]), strict=False):
            if run != runs[index]:
                changed.append(index)
                started += started_by(run)
            runs[index] = run
            if (
                run.state != State.UNKNOWN
                or is_denied(run.tunnel)
                or time.monotonic() - out_of_reach.setdefault(index, time.monotonic()) > _PATIENCE_S
            ):
                out_of_reach.pop(index, None)
            if run.state == State.PENDING and index not in pending and run.attempt_count and run.cause != PAUSED:
                retried.add(index)
            elif run.state == State.PENDING and index not in pending:  # paused, or back within reach
                retried.discard(index)
                pending[index] = None
                rota.append(index)
            elif run.state != State.PENDING:
                retried.discard(index)
                pending.pop(index, None)
            (running.add if run.state == State.RUNNING else running.discard)(index)
        return changed + look(started) if started else changed

    cost_s, advance_at = 0.0, began
    while running or pending or retried or out_of_reach:
        if time.monotonic() >= advance_at:
            advance_waiting([runs[index] for index in (*pending, *retried)])
            advance_at = time.monotonic() + _ADVANCE_S
        age_s = time.monotonic() - began
        pause_s = max(min(slowest, 0.01 + age_s / 20), min(cost_s / _SHARE, age_s / 4, _LONGEST_PAUSE_S))
        if news.wait(pause_s):
            began = time.monotonic()
        cpu_s = time.thread_time()
        changed = look(sorted(running | retried | out_of_reach.keys()))
        # Runs start in order, so look only as far as the queue has moved.
        ahead = _AHEAD
        while pending:
            waiting = len(pending)
            changed += look(list(itertools.islice(pending, ahead)))
            if waiting - len(pending) < min(ahead, waiting) / 3:
                break
            ahead = min(ahead * 2, 64)
        # A few of the rest take turns, which finds those cancelled by name, and queues other than this one.
        turns = [index for index in (rota.popleft() for _ in range(min(_TURNS, len(rota)))) if index in pending]
        changed += look(turns)
        rota.extend(turns)
        if any(runs[index].is_due for index in changed):
            advance_at = min(advance_at, time.monotonic() + _LEFT_TO_WORKER_S)
        cost_s = time.thread_time() - cpu_s
        yield sorted(set(changed))
