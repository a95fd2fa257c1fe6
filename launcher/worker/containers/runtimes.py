"""Each container runtime's command line."""

import functools
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.tool_cache import run_tool
from launcher.runs.spec import Mount
from launcher.worker.processes.tree import ENGINES

PROXIES = tuple(
    name for kind in ("http", "https", "ftp", "all", "no") for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")
)
WSL_DRIVERS = "/usr/lib/wsl"
_SHELL = "/bin/sh"
_ASK_DOCKER_S = 20
# Enroot reads these from the environment of the step.
_FOR_ENROOT = ("PATH", "HOME", "USER", "XDG_", "ENROOT_", "MELLANOX_", *PROXIES)


@dataclass(frozen=True)
class Request:
    runtime: str
    image: str
    name: str
    workdir: str
    binds: Sequence[Mount]
    variables: Sequence[str]  # names only: the values are in the client's environment
    driver: Optional[str] = None  # the machine's `gpus.interface()`, if the job has GPUs
    gpus: Sequence[str] = ()  # NVIDIA's as the driver names them, AMD's as /dev/dri does
    args: Sequence[str] = ()  # the user's own, which come after ours and so win
    ranks: int = 1  # how many processes Pyxis starts in the container
    has_terminal: bool = False


def start_shell(request: Request, env: Mapping[str, str]) -> list[str]:
    """The words that start the image's shell, to be followed by its arguments."""
    if request.runtime in ENGINES:
        return _engine(request, env)
    return _pyxis(request, env) if request.runtime == "pyxis" else _apptainer(request, env)


def client_prefix(runtime: str) -> str:
    """What a variable's name starts with in the client's environment."""
    return f"{runtime.upper()}ENV_" if runtime in ("apptainer", "singularity") else ""


def refusal(runtime: str, binds: Sequence[Mount]) -> Optional[str]:
    unfit = ",:\n" if runtime == "pyxis" else "" if runtime in ENGINES else "\n"
    for path in (path for bind in binds for path in (bind.source, bind.target)):
        for character in unfit:
            if character in path:
                return f"{runtime} cannot mount {path!r}, because it holds {character!r}"
    return None


def _apptainer(request: Request, env: Mapping[str, str]) -> list[str]:
    # Without --no-eval the values of variables are evaluated as shell.
    words = [request.runtime, "exec", "--cleanenv", "--no-eval", "--no-home", f"--pwd={request.workdir}"]
    if request.driver in ("nvidia", "wsl", "rocm"):
        words.append("--rocm" if request.driver == "rocm" else "--nv")
    if request.driver == "wsl":  # the libraries that --nv binds load the driver from here
        words.append(_mount(Mount(WSL_DRIVERS, WSL_DRIVERS, read_only=True)))
    if not os.path.isdir(request.image) and _cannot_mount_images() and _is_apptainer(request.runtime, env):
        words.append("--unsquash")  # SingularityCE has no such flag, and unpacks by itself
    return [*words, *map(_mount, request.binds), *request.args, request.image, _SHELL]


def _is_apptainer(runtime: str, env: Mapping[str, str]) -> bool:
    """Whether the runtime is Apptainer, which also installs a link named singularity."""
    program = os.path.realpath(shutil.which(runtime, path=env.get("PATH", "")) or runtime)
    return "apptainer" in (runtime, os.path.basename(program))


def _cannot_mount_images() -> bool:
    return os.path.exists("/dev/fuse") and not os.access("/dev/fuse", os.R_OK | os.W_OK)


