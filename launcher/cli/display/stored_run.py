"""What `launcher show` tells of a run in a store."""

import contextlib
import shlex
from typing import Any

from launcher.analysis.results import sources
from launcher.analysis.results.sources import Found
from launcher.base.frozen import dataclass
from launcher.base.problems import some
from launcher.cli.display import text
from launcher.cli.stores import stored_json
from launcher.config.hydra.quoting import quote
from launcher.config.values import flattened
from launcher.control import stored_history
from launcher.host.query import History
from launcher.plan.stages.parent_config import overrides_of
from launcher.runs.pending import ParentRun
from launcher.runs.spec import RunSpec
from launcher.runs.status import RunStatus
from launcher.storage.checkpoints.stored_checkpoints import list_checkpoints
from launcher.storage.stores import open_store
from launcher.storage.stores.common import join
from launcher.storage.stores.protocol import StoreError


@dataclass(frozen=True)
class Description:
    history: History
    listed: list[RunStatus]  # the whole store, in which its relatives are looked for
    fields: dict[str, Any]  # for --json
    facts: list[tuple[str, str | None]]


def describe(one: Found, endpoint_url: str | None) -> Description:
    store, record, spec = one.store, one.record, one.spec
    if not (store and record and spec):
        return Description(History([], []), [], stored_json(one), [("store", one.place)])
    saved = list_checkpoints(store, join(one.prefix, "checkpoints"))
    overrides = _overrides(one.run, spec, record.generation)
    fields = {
        **stored_json(one),
        "overrides": overrides,
        "checkpoints": [{key: getattr(each, key) for key in ("name", "step", "size", "complete")} for each in saved],
    }
    names = [each.name + ("" if each.complete else " (incomplete)") for each in reversed(saved)]
    # A child's overrides refer to its parent, so they are no command of their own.
    repeat = ("overrides", shlex.join(overrides)) if spec.origin else ("repeat", shlex.join(["launcher", *overrides]))
    facts = [
        ("store", one.place),
        ("hash", spec.hash),
        ("code", text.code_version(record.code) or "not recorded"),
        ("saved", f"{some(names, 8)} ({text.size(sum(each.size for each in saved))})" if saved else None),
        repeat,
    ]
    if spec.typed is None:
        facts.append(("", "These are only its program and params: the store has no record of its command."))
    history = stored_history.history(store, one.prefix, record, spec)
    return Description(history, [one.run, *_others(one, endpoint_url)], fields, facts)


def _overrides(run: RunStatus, spec: RunSpec, generation: int) -> list[str]:
    """The overrides that give this run on any machine."""
    if spec.typed is not None:
        words = [word for word in overrides_of(ParentRun(run, spec, generation)) if not word.startswith("zip=")]
    else:
        given = {f"job.{kind}": spec.identity.get(kind) for kind in ("script", "module", "command", "args")}
        words = ["job=script", *(f"{key}={quote(value)}" for key, value in given.items() if value)]
        words += [f"++job.params.{key}={quote(value)}" for key, value in flattened(run.params) if key]
        words.append(f"name={quote(run.name)}")
    return words + ([f"hardware.gpus={gpus}"] if (gpus := spec.identity.get("gpus")) else [])


def _others(one: Found, endpoint_url: str | None) -> list[RunStatus]:
    with contextlib.suppress(StoreError):  # the credentials may reach only this run's experiment
        root = open_store(one.root, endpoint_url)
        return [other.run for other in sources.read_store(root, without=[one.place])]
    return []
