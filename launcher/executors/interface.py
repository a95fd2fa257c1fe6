"""What an executor does at submission, and inside a scheduler's job. Its face at planning is in requests.py."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import field
from typing import TYPE_CHECKING, Any, Callable, Optional, Protocol

from launcher.base.bell import Bell
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem
from launcher.runs.folder import Attempt, Launch, Owner
from launcher.runs.spec import RunSpec
from launcher.runs.status import Presence, RunStatus
from launcher.runs.sweep import SweepFolder

if TYPE_CHECKING:
    from launcher.hardware.facts import Machine
    from launcher.runs.packs import PackFolder
    from launcher.worker.command.prepare import Placement
    from launcher.worker.shell.request import Shell

# Takes a task's index and who will run it. False if another command was first.
Claim = Callable[[int, Owner], bool]
# An executor rings this when runs have probably ended, so that whoever follows them need not wait for a poll.
news = Bell()


@dataclass(frozen=True)
class Advance:
    """What an executor calls as its runs go on."""

    sweep: Callable[[SweepFolder, Optional[Attempt]], None]  # with the attempt that has just ended one of its runs
    stages: Callable[[str, Launch], None]  # with the results folder, once that run has ended, saved or scored


@dataclass(frozen=True)
class Traits:
    # Runs wait in a scheduler's queue, and execute on nodes that cannot be looked at beforehand. A run may have
    # several nodes, and a launch returns once it has submitted.
    is_scheduler: bool = False
    starts_ranks: bool = False  # else torchrun does
    runs_images: bool = False  # the worker itself is started in job.container
    is_serial: bool = False  # one run at a time, so it needs no snapshot and its output is shown as it comes
    shares_gpus: bool = False  # cluster.jobs_per_gpu puts several runs on one card
    held_back: str = "The site's submit limit holds back {runs}; the others send them as they end."  # of a backlog
    job_noun: str = "job"  # what messages call the scheduler's jobs


@dataclass(frozen=True)
class Terms:
    """What others need to know of the executor's own part of a RunSpec."""

    worker_python: Optional[str] = None  # None: the one that submits
    has_setup: bool = False  # lines that run first may change PATH and what can be imported
    max_parallel: Optional[int] = None
    is_packed: bool = False  # it shares a scheduler's job with others, and starts its own ranks
    price_share: float = 1.0  # of the price of its hardware, where it shares that


@dataclass(frozen=True)
class Task:
    """A run that is to be launched."""

    spec: RunSpec
    id: str
    launch: int
    workdir: str  # a folder that exists before the job starts


@dataclass(frozen=True)
class Submission:
    """One request to the executor, as data. It may hold many runs."""

    members: tuple[int, ...]  # indices of the tasks that it was rendered from
    text: str = ""  # what a dry run shows
    details: dict[str, Any] = field(default_factory=dict)  # the executor's own, as JSON
    allocations: int = 0  # how many jobs of `text` its members would share, if they are packed


@dataclass(frozen=True)
class PackJob:
    """A scheduler's job that takes runs from a pack's list, or is queued to."""

    id: str
    is_running: bool
    why: Optional[str] = None  # it is not running


@dataclass(frozen=True)
class CheckResult:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def share(limit: Optional[int], sizes: list[int]) -> list[Optional[int]]:
    """Split max_parallel among submissions by their size. Each gets at least one."""
    if limit is None or limit >= sum(sizes):
        return [None] * len(sizes)
    shares = [1] * len(sizes)
    for _ in range(limit - len(sizes)):
        shares[max(range(len(sizes)), key=lambda index: sizes[index] / shares[index])] += 1
    return list(shares)


