"""Counts of GPUs, as sbatch flags and node listings write them."""

import re
from collections import Counter


def parse_gres(text: str) -> dict[str, int]:
    """GPUs by type, from text such as gpu:a100:4(S:0,1),shard:32."""
    gpus: Counter[str] = Counter()
    for entry in re.sub(r"\([^)]*\)", "", text).split(","):
        name, *rest = re.sub(r"^gres[:/]", "", entry.strip()).split(":")
        if name == "gpu":
            count = int(rest.pop()) if rest and rest[-1].isdecimal() else 1
            gpus[next((word for word in rest if word != "no_consume"), "")] += count
    return dict(gpus)
