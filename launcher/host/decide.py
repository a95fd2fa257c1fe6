"""Compare planned runs with what their results folder already holds."""

import functools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Callable, Optional

from launcher.base.codec import altered
from launcher.executors import registry
from launcher.host import earlier_hashes
from launcher.host.code_changes import by_code, code_that_ran
from launcher.host.decision import Action, Decision, Intent
from launcher.host.lineage import is_outdated
from launcher.host.parallel_read import read_each
from launcher.runs import states
from launcher.runs.folder import HASH_DIGITS, RECORDS, Attempt, Code, Launch, RunFolder, find_ids, ids_by_hash, new_id
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import BLANK, RunStatus, read_run
from launcher.snapshots.versions import own_code
from launcher.worker.command.arguments import leaves
from launcher.worker.outcome import file_says_complete

_OnDisk = Callable[[dict[int, RunSpec]], dict[int, Decision]]


def decide(runs: list[RunSpec], intent: Intent, *, with_commands: bool = False) -> list[Decision]:
    """Decide what to do about each run.

    Where a run goes by another hash than its own, its entry in `runs` is replaced with one that has that hash.
    """
    stored = functools.cache(ids_by_hash)

    def on_disk(specs: dict[int, RunSpec]) -> dict[int, Decision]:
        ids = {
            i: spec.run_name or stored(spec.results_dir, spec.name).get(spec.hash[:HASH_DIGITS])
            for i, spec in specs.items()
        }
        known = [(specs[i], run_id) for i, run_id in ids.items() if run_id]
        dirs = [f"{spec.results_dir}/{run_id}" for spec, run_id in known]
        decided = iter(read_each(dirs, lambda index: _decide(*known[index], intent)))
        return {
            i: next(decided) if ids[i] else Decision(Action.START, _unlaunched(spec, new_id(spec), intent.code))
            for i, spec in specs.items()
        }

    found = on_disk(dict(enumerate(runs)))
    try:
        _leave_taken_hashes(runs, found, on_disk)
        _take_earlier_hashes(runs, found, on_disk)
    except OSError:
        _asking_stores(runs, list(found.values()), intent)  # it has the better words for a store that cannot be used
        raise
    planned = {spec.hash[:HASH_DIGITS] for spec in runs}

    @functools.cache
    def unfinished(results_dir: str, name: str) -> dict[str, tuple[str, int]]:
        others = (run_id for digits, run_id in stored(results_dir, name).items() if digits not in planned)
        return dict(_unfinished_by_identity(results_dir, others))

    decisions = []
    for spec, decision in zip(runs, found.values()):
        others = unfinished(spec.results_dir, spec.name) if decision.action == Action.START else None
        twin = others.get(_without_gpus(spec.identity)) if others else None
        if twin:
            note = f"{twin[0]} is unfinished and differs only in its GPUs ({twin[1]}); this one starts from scratch"
            decision = replace(decision, notes=(note,))
        if decision.is_skipped_as_completed and _asks_for_more(spec, decision.status):
            decision = replace(decision, reread=True)
        decisions.append(decision)
    decisions = _asking_stores(runs, decisions, intent)
    if not with_commands:
        return decisions
    from launcher.host.preview import previewed

    return previewed(runs, decisions, intent.code)


def _asking_stores(runs: list[RunSpec], decisions: list[Decision], intent: Intent) -> list[Decision]:
    if not any(spec.storage.uri or spec.storage.resume == "required" for spec in runs):
        return decisions
    from launcher.host.store_state import with_store_state

    return with_store_state(runs, decisions, intent)


def _asks_for_more(spec: RunSpec, status: RunStatus) -> bool:
    if not (spec.reporting.metrics or spec.reporting.metrics_from or spec.reporting.objective):
        return False
    from launcher.host.reread import asks_for_more

    return asks_for_more(spec, status)


def _leave_taken_hashes(runs: list[RunSpec], found: dict[int, Decision], on_disk: _OnDisk) -> None:
    """Settle the runs whose folder is taken.

    A run whose hash belongs to one that got something different goes by a spare one.
    """
    fresh = {
        i: spec
        for i, spec in enumerate(runs)
        if found[i].action == Action.START and earlier_hashes.may_be_taken_in_store(spec)
    }
    taken = [i for i, decision in found.items() if decision.action == Action.TAKEN]
    in_store = earlier_hashes.read_from_stores(fresh)
    taken += [i for i, record in in_store.items() if earlier_hashes.differs_in_store(runs[i], record)]
    while taken:
        for index in taken:
            runs[index] = earlier_hashes.under_spare_hash(runs[index])
        found.update(on_disk({index: runs[index] for index in taken}))
        taken = [index for index in taken if found[index].action == Action.TAKEN]


