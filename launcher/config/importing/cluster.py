"""The keys of a run file that say where it runs."""

import re
from typing import Any

from launcher.base.secrets import SHORTEST
from launcher.config.files import refuse
from launcher.config.importing import source
from launcher.config.importing.secrets import holds_secret
from launcher.config.importing.source import Note
from launcher.config.importing.variables import as_exported, from_this_machine
from launcher.config.schema import MOUNT_PREFIX
from launcher.config.values import MISSING, Tree, shown

_SLURM_KEYS = ("account", "partition", "job_name_prefix", "timeouts")
_TUNNEL_KEYS = ("host", "user", "port", "identity", "job_dir")
_NEMO_CODE = "/nemo_run/code"
_EXECUTORS = ("local", "pool", "slurm")
_VARIABLE = re.compile(r"\$\{run:env\.(\w+)\}|\$\{oc\.env:\s*(\w+)\s*(?:,.*)?\}")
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
    cluster["containers"] = {name: _expanded(image) for name, image in source.mapping(run, "containers", notes).items()}
    cluster["mounts"] = list(map(_expanded, source.texts(run, "mounts", notes, ":")))
    cluster["env_vars"], cluster["required_env_vars"] = _variables(run, notes)
    if executor == "slurm":
        cluster["env_vars"] += _in_capitals(cluster["env_vars"])
        # To a shell an unset variable is empty, while ${run:env.NAME} would keep the job from starting.
        read = dict.fromkeys(re.findall(r"\$\{run:env\.(\w+)\}", " ".join(cluster["env_vars"])))
        cluster["setup"] = [f'export {name}="${{{name}-}}"' for name in read]
    if cluster.get("ssh_tunnel"):
        notes.append(Note("env_vars", "NeMo also sent HF_TOKEN and API keys unasked. List those that the job needs."))
    if any(_NEMO_CODE in entry for entry in cluster["env_vars"]):
        notes.append(Note("env_vars", f"{_NEMO_CODE} does not exist here. Write the project's own path instead."))
    mounts = {key: _expanded(source.text(run, key, notes)) for key in run if key.startswith(MOUNT_PREFIX)}
    return {"results_dir": _expanded(source.text(run, "results_dir", notes)), **mounts, "cluster": cluster}


def _expanded(value: Any) -> Any:
    return from_this_machine(value) if isinstance(value, str) else value


def _in_capitals(entries: list[str]) -> list[str]:
    """The entries again with their names in capitals, as NeMo-Run's Slurm script exports them."""
    values = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    return [f"{name.upper()}={value}" for name, value in values.items() if name.upper() not in values]


def _executor(run: Tree, notes: list[Note]) -> str:
    written = source.text(run, "executor", notes)
    if written is None:
        implied = "slurm" if any(source.get(run, key, []) for key in (*_SLURM_KEYS, "ssh_tunnel")) else "local"
        notes.append(Note("executor", f"is not set; the other keys suggest {implied}."))
        return implied
    if source.is_open(written):
        return written
    if written.lower() not in _EXECUTORS:
        refuse("executor", f"{shown(written)} is not supported. Use one of {', '.join(_EXECUTORS)}.")
    return written.lower()


def _tunnel(run: Tree, notes: list[Note]) -> Tree:
    given = source.mapping(run, "ssh_tunnel", notes)
    for key in given:
        if key not in _TUNNEL_KEYS:
            notes.append(Note(f"ssh_tunnel.{key}", "has no counterpart. Your ssh configuration applies.", dropped=True))
    tunnel: Tree = {key: _expanded(source.text(run, f"ssh_tunnel.{key}", [])) for key in given if key in _TUNNEL_KEYS}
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
            try:
                value = as_exported(value, passed)
            except ValueError as error:
                notes.append(Note(f"{key}[{index}]", f"{error}. Export it in cluster.setup.", dropped=True))
                continue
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
            elif reference and (holds_secret(name) or reference[1] == name):
                origin = reference[1] or reference[2]
                passed[name] = name if origin == name else f"{name}=${{oc.env:{origin}}}"
                required += [origin] if key == "required_env_vars" else []
            elif holds_secret(name) and len(value) >= SHORTEST:
                required.append(name)
                notes.append(Note(name, f"its value is a secret. Run: export {name}=...", dropped=True))
            else:
                passed[name] = name if holds_secret(name) and not value else name + assigned + value
    return list(passed.values()), list(dict.fromkeys(required))
