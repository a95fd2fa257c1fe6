"""`launcher doctor`."""

import sys
from collections.abc import Iterator
from importlib import metadata

from launcher.base.problems import Refused
from launcher.cli.arguments import Parser, add_overrides, command_parser
from launcher.cli.display import text
from launcher.config.hydra.compose import compose
from launcher.control.machines import Machines
from launcher.control.preflight import preflight
from launcher.executors import registry
from launcher.executors.requests import requests
from launcher.hardware.facts import Machine
from launcher.plan.sweep import plan_sweep

_SMALL_SHM = 256 << 20


def make_parser() -> Parser:
    parser = command_parser("doctor")
    add_overrides(parser)
    return parser


def main(argv: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(argv)
    machines = Machines()
    try:
        composition = compose(flags.overrides, multirun=flags.multirun, config_dirs=flags.config_dir)
        plan = plan_sweep(composition, look=machines.look)
        checked = preflight(plan, machines.only)
    except Refused:
        _describe(machines)
        raise
    _describe(machines)
    text.print_notes(checked.notes, sys.stdout)
    print(f"All checks passed for {text.count(len(plan.runs), 'run')}.")
    return 0


def _describe(machines: Machines) -> None:
    text.print_facts(_facts(machines.look(), machines.last_executor))
    print(flush=True)


def _facts(machine: Machine, executor: str) -> Iterator[tuple[str, str]]:
    yield "launcher", f"{_version('launcher')} on Python {sys.version.split()[0]} ({sys.executable})"
    yield "packages", ", ".join(f"{name} {_version(name)}" for name in ("hydra-core", "torch"))
    yield "host", machine.host
    if platform := machine.platform:
        disk = f"{platform.disk} {platform.caveat or 'outlives the machine'}"
        yield "platform", f"{platform.name}; {disk if platform.disk else 'no disk that lasts is mounted'}"
    if not registry.executor(executor).traits.runs_images:
        yield "runtimes", ", ".join(machine.runtimes) or "no container runtime was found"
    if registry.executor(executor).traits.is_scheduler:
        for group in requests(executor).node_groups(machine):
            size = f"{text.count(group.nodes, 'node')}, {group.most_gpus} GPUs a node at most"
            limit = text.duration(group.max_time_s) if group.max_time_s else "no time limit"
            yield group.kind, f"{group.name}{'*' if group.is_default else ''}: {size}, {limit}"
        return
    yield "CPUs", f"{machine.cpus} usable"
    yield "memory", text.size(machine.memory_bytes)
    small = machine.shm_bytes is not None and machine.shm_bytes < _SMALL_SHM
    warning = " (so small that loader workers may die of a bus error)" if small else ""
    yield "/dev/shm", text.size(machine.shm_bytes) + warning
    yield "driver", machine.driver or "no NVIDIA or AMD driver answers"
    if machine.visible is not None:
        yield "visible", f"CUDA_VISIBLE_DEVICES={machine.visible}"
    for gpu in machine.gpus:
        yield f"GPU {gpu.id}"[:9], f"{gpu.name or 'unknown model'}, {text.size(gpu.memory_bytes)}"
    if not machine.gpus:
        yield "GPUs", "none"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