def _take_earlier_hashes(runs: list[RunSpec], found: dict[int, Decision], on_disk: _OnDisk) -> None:
    """Look for runs under their earlier hashes.

    A run that is not stored under its hash goes by its earlier one, if it is stored under that.
    """
    unfound = {
        i: spec
        for i, spec in enumerate(runs)
        if spec.earlier_hash and (found[i].action == Action.START or found[i].problem)
    }
    if not unfound:
        return
    in_store = earlier_hashes.read_from_stores({i: spec for i, spec in unfound.items() if not found[i].problem})
    earlier = {i: earlier_hashes.under_earlier_hash(spec) for i, spec in unfound.items() if i not in in_store}
    decisions = on_disk(earlier)
    in_store = earlier_hashes.read_from_stores(
        {i: spec for i, spec in earlier.items() if decisions[i].action == Action.START}
    )
    used = {(spec.name, spec.run_name, spec.hash) for spec in runs}
    for index, spec in earlier.items():
        decision, record = decisions[index], in_store.get(index)
        if record and not earlier_hashes.is_proven_in_store(spec, record):
            decision = replace(decision, notes=(earlier_hashes.UNPROVEN,))
        is_on_disk = decision.action not in (Action.START, Action.TAKEN)
        is_there = not earlier_hashes.differs_in_store(spec, record) if record else is_on_disk
        if is_there and (spec.name, spec.run_name, spec.hash) not in used:
            used.add((spec.name, spec.run_name, spec.hash))
            runs[index], found[index] = spec, decision


def _unlaunched(spec: RunSpec, run_id: str, code: Optional[Code] = None) -> RunStatus:
    objective = spec.reporting.objective
    return altered(
        BLANK, id=run_id, results_dir=spec.results_dir, name=spec.name, executor=spec.cluster.executor,
        params=spec.program.params, metrics={}, objective=objective.metric if objective else None, origin=spec.origin,
        code=code and (own_code(code, spec).id if code.other_ids else code.id),
    )  # fmt: skip


def _decide(spec: RunSpec, run_id: str, intent: Intent) -> Decision:
    status, launch, attempt = read_run(spec.results_dir, run_id, registry.presence)
    if status.state == State.UNKNOWN:
        return Decision(Action.UNKNOWN, status)
    if status.state == State.PENDING and not status.launch:
        return _decide_foreign(spec, _unlaunched(spec, run_id), intent.rerun)
    if spec.origin and status.origin and spec.origin.command == status.origin.command != "":
        was_never_submitted = status.state == State.INTERRUPTED and not status.started
        if not was_never_submitted:  # several may advance a stage at once, and a child that failed must stay so
            return Decision(Action.LIVE if status.state in states.LIVE else Action.SKIP, status)
    if is_outdated(spec.origin, status.origin) and status.state not in states.LIVE:
        return Decision(Action.RERUN, status, ("its parent was started afresh",))
    changes = list(earlier_hashes.differences(spec, launch, status.state == State.COMPLETED)) if launch else []
    if changes and not spec.run_name:
        return Decision(Action.TAKEN, status)
    if status.state in states.LIVE and intent.rerun:
        return Decision(Action.LIVE, status, problem=("--rerun", f"{run_id} is {status.state}. Cancel it first."))
    if intent.rerun:
        return Decision(Action.RERUN, status)
    if launch and (changes or launch.run["hash"] != spec.hash):
        listed = "; ".join(list(_differences(launch.run["identity"], spec.identity)) or changes)
        fix = "Choose another run_name, or add --rerun to set the old run aside."
        return Decision(Action.SKIP, status, problem=("run_name", f"{run_id} holds a different run ({listed}). {fix}"))
    action = Action.CONTINUE if _may_go_on(spec, status, launch, attempt) else Action.SKIP
    if action == Action.SKIP and status.state in states.LIVE:
        return Decision(Action.LIVE, status)
    notes = tuple(_changes(spec, launch, attempt)) if launch and status.attempt_count else ()
    decision = Decision(action, status, notes, generation=launch.generation if launch else 1)
    return by_code(decision, code_that_ran(status, launch), own_code(intent.code, spec), intent.rerun_stale)


