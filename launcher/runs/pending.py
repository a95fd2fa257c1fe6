"""The records of a stage's children that do not exist yet.

A child's identity may depend on how its parents end, so until then a *pending child* stands in for it:

    NAME-STAGE/.pending/<label>-<key>/
        pending.json     its stage, and what it waits for
        drafts.json      the RunSpec that it would start, for each parent that it may get
        parents.jsonl    where it waits for a whole stage: those runs, a blank line, and what scores them
        <command>/       how far it has got. A repeated command begins again in a folder of its own
    .launcher/waiters/<run>/   a file for each pending child that this run's worker is to advance
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import Any, Optional

from launcher.base import codec, records
from launcher.base.codec import Word
from launcher.base.frozen import dataclass
from launcher.base.process import Process
from launcher.runs.folder import HASH_DIGITS, RECORDS, Budget, Code, Launch
from launcher.runs.spec import Notify, Objective, RunSpec
from launcher.runs.states import State
from launcher.runs.status import RunStatus

PENDING = ".pending"
SCORER = "scorer"  # the key of a node that scores a parent
ABOUT_TO_START = "about to start; if it does not, `launcher wait` starts it"
WAITERS = f"{RECORDS}/waiters"


class Each(Word):
    RUN = "run"
    CHECKPOINT = "checkpoint"
    SWEEP = "sweep"


@dataclass(frozen=True)
class Stage:
    name: str
    each: Each = Each.RUN
    every: Optional[int] = None
    best: Optional[int] = None
    allow_failed: int = 0
    step: Optional[int] = None  # only this checkpoint
    needs_checkpoint: bool = False
    borrows_checkpoint: bool = False  # its parents save none, and pass on the one that they were given
    objective: Optional[Objective] = None  # of `best`: the command's, which may not be what its parents were run with

    @property
    def awaits_all(self) -> bool:
        return bool(self.best) or self.each == Each.SWEEP

    def chosen_steps(self, steps: Iterable[int], start: int = 0) -> list[int]:
        """Those of a run's checkpoints that get a child. `start` is the step at which the run began."""
        chosen, last = [], start
        for step in sorted(steps):
            if step == self.step or (self.step is None and (not self.every or step - last >= self.every)):
                chosen.append(last := step)
        return chosen


@dataclass(frozen=True)
class Node:
    """A run, or a pending child, which stands for the runs that it starts."""

    id: str
    key: str = ""  # by which the drafts of its children are found


@dataclass(frozen=True)
class ParentRun:
    status: RunStatus
    spec: Optional[RunSpec] = None
    generation: int = 1


@dataclass(frozen=True)
class Draft:
    """A child's RunSpec, short of what only its parent's ending can tell."""

    key: str
    spec: RunSpec
    code: Optional[Code] = None


@dataclass(frozen=True)
class Drafts:
    by_parent: dict[str, Draft]  # by the parent's key; "" for a child of the whole stage


@dataclass(frozen=True)
class Pending:
    id: str
    name: str  # the experiment
    stage: Stage
    rule: str  # equal for those that differ only in their parents
    awaited: str  # its parents, in words
    executor: str
    parent: Optional[Node] = None  # None: it waits for a whole stage
    family: Optional[str] = None  # as in Origin
    params: dict[str, Any] = field(default_factory=dict)
    elsewhere: dict[str, ParentRun] = field(default_factory=dict)  # by id: ended parents outside its results folder
    command: str = ""  # the token of the sweep record
    owner: Optional[Process] = None  # that command
    rerun: bool = False
    rerun_stale: bool = False
    budget: Optional[Budget] = None
    notify: Optional[Notify] = None  # it is a notice: see host/stages/notices.py


@dataclass(frozen=True)
class PlannedChild:
    pending: Pending
    drafts: Drafts
    parents: tuple[Node, ...]
    scorers: tuple[Node, ...] = ()  # whose results may hold the objective


