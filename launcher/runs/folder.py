"""A run's folder and the records in it.

    .launcher/launch-K.json      what the Kth command that took the run asked for, and who carries it out
    .launcher/launch-K.MARK      `cancel` and `kill` ask that launch to stop; `waiting` says what it waits for
    .launcher/attempt-N/         attempt.json, log, and the stop file
    .launcher/completed          an empty file, so that no damage to a record can undo finished work

Launches and attempts are only ever added, each by an exclusive create. That is what settles every race.
"""

import errno
import os
import zlib
from collections.abc import Iterator
from dataclasses import field
from typing import Any, Optional

from launcher.base import codec, records
from launcher.base.frozen import dataclass
from launcher.base.process import Process
from launcher.runs.spec import RunSpec
from launcher.runs.states import State

RECORDS = ".launcher"
REHEARSALS = f"{RECORDS}/rehearsals"  # below a results folder
SET_ASIDE = ".previous"  # beside the runs of an experiment
HASH_DIGITS = 12
OLD_CODE = "old-"
# Where the disk has no room for a mark, the launch's record is given one of these modification times instead.
_MARK_TIMES = {"cancel": 1_000_002, "kill": 1_000_004}


@dataclass(frozen=True)
class SlurmTask:
    token: str  # names the submission
    index: int
    uid: int
    cluster: Optional[str] = None


@dataclass(frozen=True)
class JobIndex:
    namespace: str
    name: str
    index: int


@dataclass(frozen=True)
class Owner:
    """Who will start a pending run: a dispatcher, or a scheduler once that process has submitted it."""

    process: Process
    heartbeat: str  # a file whose age tells other machines whether that process lives
    slurm: Optional[SlurmTask] = None
    pack: Optional[str] = None  # the token of the list on which the run stands
    job: Optional[JobIndex] = None


@dataclass(frozen=True)
class Code:
    digest: str
    commit: Optional[str] = None
    dirty: Optional[bool] = None
    snapshot: Optional[str] = None  # the folder that stands in for the project
    id: str = ""  # see snapshots/versions.py. The first release recorded none
    other_ids: tuple[tuple[str, ...], ...] = ()  # of a batch: an entry and an id, where its runs differ
    old_verdicts: tuple[tuple[str, ...], ...] = ()  # of a batch: an old label, an id, and `fresh` or `stale`
    earlier: tuple[str, ...] = ()  # of a run: the ids that its attempts before this launch ran

    @property
    def shown_id(self) -> str:
        """The id, or else a label made of what the first release recorded, which is never equal to an id."""
        recorded = os.path.basename(self.snapshot or "") or self.digest
        return self.id or (recorded and OLD_CODE + recorded[:8])


@dataclass(frozen=True)
class Budget:
    left: float  # when the command was given
    ledger: str  # the folder in which its attempts note what they spend


@dataclass(frozen=True)
class Launch:
    number: int
    id: str
    created: float
    run: dict[str, Any]  # a RunSpec, decoded only on demand because status reads thousands
    code: Optional[Code] = None
    owner: Optional[Owner] = None
    generation: int = 1  # in the store
    adopted: Optional[dict[str, Any]] = None  # the metrics of a folder that was complete before we knew it
    budget: Optional[Budget] = None  # its sweep's
    sweep: Optional[str] = None  # the token of its sweep record
    uid: str = ""
    uses: tuple[str, ...] = ()  # see base/records.py
    packs: tuple[str, ...] = ()  # the token of each launch's pack, up to this one

    def spec(self) -> RunSpec:
        return codec.decode(RunSpec, self.run)


@dataclass(frozen=True)
class Usage:
    """What an attempt's job used on the worker's machine. None is unknown."""

    gpu_use: Optional[float] = None  # from 0 to 1: the mean over time and over its GPUs
    sampled_s: float = 0.0  # the time that this mean covers
    gpu_memory_bytes: Optional[int] = None  # the peak of the fullest GPU
    gpu_capacity_bytes: Optional[int] = None  # of that GPU
    host_memory_bytes: Optional[int] = None  # the peak


@dataclass(frozen=True)
class Attempt:
    number: int
    launch: int
    worker: Process
    started: float
    state: State = State.RUNNING
    ended: Optional[float] = None
    cause: Optional[str] = None
    exit_code: Optional[int] = None
    warned: Optional[str] = None  # why the job was told to stop
    slurm_job_id: Optional[str] = None
    retry: bool = False  # the owner will start another attempt
    detail: Optional[str] = None
    command: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    gpu_name: Optional[str] = None
    gpus: int = 0  # over all nodes
    hourly: Optional[float] = None  # the price of them all
    earlier_gpu_hours: float = 0.0
    earlier_cost: Optional[float] = 0.0
    halvings: int = 0  # of the batch size
    resumed_from: Optional[str] = None
    metrics: dict[str, Any] = field(default_factory=dict)  # the last value of each, over all attempts
    first: dict[str, float] = field(default_factory=dict)  # the step and the epoch that it first reported
    resumed_saved_at: Optional[float] = None  # when the checkpoint that it resumed was saved; 0 if none of the run's
    usage: Optional[Usage] = None
    is_excused: bool = False  # it had saved when its allocation ended, so it uses up no retry

    def has_ended_launch(self, launch: int) -> bool:
        """Whether it belongs to that launch, and has ended with no other attempt to follow."""
        return self.launch == launch and self.state != State.RUNNING and not self.retry


@dataclass(frozen=True)
class Listing:
    """One look at a run's records."""

    launch: int
    attempt: int
    names: frozenset[str]

    @property
    def completed(self) -> bool:
        return "completed" in self.names

    def marked(self, mark: str) -> bool:
        return f"launch-{self.launch}.{mark}" in self.names


