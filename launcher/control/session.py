"""What our Hydra sweeper and launchers are given as their task function."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Optional

from launcher.config.compose import Composition
from launcher.control.preflight import Checked, preflight
from launcher.control.study import Study
from launcher.hardware.facts import Machine
from launcher.hardware.machine import describe
from launcher.plan.slurm import routing_flags
from launcher.plan.sweep import Plan, plan_sweep
from launcher.plan.tunnel import tunnel_of
from launcher.runs.problems import Problem, Refused
from launcher.runs.spec import Tunnel
from launcher.runs.status import RunStatus
from launcher.transport.calls import call

_OURS = "hydra_plugins.launcher_plugin."


@dataclass
class Machines:
    """Looks at the executing machine once, for the planner and the checks alike."""

    seen: dict[tuple[Optional[Tunnel], str], Machine] = field(default_factory=dict)  # also by what Slurm was asked
    last: Optional[Machine] = None
    spent: float = 0.0  # by the earlier batches of a study, which share its budget

    def look(self, cluster: Optional[dict[str, Any]] = None) -> Machine:
        """With no cluster section, the machine of the last one, or else this one."""
        if cluster is None:
            return self.last or describe("local")
        tunnel, executor = tunnel_of(cluster), cluster["executor"]
        flags = routing_flags(cluster) if executor == "slurm" else None
        key = tunnel, repr(flags)
        if key not in self.seen:
            try:
                self.seen[key] = call(tunnel, describe, executor, flags)
            except OSError as error:
                raise Refused(Problem("cluster.ssh_tunnel" if tunnel else "cluster", f"{error}.")) from None
        self.last = self.seen[key]
        return self.last

    def check(self, plan: Plan, *, rerun: bool = False, with_commands: bool = False) -> Checked:
        checked = preflight(
            plan.runs,
            plan.needs,
            self.last if len(self.seen) == 1 else None,
            rerun=rerun,
            with_commands=with_commands,
            sound=not plan.problems,
            spent=self.spent,
        )
        checked.problems[:0] = plan.problems
        checked.notes[:0] = plan.notes
        return checked


@dataclass(frozen=True)
class Session:
    composition: Composition
    # Checks and launches a plan. With True it must wait for the runs, whatever the user's flags say.
    carry_out: Callable[[Plan, bool], list[RunStatus]]
    machines: Machines = field(default_factory=Machines)
    planned: Optional[Plan] = None  # a queue file's, which overrides alone do not describe
    study: Study = field(default_factory=Study)  # stays empty under our own sweeper

    def plan(self, points: Optional[Sequence[Sequence[str]]] = None) -> Plan:
        return self.planned or plan_sweep(self.composition, look=self.machines.look, points=points)

    def sweep(self, *, dry_run: bool = False, detach: bool = False) -> None:
        """Hand over to the configured Hydra sweeper, which calls the configured Hydra launcher."""
        cfg = self.composition.cfg
        launcher, sweeper = cfg.hydra.launcher._target_, cfg.hydra.sweeper._target_
        if not launcher.startswith(_OURS):
            raise Refused(Problem("hydra/launcher", f"{launcher} cannot run these jobs. Choose with cluster= instead."))
        typed = any(text.lstrip("+").startswith("hydra/sweeper=") for text in self.composition.hydra_overrides)
        same_grids = sweeper.startswith(_OURS) or sweeper.endswith(".BasicSweeper")  # which would write files
        if same_grids or not (typed or self.composition.multirun):
            cfg.hydra.sweeper = {"_target_": f"{_OURS}sweeper.Sweeper"}
            self._sweeper().sweep(list(self.composition.overrides))
            return
        for flag in ["--dry-run"] * dry_run + ["--detach"] * detach:
            raise Refused(Problem(flag, "this hydra/sweeper picks points from results. Leave out one of the two."))
        if self.planned:
            raise Refused(Problem("hydra/sweeper", "a queue file lists its own runs. Leave out one of the two."))
        if not self.composition.multirun:
            raise Refused(Problem("hydra/sweeper", "takes effect only in a sweep. Add -m."))
        self._search()

    def evaluate(self, batch: Sequence[Sequence[str]]) -> list[RunStatus]:
        """Run the points that another sweeper picked, and wait for them."""
        return self.study.evaluate(batch, self.plan, self._carry_out_batch)

    def _search(self) -> None:
        import tempfile

        from launcher.control import optuna_sweeper

        cfg, arguments = self.composition.cfg, list(self.composition.overrides)
        if cfg.hydra.sweeper._target_ == optuna_sweeper.TARGET:
            self.study.fixed, arguments = optuna_sweeper.split_overrides(self.composition)
            plan = self.plan([(*self.study.fixed, *point) for point in optuna_sweeper.probes(arguments)])
            # The probes are never run, so what they would cost means nothing.
            if problems := [each for each in self.machines.check(plan).problems if each.key != "budget"]:
                raise Refused(*(replace(each, run=None) for each in problems))
            optuna_sweeper.configure(self.composition, plan.runs)
        with tempfile.TemporaryDirectory() as cfg.hydra.sweep.dir:  # sweepers leave a summary there
            self.study.conduct(lambda: self._sweeper().sweep(arguments))

    def _carry_out_batch(self, plan: Plan, spent: float) -> list[RunStatus]:
        self.machines.spent = spent
        return self.carry_out(plan, True)

    def _sweeper(self) -> Any:
        from hydra.core.plugins import Plugins

        context, cfg = self.composition.hydra_context, self.composition.cfg
        return Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=self, config=cfg)

    def __call__(self, cfg: Any) -> None:
        raise TypeError("a run is executed by its worker, not in the launching process")
