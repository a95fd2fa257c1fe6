"""Which GPUs we may use, whether someone else fills them, and how to hand some to a job."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Optional

from launcher.hardware import amd
from launcher.hardware.facts import Gpu

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ORDER, BUS_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"

# What the driver's own reservation and a desktop hold on a card that nobody trains on.
IDLE_BYTES, IDLE_SHARE = 2**30, 0.02
# The first of these files that exists says how a job reaches its GPUs. `dri` is any other maker's, such as Intel's.
_INTERFACES = {"nvidiactl": "nvidia", "nvhost-gpu": "nvidia", "dxg": "wsl", "kfd": "rocm", "dri": "dri"}


def interface() -> Optional[str]:
    """nvidia, wsl, rocm or dri, whether or not the driver answers us. None on a machine without GPUs."""
    return next((kind for name, kind in _INTERFACES.items() if os.path.exists(f"{amd.ROOT}/dev/{name}")), None)


def has_unmanaged_gpus(env: Mapping[str, str]) -> bool:
    """Whether there may be GPUs that we cannot list, but that an empty CUDA_VISIBLE_DEVICES would hide."""
    return interface() in ("nvidia", "wsl", "rocm") and find_gpus(env) == (None, ())


def visible_devices(env: Mapping[str, str]) -> Optional[str]:
    """The inherited list of devices, or None if nothing restricts them."""
    variable = _restricting_variable(env)
    return env[variable] if variable else None


def find_gpus(env: Mapping[str, str]) -> tuple[Optional[str], tuple[Gpu, ...]]:
    """The driver's version (None if none answers), and the GPUs inside the inherited list, in its order."""
    with nvml_session() as nvml:
        driver = answer(nvml.nvmlSystemGetDriverVersion) if nvml else None
        count = answer(nvml.nvmlDeviceGetCount) if driver else None
        if not count and interface() == "rocm" and (found := _amd_gpus(env)):
            return found
        if count is None:
            return None, tuple(Gpu(id=device) for device in _listed(visible_devices(env) or ""))
        cards = {str(index): _devices_of_card(nvml, index) for index in range(count)}
    if CUDA not in env:
        return driver, tuple(gpu for devices in cards.values() for gpu in devices)
    return driver, tuple(_inherited(cards, env))


def match_device(id: str, gpus: Sequence[Gpu]) -> Optional[Gpu]:
    """The GPU that an index, a UUID or the start of exactly one UUID names."""
    found = [gpu for gpu in gpus if gpu.id == id]
    if not found and id.startswith(("GPU-", "MIG-")):
        found = [gpu for gpu in gpus if (gpu.uuid or gpu.id).lower().startswith(id.lower())]
    return found[0] if len(found) == 1 else None


def held_memory(gpu: Gpu) -> Optional[int]:
    """Bytes in use, if more than an idle card or a desktop would hold, else 0. None if that cannot be known."""
    if gpu.uuid is None:
        return None
    used, total = amd.memory_of(gpu.uuid) or _nvidia_memory(gpu.uuid) or (0, 0)
    if not total:
        return None
    return used if used > IDLE_BYTES + IDLE_SHARE * total else 0


