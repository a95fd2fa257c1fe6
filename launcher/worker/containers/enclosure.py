"""Put a job's command and variables into a container.

The runtime's client must not see the job's PATH, HOME or DOCKER_HOST, and the runtime must not rewrite them. So
variables travel under other names, and a shell in the container gives them their own before it becomes the job.
"""

import hashlib
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Optional

from launcher.hardware import amd
from launcher.hardware.gpus import CUDA, HIP, ORDER, ROCR, find_gpus, interface
from launcher.runs.folder import RECORDS, RunFolder
from launcher.runs.spec import Mount, RunSpec
from launcher.worker.command.arguments import RANK_EXITS
from launcher.worker.command.environment import THREAD_COUNTS
from launcher.worker.command.prepare import Placement
from launcher.worker.containers import runtimes
from launcher.worker.processes import tree

_CARRIED, _NAMES = "LAUNCHER_ENV_", "LAUNCHER_ENV"
_UNPACK = (
    f'for _n in ${_NAMES}; do eval "export $_n=\\"\\${_CARRIED}$_n\\""; unset {_CARRIED}$_n; done; unset {_NAMES}; '
    f'export {tree.INSIDE}="$0"; '
)
# An engine's container survives its client. Its input ends when either the client or the worker dies.
_TETHER = "exec 3<&0 </dev/null; ( (trap '' HUP INT TERM USR1 USR2; read _ <&3; kill -9 $$) & ); exec 3<&-; "
_WSL_LIBRARIES = f'export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{runtimes.WSL_DRIVERS}/lib"; '
# What a site sets so that its fabric works.
_NETWORK = ("NCCL_", "TORCH_NCCL_", "RCCL_", "GLOO_", "FI_", "UCX_")
_FOR_APPTAINER = ("SINGULARITYENV_", "APPTAINERENV_")
_CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"


def name_for(folder: str) -> str:
    return f"launcher-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"


def home_in(run_dir: str) -> str:
    return f"{run_dir}/{RECORDS}/home"


def variables_inside(
    spec: RunSpec,
    run_dir: str,
    changes: Mapping[str, Optional[str]],
    inherited: Mapping[str, str],
    passed: Sequence[str],
) -> dict[str, str]:
    """The job's variables in its container: `changes`, over the few inherited ones that it is to have."""
    named = {*spec.environment.required, *THREAD_COUNTS, "PYTHONUNBUFFERED", CUDA, HIP, ROCR, ORDER, "ZE_AFFINITY_MASK"}
    prefixes = ("LAUNCHER_", *passed)
    kept = {name: value for name, value in inherited.items() if name in named or name.startswith(prefixes)}
    assert spec.container
    addressed = _addressed_to(spec.container.runtime, {**inherited, **changes})
    for name, value in inherited.items():
        if (name.startswith(_NETWORK) or name in runtimes.PROXIES) and name not in addressed:
            kept[name] = value
    # The user may have no entry in the image's /etc/passwd, and libraries want a name and a place for caches.
    user = {"HOME": home_in(run_dir), "USER": inherited.get("USER") or str(os.getuid())}
    return {name: value for name, value in {**user, **kept, **changes}.items() if value is not None}


