"""Choose the runs that `rm` means, and have each machine list or remove its part."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.control import places, query
from launcher.control.places import Place
from launcher.host.cleaning import known, leftovers, removal
from launcher.host.cleaning.disk import Entry
from launcher.host.cleaning.known import Known
from launcher.host.stages.best import best_of, objective_value, scorers_by_parent, setting_of
from launcher.runs import states
from launcher.runs.pending import ParentRun, is_pending
from launcher.runs.spec import RunSpec, Storage, Tunnel
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.transport.calls import call, forward


@dataclass(frozen=True)
class Item:
    """An entry, and where it lies."""

    entry: Entry
    root: str  # a results folder, or a store
    tunnel: Tunnel | None = None
    is_chosen: bool = False  # it stays because the command says so


@dataclass(frozen=True)
class Candidate:
    run: RunStatus
    spec: RunSpec | None
    place: str  # its folder, or the URI of its generation
    storage: Storage | None = None  # the store that it was named by


@dataclass(frozen=True)
class Wish:
    keep_best: int | None
    states: Collection[State]
    only_checkpoints: bool
    with_store: bool


def in_folders(words: list[str], results_dir: str | None) -> tuple[list[Candidate], list[RunStatus]]:
    """The runs that these words name, and all runs beside them."""
    everything = [run for place in places.chosen(results_dir) for run in _removable(place)]
    runs = query.among(everything, words)
    return [Candidate(run, spec, run.dir) for run, spec in zip(runs, query.specs(runs), strict=True)], everything


def remove(named: list[Candidate], beside: list[RunStatus], wish: Wish, approved: list[Item] | None) -> list[Item]:
    """What would go and what stays. With `approved`, what went of those. Raises Refused."""
    kept = _spared_as_best(named, beside, wish) if wish.keep_best else {}
    items, groups = [], defaultdict(list)
    for index, one in enumerate(named):
        root = one.storage.uri or "" if one.storage else one.run.results_dir
        if index in kept:
            items.append(Item(Entry("run", one.run.id, (one.place,), kept[index]), root, one.run.tunnel, True))
        elif not (wish.keep_best and _follows_parent(one.run)) and (not wish.states or one.run.state in wish.states):
            groups[one.run.tunnel, root, one.storage].append(one)
    for (tunnel, root, storage), chosen in groups.items():
        try:
            _forward_credentials(tunnel, [one.spec for one in chosen])
            with_store = wish.with_store or bool(storage)
            others = _others(tunnel, root) + (_on_other_machines(tunnel) if with_store else [])
            asked = removal.Removal(
                "" if storage else root, storage or Storage(), [one.place for one in chosen], others,
                wish.only_checkpoints, with_store, may_restart=bool(wish.states),
            )  # fmt: skip
            entries = call(tunnel, removal.remove, asked, _approved_in(approved, tunnel, root))
        except OSError as error:
            entries = [Entry("run", one.run.id, (one.place,), str(error), has_failed=True) for one in chosen]
        items += [Item(entry, root, tunnel) for entry in entries]
    return items


def clean(results_dir: str | None, with_store: bool, approved: list[Item] | None) -> list[Item]:
    """What nothing needs. With `approved`, what went of those."""
    items, chosen = [], places.chosen(results_dir)
    for place in chosen:
        tunnel, root = place.tunnel, place.results_dir
        try:
            if tunnel and with_store:
                _forward_credentials(tunnel, query.specs(_removable(place)))
            ours = _approved_in(approved, tunnel, root)
            entries = call(tunnel, leftovers.clean, root, _others(tunnel, root), with_store, ours)
        except OSError as error:
            entries = [Entry("results folder", root, kept=str(error), has_failed=True)]
        items += [Item(entry, root, tunnel) for entry in entries]
    failed = {item.tunnel for item in items if item.entry.has_failed}
    for tunnel in {place.tunnel for place in chosen} - failed:
        everyone = (run for place in chosen if place.tunnel == tunnel for run in _removable(place))
        if not any(run.state in states.MAYBE_LIVE for run in everyone):
            entries = call(tunnel, leftovers.clean_environments, _approved_in(approved, tunnel, ""))
            items += [Item(entry, "", tunnel) for entry in entries]
    return items


def _removable(place: Place) -> list[RunStatus]:
    return query.list_place(place, removal.removable)


def _others(tunnel: Tunnel | None, root: str) -> list[Known]:
    """The runs of that machine's other results folders that were used from here."""
    host = tunnel and tunnel.host
    folders = {place.results_dir for place in places.known() if (place.tunnel and place.tunnel.host) == host}
    real = {folder if tunnel else known.real_path(folder): folder for folder in folders}
    real.pop(root if tunnel else known.real_path(root), None)
    return [run for folder in sorted(real.values()) for run in call(tunnel, known.read_all, folder)]


