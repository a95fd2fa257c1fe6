"""How sbatch spells its flags and their values."""

import re
from typing import Any

from launcher.config.values import Tree
from launcher.hardware.gres import parse_gres

_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
_ONLY_LONG = """
    acctg-freq batch bb bbf cluster-constraint comment container container-id contiguous cores-per-socket cpu-freq
    cpus-per-gpu deadline delay-boot exclusive export export-file extra get-user-env gid gpu-bind gpu-freq
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint ignore-pbs kill-on-invalid-dep mail-type mail-user
    mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nice no-requeue ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket oom-kill-step open-mode parsable power prefer priority profile propagate reboot
    requeue reservation resv-ports segment signal sockets-per-node spread-job stepmgr switches test-only thread-spec
    threads-per-core time-min tmp tres-bind tres-per-task uid usage use-min-nodes wait-all-nodes wckey wrap
"""
_SPELLINGS = {
    **{flag: flag for flag in (*_SHORT.values(), *_ONLY_LONG.split())},
    **{"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir"},
}
_GPU_FLAGS = ("gres", "gpus", "gpus-per-task", "gpus-per-node")


def readings(name: str) -> list[str]:
    """The flags that `name` may stand for. sbatch takes any start of a name; an unknown one may be a site's own."""
    flag = name.lstrip("-").replace("_", "-")
    if known := _SHORT.get(flag) or _SPELLINGS.get(flag):
        return [known]
    return sorted({long for start, long in _SPELLINGS.items() if len(flag) > 1 and start.startswith(flag)}) or [flag]


def long_flag(name: str) -> str:
    """The flag's full name, or `name` itself where it is ambiguous."""
    first, *others = readings(name)
    return name if others else first


def gpu_request(flags: Tree) -> tuple[str, dict[str, int]] | None:
    """The flag that asks for GPUs, and their number by type."""
    for flag in _GPU_FLAGS:
        entries = [] if flags.get(flag) is None else str(flags[flag]).split(",")
        if gpus := parse_gres(",".join(entry if flag == "gres" else f"gpu:{entry}" for entry in entries)):
            return flag, gpus
    return None


def time_minutes(value: Any) -> int | None:
    """Read a --time, rounded up as Slurm does. None for what is not a time, or is no limit."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", str(value))
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    total = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-total // 60) or None
