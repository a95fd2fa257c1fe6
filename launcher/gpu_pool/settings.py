"""The `hydra.launcher.*` keys, checked against this machine."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.base.problems import Problem, Refused, did_you_mean
from launcher.executors.pool.placement import Demand
from launcher.hardware.gpus import find_gpus, match_device, visible_devices
from launcher.runs.spec import Cluster, Resources

_LEAST = {"gpus_per_job": 0, "jobs_per_gpu": 1, "slots": 1}
_KEYS = ("devices", *_LEAST)


def read_settings(given: Mapping[str, Any]) -> Demand:
    """Check the keys, and return what each job asks of the pool. Raises Refused."""
    problems = list(_malformed(given))
    devices = _devices(given.get("devices"), problems)
    gpus = min(1, len(devices)) if given.get("gpus_per_job") is None else given["gpus_per_job"]
    refuse_any(problems or list(_unusable(given, gpus, devices)))
    return Demand(Resources(gpus=gpus), Cluster("pool", devices, given.get("jobs_per_gpu") or 1, given.get("slots")))


def refuse_any(problems: list[Problem]) -> None:
    if problems:
        raise Refused(*(Problem(f"hydra.launcher.{each.key}", each.message) for each in problems))


def _malformed(given: Mapping[str, Any]) -> Iterator[Problem]:
    for key, value in given.items():
        if key not in _KEYS:
            yield Problem(key, f"is not a setting of gpu_pool.{did_you_mean(key, _KEYS)} It has {', '.join(_KEYS)}.")
        elif key in _LEAST and value is not None and (type(value) is not int or value < _LEAST[key]):
            yield Problem(key, f"is {value!r}. Give a whole number, {_LEAST[key]} or more.")


def _devices(given: Any, problems: list[Problem]) -> tuple[str, ...]:
    driver, found = find_gpus(os.environ)
    if given is None:
        return tuple(gpu.id for gpu in found)
    items = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    words = [word.strip() for item in items for word in str(item).split(",")]
    visible = visible_devices(os.environ)
    devices: dict[str, str] = {}  # by UUID where known, since one card has several names
    for word in words:
        device = str(int(word)) if word.isdecimal() else word
        gpu = match_device(device, found)
        card = (gpu and gpu.uuid) or device
        if not (device.isdecimal() or device.startswith(("GPU-", "MIG-"))):
            problems.append(Problem("devices", f"{device!r} is not a GPU's number or UUID. Write a list: [0,1]."))
        elif gpu is None and (driver or visible is not None):  # with no driver to ask, the list is trusted
            where = "on this machine" if visible is None else f"in CUDA_VISIBLE_DEVICES={visible}"
            there = ", ".join(each.id for each in found) or "none"
            problems.append(Problem("devices", f"there is no GPU {device} {where}. Choose among: {there}."))
        elif card in devices:
            problems.append(Problem("devices", f"{device} is listed twice. To share a GPU, set jobs_per_gpu."))
        devices[card] = device
    return tuple(devices.values())


def _unusable(given: Mapping[str, Any], gpus: int, devices: Sequence[str]) -> Iterator[Problem]:
    if gpus > len(devices):
        pool = f"only {len(devices)} ({', '.join(devices)})" if devices else "no GPU"
        yield Problem("gpus_per_job", f"is {gpus}, but the pool has {pool}. Lower it, or set hydra.launcher.devices.")
    elif gpus and given.get("slots"):
        yield Problem("slots", "is for jobs without GPUs. Set jobs_per_gpu instead, or gpus_per_job=0.")
    elif not gpus and (given.get("jobs_per_gpu") or 1) > 1:
        yield Problem("jobs_per_gpu", "would do nothing, as the jobs get no GPU. Set hydra.launcher.slots instead.")
    elif not gpus and devices and given.get("devices") is not None:
        yield Problem("devices", "would do nothing, as gpus_per_job is 0. Leave out one of the two.")
