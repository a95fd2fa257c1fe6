"""Describe the running app, so that a fresh interpreter can take up one of its jobs."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from hydra._internal.utils import get_args_parser
from hydra.core.singleton import Singleton
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from launcher.base.problems import Problem, Refused
from launcher.gpu_pool.messages import App, dumps, name_of

_OF_THE_SWEEP = re.compile(r"[+~]*hydra\.(mode|sweeper)[.=]")


def describe_app(task: Any) -> App:
    """Work out how a job gets the task function. It is pickled in a notebook or a test, which must not run again."""
    main, name = sys.modules["__main__"], name_of(task)
    path = [os.path.abspath(entry) for entry in sys.path]
    callers = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    argv = _without_overrides() if "hydra.main" in callers else sys.argv[:1]
    file = getattr(main, "__file__", "")
    if name and "hydra.main" in callers and os.path.isfile(file):
        own = {"__main__", "runpy", name[0].partition(".")[0]}
        if all(caller.partition(".")[0] in own for caller in callers[callers.index("hydra.main") + 1 :]):
            module = main.__spec__.name if main.__spec__ and main.__spec__.name != "__main__" else None
            return App(argv, path, name, None if module else file, module)
    return App(argv, path, name)


def _without_overrides() -> list[str]:
    """The program, and the flags that say where its config is."""
    given = get_args_parser().parse_known_args(sys.argv[1:])[0]
    flags = {"--config-path": given.config_path, "--config-name": given.config_name, "--config-dir": given.config_dir}
    return [sys.argv[0], *(f"{flag}={value}" for flag, value in flags.items() if value is not None)]


def _for_one_job(app: App, config: DictConfig) -> App:
    """The app with an argv that runs this job and not the sweep, since Lightning starts its other ranks from it."""
    overrides, number = config.hydra.overrides, config.hydra.job.num
    written = cast(dict[str, list[str]], OmegaConf.to_container(overrides))
    settings = [text for text in written["hydra"] if not _OF_THE_SWEEP.match(text)]
    single = ["hydra.mode=RUN", f"hydra.job.num={number}", f"hydra.job.id={number}"]
    return replace(app, argv=[*app.argv, *written["task"], *settings, *single])


def request(
    app: App, task: Any, context: HydraContext, sweep: DictConfig, overrides: Sequence[str], number: int
) -> bytes:
    """A job's request, as two pickles: the second can be read only once the first has been acted on."""
    config = context.config_loader.load_sweep_config(sweep, list(overrides))
    with open_dict(config):
        config.hydra.job.id = config.hydra.job.num = number
    app, state = _for_one_job(app, config), Singleton.get_state()
    if app.runs_again:  # and so makes its own
        task, state = None, {**state, "omegaconf_resolvers": {}}
    try:
        return dumps(app, app) + dumps((os.getcwd(), task, context, state, config), app)
    except Exception as error:
        what = "a callback" if app.runs_again else "the task function, a global that it uses, or a callback"
        message = f"the pool cannot pass {what} to a job's process: {error}. Create that object inside the function."
        raise Refused(Problem("hydra/launcher", message)) from None