def enclose(
    spec: RunSpec,
    name: str,
    argv: Sequence[str],
    variables: Mapping[str, str],
    binds: Sequence[Mount],
    inherited: Mapping[str, str],
    placement: Placement,
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The client's command line and environment. A shell keeps our input, and our terminal if there is one."""
    assert spec.container
    runtime, inside, is_shell = spec.container.runtime, dict(variables), bool(placement.shell)
    # Pyxis unpacks the image for every step, so a node's first task starts all of that node's ranks in one.
    ranks = max(1, spec.resources.gpus) if runtime == "pyxis" and spec.program.distributed == "ranks" else 1
    ranks, has_terminal = 1 if is_shell else ranks, is_shell and os.isatty(0)
    if has_terminal and "TERM" in inherited:
        inside.setdefault("TERM", inherited["TERM"])
    if ranks > 1 and inherited.get("SLURM_LOCALID", "0") != "0":
        return ("/bin/sh", "-c", ":"), dict(inherited)
    driver, prefix = interface() if spec.resources.gpus else None, runtimes.client_prefix(runtime)
    marks = {tree.MARKER: inside.pop(tree.MARKER, ""), tree.CONTAINER: f"{runtime}:{name}"}
    direct = dict(marks)
    gpus: Sequence[str] = ()
    if driver == "nvidia" and runtime in tree.ENGINES:
        gpus = _cards({**inherited, **inside}, placement.node_cards)[: spec.resources.gpus]
        inside[CUDA] = ",".join(map(str, range(len(gpus))))  # it sees no others, and counts from 0
    elif not prefix:  # CUDA images ask for every card
        direct["NVIDIA_VISIBLE_DEVICES"] = "all" if driver in ("nvidia", "wsl") else "void"
    if driver == "rocm":  # all that we can open, and no others, so that they keep their numbers
        gpus = [card.node for card in amd.find_cards()]
    if _CAPABILITIES in inside:  # the runtime reads it
        direct[_CAPABILITIES] = inside[_CAPABILITIES]
    elif runtime == "pyxis" and spec.resources.gpus:  # Enroot's default leaves out libcuda
        direct[_CAPABILITIES] = inherited.get(_CAPABILITIES) or "compute,utility"
    if runtime == "pyxis" and driver and not placement.is_packed:
        inside = {key: value for key, value in inside.items() if key not in (CUDA, ROCR)}  # Slurm sets the step's
    if prefix and driver and "LD_LIBRARY_PATH" in inside:
        inside["LD_LIBRARY_PATH"] += ":/.singularity.d/libs"  # where the driver's libraries are bound
    carried = sorted(key for key in inside if key.isascii() and key.isidentifier() and not key.startswith("LAUNCHER_"))
    direct = {**{_CARRIED + key if key in carried else key: value for key, value in inside.items()}, **direct}
    direct[_NAMES] = " ".join(carried)
    image, args = spec.container.image, spec.container.args
    request = runtimes.Request(
        runtime, image, name, spec.program.workdir, binds, sorted(direct), driver, gpus, args, ranks, has_terminal
    )
    script = _UNPACK + _TETHER if runtime in tree.ENGINES and not is_shell else _UNPACK
    if prefix and driver == "wsl":
        script += _WSL_LIBRARIES
    script = _as_rank(script, ranks, variables) if ranks > 1 else script + 'exec "$@"'
    own = {key: value for key, value in inherited.items() if not key.startswith(_FOR_APPTAINER)}
    direct = {**_addressed_to(runtime, {**inherited, **variables}), **direct}
    env = {**own, **marks, **{prefix + key: value for key, value in direct.items()}}
    return (*runtimes.start_shell(request, inherited), "-c", script, name, *argv), env


def _addressed_to(runtime: str, env: Mapping[str, Optional[str]]) -> dict[str, str]:
    """What APPTAINERENV_* and SINGULARITYENV_* set, by its name inside. The runtime's own spelling wins."""
    own = runtimes.client_prefix(runtime)
    prefixes = sorted(_FOR_APPTAINER, key=lambda prefix: prefix == own) if own else []
    return {
        name.removeprefix(prefix): value
        for prefix in prefixes
        for name, value in env.items()
        if value is not None and name.startswith(prefix) and not name.startswith(f"{prefix}LAUNCHER_")
    }


def _as_rank(unpack: str, ranks: int, variables: Mapping[str, str]) -> str:
    """The script of one of a node's ranks, which all get the variables of the first.

    A failure makes srun kill the others, which must not happen while they save. So the exit code goes to the
    attempt's file, and counts as success if it is 75 or if the job was told to stop.
    """
    attempt = RunFolder(variables["LAUNCHER_RUN_DIR"]).attempt_dir(int(variables["LAUNCHER_ATTEMPT"]))
    shim = (
        f'trap : TERM; "$@"; c=$?; [ $c = 0 ] || echo $c >>{shlex.quote(f"{attempt}/{RANK_EXITS}")}; '
        '[ $c = 75 ] || [ -e "$LAUNCHER_STOP_FILE" ] || exit $c'
    )
    return (
        f"_local=$SLURM_LOCALID; {unpack}_rank=$((LAUNCHER_NODE_RANK * {ranks} + _local)); "
        "export RANK=$_rank SLURM_PROCID=$_rank LOCAL_RANK=$_local SLURM_LOCALID=$_local; "
        f'exec /bin/sh -c {shlex.quote(shim)} "$0" "$@"'
    )


def _cards(env: Mapping[str, str], node_cards: Sequence[str]) -> list[str]:
    """The job's GPUs as an engine knows them. A scheduler's CUDA_VISIBLE_DEVICES may count only the job's own."""
    gpus = find_gpus(env)[1]
    if node_cards and not (gpus and all(gpu.uuid for gpu in gpus)):
        return list(node_cards)
    return [gpu.uuid or gpu.id for gpu in gpus]
