"""A job's variables. Secrets are named here, and their values never enter a plan."""

import re

from launcher.base.secrets import is_secret_value
from launcher.config.resolve.interpolate import SECRET_REFERENCE
from launcher.plan.paths import Paths
from launcher.plan.report import Report
from launcher.runs.spec import Environment

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def build_environment(
    report: Report, env_vars: list[str], required_names: list[str], env: dict[str, str | None], paths: Paths
) -> Environment:
    """Work out which variables are set, forwarded and required. job.env wins over cluster.env_vars."""
    entries: dict[str, tuple[str, str | None]] = {}  # name to key and value; no value means forward it
    for index, entry in enumerate(env_vars):
        name, assigned, text = entry.partition("=")
        entries[name.strip()] = f"cluster.env_vars[{index}]", text if assigned else None
    entries.update({name: (f"job.env.{name}", value) for name, value in env.items() if value is not None})
    values, forwarded, required = {}, {}, []
    for index, name in enumerate(required_names):
        if _is_name(report, f"cluster.required_env_vars[{index}]", name):
            required.append(name)
            forwarded[name] = name
    for name, (key, value) in entries.items():
        if not _is_name(report, key, name):
            continue
        if value is None:
            forwarded[name] = name
        elif reference := SECRET_REFERENCE.fullmatch(value):
            forwarded[name] = reference[1]
            required += [] if reference[2] else [reference[1]]
        elif reference := SECRET_REFERENCE.search(value):
            fix = f"Export the whole text as one variable, and name that: ${{oc.env:{name}}}."
            report.refuse(key, f"the secret {reference[1]} can only be a variable's whole value. {fix}")
        elif is_secret_value(name, value):
            fix = f"Export {name} in your shell, and give only its name: cluster.env_vars=[{name}]."
            report.refuse(key, f"{name} is a secret, and its value must not stand in a config. {fix}")
        else:
            values[name] = value if ":" in value else paths.translate(value)
            forwarded.pop(name, None)
    return Environment(values, forwarded, tuple(dict.fromkeys(required)), paths.mounts)


def _is_name(report: Report, key: str, name: str) -> bool:
    if not _NAME.fullmatch(name):
        # Not quoted: what stands here by mistake may be a value.
        report.refuse(key, "does not give a variable's name, which holds only letters, digits and underscores.")
    return bool(_NAME.fullmatch(name))
