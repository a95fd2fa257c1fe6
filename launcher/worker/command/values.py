"""The `${run:NAME}` values of an attempt, and filling them in."""

import os
import re
from dataclasses import replace
from functools import partial
from typing import Any, Optional

from launcher.base.codec import NUMBERS
from launcher.runs.folder import RunFolder
from launcher.runs.spec import AFTER_VALUES, RUN_VALUES, Checkpoints, Origin, RunSpec

Values = dict[str, Any]
_REFERENCE = re.compile(r"\$\{run:(" + "|".join(RUN_VALUES) + r"|input\.[\w.-]+|env\.\w+|after\.[^{}]+)\}")
_NODE_VARIABLE = re.compile(r"\$\{run:env\.(\w+)\}")


def checkpoint_dir(spec: RunSpec, folder: RunFolder) -> str:
    where = (spec.reporting.checkpoints or Checkpoints()).dir
    return os.path.normpath(os.path.join(folder.path, where.replace("${run:dir}", folder.path)))


def run_values(
    spec: RunSpec,
    run_id: str,
    folder: RunFolder,
    attempt: int,
    *,
    now: float,
    resume_from: Optional[str],
    port: Any,
    inputs: Optional[dict[str, str]] = None,
    parent_checkpoint: Optional[str] = None,
    uid: str = "UID",
) -> Values:
    limit = spec.limits.max_runtime_s
    # The deadline is the moment to save and exit, not the moment of the kill.
    left = None if limit is None else max(0.0, limit - spec.limits.grace_s)
    return {
        "id": run_id,
        "hash": spec.hash,
        "uid": uid,
        "dir": folder.path,
        "attempt": attempt,
        "checkpoint_dir": checkpoint_dir(spec, folder),
        "resume_from": resume_from,
        "metrics_file": folder.own("metrics.jsonl"),
        "stop_file": folder.of_attempt(attempt, "stop"),
        "deadline": None if left is None else int(now + left),
        "time_left": None if left is None else _days_hours_minutes_seconds(int(left)),
        "master_addr": "127.0.0.1",
        "master_port": port,
        "node_rank": 0,
        "nodes": spec.resources.nodes,
        "gpus": spec.resources.gpus,
        "world_size": spec.resources.nodes * max(1, spec.resources.gpus),
        **{f"input.{name}": path for name, path in (spec.files.inputs if inputs is None else inputs).items()},
        **(after_values(spec.origin, parent_checkpoint) if spec.origin else {}),
    }


def after_values(origin: Origin, checkpoint: Optional[str] = None) -> Values:
    """The `${after:NAME}` values. `checkpoint` is where one from a store has been fetched to."""
    if not origin.parents:  # a draft, whose references stay as they are
        return {f"after.{name}": f"${{after:{name}}}" for name in AFTER_VALUES}
    return {
        "after.id": origin.parents[0].id if len(origin.parents) == 1 else None,
        "after.dir": origin.dir,
        "after.checkpoint": checkpoint or origin.checkpoint,
        "after.step": origin.step,
        "after.runs_file": origin.runs_file,
    }


def references(text: str) -> list[str]:
    """The names of the run values in a text."""
    return _REFERENCE.findall(text)


def unset_node_variables(spec: RunSpec) -> list[str]:
    """The names in `${run:env.NAME}` that this process has no value for."""
    return [name for name in _node_variables(spec) if name not in os.environ]


def with_node_variables(spec: RunSpec) -> RunSpec:
    """Fills in `${run:env.NAME}`. Each node does so itself, since their variables differ."""
    values = {f"env.{name}": os.environ.get(name, "") for name in _node_variables(spec)}
    if not values:
        return spec
    program = spec.program
    target, args, resume_args = map(tuple, fill([program.target, program.args, program.resume_args], values))
    params, overrides, variables = fill([program.params, program.overrides, spec.environment.values], values)
    program = replace(program, target=target, args=args, resume_args=resume_args, params=params, overrides=overrides)
    return replace(spec, program=program, environment=replace(spec.environment, values=variables))


def _node_variables(spec: RunSpec) -> list[str]:
    program = spec.program
    words = program.target, program.args, program.resume_args, program.init_args
    texts = repr((words, program.params, spec.environment.values))
    return sorted(set(_NODE_VARIABLE.findall(texts)))


def with_rendezvous(spec: RunSpec, values: Values) -> tuple[RunSpec, Values]:
    """Make a MASTER_ADDR or MASTER_PORT among the job's variables count for torchrun and `${run:...}` too."""
    names = spec.environment.values.keys() & {"MASTER_ADDR", "MASTER_PORT"}
    if not names:
        return spec, values
    variables = with_node_variables(spec).environment.values
    given = {name: fill_text(variables[name], values) for name in names}
    environment = replace(spec.environment, values={**spec.environment.values, **given})
    return replace(spec, environment=environment), {**values, **{name.lower(): text for name, text in given.items()}}


def fill_text(text: str, values: Values) -> str:
    return _REFERENCE.sub(partial(_filled, values), text) if "${run:" in text else text


def _filled(values: Values, match: re.Match[str]) -> str:
    value = values.get(match[1], match[0])
    return "" if value is None else str(value)


def fill(data: Any, values: Values) -> Any:
    """Fill in run values at any depth. A string that is just one reference takes the value's type, even null."""
    if isinstance(data, str):
        whole = "${run:" in data and _REFERENCE.fullmatch(data)
        return values.get(whole[1], data) if whole else fill_text(data, values)
    if isinstance(data, dict):
        return {key: value if type(value) in NUMBERS else fill(value, values) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [fill(value, values) for value in data]
    return data


def _days_hours_minutes_seconds(seconds: int) -> str:
    return f"{seconds // 86400:02}:{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
