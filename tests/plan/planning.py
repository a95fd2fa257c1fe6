"""Plan as the command line would, in a folder of the test's own, for a made-up machine."""

from pathlib import Path

from launcher.base.problems import Refused
from launcher.config.hydra.compose import compose
from launcher.hardware.facts import Gpu, Machine
from launcher.plan.sweep import plan_sweep
from launcher.runs.plan import Plan
from launcher.runs.spec import RunSpec

LAPTOP = Machine("laptop", "/home/ada", cpus=4, memory_bytes=8 << 30)
BOX = Machine("box", "/home/ada", 32, 128 << 30, gpus=tuple(Gpu(id, None, "L4", 24 << 30, True) for id in "456"))


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, text: str | bytes) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    def job(self, text: str) -> str:
        self.write("conf/job/mine.yaml", f"script: train.py\n{text}")
        return "job=mine"

    def plan(self, *overrides: str, machine: Machine = LAPTOP, multirun: bool = True) -> Plan:
        return plan_sweep(compose(overrides, multirun=multirun, project=self.root), look=lambda cluster: machine)

    def runs(self, *overrides: str, machine: Machine = LAPTOP) -> list[RunSpec]:
        plan = self.plan(*overrides, machine=machine)
        assert plan.problems == []
        return plan.runs

    def run(self, *overrides: str, machine: Machine = LAPTOP) -> RunSpec:
        (run,) = self.runs(*overrides, machine=machine)
        return run

    def refusal(self, *overrides: str, multirun: bool = True) -> str:
        try:
            problems = self.plan(*overrides, multirun=multirun).problems
        except Refused as refused:
            problems = list(refused.problems)
        assert problems
        return "\n".join(f"{problem.key}: {problem.message}" for problem in problems)
