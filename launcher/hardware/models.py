"""Which preset a GPU is. Names are matched whole: an L40S is no L4, and an RTX A1000 no A100."""

import re
from collections.abc import Collection
from typing import Optional

_MAKERS = ("nvidia", "tesla", "geforce")
# Form factors and memory sizes of one model. "Laptop", "D", "Ti" and MIG slices are other devices.
_VARIANT = re.compile(r"sxm\d?|pcie|nvl|hbm\d\w?|\d+gb")


def preset_of(gpu_name: Optional[str], presets: Collection[str]) -> Optional[str]:
    """The preset for a GPU, if any. A preset is named after its model, in lower case and without spaces."""
    words = [word for word in re.split(r"[\s_-]+", (gpu_name or "").lower()) if word not in _MAKERS]
    names = ("".join(words), "".join(word for word in words if not _VARIANT.fullmatch(word)))
    return next((name for name in names if name in presets), None)


def stated_memory(gpu_name: Optional[str]) -> Optional[str]:
    found = re.search(r"\b(\d+)GB\b", gpu_name or "")
    return f"{found[1]}G" if found else None
