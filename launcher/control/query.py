"""Find, read and cancel runs that have been launched, here or over ssh. Nothing here imports Hydra."""

import fnmatch
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from launcher.base.grouping import indices_by
from launcher.base.problems import Problem, Refused, did_you_mean, some
from launcher.control import places
from launcher.control.places import Place
from launcher.host import query
from launcher.host.query import History, Ref
from launcher.runs.folder import SET_ASIDE
from launcher.runs.pending import has_given_way, is_pending
from launcher.runs.spec import RunSpec, Tunnel
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.transport.calls import call, forward

T = TypeVar("T")


def select(words: list[str], results_dir: str | None = None, *, with_stages: bool = False) -> list[RunStatus]:
    """The runs that `words` name, each an experiment, an id, a unique part of one, or a glob. With none, all.

    `with_stages` adds the pending children, and lets an experiment's name mean the runs of its stages too.
    """
    runs = listed(results_dir, with_pending=with_stages)
    return among(runs, words, with_stages=True) if with_stages else among_started(runs, words, results_dir)


def among_started(runs: list[RunStatus], words: list[str], results_dir: str | None) -> list[RunStatus]:
    """As `among`, for a list without pending children. If a word names only such, the refusal says that."""
    try:
        return among(runs, words)
    except Refused as refused:
        word = refused.problems[0].key
        waiting = [run for run in listed(results_dir, with_pending=True) if is_pending(run.id) and not run.started_runs]
        if child := next((run for run in waiting if word.rstrip("/") in (run.name, run.id)), None):
            cause = f"has started no run yet: it is {child.state}{f', {child.detail}' if child.detail else ''}."
            raise Refused(Problem(word, f"{cause} See `launcher status {word}`.")) from None
        raise


def listed(
    results_dir: str | None = None, *, with_pending: bool = False, with_previous: bool = False
) -> list[RunStatus]:
    """All runs of one results folder, or of those that were used from this directory.

    `with_previous` adds those that --rerun has set aside.
    """
    known = places.chosen(results_dir)
    runs = [run for place in known for run in list_place(place, query.list_runs, with_pending)]
    if with_previous:
        uids = {run.uid for run in runs}
        for run in (run for place in known for run in _list_previous(place.tunnel, place.results_dir)):
            runs.append(replace(run, uid=run.id) if run.uid in uids else run)  # old records tell no reruns apart
            uids.add(run.uid)
    return runs


def names_previous(word: str) -> bool:
    """Whether the word means runs that were set aside."""
    return SET_ASIDE in word.split("/")


def among(runs: list[RunStatus], words: list[str], *, with_stages: bool = False) -> list[RunStatus]:
    """As `select`, of runs that have been listed."""
    if "" in words:  # such as an unset shell variable, which must not cancel everything
        raise Refused(Problem("RUNS", "one of the names is empty. Name a run, or give no name to mean all."))
    if not words:
        return runs
    named = [run for word in words for run in _named(word, runs)]
    folders = {(run.tunnel, run.dir) for run in named}
    named += [run for run in runs if run.previous and (run.tunnel, _former_dir(run)) in folders]
    chosen = set(map(id, named))
    families = {word.rstrip("/") for word in words} if with_stages else set()
    return [run for run in runs if id(run) in chosen or (run.origin and run.origin.family in families)]


def select_one(word: str | None, everything: list[RunStatus]) -> RunStatus:
    """The one run that `word` names. A pending child counts if no run does, and later means its runs."""
    runs = []
    if word and names_previous(word) and not any(run.previous for run in everything):
        folders = dict.fromkeys((run.tunnel, run.results_dir) for run in everything)
        folders = folders or dict.fromkeys((place.tunnel, place.results_dir) for place in places.known())
        everything = [run for folder in folders for run in _list_previous(*folder)]
    if word and is_pending(word) and not any(word in run.dir for run in everything):
        anywhere = {(run.tunnel, run.results_dir): replace(run, id=word) for run in everything}
        runs = with_started([run for run in refresh(list(anywhere.values())) if run.started_runs])
    runs = runs or among(everything, [word] if word else [])
    runs = [run for run in runs if not (is_pending(run.id) or run.previous)] or runs
    if not runs:
        raise Refused(Problem("RUN", "no runs were launched from this directory. Name a folder with --results-dir."))
    if len(runs) > 1:
        raise Refused(Problem(word or "RUN", f"this command takes one run. Name one of: {_ids(runs)}"))
    return runs[0]


