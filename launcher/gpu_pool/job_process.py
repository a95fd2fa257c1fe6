"""One job, in a fresh interpreter: a fork would keep whatever devices the app had already shown to CUDA."""

import importlib
import os
import pickle
import runpy
import sys
from typing import Any, BinaryIO, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from omegaconf import DictConfig, read_write

from launcher.gpu_pool.messages import App, JobError, name_of, pack_result


def main() -> None:
    with open(int(sys.argv[1]), "rb") as request, open(int(sys.argv[2]), "wb") as reply:
        app: App = pickle.load(request)
        sys.argv, sys.path[:] = app.argv, app.path
        try:
            if app.runs_again:
                _run_app(app, request, reply)
            else:
                _run_task(None, app, request, reply)
        except KeyboardInterrupt:
            sys.exit(130)


def _run_app(app: App, request: BinaryIO, reply: BinaryIO) -> None:
    """Run the program as it was started, up to its `@hydra.main` function, which then runs this one job."""

    def instead_of_sweeping(*, task_function: Any, **_: Any) -> None:
        if name_of(task_function) == app.task:
            _run_task(task_function, app, request, reply)
            sys.exit(0)

    vars(importlib.import_module("hydra.main"))["_run_hydra"] = instead_of_sweeping
    if app.module:
        runpy.run_module(app.module, run_name="__main__", alter_sys=True)
    elif app.script:
        runpy.run_path(app.script, run_name="__main__")


def _run_task(task: Any, app: App, request: BinaryIO, reply: BinaryIO) -> None:
    folder, sent_task, context, state, config = pickle.load(request)
    os.chdir(folder)
    resolvers = {**Singleton.get_state()["omegaconf_resolvers"], **state["omegaconf_resolvers"]}
    Singleton.set_state({**state, "omegaconf_resolvers": resolvers})
    setup_globals()
    task, pid = task or sent_task, os.getpid()

    def guarded(cfg: Any) -> Any:
        _share_output_folder()
        try:
            return task(cfg)
        except SystemExit as leaving:
            if os.getpid() != pid:
                raise
            if leaving.code not in (0, None):
                raise JobError(f"the job called sys.exit({leaving.code!r})") from leaving
            return None

    try:
        result = run_job(guarded, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    except Exception as error:  # Hydra's own, such as a folder that cannot be made
        result = JobReturn(list(config.hydra.overrides.task), status=JobStatus.FAILED, _return_value=error)
    reply.write(pack_result(result, app))
    reply.flush()


def _share_output_folder() -> None:
    """Send further ranks to this job's folder. Lightning gives them `hydra.run.dir`, which a sweep leaves unused."""
    hydra = cast(DictConfig, HydraConfig.get())
    with read_write(hydra):
        hydra.sweep.dir, hydra.sweep.subdir = hydra.sweep.dir, hydra.sweep.subdir  # they may refer to run.dir
        hydra.run.dir = hydra.runtime.output_dir
    folder = QuotedString(hydra.run.dir, Quote.single).with_quotes()
    sys.argv += [f"hydra.run.dir={folder}", "hydra.output_subdir=null"]