def _engine(request: Request, env: Mapping[str, str]) -> list[str]:
    words = [request.runtime, "run", "--rm", "--init", "--interactive", f"--name={request.name}"]
    # The engine's own log would hold secrets that ours masks.
    words += ["--network=host", "--ipc=host", "--log-driver=none", "--security-opt=label=disable"]
    if request.has_terminal:  # the keys that detach begin with Ctrl-P, which a shell needs
        words += ["--tty", *(["--detach-keys="] if request.runtime == "podman" else [])]
    user = f"--user={os.getuid()}:{os.getgid()}"
    if request.runtime == "podman":
        words += ["--http-proxy=false", user, *(["--userns=keep-id", "--group-add=keep-groups"] if os.getuid() else [])]
    elif "/run/user/" in env.get("DOCKER_HOST", "") or _is_rootless(frozenset(env.items())):
        words.append("--user=0:0")  # a rootless daemon's root is the user
    else:
        words += [user, *(f"--group-add={group}" for group in sorted(set(os.getgroups()) - {os.getgid()}))]
    words += [*_engine_devices(request), f"--workdir={request.workdir}", *map(_mount, request.binds)]
    words += [f"--env={name}" for name in request.variables]
    return [*words, *request.args, f"--entrypoint={_SHELL}", request.image]


def _engine_devices(request: Request) -> list[str]:
    if request.driver in ("rocm", "dri"):
        nodes = [f"dri/{gpu}" for gpu in request.gpus] or ["dri"]
        return [f"--device=/dev/{node}" for node in (["kfd", *nodes] if request.driver == "rocm" else nodes)]
    if request.driver == "wsl":  # its driver cannot hand over single cards
        return ["--device=nvidia.com/gpu=all" if request.runtime == "podman" else "--gpus=all"]
    if request.runtime == "podman":
        return [f"--device=nvidia.com/gpu={gpu}" for gpu in request.gpus]
    return [f'--gpus="device={",".join(request.gpus)}"'] if request.driver else []


@functools.cache
def _is_rootless(env: frozenset[tuple[str, str]]) -> bool:
    """Whether Docker's daemon is rootless. It is asked, since a variable, context or config may have chosen it."""
    command = ["docker", "info", "--format={{.SecurityOptions}}"]
    try:
        return "name=rootless" in run_tool("docker", command, dict(env), timeout_s=_ASK_DOCKER_S)
    except OSError:
        return False  # `docker run` will say what is wrong


def _pyxis(request: Request, env: Mapping[str, str]) -> list[str]:
    """The srun command for a step on this node, beside the step that supervises it."""
    node = [f"--nodelist={env['SLURMD_NODENAME']}"] if "SLURMD_NODENAME" in env else []
    cpus = [f"--cpus-per-task={env['SLURM_CPUS_PER_TASK']}"] if "SLURM_CPUS_PER_TASK" in env else []
    mounts = (f"{bind.source}:{bind.target}{':ro' if bind.read_only else ''}" for bind in request.binds)
    exported = [*request.variables, *sorted(name for name in env if name.startswith(_FOR_ENROOT))]
    tasks = [f"--ntasks={request.ranks}", f"--ntasks-per-node={request.ranks}"]
    if request.ranks > 1:
        tasks += ["--kill-on-bad-exit=1", "--wait=0", "--gpu-bind=none"]  # each rank picks its GPU by LOCAL_RANK
    return [
        *("srun", "--overlap", "--nodes=1", *tasks, "--cpu-bind=none", *node, *cpus),
        "--mem=0",  # the job's memory, all of which the supervising step has already claimed
        *(["--pty"] if request.has_terminal else []),
        f"--export={','.join(exported)}",
        f"--container-image={request.image}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={request.workdir}",
        *("--no-container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"),
        *request.args,
        _SHELL,
    ]


def _mount(bind: Mount) -> str:
    """A --mount flag. It is one line of CSV, which unlike --bind and --volume can hold commas and colons."""
    fields = ["type=bind", f"source={bind.source}", f"destination={bind.target}"]
    if bind.read_only:
        fields.append("readonly")
    quoted = ('"' + field.replace('"', '""') + '"' if set(field) & set(',"\n') else field for field in fields)
    return f"--mount={','.join(quoted)}"
