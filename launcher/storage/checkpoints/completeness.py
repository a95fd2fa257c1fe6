"""Whether a checkpoint was written to its end, by the signs that each framework leaves. Nothing is unpickled."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Optional

from launcher.storage.checkpoints.naming import is_temporary

WEIGHTS = (
    ".pt", ".pth", ".pth.tar", ".ckpt", ".bin", ".safetensors", ".pkl", ".npz", ".h5", ".keras", ".msgpack", ".nemo",
    ".pdparams", ".hdf5",
)  # fmt: skip

# The files beside their checkpoints in which these frameworks name the newest complete one.
TRACKERS = {"megatron": "latest_checkpointed_iteration.txt", "deepspeed": "latest"}
_MODEL = r"(?:adapter_|pytorch_)?model(?:-\d+-of-\d+)?\.(?:safetensors|bin)|pytorch_model_fsdp.*"
_LEFT_OVER_S = 2.0
_RANDOM_STATES = r"random_states_(\d+)\.pkl"


def folder_layout(path: str) -> str:
    """Which framework wrote a folder, or "folder". It goes by the files written first, to know a half-written one."""
    parent, name = os.path.split(path)
    names = os.listdir(path)

    def holds(regex: str) -> bool:
        return any(re.fullmatch(regex, inside) for inside in names)

    if re.fullmatch(r"iter_\d+", name) and (
        holds(r"mp_rank_\d.*|common\.pt") or os.path.exists(os.path.join(parent, TRACKERS["megatron"]))
    ):
        return "megatron"
    if holds(_RANDOM_STATES) or (re.fullmatch(r"checkpoint_\d+", name) and holds(_MODEL + r"|optimizer\.bin")):
        return "accelerate"
    if re.fullmatch(r"checkpoint-\d+", name) and holds(
        _MODEL + r"|(?:adapter_|generation_)?config\.json|training_args\.bin|trainer_state\.json|global_step\d+"
    ):
        return "hf"
    if holds(r".*_(?:model|optim)_states\.pt"):
        return "deepspeed"
    if holds(r"\.metadata|.*\.distcp"):
        return "dcp"
    tagged = os.path.join(path, "checkpoint")
    if os.path.isdir(tagged) and folder_layout(tagged) == "deepspeed":
        return "lightning"
    return "folder"


def flaw(path: str, layout: str, files: Sequence[str]) -> str:
    """Why a checkpoint made of these files is not complete; empty if it is."""
    for stem in (path, re.sub(r"\.(?:ckpt|nemo)$", "", path)):
        if os.path.lexists(stem + "-unfinished"):
            return f"{os.path.basename(stem)}-unfinished is beside it"
    if not files or (files == [path] and os.path.getsize(path) == 0):
        return "it is empty"
    drafts = {file for file in files if is_temporary(file[len(path) + 1 :])}
    if drafts:
        # One that is older than all the rest was left by an earlier try at this step.
        draft = max(drafts, key=os.path.getmtime)
        files = [file for file in files if file not in drafts]
        if os.path.getmtime(draft) + _LEFT_OVER_S > min(map(os.path.getmtime, files), default=0):
            return f"it holds the temporary file {os.path.relpath(draft, path)}"
    for file in files:
        if _torn(file):
            return f"{os.path.relpath(file, os.path.dirname(path))} is cut short"
    return _RULES[layout](path) if layout in _RULES else ""


def _torn(path: str) -> bool:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(8)
        if path.endswith(".safetensors"):
            length = int.from_bytes(head, "little")
            if size < 8 + length or length > 100_000_000:  # the format's own limit
                return True
            try:
                header = json.loads(file.read(length))
                ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
                return bool(size != 8 + length + max(ends, default=0))
            except (ValueError, LookupError, TypeError, AttributeError):
                return True
        if head.startswith(b"PK\x03\x04"):
            # A zip ends with a record of 22 bytes, the last two of which give the length of a closing comment.
            file.seek(max(0, size - 22 - 0xFFFF))
            _, found, rest = file.read().rpartition(b"PK\x05\x06")
            return not found or len(rest) != 18 + int.from_bytes(rest[16:18], "little")
        return size < 4 and path.endswith(WEIGHTS) and b"PK\x03\x04".startswith(head)


def _dcp(path: str) -> str:
    return "" if os.path.isfile(os.path.join(path, ".metadata")) else ".metadata is missing"


def _hf(path: str) -> str:
    if _json(os.path.join(path, "trainer_state.json")) is None:
        return "trainer_state.json is missing or cut short"
    for name in sorted(os.listdir(path)):
        if name.endswith(".index.json"):
            shards = (_json(os.path.join(path, name)) or {}).get("weight_map")
            if not isinstance(shards, dict):
                return f"{name} is cut short"
            for shard in sorted(set(map(str, shards.values()))):
                if not os.path.isfile(os.path.join(path, shard)):
                    return f"{shard}, which {name} names, is missing"
    return ""


def _megatron(path: str) -> str:
    return unreached(path, TRACKERS["megatron"])


def _accelerate(path: str) -> str:
    ranks = {int(match[1]) for name in os.listdir(path) if (match := re.fullmatch(_RANDOM_STATES, name))}
    missing = set(range(max(ranks, default=0) + 1)) - ranks
    return f"random_states_{min(missing)}.pkl is missing" if missing else ""


def _lightning(path: str) -> str:
    """Why a Lightning folder is incomplete. It is named like a file, and holds DeepSpeed's tag `checkpoint`."""
    tagged = os.path.join(path, "checkpoint")
    return unreached(tagged, TRACKERS["deepspeed"]) or _deepspeed(tagged)


