"""The variables and the port that a job gets."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Optional

from launcher.runs.spec import RunSpec
from launcher.worker.command.values import Values, fill_text

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_PORTS = range(20000, 32000)  # below the ports that the kernel hands to outgoing connections


def job_variables(
    spec: RunSpec, values: Values, threads: Optional[int], inherited: Mapping[str, str]
) -> dict[str, Optional[str]]:
    """What to change in the inherited environment. None unsets."""
    defaults = {"PYTHONUNBUFFERED": "1"}
    if threads and not any(name in inherited or name in spec.environment.values for name in THREAD_COUNTS):
        ranks = max(1, spec.resources.gpus) if spec.program.distributed in ("torchrun", "ranks") else 1
        defaults.update(dict.fromkeys(THREAD_COUNTS, str(max(1, threads // ranks))))
    changes: dict[str, Optional[str]] = {name: value for name, value in defaults.items() if name not in inherited}
    mode = spec.program.distributed
    if mode != "none":
        changes.update(MASTER_ADDR=values["master_addr"], MASTER_PORT=str(values["master_port"]))
        changes.update(NODE_RANK=str(values["node_rank"]))
    if mode in ("torchrun", "ranks"):
        changes["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(int(spec.limits.grace_s) + 1)
        changes.update(WORLD_SIZE=str(values["world_size"]), LOCAL_WORLD_SIZE=str(max(1, values["gpus"])))
        if values["world_size"] == 1:  # one rank needs no agent, only what the agent would have told it
            changes.update(RANK="0", LOCAL_RANK="0")
    changes.update({name: fill_text(value, values) for name, value in spec.environment.values.items()})
    changes.update({name: inherited.get(source) or None for name, source in spec.environment.forwarded.items()})
    changes.update({_variable_for(name): None if value is None else str(value) for name, value in values.items()})
    mounts = (f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}" for mount in spec.environment.mounts)
    changes["LAUNCHER_MOUNTS"] = "\n".join(mounts) or None
    return changes


def _variable_for(run_value: str) -> str:
    prefix = "LAUNCHER_RUN_" if run_value in ("id", "dir", "hash", "uid") else "LAUNCHER_"
    return prefix + run_value.replace(".", "_").replace("-", "_").upper()


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """A free port that no other run on this machine is given, although the job may bind it much later."""
    while True:
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket(socket.AF_UNIX) as reservation:
            try:
                if sys.platform == "linux":
                    reservation.bind(f"\0launcher-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("", port))
            except PermissionError:
                pass  # a sandbox without networking: the job cannot use any port
            except OSError:
                continue
            yield port
            return