@dataclass(frozen=True)
class RunFolder:
    path: str

    def own(self, name: str) -> str:
        return f"{self.path}/{RECORDS}/{name}"

    def of_launch(self, launch: int, suffix: str = "json") -> str:
        return self.own(f"launch-{launch}.{suffix}")

    def attempt_dir(self, attempt: int) -> str:
        return self.own(f"attempt-{attempt}")

    def of_attempt(self, attempt: int, name: str = "attempt.json") -> str:
        return f"{self.attempt_dir(attempt)}/{name}"

    def look(self) -> Listing:
        try:
            names = os.listdir(self.own(""))
        except (FileNotFoundError, NotADirectoryError):
            names = []
        launch = attempt = 0
        for name in names:
            if name.startswith("attempt-") and name[8:].isdigit():
                attempt = max(attempt, int(name[8:]))
            elif name.startswith("launch-") and name.endswith(".json") and name[7:-5].isdigit():
                launch = max(launch, int(name[7:-5]))
        if launch and "completed" not in names:
            names += [f"launch-{launch}.{mark}" for mark in self._marks_in_time(launch)]
        return Listing(launch, attempt, frozenset(names))

    def launch(self, number: int) -> Optional[Launch]:
        return records.read(self.of_launch(number), Launch) if number else None

    def attempt(self, number: int) -> Optional[Attempt]:
        return records.read(self.of_attempt(number), Attempt) if number else None

    def last_launch(self) -> Optional[Launch]:
        return self.launch(self.look().launch)

    def last_attempt(self) -> Optional[Attempt]:
        return self.attempt(self.look().attempt)

    def attempts(self, up_to: int) -> list[Attempt]:
        return [attempt for attempt in map(self.attempt, range(1, up_to + 1)) if attempt]

    def last_seen(self, attempt: Attempt) -> float:
        """When an attempt ended, or else its last heartbeat."""
        try:
            return attempt.ended or os.stat(self.of_attempt(attempt.number)).st_mtime
        except OSError:
            return attempt.started

    def claim(self, launch: Launch) -> bool:
        os.makedirs(self.own(""), exist_ok=True)
        return records.create(self.of_launch(launch.number), launch)

    def mark(self, launch: int, mark: str, why: str = "") -> None:
        try:
            with open(self.of_launch(launch, mark), "w", encoding="utf-8") as file:
                file.write(why)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or mark not in _MARK_TIMES:
                raise
            if not self.is_marked(launch, mark):
                os.utime(self.of_launch(launch), (_MARK_TIMES[mark],) * 2)

    def is_marked(self, launch: int, mark: str) -> bool:
        return os.path.exists(self.of_launch(launch, mark)) or mark in self._marks_in_time(launch)

    def _marks_in_time(self, launch: int) -> tuple[str, ...]:
        try:
            modified = os.stat(self.of_launch(launch)).st_mtime
        except OSError:
            return ()
        return {_MARK_TIMES["cancel"]: ("cancel",), _MARK_TIMES["kill"]: ("cancel", "kill")}.get(int(modified), ())

    def why(self, launch: int, mark: str) -> Optional[str]:
        try:
            with open(self.of_launch(launch, mark), encoding="utf-8", errors="replace") as file:
                return file.read() or None
        except FileNotFoundError:
            return None


def is_compared(results_dir: str, launch: Launch) -> bool:
    """Whether early stopping may apply to it: by its own command, or by a later one that found it live."""
    moved = RunFolder(f"{results_dir}/{launch.id}").of_launch(launch.number, "contest")
    return bool(launch.run.get("early_stop")) or os.path.exists(moved)


def uid_of(uid: str, name: str, run_hash: str, generation: int) -> str:
    """What stays the same over a run's attempts and machines, and is new after --rerun. Old records lack one."""
    return uid or f"{run_hash[:HASH_DIGITS]}{zlib.crc32(os.fsencode(name)):08x}{generation}"


def new_id(spec: RunSpec) -> str:
    """The id, which is the path below results_dir, that a run gets if it has no folder yet."""
    return spec.run_name or f"{spec.name}/{spec.label}-{spec.hash[:HASH_DIGITS]}"


def ids_by_hash(results_dir: str, name: str) -> dict[str, str]:
    entries = reversed(records.listing(f"{results_dir}/{name}"))
    return {entry.rpartition("-")[2]: f"{name}/{entry}" for entry in entries if not entry.startswith(".")}


def find_ids(results_dir: str, below: str = "") -> Iterator[str]:
    return (path for path, is_run in _walk(results_dir, below) if is_run)


def folders_above_runs(results_dir: str) -> list[str]:
    """The results folder, its experiments, and the folders between those and their runs."""
    return [results_dir, *(f"{results_dir}/{path}" for path, is_run in _walk(results_dir, "") if not is_run)]


def _walk(results_dir: str, below: str) -> Iterator[tuple[str, bool]]:
    """The folders down to the runs, each as its path from the results folder and whether it is a run."""
    try:
        with os.scandir(f"{results_dir}/{below}") as scan:
            entries = sorted((e.name, e.is_symlink()) for e in scan if not e.name.startswith(".") and e.is_dir())
    except FileNotFoundError:
        return
    for name, is_link in entries:
        if os.path.exists(f"{results_dir}/{below}{name}/{RECORDS}/launch-1.json"):
            yield below + name, True
        elif not (is_link and below):  # an experiment may be a link to another disk; deeper links could loop
            yield below + name, False
            yield from _walk(results_dir, f"{below}{name}/")
