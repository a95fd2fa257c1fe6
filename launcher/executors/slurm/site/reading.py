"""Ask a Slurm cluster what it has, what it allows this user, and where it sends a job that names no partition."""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Optional

from launcher.executors.slurm.commands import SlurmError
from launcher.executors.slurm.site import facts as slurm
from launcher.executors.slurm.site import limits
from launcher.executors.slurm.site.facts import Partition, SlurmFacts
from launcher.executors.slurm.site.limits import ASSOCIATION_FIELDS, QOS_FIELDS, Accounting
from launcher.hardware.gres import parse_gres

_TIMEOUT_S = 60
_ACCOUNTING_TIMEOUT_S = 10  # jobs can be submitted while the database is down
_PARTITIONS = ("scontrol", "--all", "--oneliner", "show", "partition")
_NODES = ("sinfo", "--all", "--noheader", "--Node", "--format=%R|%N|%c|%m|%G")
_CONFIG = ("scontrol", "show", "config")
# These filter or reformat the answers, or make a test job something other than a plain one.
_UNWANTED = ("SINFO_", "SCONTROL_", "SBATCH_CLUSTERS", "SBATCH_ARRAY", "SBATCH_WAIT", "SBATCH_GPUS", "SBATCH_GRES")


def read_slurm(environ: Mapping[str, str], flags: Optional[Mapping[str, str]] = None) -> SlurmFacts:
    """Read the cluster's facts. `flags` are those of sbatch that decide where a job goes and which limits it meets."""
    for program in ("sbatch", "scontrol", "sinfo"):
        if not shutil.which(program, path=environ.get("PATH", os.defpath)):
            return SlurmFacts(missing=program)
    flags = dict(flags or {})
    env = {name: value for name, value in environ.items() if not name.startswith(_UNWANTED)}
    named = flags.pop("clusters", None) or environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS") or None
    if named and ("," in named or named == "all"):
        return SlurmFacts(named_cluster=named)
    env.update({"SLURM_CLUSTERS": named} if named else {})
    shell_partition = environ.get("SBATCH_PARTITION") or None
    try:
        with ThreadPoolExecutor(5) as threads:
            probes = [] if "partition" in flags or shell_partition else [flags, {**flags, "gpus-per-node": "1"}]
            routes = [threads.submit(_route, probe, env) for probe in probes]
            answers = threads.map(lambda command: _ask(command, env), (_PARTITIONS, _NODES, _CONFIG))
            partitions_text, nodes_text, config_text = answers
    except SlurmError as error:
        return SlurmFacts(error=str(error))
    config = slurm.parse_config(config_text)
    shapes = slurm.parse_nodes(nodes_text, _gpu_nodes(nodes_text, env))
    facts = SlurmFacts(
        partitions=slurm.parse_partitions(partitions_text, shapes, config),
        max_array_size=slurm.parse_array_size(config_text),
        shell_partition=shell_partition,
        cluster=config.get("ClusterName"),
        named_cluster=named,
        edits_jobs=bool(config.get("JobSubmitPlugins") or config.get("CliFilterPlugins")),
        plain_route=routes[0].result() if routes else None,
        gpu_route=routes[1].result() if routes else None,
        counts_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
        signals_preemption="preempt_send_user_signal" in config.get("SlurmctldParameters", "")
        or "send_user_signal" in config.get("PreemptParameters", ""),
    )
    return _with_accounting(facts, config, flags, env)


def _route(flags: Mapping[str, str], env: Mapping[str, str]) -> Optional[str]:
    """The partition that such a job would run in, if Slurm says."""
    options = [f"--{flag}={value}" for flag, value in flags.items()]
    with contextlib.suppress(SlurmError):
        done = _run(("sbatch", "--test-only", *options, "--wrap=true"), env, _TIMEOUT_S)
        if found := re.search(r" in partition (\S+)", done.stderr + done.stdout):
            return found[1]
    return None


def _gpu_nodes(listing: str, env: Mapping[str, str]) -> str:
    """One GPU node of each kind in full, since sinfo does not say what a node keeps for the system."""
    rows = (line.strip().split("|") for line in listing.splitlines())
    examples = {tuple(row[2:]): row[1] for row in rows if len(row) == 5 and parse_gres(row[4])}
    with contextlib.suppress(SlurmError):
        if examples:
            return _ask(("scontrol", "--all", "--oneliner", "show", "node", ",".join(examples.values())), env)
    return ""


def _with_accounting(
    facts: SlurmFacts, config: Mapping[str, str], flags: Mapping[str, str], env: Mapping[str, str]
) -> SlurmFacts:
    enforced = bool(re.search("limits|safe", config.get("AccountingStorageEnforce", "")))
    preempts_by_qos = config.get("PreemptType") == "preempt/qos"
    if not (enforced or preempts_by_qos):
        return facts
    try:
        accounting = _read_accounting(facts.cluster or "", flags.get("account") or env.get("SBATCH_ACCOUNT"), env)
    except (SlurmError, KeyError):  # KeyError: a user without a name
        return replace(facts, limits_unknown=enforced)
    named = flags.get("qos") or env.get("SBATCH_QOS")

    def limited(partition: Partition) -> Partition:
        allowed = [named] if named else accounting.allowed_qos(partition.name)
        qos = allowed[0] if allowed else None
        if preempts_by_qos:
            grace = accounting.qos.get(qos or "", {}).get("GraceTime", "")
            partition = replace(partition, grace_s=limits.parse_time(grace) or 0)
        if accounting.has_flag(qos, "PartitionTimeLimit"):
            partition = replace(partition, max_time_s=None)
        caps = accounting.caps(partition.name, partition.qos, qos) if enforced else ()
        most = accounting.max_submitted(partition.name, partition.qos, qos) if enforced else None
        return replace(partition, caps=caps, other_qos=tuple(allowed[1:]), max_submitted=most)

    unknown = enforced and not accounting.associations
    return replace(facts, partitions=tuple(map(limited, facts.partitions)), limits_unknown=unknown)


def _read_accounting(cluster: str, account: Optional[str], env: Mapping[str, str]) -> Accounting:
    user = pwd.getpwuid(os.getuid()).pw_name

    def show(fields: tuple[str, ...], *what: str) -> list[limits.Row]:
        command = ("sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={','.join(fields)}")
        return limits.parse_rows(_ask(command, env, _ACCOUNTING_TIMEOUT_S), fields)

    chosen = f"account={account}" if account else "onlydefaults"
    with ThreadPoolExecutor(1) as thread:
        qos = thread.submit(show, QOS_FIELDS, "qos")
        associations = show(ASSOCIATION_FIELDS, "association", f"user={user}", f"cluster={cluster}", chosen)
    return Accounting(associations, {row["Name"]: row for row in qos.result()})


def _ask(command: tuple[str, ...], env: Mapping[str, str], timeout_s: float = _TIMEOUT_S) -> str:
    done = _run(command, env, timeout_s)
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()
        raise SlurmError(said[-1] if said else f"{command[0]} exited with {done.returncode}")
    return done.stdout


def _run(command: tuple[str, ...], env: Mapping[str, str], timeout_s: float) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} gave no answer in {timeout_s:g} s") from None
    except OSError as error:
        raise SlurmError(f"{command[0]}: {error.strerror}") from None
