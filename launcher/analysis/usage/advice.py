"""The one change that would save most."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from launcher.analysis.usage.totals import Run, Total, by_experiment, total
from launcher.base.frozen import dataclass
from launcher.executors import registry
from launcher.host.usage import combined
from launcher.runs.shares import Share
from launcher.runs.states import MORE_MEMORY, State

_WORTH_SAYING = 0.05  # of the total
_LOW_USE, _GOOD_USE = 0.6, 0.9
_MOST_SHARING = 4
_HEADROOM = 1.5  # over a peak, which was only sampled
_GIB = 2**30
_NOT_LOST = (Share.KEPT, Share.STOPPED, Share.LIVE)
_REHEARSE = "try the job with `launcher rehearse` before a sweep"
_AGAINST_FAILURE = {
    "gpu_oom": "find a batch size that fits with `launcher tune`",
    "host_oom": MORE_MEMORY,
    "idle": "see in `launcher logs` what the job waited for, and shorten job.idle_timeout",
    "stalled": "see in `launcher logs` what the job waited for, and shorten job.stall_timeout",
    "no_progress": "save within job.max_runtime, and prove it with `launcher rehearse`",
}


@dataclass(frozen=True)
class Advice:
    kind: str  # redone, failed, idle, utilisation, host_memory, gpu_memory or none
    text: str
    fraction: float | None = None  # of the total, that it could save at most


def advise(runs: Sequence[Run]) -> Advice:
    """What would save most hours. Failing that, memory that was asked for and not used."""
    whole, experiments = total(runs), by_experiment(runs)
    savings = [*_redone(runs, whole), *_failed(runs, whole), *_idle(runs, whole)]
    savings += [advice for name, own in experiments.items() for advice in _low_use(name, own, whole)]
    best = max(savings, key=lambda advice: advice.fraction or 0.0, default=None)
    if best and (best.fraction or 0.0) >= _WORTH_SAYING:
        return best
    largest_first = sorted(experiments.items(), key=lambda item: -total(item[1]).fraction_of(whole))
    spare = next((advice for name, own in largest_first for advice in _spare_memory(name, own)), None)
    is_blind = whole.gpu_hours and not any(run.spent.used.sampled_s for run in runs)
    unseen = ", but the GPUs' utilisation is unknown" if is_blind else ""
    return spare or Advice("none", f"No change would save much{unseen}.")


def _redone(runs: Sequence[Run], whole: Total) -> Iterator[Advice]:
    fraction = total(runs, Share.REDONE).fraction_of(whole)
    if fraction:
        worst = max(runs, key=lambda run: total([run], Share.REDONE).fraction_of(whole))
        fix = f"save more often than every {_interval(worst.spent.longest_redone_s)}"
        if not any(run.spent.has_resumed for run in runs if run.status.name == worst.status.name):
            fix += ", and check with `launcher rehearse` that the job resumes, as no attempt did"
        yield Advice("redone", f"{fraction:.0%} was redone: {fix}.", fraction)


def _failed(runs: Sequence[Run], whole: Total) -> Iterator[Advice]:
    causes: dict[str, float] = defaultdict(float)
    for run in runs:
        if Share.FAILED in run.spent.shares:
            causes[run.status.cause or "crash"] += total([run], Share.FAILED).fraction_of(whole)
    if causes:
        cause, fraction = max(causes, key=causes.__getitem__), sum(causes.values())
        named = f"mostly {cause}" if len(causes) > 1 else cause
        fix = _AGAINST_FAILURE.get(cause, _REHEARSE)
        yield Advice("failed", f"{fraction:.0%} went to runs that failed ({named}): {fix}.", fraction)


def _idle(runs: Sequence[Run], whole: Total) -> Iterator[Advice]:
    packed = [run for run in runs if Share.IDLE in run.spent.shares]
    if not packed:
        return
    idle, gpus = total(packed, Share.IDLE), max(run.spent.pack_gpus for run in packed)
    in_use = round(gpus * (1 - idle.fraction_of(total(packed))))
    enough = max(1, in_use, *(run.spent.resources.gpus for run in packed))
    if not gpus:
        fix = "ask for smaller allocations with cluster.pack.cpus, or for fewer with cluster.pack.allocations"
    elif enough < gpus:
        fix = f"put more runs in one command, or, where jobs share nodes, set cluster.pack.gpus={enough}"
    else:
        fix = "ask for fewer with cluster.pack.allocations, or shorten cluster.setup"
    yield Advice("idle", f"{idle.fraction_of(whole):.0%} was idle in allocations: {fix}.", idle.fraction_of(whole))


def _low_use(name: str, runs: Sequence[Run], whole: Total) -> Iterator[Advice]:
    measured = [run for run in runs if run.spent.used.sampled_s and run.status.state != State.FAILED]
    used = combined([run.spent.used for run in measured])
    if used.gpu_use is None or used.gpu_use >= _LOW_USE:
        return
    fix = "find a better batch size and more loader workers with `launcher tune`"
    executors = {run.status.executor or registry.DEFAULT for run in runs if not run.status.is_packed}
    can_share = len(runs) > 1 and all(registry.executor(name).traits.shares_gpus for name in executors)
    if can_share and used.gpu_memory_bytes and used.gpu_capacity_bytes:
        room = min(used.gpu_capacity_bytes * _GOOD_USE / used.gpu_memory_bytes, 1 / max(used.gpu_use, 0.01))
        now = max(run.spent.jobs_per_gpu for run in measured)  # the figures are those of the whole card
        if (count := min(int(now * room), now * _MOST_SHARING, len(runs))) > now:
            fix = f"put {count} runs on a GPU with cluster.jobs_per_gpu={count}, or run `launcher tune`"
    fraction = total(measured, *_NOT_LOST).fraction_of(whole) * (1 - used.gpu_use / _GOOD_USE)
    yield Advice("utilisation", f"The GPUs of {name} were {used.gpu_use:.0%} busy: {fix}.", fraction)


def _spare_memory(name: str, runs: Sequence[Run]) -> Iterator[Advice]:
    """Advice on memory that was asked for and not used. Only a completed run is sure to have reached its peak."""
    done = [run for run in runs if run.status.state == State.COMPLETED]
    used = combined([run.spent.used for run in runs])
    host = min((run.spent.resources.memory_bytes or 0 for run in done if run.spent.used.host_memory_bytes), default=0)
    if used.host_memory_bytes and 2 * (enough := _enough_gib(used.host_memory_bytes)) * _GIB <= host:
        seen = f"{name} used at most {used.host_memory_bytes / _GIB:.1f} of the {host / _GIB:.0f} GiB that it asked for"
        yield Advice("host_memory", f"{seen}: with hardware.memory={enough}GiB, more runs fit and they wait less.")
    vram = min((run.spent.resources.vram_bytes or 0 for run in done if run.spent.used.gpu_memory_bytes), default=0)
    if used.gpu_memory_bytes and 2 * _enough_gib(used.gpu_memory_bytes) * _GIB <= vram:
        seen = f"{name} used at most {used.gpu_memory_bytes / _GIB:.1f} of its GPU's {vram / _GIB:.0f} GiB"
        yield Advice("gpu_memory", f"{seen}: price a smaller GPU, or a larger batch, with `launcher tune`.")


def _enough_gib(peak_bytes: int) -> int:
    return math.ceil(peak_bytes * _HEADROOM / _GIB)


def _interval(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1.0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
