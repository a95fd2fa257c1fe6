"""What runs have spent and used, read from their machines and added up."""

from collections.abc import Iterable, Sequence

from launcher.base.frozen import dataclass
from launcher.base.grouping import grouped
from launcher.control import query
from launcher.host import usage
from launcher.host.usage import Asked, Spent
from launcher.runs.cost import money
from launcher.runs.packs import PackFolder
from launcher.runs.shares import Amount, Share
from launcher.runs.states import State
from launcher.runs.status import RunStatus
from launcher.transport.calls import call

LABELS = {
    Share.KEPT: "kept",
    Share.REDONE: "redone after a stop",
    Share.FAILED: "failed",
    Share.STOPPED: "stopped early",
    Share.LIVE: "still live",
    Share.IDLE: "idle slots",
}


@dataclass(frozen=True)
class Run:
    status: RunStatus
    spent: Spent


@dataclass(frozen=True)
class Total:
    hours: float
    gpu_hours: float
    known_cost: float
    priced_runs: int
    unpriced_runs: int

    @property
    def cost(self) -> float | None:
        return None if self.unpriced_runs else self.known_cost

    @property
    def cost_text(self) -> str:
        if not self.unpriced_runs:
            return money(self.known_cost)
        return f"{money(self.known_cost)} + unknown" if self.priced_runs else "unknown"

    def fraction_of(self, whole: "Total") -> float:
        """By GPU-hours, or by hours where no run had a GPU."""
        if whole.gpu_hours:
            return self.gpu_hours / whole.gpu_hours
        return self.hours / whole.hours if whole.hours else 0.0


def read(statuses: Sequence[RunStatus]) -> list[Run]:
    """The runs with what they have spent, in one call to each machine."""
    answers: dict[int, Spent] = {}
    for tunnel, indices in query.by_tunnel(list(statuses)).items():
        runs = [statuses[index] for index in indices]
        try:
            answers.update(zip(indices, call(tunnel, usage.spent, [_asked(run) for run in runs]), strict=True))
        except OSError as error:
            answers.update(dict.fromkeys(indices, Spent(problem=str(error))))
    return [
        Run(run, Spent(problem=run.detail) if run.state == State.UNKNOWN and not run.launch else answers[index])
        for index, run in enumerate(statuses)
    ]


def _asked(run: RunStatus) -> Asked:
    packs = tuple(PackFolder(run.results_dir, token) for token in run.packs)
    return Asked(run.dir, run.launch, run.attempt_count, run.state, run.gpu_hours, run.cost, packs)


def shares_shown(runs: Sequence[Run]) -> list[Share]:
    """All shares, but the idle one only if there are packed runs."""
    return [share for share in Share if share != Share.IDLE or any(run.status.packs for run in runs)]


def total(runs: Iterable[Run], *shares: Share) -> Total:
    """The sum of these shares, or of all."""
    parts = ([part for share, part in run.spent.shares.items() if not shares or share in shares] for run in runs)
    return _sum([sum(own, Amount()) for own in parts if own])


def saved(runs: Iterable[Run]) -> Total:
    """An estimate of what early stopping has saved."""
    return _sum([run.spent.saved for run in runs if run.spent.saved])


def saving_text(runs: Sequence[Run]) -> str:
    """A sentence on what early stopping has saved, or nothing."""
    part, spent = saved(runs), total(runs)
    if not part.hours:
        return ""
    unit, hours, used = (
        ("GPU-hours", part.gpu_hours, spent.gpu_hours) if part.gpu_hours else ("hours", part.hours, spent.hours)
    )
    price = f", and a cost of {part.cost_text}" if part.known_cost else ""
    return f"Early stopping saved about {hours_text(hours)} of {hours_text(hours + used)} {unit}{price}."


def _sum(amounts: Sequence[Amount]) -> Total:
    costs = [amount.cost for amount in amounts if amount.cost is not None]
    hours, gpu_hours = sum(amount.hours for amount in amounts), sum(amount.gpu_hours for amount in amounts)
    return Total(float(hours), float(gpu_hours), float(sum(costs)), len(costs), len(amounts) - len(costs))


def by_experiment(runs: Iterable[Run]) -> dict[str, list[Run]]:
    return grouped(runs, lambda run: run.status.name)


def hours_text(hours: float) -> str:
    """Hours to two places, unless that would show some as none."""
    return f"{hours:.2g}" if 0.0001 <= hours < 0.01 else "<0.0001" if 0 < hours < 0.0001 else f"{hours:.2f}"