@dataclass(frozen=True)
class PendingFolder:
    path: str
    record: Pending

    def own(self, name: str) -> str:
        return f"{self.path}/{self.record.command}/{name}"

    def marks(self) -> list[str]:
        """What the command's folder holds: `done`, `cancel`, `failed`, `put-off`, `cursor`, and a note a child."""
        try:
            return os.listdir(self.own(""))  # unlike a stat, a listing is fresh on NFS
        except FileNotFoundError:
            return ["done"]  # a later command has taken over

    def is_done(self) -> bool:
        return "done" in self.marks()

    def started(self) -> list[Node]:
        notes = sorted((name for name in self.marks() if name.endswith(".child")), key=lambda name: (len(name), name))
        return list(dict.fromkeys(filter(None, (records.read(self.own(name), Node) for name in notes))))

    def parent_ids(self) -> list[str]:
        """Of a child that waits for a whole stage."""
        listed = records.read_text(f"{self.path}/parents.jsonl").partition("\n\n")[0]
        return [json.loads(line)[0] for line in listed.splitlines() if line]

    def drafts(self) -> dict[str, Draft]:
        found = records.read(f"{self.path}/drafts.json", Drafts)
        return found.by_parent if found else {}


def open_pending(root: str, pending_id: str) -> Optional[PendingFolder]:
    record = records.read(f"{root}/{pending_id}/pending.json", Pending)
    return PendingFolder(f"{root}/{pending_id}", record) if record else None


def open_each(root: str, ids: Iterable[str]) -> Iterator[PendingFolder]:
    """Those of these pending children that have a record. Each is read only when its turn comes."""
    return filter(None, (open_pending(root, pending_id) for pending_id in ids))


def is_pending(run_id: str) -> bool:
    return f"/{PENDING}/" in run_id


def has_given_way(run: RunStatus) -> bool:
    """Whether this is a pending child that has started all its runs."""
    return run.state == State.COMPLETED and is_pending(run.id)


def pending_ids(root: str, name: Optional[str] = None) -> list[str]:
    """The pending children of one experiment, or of all."""
    names = [name] if name else records.listing(root) if os.path.isdir(f"{root}/{WAITERS}") else []
    return [f"{name}/{PENDING}/{entry}" for name in names for entry in records.listing(f"{root}/{name}/{PENDING}")]


def add_waiter(root: str, awaited_id: str, pending_id: str) -> None:
    folder = f"{root}/{WAITERS}/{digest(awaited_id)}"
    with contextlib.suppress(FileExistsError, PermissionError):
        os.makedirs(folder)
        common = os.stat(f"{root}/{WAITERS}")  # in a group's results folder, others may wait for this run too
        os.chmod(folder, common.st_mode)
        os.chown(folder, -1, common.st_gid)
    if not os.path.exists(f"{folder}/{digest(pending_id)}"):
        records.write_bytes(f"{folder}/{digest(pending_id)}", os.fsencode(pending_id))


def remove_waiter(root: str, awaited_id: str, pending_id: str) -> None:
    records.remove(f"{root}/{WAITERS}/{digest(awaited_id)}/{digest(pending_id)}")


def waiters(root: str, awaited_id: str) -> list[str]:
    folder = f"{root}/{WAITERS}/{digest(awaited_id)}"
    names = (name for name in records.listing(folder) if "." not in name)
    return list(filter(None, (records.read_text(f"{folder}/{name}") for name in names)))


def commands_of(root: str, launch: Launch) -> set[str]:
    """The commands whose stages this run belongs to, as a parent or as a child."""
    waiting = open_each(root, waiters(root, launch.id))
    return {(launch.run.get("origin") or {}).get("command", ""), *(each.record.command for each in waiting)} - {""}


def digest(*values: Any) -> str:
    return hashlib.sha256(codec.dumps(values).encode()).hexdigest()[:HASH_DIGITS]
