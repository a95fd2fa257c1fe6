"""The keys of a run file that say where it runs."""

import re

from launcher.config.importing import source
from launcher.config.importing.secrets import holds_secret
from launcher.config.importing.source import Note
from launcher.config.schema import MOUNT_PREFIX
from launcher.config.values import MISSING, Tree, shown
from launcher.runs.secrets import SHORTEST

_SLURM_KEYS = ("account", "partition", "job_name_prefix", "timeouts")
_TUNNEL_KEYS = ("host", "user", "port", "identity", "job_dir")
_EXECUTORS = ("local", "pool", "slurm")
_VARIABLE = re.compile(r"\$(\w+)|\$\{oc\.env:\s*(\w+)\s*(?:,.*)?\}")
KEYS = ("executor", *_SLURM_KEYS, "ssh_tunnel", "containers", "mounts", "env_vars", "required_env_vars", "results_dir")


def build(run: Tree, notes: list[Note]) -> Tree:
    executor = _executor(run, notes)
    cluster: Tree = {"executor": executor}
    ignored = {"local": (*_SLURM_KEYS, "ssh_tunnel"), "pool": _SLURM_KEYS}.get(executor, ())
    for key in ignored:
        if source.get(run, key, []):
            notes.append(Note(key, f"the executor is {executor}, which does not use it.", dropped=True))
    if not ignored:
        partitions = [name.strip() for each in source.texts(run, "partition", notes) for name in each.split(",")]
        cluster["account"] = source.text(run, "account", notes)
        cluster["partition"] = partitions[0] if len(partitions) == 1 else partitions
        cluster["job_name_prefix"] = source.text(run, "job_name_prefix", notes)
        cluster["timeouts"] = {
            name.strip(): limit
            for names, limit in source.mapping(run, "timeouts", notes).items()
            for name in names.split(",")  # a limit stands under the very text of `partition`, which may name several
        }
    if "ssh_tunnel" not in ignored:
        cluster["ssh_tunnel"] = _tunnel(run, notes)
    cluster["containers"] = source.mapping(run, "containers", notes)
    cluster["mounts"] = source.texts(run, "mounts", notes, ":")
    cluster["env_vars"], cluster["required_env_vars"] = _variables(run, notes)
    mounts = {key: source.text(run, key, notes) for key in run if key.startswith(MOUNT_PREFIX)}
    return {"results_dir": source.text(run, "results_dir", notes), **mounts, "cluster": cluster}


def _executor(run: Tree, notes: list[Note]) -> str:
    written = source.text(run, "executor", notes)
    if written is None:
        implied = "slurm" if any(source.get(run, key, []) for key in (*_SLURM_KEYS, "ssh_tunnel")) else "local"
        notes.append(Note("executor", f"is not set; the other keys suggest {implied}."))
        return implied
    if source.is_open(written):
        return written
    if written.lower() not in _EXECUTORS:
        source.refuse("executor", f"{shown(written)} is not supported. Use one of {', '.join(_EXECUTORS)}.")
    return written.lower()


def _tunnel(run: Tree, notes: list[Note]) -> Tree:
    given = source.mapping(run, "ssh_tunnel", notes)
    for key in given:
        if key not in _TUNNEL_KEYS:
            notes.append(Note(f"ssh_tunnel.{key}", "has no counterpart. Your ssh configuration applies.", dropped=True))
    tunnel: Tree = {key: source.text(run, f"ssh_tunnel.{key}", []) for key in given if key in _TUNNEL_KEYS}
    if "port" in tunnel:
        tunnel["port"] = source.number("ssh_tunnel.port", tunnel["port"], 1)
    if tunnel and "host" not in tunnel:
        notes.append(Note("ssh_tunnel", "names no host, so runs are submitted from this machine.", dropped=True))
        return {}
    return tunnel


def _variables(run: Tree, notes: list[Note]) -> tuple[list[str], list[str]]:
    passed: dict[str, str] = {}
    required = []
    for key in ("env_vars", "required_env_vars"):
        for index, entry in enumerate(source.texts(run, key, notes)):
            name, assigned, value = (part.strip() for part in entry.partition("="))
            reference = _VARIABLE.fullmatch(value)
            if entry == MISSING:
                passed[f"{key}[{index}]"] = entry
            elif not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                notes.append(Note(f"{key}[{index}]", "is neither NAME nor NAME=value.", dropped=True))
            elif not value and key == "required_env_vars":
                required.append(name)
            elif value == MISSING:
                required.append(name)
                notes.append(Note(name, f"is ???, so it is required. Run: export {name}=..."))
            elif reference and (holds_secret(name) or reference[1]):
                origin = reference[1] or reference[2]
                passed[name] = name if origin == name else f"{name}=${{oc.env:{origin}}}"
                required += [origin] if key == "required_env_vars" else []
            elif holds_secret(name) and len(value) >= SHORTEST:
                required.append(name)
                notes.append(Note(name, f"its value is a secret. Run: export {name}=...", dropped=True))
            else:
                passed[name] = name if holds_secret(name) and not value else name + assigned + value
    return list(passed.values()), list(dict.fromkeys(required))