def _deepspeed(path: str) -> str:
    names = sorted(os.listdir(path))
    if folder_layout(path) == "lightning":
        return _lightning(path)
    if not any(name.endswith("_model_states.pt") for name in names):
        return "the model's file is missing"
    shards = [match for name in names if (match := re.fullmatch(r".*zero_pp_rank_\d+_(.*)_optim_states\.pt", name))]
    wanted = _partition_count(os.path.join(path, shards[0][0])) if shards else None
    if wanted is None:  # without ZeRO, only the tracker tells
        return unreached(path, TRACKERS["deepspeed"])
    present = min(Counter(match[1] for match in shards).values())  # for each model-parallel rank
    return "" if present >= wanted else f"only {present} of {wanted} optimizer files are there"


def _partition_count(path: str) -> Optional[int]:
    """How many ranks wrote it, from the pickle's opcodes: a number, or a list with one for each parameter group."""
    import pickletools
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        after_key, counts = False, []
        for opcode, value, _ in pickletools.genops(data):
            if not after_key:
                after_key = value == "partition_count"
            elif opcode.name.startswith("BININT") and isinstance(value, int):
                counts.append(value)
            elif opcode.name not in ("BINPUT", "LONG_BINPUT", "MEMOIZE", "EMPTY_LIST", "MARK"):
                break
    except (zipfile.BadZipFile, StopIteration, ValueError):
        return None
    return max(counts, default=None)


def unreached(path: str, tracker: str) -> str:
    """Why the tracker beside a checkpoint does not vouch for it; empty if it does."""
    parent, name = os.path.split(path)
    try:
        with open(os.path.join(parent, tracker), encoding="utf-8", errors="replace") as file:
            text = file.read(4096).strip()
    except (FileNotFoundError, IsADirectoryError):
        return f"{tracker} is missing"
    reached, own = re.search(r"\d+$", text), re.search(r"\d+$", name)
    if text == name or (reached and own and int(reached[0]) >= int(own[0])):
        return ""
    return f"{tracker} has not reached it"


def _json(path: str) -> Optional[dict[str, Any]]:
    try:
        with open(path, "rb") as file:
            value = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return value if isinstance(value, dict) else None


_RULES: dict[str, Callable[[str], str]] = {
    "dcp": _dcp,
    "hf": _hf,
    "lightning": _lightning,
    "megatron": _megatron,
    "accelerate": _accelerate,
    "deepspeed": _deepspeed,
}
