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
from launcher.gpu_pool.app import describe_app, job_config, request
from launcher.gpu_pool.live_job import Job
from launcher.worker.processes.tree import MARKER

log = logging.getLogger(__name__)

_RETRY_S = 0.2  # others do not tell us when they release a device


def launch(
    demand: Demand, task: Any, context: HydraContext, config: DictConfig, batch: Sequence[Sequence[str]], first: int
) -> list[JobReturn]:
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    Path(str(config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
    pool = f"GPUs {','.join(demand.cluster.devices)}" if demand.resources.gpus else "CPUs"
    log.info(f"Launching {len(batch)} jobs on {pool}")
    app = describe_app(task)
    waiting = deque(enumerate(map(list, batch), first))
    results: dict[int, JobReturn] = {}
    ready, said = b"", None
    with _placer() as placer, running_jobs() as running:
        while waiting or running.get_map():
            if waiting:
                number, overrides = waiting[0]
                # Composed before a device is taken, while the jobs before it run.
                ready = ready or request(app, task, context, job_config(context, config, overrides, number))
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
                results[key.data] = _collect(running, key, batch[key.data - first])
    return [results[number] for number in sorted(results)]


def _collect(running: selectors.BaseSelector, key: selectors.SelectorKey, overrides: Sequence[str]) -> JobReturn:
    assert isinstance(key.fileobj, Job)
    result = key.fileobj.ending().result(overrides)
    running.unregister(key.fileobj)
    key.fileobj.close()
    if result.status == JobStatus.FAILED:  # a sweeper shows only the first failure, and only at the end
        log.error(f"\t#{key.data} failed: {result._return_value!r}")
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
