"""Let the store have its say: completed there is skipped, a fresh heartbeat is live, and unreachable is refused."""

import functools
import os
import time
from collections import Counter
from dataclasses import replace
from typing import Optional

from launcher.base.problems import Problem, Refused
from launcher.host.backfill import is_behind
from launcher.host.code_changes import Freshness, by_code, freshness
from launcher.host.decision import LAUNCHING, Action, Decision, Intent
from launcher.host.earlier_hashes import found_in_stores
from launcher.host.lineage import is_outdated
from launcher.runs.folder import RunFolder, uid_of
from launcher.runs.spec import RunSpec
from launcher.runs.states import State
from launcher.runs.status import code_fields
from launcher.snapshots.versions import own_code
from launcher.storage import stored_runs
from launcher.storage.stores import open_store
from launcher.storage.stores.common import each
from launcher.storage.stores.protocol import Store
from launcher.worker.resume import newest_checkpoint
from launcher.worker.starting_point import NOTHING_TO_RESUME

_SAME_PLACE = "runs that differ only in this would share one place in the store. Add job.identity.include=[run_name]."


def with_store_state(runs: list[RunSpec], decisions: list[Decision], intent: Intent) -> list[Decision]:
    """Correct the decisions by what the runs' stores hold. Raises Refused if a store cannot be used."""
    opened = functools.cache(open_store)
    asked = {i: spec for i, spec in enumerate(runs) if spec.storage.uri and decisions[i].action in LAUNCHING}
    stores = {i: opened(spec.storage.uri or "", spec.storage.endpoint_url) for i, spec in asked.items()}
    decisions, behind = list(decisions), set()
    for i, (spec, decision) in enumerate(zip(runs, decisions)):
        if not (spec.storage.uri and decision.is_skipped_as_completed):
            continue
        if (decision.reread and decision.status.detail != "adopted") or is_behind(spec, decision.status):
            decisions[i] = replace(decisions[i], backfill=True)
            behind.add(opened(spec.storage.uri, spec.storage.endpoint_url))
    try:
        for store in {*stores.values(), *behind}:
            store.check(write=True)
        there = found_in_stores(asked, stores)
        answers = each(lambda i: _ask(stores[i], runs[i], decisions[i], intent), there)
    except OSError as error:
        raise Refused(Problem("storage.uri", f"{str(error).rstrip('.')}.")) from None
    for index, answer in zip(there, answers):
        decisions[index] = answer
    shared = Counter((stores[i].uri, stored_runs.run_key(runs[i])) for i in asked)
    for index, (spec, decision) in enumerate(zip(runs, decisions)):
        if index in stores and shared[stores[index].uri, stored_runs.run_key(spec)] > 1:
            decisions[index] = replace(decision, problem=("run_name", _SAME_PLACE))
        elif spec.storage.resume == "required" and _starts_from_nothing(spec, decision, stores.get(index)):
            decisions[index] = replace(decision, problem=("storage.resume", f"{NOTHING_TO_RESUME}."))
    return decisions


def _ask(store: Store, spec: RunSpec, decision: Decision, intent: Intent) -> Decision:
    key, status = stored_runs.run_key(spec), decision.status
    generation = stored_runs.newest_generation(store, key)
    stored = stored_runs.read_stored(store, key, generation)
    if stored is None:
        return replace(decision, generation=max(decision.generation, generation + (intent.rerun or decision.is_stale)))
    folder, uid = RunFolder(status.dir), uid_of(stored.uid, spec.name, stored.hash, generation)
    rerun = intent.rerun or is_outdated(spec.origin, stored.origin)
    ended = [attempt.worker for attempt in folder.attempts(status.attempt_count)]
    ran = code_fields(stored.code_ids)
    if stored.is_live(ended) and not spec.storage.take_over:
        host, age = stored.worker.host, max(0.0, time.time() - stored.heartbeat)
        detail = f"on {host}, heard from {age:.0f} s ago"
        fix = f"If {host} is gone, add storage.take_over=true, or wait {stored.fresh_for_s - age:.0f} s"
        live = replace(status, state=State.RUNNING, cause=None, detail=detail, metrics=stored.metrics, elsewhere=True)
        problem = ("--rerun", f"{status.id} is running {detail}. {fix}.") if rerun else None
        return Decision(Action.LIVE, replace(live, **ran), (f"it is running {detail}. {fix}",), problem)
    if decision.generation > generation:  # a --rerun of ours that has not reached the store yet
        return decision
    if rerun:
        return replace(decision, generation=generation + 1)
    today = own_code(intent.code, spec)
    is_completed, is_newer = stored.state == State.COMPLETED, decision.generation < generation
    if is_completed:
        done = replace(status, state=State.COMPLETED, cause=None, detail="adopted", metrics=stored.metrics, **ran)
        adopted = Decision(Action.ADOPT, done, generation=generation, uid=uid, code=stored.code)
        judged = by_code(adopted, stored.code, today, intent.rerun_stale)
        if judged.is_stale:
            return replace(judged, status=replace(done, uid=status.uid or uid), generation=generation + 1)
        if not decision.is_stale:
            return judged
    is_redone = is_newer or (is_completed and freshness(ran["code"] or "", today) == Freshness.FRESH)
    if decision.is_stale and not is_redone:
        return replace(decision, generation=generation + 1)
    if decision.is_stale or (status.launch and is_newer):
        note = "it was started afresh elsewhere, and goes on from the store"
        return Decision(Action.RERUN, status, (note,), generation=generation, uid=uid, code=stored.code)
    action = Action.CONTINUE if decision.action == Action.START else decision.action
    continued = replace(decision, action=action, generation=generation, uid=uid, code=stored.code or decision.code)
    return continued if status.attempt_count else by_code(continued, stored.code, today, intent.rerun_stale)


def _starts_from_nothing(spec: RunSpec, decision: Decision, store: Optional[Store]) -> bool:
    from launcher.storage.checkpoints.stored_checkpoints import list_checkpoints

    folder = RunFolder(decision.status.dir)
    if decision.action not in LAUNCHING or spec.files.init_from:
        return False
    if decision.action != Action.RERUN and (newest_checkpoint(spec, folder)[0] or os.path.isdir(folder.own("kept"))):
        return False
    prefix = f"{stored_runs.run_key(spec)}/{decision.generation}/checkpoints"
    return not (store and any(stored.complete for stored in list_checkpoints(store, prefix)))