def _may_go_on(spec: RunSpec, status: RunStatus, launch: Optional[Launch], last: Optional[Attempt]) -> bool:
    """Whether to launch a stored run again.

    Of one that is paused or stopped, the contest decides, but it can resume a run only where that last ran. Elsewhere
    the run is launched, and its worker looks up the verdict before it starts the job.
    """
    terms, is_paused = spec.early_stop, status.cause == states.PAUSED and status.state == State.PENDING
    if terms and terms.resumes:
        return is_paused and status.launch == terms.resumes
    if terms and (is_paused or status.state == State.STOPPED):
        is_settled = launch and (launch.run.get("early_stop") or {}).get("contest") == terms.contest
        has_moved = status.executor != spec.cluster.executor or not can_resume_here(status.executor, last)
        return has_moved and (is_paused or (status.cause == "outranked" and not is_settled))
    return is_paused or status.state in (State.STOPPED, *states.RESUMABLE)


def can_resume_here(executor: str, last: Optional[Attempt]) -> bool:
    """Whether a run's stored launch holds on this machine. That of a pool names its own machine's GPUs."""
    return registry.executor(executor).traits.is_scheduler or bool(last and last.worker.host == os.uname().nodename)


def _decide_foreign(spec: RunSpec, status: RunStatus, rerun: bool) -> Decision:
    """Decide about a folder that we have no record of: missing, or left by whatever ran the job before us."""
    problem = _nesting(spec.results_dir, status.id)
    if problem:
        return Decision(Action.START, status, problem=("run_name", f"{problem}. Choose another name."))
    if rerun and os.path.isdir(status.dir):
        return Decision(Action.RERUN, status)
    when = spec.reporting.complete_when
    if when and file_says_complete(when, status.dir):
        return Decision(Action.ADOPT, replace(status, state=State.COMPLETED, detail="adopted"))
    return Decision(Action.START, status)


def _nesting(results_dir: str, run_id: str) -> Optional[str]:
    parent = run_id
    while parent:
        path = f"{results_dir}/{parent}"
        if os.path.lexists(path) and not os.path.isdir(path):
            return f"{path} is a file"
        if os.path.exists(f"{path}/{RECORDS}/launch-1.json"):
            return f"{run_id} would lie inside the run {parent}"
        parent = os.path.dirname(parent)
    inner = next(find_ids(results_dir, run_id + "/"), None)
    return f"{run_id} already holds the run {inner}" if inner else None


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    before, after = ({key: json.dumps(value) for key, value in leaves(identity)} for identity in (old, new))
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            yield f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}"


def _changes(spec: RunSpec, launch: Launch, attempt: Optional[Attempt]) -> Iterator[str]:
    if spec.included_files and not earlier_hashes.is_proven(spec, launch):
        yield earlier_hashes.UNPROVEN
    before = {mount["target"]: mount["source"] for mount in launch.run["environment"]["mounts"]}
    for mount in spec.environment.mounts:
        if before.get(mount.target, mount.source) != mount.source:
            yield f"{mount.target} was {before[mount.target]} at the last attempt, and is now {mount.source}"
    old, new = launch.run["resources"], spec.resources
    was = (old["gpu_name"] or (attempt and attempt.gpu_name) or "a GPU") if old["gpus"] else "no GPU"
    if bool(old["gpus"]) != bool(new.gpus) or (old["gpu_name"] and new.gpu_name and old["gpu_name"] != new.gpu_name):
        now = (new.gpu_name or "a GPU") if new.gpus else "no GPU"
        yield f"the hardware was {was} at the last attempt, and is now {now}"


def _without_gpus(identity: dict[str, Any]) -> str:
    return json.dumps({key: value for key, value in identity.items() if key != "gpus"}, sort_keys=True)


def _unfinished_by_identity(results_dir: str, ids: Iterator[str]) -> Iterator[tuple[str, tuple[str, int]]]:
    for run_id in ids:
        folder = RunFolder(f"{results_dir}/{run_id}")
        if not os.path.exists(folder.own("completed")):
            listing = folder.look()
            launch = folder.launch(listing.launch) if listing.attempt else None
            if launch:
                yield _without_gpus(launch.run["identity"]), (run_id, launch.run["identity"].get("gpus", 1))
