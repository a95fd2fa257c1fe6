"""Run one batch of a Hydra sweep, as many jobs at once as can be leased."""

import contextlib
import logging
import os
import selectors
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig

from launcher.executors.pool.leases import Leases
from launcher.executors.pool.placement import Demand, Placer
from launcher.gpu_pool.app import describe_app, request
from launcher.gpu_pool.live_job import Ending, Job
from launcher.worker.processes.tree import MARKER

log = logging.getLogger(__name__)

_RETRY_S = 0.2  # others do not tell us when they release a device


def launch(
    demand: Demand, task: Any, context: HydraContext, config: DictConfig, batch: Sequence[Sequence[str]], first: int
) -> list[JobReturn]:
    begin_batch(config)
    pool = f"GPUs {','.join(demand.cluster.devices)}" if demand.resources.gpus else "CPUs"
    log.info(f"Launching {len(batch)} jobs on {pool}")
    app = describe_app(task)
    waiting = deque(enumerate(batch, first))
    results: dict[int, JobReturn] = {}
    ready, said = b"", None
    with _placer() as placer, running_jobs() as running:
        while waiting or running.get_map():
            if waiting:
                number, overrides = waiting[0]
                # Composed before a device is taken, while the jobs before it run.
                ready = ready or request(app, task, context, config, overrides, number)
                if placed := placer.place(demand):
                    placement, lease = placed
                    where = f" (GPU {','.join(placement.devices)})" if placement.devices else ""
                    log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}{where}")
                    with contextlib.closing(lease):
                        running.register(Job(ready, placement, lease), selectors.EVENT_READ, number)
                    waiting.popleft()
                    ready, said = b"", None
                elif not running.get_map():
                    why = placer.waiting_for() or "waiting: other sweeps hold the devices"
                    if why != said:
                        log.info(said := why)
            for key, _ in running.select(None if not waiting else _RETRY_S if ready else 0):
                assert isinstance(key.fileobj, Job)
                results[key.data] = result_of(key.data, batch[key.data - first], key.fileobj.ending())
                running.unregister(key.fileobj)
                key.fileobj.close()
    return [results[number] for number in sorted(results)]


def begin_batch(config: DictConfig) -> Path:
    """Set up Hydra's resolvers and logging, and make the sweep's folder, which is returned."""
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    sweep_dir = Path(str(config.hydra.sweep.dir))
    sweep_dir.mkdir(parents=True, exist_ok=True)
    return sweep_dir


def result_of(number: int, overrides: Sequence[str], ending: Ending) -> JobReturn:
    """An ended job's result. A failure is logged, since a sweeper shows only the first, and only at the end."""
    result = ending.result(overrides)
    if result.status == JobStatus.FAILED:
        log.error(f"\t#{number} failed: {result._return_value!r}")
    return result


@contextlib.contextmanager
def _placer() -> Iterator[Placer]:
    placer = Placer()
    with contextlib.ExitStack() as stack:
        if MARKER in os.environ:  # the app is itself a run of ours, and would wait for the lease that it holds
            placer.leases = Leases(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(placer.leases.stop_waiting)
        yield placer


@contextlib.contextmanager
def running_jobs() -> Iterator[selectors.BaseSelector]:
    """A selector of running jobs, which are ended however the sweep ends. A second Ctrl-C cuts their grace short."""
    with selectors.DefaultSelector() as running:
        try:
            yield running
        finally:
            jobs = [key.fileobj for key in running.get_map().values() if isinstance(key.fileobj, Job)]
            try:
                for job in jobs:
                    job.interrupt()
                for job in jobs:
                    job.wait()
            finally:
                for job in jobs:
                    job.kill()
                    job.close()
