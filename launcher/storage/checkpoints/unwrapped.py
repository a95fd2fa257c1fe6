"""Step folders in a store, whoever wrote them, and whether they hold a converted model."""

import json
import re
from collections.abc import Collection
from typing import Optional

from launcher.storage.stores.protocol import Store

MODEL, ADAPTER, TOKENIZER = "unwrapped_model", "unwrapped_adapter", "tokenizer"
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def step_of(name: str) -> Optional[int]:
    """The step that a folder's name gives, as in opt_step-5, global_step5, checkpoint-5 or iter_0000005."""
    match = re.fullmatch(r"(?:[a-z]\w*?[_-])?(?:steps?|iter|iteration|checkpoint|ckpt)[=_-]?([0-9]+)", name.lower())
    return int(match[1]) if match and not name.startswith(("tmp", "temp")) else None


def is_converted(store: Store, folder: str, paths: Collection[str]) -> bool:
    if f"{MODEL}/{SINGLE}" in paths:
        return True
    if f"{MODEL}/{INDEX}" not in paths:
        return False
    places = weight_map(store.read(f"{folder}/{MODEL}/{INDEX}") or b"")
    return bool(places) and all(f"{MODEL}/{shard}" in paths for shard in places.values())


def is_weights(path: str) -> bool:
    """Whether a path below a step folder is part of what a conversion replaces."""
    return bool(re.fullmatch(rf"{MODEL}/model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?", path))


def weight_map(index: bytes) -> dict[str, str]:
    """The shard of each weight. Empty if the index is damaged, or points outside its folder."""
    try:
        places = dict(json.loads(index)["weight_map"])
    except (ValueError, LookupError, TypeError):
        return {}
    return places if all(isinstance(file, str) and "/" not in file for file in places.values()) else {}
