"""Tell apart the ways in which a trial can fail."""

import re
import signal
from typing import Optional

from launcher.hardware.oom import is_gpu_oom
from launcher.tune.trial import BUG, GPU_OOM, HANG, HOST_OOM, SMALL_SHM

_SMALL_SHM = re.compile(
    r"insufficient shared memory|out of shared memory|killed by signal: Bus error"
    r"|(?:/dev/shm|</torch_|shared memory).*No space left on device|No space left on device.*/dev/shm"
)
_HOST_OOM = re.compile(
    r"\bMemoryError\b|_ArrayMemoryError|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
    r"|std::bad_alloc|Cannot allocate memory|killed by signal: Killed"
)


def failure(cause: Optional[str], exit_code: Optional[int], log_tail: str) -> str:
    """A failed trial's outcome. The log counts first: when one rank runs out of memory, the others hang."""
    if cause == "gpu_oom" or is_gpu_oom(log_tail):
        return GPU_OOM
    if _SMALL_SHM.search(log_tail):
        return SMALL_SHM
    if cause == "host_oom" or _HOST_OOM.search(log_tail):
        return HOST_OOM
    if cause == "stalled":
        return HANG
    return HOST_OOM if cause == "crash" and exit_code == 128 + signal.SIGKILL else BUG