class Executor(Protocol):
    """These are called on the machine that holds the results folder. The tasks of one call share that folder.

    An executor derives from this. The defaults are those of one with no queue limit, no packs and nothing to add.
    """

    traits: Traits

    def terms(self, spec: RunSpec) -> Terms:
        return Terms()

    def warmed_up(self) -> AbstractContextManager[None]:
        """Get ready for a submission that may follow inside the block."""
        return nullcontext()

    @abstractmethod
    def inspect(self, question: dict[str, str]) -> "Machine":
        """Describe where runs would execute. The question comes from the executor's Requests."""

    @abstractmethod
    def check_fit(self, specs: list[RunSpec], machine: "Optional[Machine]") -> CheckResult:
        """Whether each run, launched now or not, fits the machine. `machine` is what `inspect` has just said."""

    @abstractmethod
    def render(self, tasks: list[Task]) -> list[Submission]:
        """Writes and starts nothing. Equal tasks give equal submissions."""

    def check(self, submissions: list[Submission]) -> CheckResult:
        """Whether they would be taken. A problem's `run` is a member. Writes and starts nothing."""
        return CheckResult()

    def advice(self, specs: list[RunSpec], machine: "Optional[Machine]") -> list[str]:
        """Notes on how these runs, which are about to be launched, could cost or wait less."""
        return []

    def why_not_now(self, submissions: list[Submission]) -> Optional[str]:
        """Why this machine could hand over none of them just now, as when the queue is full."""
        return None

    @abstractmethod
    def submit(
        self, submissions: list[Submission], tasks: dict[int, Task], sweep: SweepFolder, claim: Claim
    ) -> Iterator[tuple[int, Optional[str]]]:
        """Claim each member that is still among `tasks`, and hand over those that were won.

        Yields each member that is now queued, with its scheduler's job id if there is one.
        """

    def send_backlog(self, sweep: SweepFolder, ending: Optional[Attempt]) -> None:
        """Hand over runs that `submit` had to hold back, as far as there is room now."""
        return None

    @abstractmethod
    def presence(self, results_dir: str, launch: Launch) -> Presence:
        """Whether the launch is still being carried out."""

    def jobs_of_pack(self, pack: "PackFolder", since: float) -> list[PackJob]:
        """The pack's live jobs. None is called gone on an answer from before the monotonic time `since`.

        Raises OSError if that cannot be told.
        """
        return []

    @abstractmethod
    def cancel(self, runs: list[RunStatus]) -> None:
        """Take runs out of the queue, or end them at once. They already bear their cancel marks."""

    @abstractmethod
    def nested(self, spec: RunSpec, placement: "Placement") -> "tuple[RunSpec, Placement]":
        """How a program that is itself a run's job starts `spec` on that run's hardware."""

    @abstractmethod
    def render_shell(self, shell: "Shell", spec: RunSpec) -> str:
        """What `open_shell` would ask for, as a dry run shows it."""

    @abstractmethod
    def open_shell(self, shell: "Shell", spec: RunSpec) -> int:
        """Get one node's share of the run's hardware, and call `worker.shell.session.attend` there.

        That has this process's input and output, and its exit code is returned. Says so if it has to wait, and holds
        nothing once it has returned or raised.
        """


class Allocation(Protocol):
    """A scheduler's job, seen from inside."""

    job_id: str

    def place(self, spec: RunSpec) -> "Optional[tuple[RunSpec, Placement]]":
        """The run as this node will execute it, and what it is given. None if the job is already being ended."""

    def seconds_left(self) -> Optional[int]: ...

    def stop_reason(self, caught: set[int], final: bool) -> Optional[str]:
        """Why the scheduler wants the job to stop, given the signals caught and whether the job has ended.

        One of cancelled, preempted, timeout and lost, or None if it does not.
        """

    def is_cancelled(self) -> bool:
        """Whether somebody has told the scheduler to end this job. Waits for the answer."""

    def keep_place(self, results_dir: str, command: str) -> None:
        """Come back later, if that command's children wait for room that only this job can wait for."""

    def requeue(self) -> None:
        """Queue the run's next attempt. Raises OSError if that cannot be done."""

    def release(self, *, cancelled: bool) -> None:
        """The run needs this job no longer."""