def refresh(runs: list[RunStatus]) -> list[RunStatus]:
    fresh = ask_each(runs, query.statuses, lambda run, error: replace(run, state=State.UNKNOWN, detail=str(error)))
    return [replace(now, tunnel=run.tunnel) if run.tunnel else now for run, now in zip(runs, fresh, strict=False)]


def with_started(runs: list[RunStatus], known: Iterable[RunStatus] = ()) -> list[RunStatus]:
    """The runs, and those that pending children among them have started. A child that has started all is left out."""
    listed = {(run.tunnel, run.dir) for run in (*runs, *known)}
    started = [replace(run, id=run_id) for run in runs for run_id in run.started_runs]
    new = {(run.tunnel, run.dir): run for run in started if (run.tunnel, run.dir) not in listed}
    return [*(run for run in runs if not has_given_way(run)), *refresh(list(new.values()))]


def cancel(runs: list[RunStatus], *, at_once: bool = False) -> None:
    """Cancel runs, wherever they are. Raises OSError if a machine could not be told, having told the others."""
    failure = None
    for tunnel, indices in by_tunnel(runs).items():
        try:
            call(tunnel, query.cancel, [ref_of(runs[index]) for index in indices], at_once)
        except OSError as error:
            failure = OSError(f"its runs were not cancelled: {error}")
    if failure:
        raise failure


def cancel_with_started(runs: list[RunStatus], *, at_once: bool) -> list[RunStatus]:
    """Cancel runs, and then those that pending children among them have started meanwhile. Returns the latter."""
    cancel(runs, at_once=at_once)
    now = with_started(refresh([run for run in runs if is_pending(run.id)]), known=runs)
    late = [run for run in now if not is_pending(run.id)]
    cancel(late, at_once=at_once)
    return late


def advance_pending(runs: list[RunStatus], *, revive: bool = False) -> None:
    """Start what these pending children have due. With `revive`, also those that were cancelled."""
    for (tunnel, results_dir), ids in ids_by_place(runs).items():
        from launcher.host.stages.record import advance, variables_needed

        if tunnel:
            forward(tunnel, call(tunnel, variables_needed, results_dir, ids))
        call(tunnel, advance, results_dir, ids, revive)


def idle_cost(runs: Iterable[RunStatus]) -> float:
    """What the idle slots beside these runs have cost, where the price is known."""
    packed = [run for run in runs if run.packs]
    if not packed:
        return 0.0
    from launcher.control.packs import idle

    return sum(amount.cost or 0.0 for amount in idle(packed))


def history(run: RunStatus) -> History:
    return call(run.tunnel, query.history, ref_of(run))


def specs(runs: list[RunStatus]) -> list[RunSpec | None]:
    """Each run as it was last launched, pinned to the folder in which it lies now. None if that cannot be read."""
    found: list[RunSpec | None] = ask_each(runs, query.specs, lambda run, error: None)
    return [spec and replace(spec, tunnel=run.tunnel) for run, spec in zip(runs, found, strict=False)]


def read_log(run: RunStatus, attempt: int, offset: int) -> bytes:
    return call(run.tunnel, query.read_log, ref_of(run), attempt, offset)


def log_tails(runs: list[RunStatus]) -> list[str]:
    return ask_each(runs, query.log_tails, lambda run, error: "")


