"""Describe the machine or the cluster that runs would execute on."""

from launcher.executors import registry
from launcher.hardware.facts import Machine


def inspect(executor: str, question: dict[str, str]) -> Machine:
    return registry.executor(executor).inspect(question)