def device_env(ids: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """The variables that show a job exactly these devices. With no ids, they hide the GPUs that we manage."""
    if not ids and has_unmanaged_gpus(env):
        return {}
    listed = ",".join(ids)
    variable, is_rocm = _restricting_variable(env), interface() == "rocm"
    values: dict[str, str] = {}
    if variable == ROCR:
        # ROCm applies this one first, and counts the others within what it leaves.
        values = {ROCR: listed}
        listed = ",".join(str(position) for position in range(len(ids)))
    values[CUDA] = listed
    if HIP in env or is_rocm:
        values[HIP] = listed  # on ROCm it wins over CUDA's, and some libraries insist that the two agree
    if variable is None and not is_rocm and any(device.isdigit() for device in ids):
        # Our indices are NVML's, in bus order. Inherited ones keep the order that their owner meant.
        values[ORDER] = BUS_ORDER
    return values


def _restricting_variable(env: Mapping[str, str]) -> Optional[str]:
    # Schedulers export ROCm's variables on NVIDIA nodes too, where they mean nothing.
    names = {"nvidia": (CUDA,), "rocm": (HIP, CUDA, ROCR)}.get(interface() or "", (CUDA, HIP, ROCR))
    return next((name for name in names if name in env), None)


def _amd_gpus(env: Mapping[str, str]) -> Optional[tuple[str, tuple[Gpu, ...]]]:
    """The driver's version and AMD's GPUs, or None. Built-in graphics count only if an inherited list names them."""
    cards, variable = amd.find_cards(), _restricting_variable(env)
    gpus = [card.gpu for card in cards if variable or not card.is_built_in]
    if not gpus:
        return None
    if ROCR in env and variable != ROCR:  # the other lists count within what this one leaves
        gpus = [replace(gpu, id=str(index)) for index, gpu in enumerate(_named(env[ROCR], gpus))]
    return amd.driver_version(), tuple(_named(env[variable], gpus) if variable else gpus)


def _named(text: str, gpus: Sequence[Gpu]) -> Iterator[Gpu]:
    for device in _listed(text):
        gpu = match_device(device, gpus)
        if gpu is None:
            return
        yield replace(gpu, id=device)


def _nvidia_memory(uuid: str) -> Optional[tuple[int, int]]:
    with nvml_session() as nvml:
        handle = answer(nvml.nvmlDeviceGetHandleByUUID, uuid) if nvml else None
        memory = None if handle is None else answer(nvml.nvmlDeviceGetMemoryInfo, handle)
    return (int(memory.used), int(memory.total)) if memory is not None and memory.total else None


def _listed(text: str) -> list[str]:
    """The ids that CUDA would read: it stops at the first that is none, such as `-1` or `NoDevFiles`."""
    ids: list[str] = []
    for word in (part.strip() for part in text.split(",")):
        if word.isascii() and word.isdigit():
            ids.append(str(int(word)))
        elif word.startswith(("GPU-", "MIG-")):
            ids.append(word)
        else:
            break
    return list(dict.fromkeys(ids))


def _inherited(cards: Mapping[str, list[Gpu]], env: Mapping[str, str]) -> Iterator[Gpu]:
    devices = [gpu for card in cards.values() for gpu in card]
    # CUDA counts fastest first unless told otherwise, so among unlike cards we cannot tell which one an index is.
    same_order = env.get(ORDER) == BUS_ORDER or len({gpu.name for gpu in devices}) <= 1
    seen = set()
    for device in _listed(env[CUDA]):
        if device in cards:
            gpu = next(iter(cards[device]), None) if same_order else Gpu(id=device)
        else:
            gpu = match_device(device, devices)
            if gpu is None and device.startswith("MIG-"):
                gpu = Gpu(id=device)  # a container may be denied the list of instances, yet be given one
        if gpu is None:
            return
        if gpu.uuid is None or gpu.uuid not in seen:
            seen.add(gpu.uuid)
            yield replace(gpu, id=device)


def _devices_of_card(nvml: Any, index: int) -> list[Gpu]:
    """The card itself, or its MIG instances, or nothing if it has fallen off the bus or is denied to us."""
    card = answer(nvml.nvmlDeviceGetHandleByIndex, index)
    if card is None:
        return []
    capability = answer(nvml.nvmlDeviceGetCudaComputeCapability, card)

    def describe(handle: Any) -> Gpu:
        memory = answer(nvml.nvmlDeviceGetMemoryInfo, handle)
        return Gpu(
            id=str(index),
            uuid=answer(nvml.nvmlDeviceGetUUID, handle),
            name=answer(nvml.nvmlDeviceGetName, handle),
            memory_bytes=int(memory.total) if memory is not None and memory.total else None,
            bf16=capability[0] >= 8 if capability else None,
        )

    mode = answer(nvml.nvmlDeviceGetMigMode, card)
    slots = (answer(nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0) if mode and mode[0] else 0
    handles = (answer(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in range(slots))
    instances = (describe(handle) for handle in handles if handle is not None)
    return [replace(gpu, id=gpu.uuid) for gpu in instances if gpu.uuid] or [describe(card)]


@contextmanager
def nvml_session() -> Iterator[Any]:
    """The pynvml module, or None. It is shut down after each use, because an open session does not survive a fork."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no library, or a library that does not match the kernel's driver
        yield None
        return
    try:
        yield pynvml
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def answer(query: Callable[..., Any], *arguments: Any) -> Any:
    """NVML's answer, or None: any query may be unsupported on some card."""
    import pynvml

    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
        return None