def by_tunnel(runs: list[RunStatus]) -> dict[Tunnel | None, list[int]]:
    return indices_by(runs, lambda run: run.tunnel)


def ids_by_place(runs: Iterable[RunStatus]) -> dict[tuple[Tunnel | None, str], list[str]]:
    found = defaultdict(list)
    for run in runs:
        found[run.tunnel, run.results_dir].append(run.id)
    return found


def ref_of(run: RunStatus) -> Ref:
    return Ref(run.results_dir, run.id, run.launch, run.attempt_count)


def ask_each(
    runs: list[RunStatus], function: Callable[..., list[T]], otherwise: Callable[[RunStatus, OSError], T], *more: Any
) -> list[T]:
    """Call `function` on the runs, once for each machine. `otherwise` answers for one that is out of reach."""
    answers: dict[int, T] = {}
    for tunnel, indices in by_tunnel(runs).items():
        try:
            refs = [ref_of(runs[index]) for index in indices]
            answers.update(zip(indices, call(tunnel, function, refs, *more), strict=False))
        except OSError as error:
            answers.update({index: otherwise(runs[index], error) for index in indices})
    return [answers[index] for index in range(len(runs))]


def list_place(place: Place, function: Callable[..., list[RunStatus]], *more: Any) -> list[RunStatus]:
    """The runs that `function` finds in a results folder. If it is out of reach, those that were launched there."""
    if not place.tunnel:
        return function(place.results_dir, *more)
    try:
        runs = call(place.tunnel, function, place.results_dir, *more)
    except OSError as error:
        unknown = RunStatus("", place.results_dir, State.UNKNOWN, detail=str(error))
        runs = [replace(unknown, id=run_id, name=name) for run_id, name in sorted(place.launched.items())]
    return [replace(run, tunnel=place.tunnel) for run in runs]


def _list_previous(tunnel: Tunnel | None, results_dir: str) -> list[RunStatus]:
    try:
        return [replace(run, tunnel=tunnel) for run in call(tunnel, query.list_previous, results_dir)]
    except OSError as error:
        print(f"The runs that were set aside in {results_dir} cannot be listed: {error}", file=sys.stderr)
        return []


def _former_dir(run: RunStatus) -> str:
    """Where a run lay before it was set aside."""
    return run.dir.replace(f"/{SET_ASIDE}/", "/").rpartition(".")[0]


def _named(word: str, runs: list[RunStatus]) -> list[RunStatus]:
    word, path = word.rstrip("/"), os.path.abspath(word)
    exact = [run for run in runs if word in (run.id, run.job_id) or path == run.dir]
    found = exact or [run for run in runs if word == run.name or run.id.startswith(word + "/")]
    found = found or [run for run in runs if run.dir.startswith(path + "/")]
    if not found and any(character in word for character in "*?["):
        patterns = (word, f"*/{word}")
        found = [run for run in runs if any(fnmatch.fnmatchcase(run.id, pattern) for pattern in patterns)]
    elif not found:
        found = [run for run in runs if word in run.id]
        found = [run for run in found if not (is_pending(run.id) or run.previous)] or found
        if names_previous(word):  # .1 is also a part of .10
            found = [run for run in found if run.id.endswith(word)] or found
        if len(found) > 1:  # children bear their parents' labels
            found = [run for run in found if not run.origin] or found
        if len(found) > 1:
            raise Refused(Problem(word, f"is part of {len(found)} ids: {_ids(found)}. Use '*{word}*' to mean all."))
    if not found:
        hint = did_you_mean(word, {*(run.name for run in runs), *(run.id for run in runs[:500])})
        if not hint and ("://" in word or os.path.isabs(word)):
            hint = " A store can be named only to status, logs, show, fetch, results, diff, after, fork and rm."
        raise Refused(Problem(word, f"no such run or experiment.{hint or ' `launcher status` lists them.'}"))
    return found


def _ids(runs: list[RunStatus]) -> str:
    return some([run.id for run in runs], most=6)
