"""Run Slurm's commands, unswayed by the variables that they would take for options."""

import functools
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Optional

from launcher.executors.slurm.site.facts import parse_config

TIMEOUT_S = 120
_OPTION_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SALLOC_", "SINFO_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_NEVER_PASSED = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_CLUSTERS", "SBATCH_ERROR", "LAUNCHER_WORKER")
# Besides *_VISIBLE_DEVICES, Slurm names a job's own devices in these.
_DEVICES = ("GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_VARIABLES_OF = {
    "time": ("TIMELIMIT",),
    "mem": ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"),
    "gpus-per-node": ("GPUS_PER_NODE", "GPUS", "GPUS_PER_TASK", "GRES"),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
}

# In a job, its environment before cluster.setup. The jobs that it submits start from that, as they run setup too.
before_setup: dict[str, str] = {}


class SlurmError(OSError):
    pass


@functools.cache
def config(cluster: Optional[str] = None) -> dict[str, str]:
    """The settings of this machine's cluster, or of the one named."""
    return parse_config(run(["scontrol", "show", "config"], cluster=cluster))


def sibling(cluster: Optional[str]) -> Optional[str]:
    """The name, unless it is this machine's own cluster. Naming a cluster needs the accounting database."""
    return cluster if cluster and cluster != config().get("ClusterName") else None


def environment(inherited: Mapping[str, str], flags: Iterable[str] = ()) -> dict[str, str]:
    """The variables for one of Slurm's commands.

    `flags` are those of the script to be submitted: an SBATCH_* variable would beat its #SBATCH line.
    """
    overriding = {
        f"SBATCH_{name}" for flag in flags for name in _VARIABLES_OF.get(flag, (flag.upper().replace("-", "_"),))
    }
    env = {
        name: value
        for name, value in inherited.items()
        if name in _NEEDED or not (name.startswith(_OPTION_PREFIXES) or name.endswith("_VISIBLE_DEVICES"))
        if name not in overriding and name not in _NEVER_PASSED and name not in _DEVICES
    }
    if (job := os.environ.get("SLURM_JOB_ID")) and job in env.get("TMPDIR", ""):  # the site removes it with this job
        del env["TMPDIR"]
    return env


def run(
    command: Sequence[str],
    *,
    stdin: str = "",
    flags: Iterable[str] = (),
    cluster: Optional[str] = None,
    timeout_s: float = TIMEOUT_S,
) -> str:
    """Run one of Slurm's commands, and return its output."""
    env = environment(before_setup if command[0] == "sbatch" and before_setup else os.environ, flags)
    env.update({"SLURM_CLUSTERS": cluster} if cluster else {})
    # The child inherits the mask. Slurm's TERM reaches every process of a job, and would cut our own requeue short.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        done = subprocess.run(
            command, input=stdin, env=env, capture_output=True, encoding="utf-8", errors="surrogateescape",
            timeout=timeout_s, start_new_session=True, executable=shutil.which(command[0]),
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} timed out after {timeout_s:g} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        lines = (line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines())
        raise SlurmError("; ".join(filter(None, lines)) or f"{command[0]} exited with {done.returncode}")
    return done.stdout


def find_as_at_login() -> None:
    """Put Slurm on the PATH. Many sites do so only for login shells, and ssh starts none for a command."""
    if shutil.which("sbatch"):
        return
    try:
        command = ["bash", "-lc", r'printf "\0%s\0%s\0%s\0" "$(command -v sbatch)" "$SLURM_CONF" "$LD_LIBRARY_PATH"']
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=20).stdout
        sbatch, conf, libraries = os.fsdecode(output).split("\0")[-4:-1]
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return
    if sbatch.startswith("/"):
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(sbatch)}"
        for name, value in (("SLURM_CONF", conf), ("LD_LIBRARY_PATH", libraries)):
            if value:
                os.environ.setdefault(name, value)
