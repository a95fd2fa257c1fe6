"""Refuse config that holds the value of a secret."""

from collections.abc import Sequence
from typing import Any

from launcher.base.secrets import masked
from launcher.config.values import Tree, as_text, dotted, leaves
from launcher.plan.report import Report

LITERAL_TOKEN = (
    "looks like a secret, and will stand in the run's records and command line. "
    "Export it, add its name to cluster.env_vars, and read it from the environment in the job."
)


def refuse_secrets(report: Report, secrets: dict[str, str], tree: Tree) -> None:
    """Refuse each key that holds a secret's value, as happens when a shell expands $HF_TOKEN on our command line."""
    text = repr(tree)
    for name, secret in secrets.items():
        forms = (secret, repr(secret)[1:-1], repr(f'"{secret}')[2:-1])
        for keys, value in leaves(tree) if any(form in text for form in forms) else ():
            if any(form in f"{keys[-1]}{value!r}" for form in forms) and not _is_reported(keys, value, name):
                fix = f"Add {name} to cluster.env_vars, and read it from the environment in the job."
                report.refuse(masked(dotted(keys)), f"holds the value of the secret {name}. {fix}")


def _is_reported(keys: Sequence[str | int], value: Any, name: str) -> bool:
    """Whether build_environment refuses this value already, as it stands beside the secret's name."""
    return tuple(keys) == ("job", "env", name) or (keys[-1] == "env_vars" and f"{name}=" in as_text(value))
