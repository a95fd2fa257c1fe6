"""Check what a converter wrote before any of it is uploaded."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from launcher.storage.checkpoints.unwrapped import INDEX, MODEL, SINGLE, weight_map

from .errors import Unconvertible

Shapes = Mapping[str, tuple[int, ...]]


def check(folder: Path, expected: Shapes | None) -> None:
    if (folder / SINGLE).is_file():
        found = _shapes(folder / SINGLE)
    elif (folder / INDEX).is_file():
        found = _sharded_shapes(folder)
    else:
        raise Unconvertible(f"the converter wrote neither {MODEL}/{SINGLE} nor {MODEL}/{INDEX}")
    if not found:
        raise Unconvertible("the converted model has no weights")
    if expected is not None and found != expected:
        name = min(name for name in {*found, *expected} if found.get(name) != expected.get(name))
        raise Unconvertible(f"{name} was written as {found.get(name)}, not as {expected.get(name)}")


def _sharded_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    places = weight_map((folder / INDEX).read_bytes())
    if not places:
        raise Unconvertible(f"the converter's {INDEX} has no usable weight_map")
    shards = {file: _shapes(folder / file) for file in set(places.values())}
    for name, file in places.items():
        if name not in shards[file]:
            raise Unconvertible(f"the converter's {INDEX} puts {name} in {file}, which lacks it")
    return {name: shards[file][name] for name, file in places.items()}


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, 10**8)))
        header.pop("__metadata__", None)
        if 8 + length + max((each["data_offsets"][1] for each in header.values()), default=0) != size:
            raise ValueError("its size is not what its header says")
        return {name: tuple(each["shape"]) for name, each in header.items()}
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unconvertible(f"the converter's {path.name} is not whole: {error}") from error