def _on_other_machines(tunnel: Tunnel | None) -> list[Known]:
    """The runs with a store on the other machines that were used from here."""
    return [
        replace(run, place=f"{place.tunnel.host if place.tunnel else 'localhost'}:{run.place}")
        for place in places.known()
        if (place.tunnel and place.tunnel.host) != (tunnel and tunnel.host)
        for run in call(place.tunnel, known.read_all, place.results_dir)
        if run.storage.uri
    ]


def _approved_in(approved: list[Item] | None, tunnel: Tunnel | None, root: str) -> list[Entry] | None:
    return None if approved is None else [one.entry for one in approved if (one.tunnel, one.root) == (tunnel, root)]


def _forward_credentials(tunnel: Tunnel | None, specs: Sequence[RunSpec | None]) -> None:
    """The far side asks the runs' stores, as it does at a launch."""
    given = [spec.environment for spec in specs if spec and "://" in (spec.storage.uri or "")]
    forward(tunnel, {name for each in given for name in (*each.forwarded.values(), *each.required)})


def _follows_parent(run: RunStatus) -> bool:
    """Whether a run is not ranked itself, but goes or stays with its parent."""
    return is_pending(run.id) or bool(run.origin and run.origin.is_scorer)


def _spared_as_best(named: list[Candidate], beside: list[RunStatus], wish: Wish) -> dict[int, str]:
    """Why `--keep-best` spares each run that it spares, by index. Scorers follow the runs that they scored."""
    scorers = scorers_by_parent({run.uid: run for run in beside}.values())
    experiments = defaultdict(list)
    for index, one in enumerate(named):
        is_half_removed = not one.run.name and not one.run.launch and one.run.state == State.CANCELLED
        if not (_follows_parent(one.run) or is_half_removed):
            experiments[one.run.tunnel, one.storage or one.run.results_dir, one.run.name].append(index)
    if named and all(_follows_parent(one.run) for one in named):
        raise Refused(Problem("--keep-best", "these runs go or stay with their parents. Name those instead."))
    kept = {}
    for indices in experiments.values():
        reasons = _ranked([named[index] for index in indices], scorers, wish)
        kept.update({index: why for index, why in zip(indices, reasons, strict=True) if why})
    return kept


def _ranked(runs: list[Candidate], scorers: dict[str, list[RunStatus]], wish: Wish) -> Iterator[str | None]:
    """For each run of one experiment, why it stays."""
    name, objectives = runs[0].run.name, {one.spec.reporting.objective for one in runs if one.spec}
    objective = next(iter(objectives), None)
    if objectives and (len(objectives) > 1 or not objective):
        fault = "have no job.objective" if None in objectives else "differ in their job.objective"
        fix = "Name the runs to remove instead"
        raise Refused(Problem("--keep-best", f"runs of {name} {fault}, so they cannot be ranked. {fix}."))
    metric = objective.metric if objective else ""
    ranked = [one for one in runs if one.run.state == State.COMPLETED and _reports(one.run, metric, scorers)]
    best = best_of([ParentRun(one.run, one.spec) for one in ranked], wish.keep_best or 0, scorers)
    if objective and not best:
        hint = did_you_mean(metric, {each for one in runs for each in one.run.metrics} - {metric})
        message = f"no completed run of {name} has a finite {metric}, so they cannot be ranked.{hint}"
        raise Refused(Problem("--keep-best", message))
    ranks = {setting_of(one.spec): rank for rank, one in enumerate(best, 1) if one.spec}
    unsettled = {setting_of(one.spec) for one in runs if one.spec and one.run.state in states.MAYBE_LIVE}
    for one in runs:
        run, setting = one.run, one.spec and setting_of(one.spec)
        if not setting:
            yield "its record cannot be read, so it cannot be ranked"
        elif setting in ranks:
            yield f"its setting is number {ranks[setting]} by {metric}"
        elif setting in unsettled:
            yield f"it is {run.state}" if run.state != State.COMPLETED else "a seed of its setting has not ended"
        elif run.state != State.COMPLETED:
            fix = f"Add --state {run.state} to remove it"
            yield None if run.state in wish.states else f"it is {run.state}, so it cannot be ranked. {fix}"
        else:
            yield None if _reports(run, metric, scorers) else f"it has no {metric}, so it cannot be ranked"


def _reports(run: RunStatus, metric: str, scorers: dict[str, list[RunStatus]]) -> bool:
    """Whether it has a value, be it that of a run that diverged."""
    return metric in run.metrics or objective_value(run, scorers) is not None
