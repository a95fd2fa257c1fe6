"""`${tuned:...}`: what `launcher tune` stored for a job on a device."""

from collections.abc import Callable
from typing import Any

from launcher.config.values import Keys, Tree, as_text, dotted

FIELDS = ("batch_size", "num_workers")


def device_of(select: Callable[[str], Any]) -> str:
    """What a result is stored under. `select` gives a resolved key, with the machine's facts filled in."""
    for key in ("preset", "gpu_name", "gpu_type"):
        if name := select(f"hardware.{key}"):
            return as_text(name)
    return "cpu" if as_text(select("hardware.gpus")) == "0" else "gpu"


def tune_command(choices: Tree, at: Keys, field: str) -> str:
    """The command that tunes the job. It gives the key at `at` a value, or it would be refused for the same reason."""
    words = [f"job={choices.get('job') or 'script'}"]
    for group, usual in (("cluster", "local"), ("hardware", "auto")):
        if choices.get(group) not in (None, usual):
            words.append(f"{group}={choices[group]}")
    return f"launcher tune {' '.join(words)} {dotted(at)}={1 if field == 'batch_size' else 0}"
