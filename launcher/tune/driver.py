"""The program of a tuning run: search, with each trial on the devices that this run was given."""

import os
import signal
from functools import partial
from typing import Optional

from launcher.base import records
from launcher.executors import registry
from launcher.hardware.gpus import find_gpus
from launcher.hardware.limits import usable_cpus
from launcher.runs.folder import RunFolder
from launcher.tune.progress import Progress
from launcher.tune.run_trial import SearchContext, Stopped, earlier_trial, run_trial
from launcher.tune.search import Result, search
from launcher.tune.specs import EARLIER, TIME_LIMIT, count_at, job_in, ranks_per_node
from launcher.tune.trial import Setting, Trial
from launcher.worker.command.environment import THREAD_COUNTS
from launcher.worker.command.prepare import Placement
from launcher.worker.outcome import YIELD_EXIT

_RESULT = "result.json"


def read_result(run_dir: str) -> Optional[Result]:
    return records.read(f"{run_dir}/{_RESULT}", Result)


def main() -> int:
    context = _read_context()
    tune, params, path = context.job.tune, context.job.program.params, f"{context.folder.path}/{_RESULT}"
    assert tune
    records.remove(path)
    max_workers = max(1, context.cpus // ranks_per_node(context.job))
    workers = min(count_at(params, tune.workers_key, 0), max_workers) if tune.workers_key else None
    start = Setting(max(1, count_at(params, tune.batch_key, 1)), workers)
    try:
        result = search(partial(_try, context), start, max_workers)
    except Stopped:
        print("stopped; the finished trials are kept", flush=True)
        return YIELD_EXIT
    records.write(path, result)
    return 0 if result.best else 1


def _try(context: SearchContext, setting: Setting) -> Trial:
    earlier = earlier_trial(context, setting)
    trial = earlier or run_trial(context, setting)
    context.progress.finished(trial, earlier=bool(earlier))
    return trial


def _read_context() -> SearchContext:
    env = os.environ
    folder, stop_file = RunFolder(env["LAUNCHER_RUN_DIR"]), env["LAUNCHER_STOP_FILE"]
    attempt = folder.attempt(int(env["LAUNCHER_ATTEMPT"]))
    launch = folder.launch(attempt.launch) if attempt else None
    if not (attempt and launch):
        raise OSError(f"cannot read the records in {folder.path}")
    job, caught = job_in(launch.spec()), []
    signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
    placement = Placement(attempt.devices, attempt.gpu_name, threads=_take_threads())
    job, placement = registry.executor(job.cluster.executor).nested(job, placement)
    uuids = tuple(gpu.uuid for gpu in find_gpus(env)[1] if gpu.uuid) if attempt.devices else ()
    cpus = min(filter(None, [job.resources.cpus, usable_cpus()]))
    orders = launch.spec().program.overrides
    progress = Progress(orders.get(TIME_LIMIT), env["LAUNCHER_METRICS_FILE"])
    earlier = tuple(f"{job.results_dir}/{run_id}" for run_id in orders.get(EARLIER, ()))

    def must_stop() -> bool:
        return bool(caught) or os.path.exists(stop_file)

    return SearchContext(job, folder, launch, placement, uuids, cpus, must_stop, progress, earlier)


def _take_threads() -> Optional[int]:
    """Unset and return the thread count that our worker set. Each trial's worker shares it among its ranks."""
    counts = {os.environ.get(name, "") for name in THREAD_COUNTS}
    if len(counts) > 1 or not min(counts).isdecimal():
        return None
    for name in THREAD_COUNTS:
        del os.environ[name]
    return int(min(counts))
