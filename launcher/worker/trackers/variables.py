"""The variables by which an unchanged job finds its tracker run. Whatever the user has set wins."""

import contextlib
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from launcher.runs.folder import REHEARSALS, RunFolder
from launcher.runs.spec import RunSpec

WANDB_FOLDER, MLFLOW_FOLDER = "wandb", "mlruns"
_PREFIXES = {"wandb": ("WANDB_",), "mlflow": ("MLFLOW_", "DATABRICKS_")}
_LONGEST_NAME, _LONGEST_TYPE = 128, 64


def has_value(spec: RunSpec, name: str) -> bool:
    """Whether the job gets a value for this variable from its config or from the shell."""
    given = spec.environment
    return bool(given.values[name] if name in given.values else os.environ.get(given.forwarded.get(name, name)))


def with_defaults(spec: RunSpec, defaults: Mapping[str, str]) -> RunSpec:
    return with_variables(spec, {name: value for name, value in defaults.items() if not has_value(spec, name)})


def with_variables(spec: RunSpec, values: Mapping[str, str]) -> RunSpec:
    return replace(spec, environment=spec.environment.with_values(values))


def with_shell_settings(spec: RunSpec) -> RunSpec:
    """Forward the shell's settings of the tracker, or a job in a container would miss WANDB_MODE=offline."""
    given, prefixes = spec.environment, _PREFIXES[spec.tracker or ""]
    names = {name: name for name in os.environ if name.startswith(prefixes) and name not in given.values}
    return replace(spec, environment=replace(given, forwarded={**names, **given.forwarded}))


def group_of(spec: RunSpec) -> str:
    """The sweep's name. Its stages share it, and its rehearsals are kept apart."""
    name = (spec.origin and spec.origin.family) or spec.name
    return f"{name}-rehearsal" if f"/{REHEARSALS}/" in spec.results_dir else name


def name_of(spec: RunSpec) -> str:
    name = spec.run_name or spec.label
    return f"{spec.origin.stage}/{name}" if spec.origin and spec.origin.family else name


def for_wandb(spec: RunSpec, folder: RunFolder, uid: str) -> RunSpec:
    defaults = {
        "WANDB_RUN_ID": uid,
        "WANDB_NAME": name_of(spec)[:_LONGEST_NAME],
        "WANDB_RUN_GROUP": group_of(spec)[:_LONGEST_NAME],
        "WANDB_DIR": folder.path,
    }
    if not (has_value(spec, "WANDB_RESUME_FROM") or has_value(spec, "WANDB_FORK_FROM")):  # W&B takes only one of them
        defaults["WANDB_RESUME"] = "allow"
    if spec.origin:
        defaults["WANDB_JOB_TYPE"] = spec.origin.stage[:_LONGEST_TYPE]
    settings = f"{spec.project}/{WANDB_FOLDER}/settings"
    if os.path.isfile(settings):  # from `wandb offline` or `wandb init`; W&B looks for it below WANDB_DIR
        os.makedirs(f"{folder.path}/{WANDB_FOLDER}", exist_ok=True)
        shutil.copyfile(settings, f"{folder.path}/{WANDB_FOLDER}/settings")
    # An id counts within a project, and W&B's own choice follows the script's path, which each snapshot changes.
    if not _names_project(settings):
        defaults["WANDB_PROJECT"] = "launcher"
    return with_defaults(spec, defaults)


def for_mlflow(spec: RunSpec, folder: RunFolder) -> RunSpec:
    """All but the run's id, which only MLflow can make."""
    own = Path(folder.path, MLFLOW_FOLDER).as_uri()
    return with_defaults(spec, {"MLFLOW_TRACKING_URI": own, "MLFLOW_ALLOW_FILE_STORE": "true"})


def for_shell(spec: RunSpec, scratch: RunFolder, uid: str) -> RunSpec:
    """The job's settings for `launcher shell`, whose runs stay out of the sweep's group."""
    spec, group = with_shell_settings(spec), f"{group_of(spec)}-shell"
    if spec.tracker == "wandb":
        return for_wandb(with_defaults(spec, {"WANDB_RUN_GROUP": group[-_LONGEST_NAME:]}), scratch, uid)
    named = {} if has_value(spec, "MLFLOW_EXPERIMENT_ID") else {"MLFLOW_EXPERIMENT_NAME": group}
    return for_mlflow(with_defaults(spec, named), scratch)


def _names_project(workspace_settings: str) -> bool:
    import configparser

    home = os.environ.get("WANDB_CONFIG_DIR") or os.path.expanduser("~/.config/wandb")
    parser = configparser.ConfigParser()
    with contextlib.suppress(configparser.Error, ValueError):
        parser.read([f"{home}/settings", workspace_settings])
    return parser.has_option("default", "project")
