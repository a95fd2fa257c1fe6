"""After running out of GPU memory, go on with half the batch and twice the accumulation."""

from dataclasses import replace
from typing import Any, Optional

from launcher.runs.folder import Attempt
from launcher.runs.spec import RunSpec
from launcher.worker.command.arguments import leaves


def halvings_after(spec: RunSpec, previous: Optional[Attempt]) -> int:
    """How many times the batch is halved for the attempt that follows `previous`."""
    if previous is None:
        return 0
    again = previous.cause == "gpu_oom" and spec.limits.retries.get("gpu_oom") and _values(spec, previous.halvings + 1)
    return previous.halvings + bool(again)


def halved(spec: RunSpec, times: int) -> tuple[RunSpec, Optional[str]]:
    """The spec to run, and what to tell the user."""
    values = _values(spec, times) if times else None
    if not values:
        return spec, None
    params = spec.program.params
    for key, value in values.items():
        params = _with(params, key.split("."), value)
    program = replace(spec.program, params=params, overrides={**spec.program.overrides, **values})
    settings = " and ".join(f"{key}={value}" for key, value in values.items())
    return replace(spec, program=program), f"{settings}, after running out of GPU memory"


def _values(spec: RunSpec, times: int) -> Optional[dict[str, int]]:
    """The batch size and accumulation after so many halvings. None unless a step keeps exactly its samples."""
    tune, params = spec.tune, dict(leaves(spec.program.params))
    if not (tune and tune.accumulation_key) or params[tune.batch_key] % 2**times:
        return None
    return {
        tune.batch_key: params[tune.batch_key] >> times,
        tune.accumulation_key: params[tune.accumulation_key] << times,
    }


def _with(params: dict[str, Any], keys: list[str], value: int) -> dict[str, Any]:
    return {**params, keys[0]: _with(params[keys[0]], keys[1:], value) if keys[1:] else value}
