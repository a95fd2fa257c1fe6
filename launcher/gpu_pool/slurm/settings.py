"""The `hydra.launcher.*` keys: hydra-submitit-launcher's, which describe one allocation, and the pool's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from omegaconf import OmegaConf, ValidationError

from launcher.base.problems import Problem, did_you_mean
from launcher.gpu_pool.settings import refuse_any
from launcher.hardware.gres import parse_gres

_LEAST = {
    "allocations": 1, "gpus_per_job": 0, "jobs_per_gpu": 1, "slots": 1,
    "timeout_min": 1, "signal_delay_s": 0, "max_num_timeout": 0, "array_parallelism": 1,
}  # fmt: skip
# submitit takes these too, so files add them to the plugin's.
_ADDED = ("dependency", "exclusive", "mail_type", "mail_user", "nodelist", "python", "srun_args", "teardown", "wckey")
_ONLY_ONE = ("nodes", "tasks_per_node", "ntasks", "ntasks_per_node")
_RESERVED = {
    "array": "the allocations are the pool's to submit",
    "clusters": "the pool follows jobs on this cluster only",
    "signal": "it would reach every job of the allocation; signal_delay_s says when they are stopped",
}


@dataclass(frozen=True)
class Settings:
    allocations: int
    gpus_per_job: int
    jobs_per_gpu: int
    slots: int | None
    jobs_at_once: int  # in one allocation, as far as that is known before it starts
    max_num_timeout: int
    folder: str
    python: str | None
    parameters: dict[str, Any]  # for submitit's executor


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Check the keys, and fill in those that a file with only a `_target_` lacks. Raises Refused."""
    problems: list[Problem] = []
    keys = _typed(given, problems)
    refuse_any(problems)
    added = {name.replace("_", "-"): value for name, value in keys["additional_parameters"].items()}
    flags = {**keys, **{name.replace("-", "_"): value for name, value in added.items()}}
    gpus = _gpus(flags)
    per_job = min(1, gpus) if keys["gpus_per_job"] is None else keys["gpus_per_job"]
    refuse_any(list(_unusable(keys, flags, gpus, per_job)))

    # Slurm signals every process of a step. submitit's USR2 would kill the jobs, whereas URG is ignored by default.
    requeue = {} if "no-requeue" in added else {"requeue": True}
    keys["additional_parameters"] = {"signal": "URG@10", **requeue, **added}
    if keys["cpus_per_task"]:  # Slurm 22.05's srun does not inherit it
        keys["srun_args"] = [f"--cpus-per-task={keys['cpus_per_task']}", *(keys.get("srun_args") or ())]
    del keys["gpus_per_job"]
    allocations = min(keys.pop("allocations"), keys["array_parallelism"])
    shares, slots = keys.pop("jobs_per_gpu"), keys.pop("slots")
    at_once = gpus * shares // per_job if per_job else slots or keys["cpus_per_task"] or 1
    rest = keys.pop("max_num_timeout"), keys.pop("submitit_folder"), keys.pop("python", None)
    parameters = {key: value for key, value in keys.items() if value is not None}
    return Settings(allocations, per_job, shares, slots, at_once, *rest, parameters)


def _typed(given: Mapping[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """All keys as plain values. The plugin's own schema converts and checks those that it has."""
    schema = OmegaConf.structured(SlurmQueueConf(submitit_folder="", name=""))  # their defaults need the sweep's config
    own = {"allocations": 1, "gpus_per_job": None, "jobs_per_gpu": 1, "slots": None}
    known = [*schema, *own, *_ADDED]
    for key, written in given.items():
        value: Any = OmegaConf.to_container(written, resolve=True) if OmegaConf.is_config(written) else written
        if key not in known:
            problems.append(Problem(key, f"is not a setting of slurm_pool.{did_you_mean(key, known)}"))
        elif key in schema:
            try:
                schema[key] = value
            except ValidationError as error:
                problems.append(Problem(key, f"is {value!r}. {str(error).splitlines()[0]}."))
        elif value is not None:
            own[key] = value
    keys = {**cast(dict[str, Any], OmegaConf.to_container(schema)), **own}
    del keys["_target_"]
    for key, least in _LEAST.items():
        if keys[key] is not None and (type(keys[key]) is not int or keys[key] < least):
            problems.append(Problem(key, f"is {keys[key]!r}. Give a whole number, {least} or more."))
    return keys


def _gpus(flags: Mapping[str, Any]) -> int:
    """The GPUs of an allocation, in whichever way they are asked for."""
    asked = next(filter(None, (flags.get(name) for name in ("gpus_per_node", "gpus_per_task", "gpus"))), None)
    gres = ",".join(f"gpu:{each}" for each in str(asked).split(",")) if asked else str(flags["gres"])
    return sum(parse_gres(gres).values())


def _unusable(keys: Mapping[str, Any], flags: Mapping[str, Any], gpus: int, per_job: int) -> Iterator[Problem]:
    for name in _ONLY_ONE:
        if str(flags.get(name, 1)) != "1":
            key = name if keys.get(name) == flags[name] else f"additional_parameters.{name}"
            fix = "Set it to 1 and use allocations and gpus_per_job, or keep submitit_slurm for jobs of several tasks."
            yield Problem(key, f"is {flags[name]}, but an allocation is one task on one node. {fix}")
    for name in _RESERVED.keys() & flags.keys():
        yield Problem(f"additional_parameters.{name}", f"cannot be used, as {_RESERVED[name]}. Leave it out.")
    if "time" not in flags and keys["signal_delay_s"] >= 60 * keys["timeout_min"]:
        limit = f"timeout_min={keys['timeout_min']}"
        yield Problem("signal_delay_s", f"is {keys['signal_delay_s']}, which leaves jobs none of {limit}. Lower it.")
    if per_job > gpus:
        yield Problem("gpus_per_job", f"is {per_job}, but an allocation has {gpus}. Lower it, or raise gpus_per_node.")
    elif gpus and not per_job:
        yield Problem("gpus_per_job", f"is 0, so an allocation's {gpus} GPUs would idle. Raise it, or ask for none.")
    elif per_job and keys["slots"]:
        yield Problem("slots", "is for jobs without GPUs. Set jobs_per_gpu instead.")
    elif not per_job and keys["jobs_per_gpu"] > 1:
        yield Problem("jobs_per_gpu", "would do nothing, as an allocation has no GPU. Set gpus_per_node, or slots.")
