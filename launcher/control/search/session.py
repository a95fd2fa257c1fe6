"""Hydra's part in a launch: its sweeper picks the points, and its launcher stands for the executor."""

import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hydra.core.plugins import Plugins
from omegaconf import OmegaConf

from launcher.base.problems import Problem, Refused
from launcher.config.hydra.compose import Composition
from launcher.control.machines import Machines
from launcher.control.preflight import preflight
from launcher.control.search.study import Study
from launcher.host.submit import Dispatch
from launcher.plan.sweep import plan_sweep
from launcher.runs.plan import Plan
from launcher.runs.status import RunStatus

_OURS = "hydra_plugins.launcher_plugin."


class Session:
    """What Hydra's plugins are given as their task function.

    A sweeper that picks points from results keeps control until it is done, so it gets a thread. `plans` yields what
    it asks for, and `tell` gives it the answer.
    """

    def __init__(self, composition: Composition, machines: Machines, planned: Plan | None, study: Study) -> None:
        self._composition, self._machines, self._planned, self._study = composition, machines, planned, study
        self._asked: queue.SimpleQueue[Plan | BaseException | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[list[RunStatus] | Refused] = queue.SimpleQueue()
        self.needs_results = False

    def plans(self, *, dry_run: bool, detach: bool) -> Iterator[Plan]:
        cfg = self._composition.cfg
        launcher, sweeper = cfg.hydra.launcher._target_, cfg.hydra.sweeper._target_
        if not launcher.startswith(_OURS):
            raise Refused(Problem("hydra/launcher", f"{launcher} cannot run these jobs. Choose with cluster= instead."))
        typed = any(text.lstrip("+").startswith("hydra/sweeper=") for text in self._composition.hydra_overrides)
        same_grids = sweeper.startswith(_OURS) or sweeper.endswith(".BasicSweeper")  # which would write files
        if same_grids or not (typed or (self._composition.multirun and not self._planned)):
            cfg.hydra.sweeper = {"_target_": f"{_OURS}sweeper.Sweeper"}
            yield self._planned or self._sweeper().sweep(list(self._composition.overrides))
            return
        if dry_run or detach:
            flag = "--dry-run" if dry_run else "--detach"
            raise Refused(Problem(flag, "this hydra/sweeper picks points from results. Leave out one of the two."))
        if self._planned:
            raise Refused(Problem("hydra/sweeper", "this command lists its own runs. Leave out one of the two."))
        if not self._composition.multirun:
            raise Refused(Problem("hydra/sweeper", "takes effect only in a sweep. Add -m."))
        if self._composition.cfg.get("stages"):
            fix = "Run the search without them, and then `launcher after` or `launcher fork`."
            raise Refused(Problem("stages", f"need all their parents at once, which this hydra/sweeper lacks. {fix}"))
        self.needs_results = True
        yield from self._search()

    def tell(self, outcome: list[RunStatus] | Refused) -> None:
        """Report what became of the latest plan. Raises a refusal that no sweeper is waiting to hear."""
        if isinstance(outcome, Refused) and not self.needs_results:
            raise outcome
        self._answers.put(outcome)

    def launcher_for(self, plan: Plan) -> tuple[Plan, Dispatch]:
        """How the configured Hydra launcher dispatches. The plan gets a problem if that is another executor's."""
        if not plan.runs:  # as when no record of a queue can be read
            raise Refused(*plan.problems)
        cfg, wanted = self._composition.cfg, plan.runs[0].cluster.executor
        if OmegaConf.is_interpolation(cfg.hydra.launcher, "_target_"):  # it follows cluster.executor
            cfg.hydra.launcher._target_ = f"{_OURS}launchers.{wanted.capitalize()}"
        target = cfg.hydra.launcher._target_
        fix = "Choose with cluster=, and leave hydra/launcher at by_executor."
        if not target.startswith(f"{_OURS}launchers.") or target not in Plugins.instance().class_name_to_class:
            raise Refused(*plan.problems, Problem("hydra/launcher", f"{target} cannot run these jobs. {fix}"))
        launcher: Any = Plugins.instance().instantiate_launcher(self._composition.hydra_context, self, cfg)
        if launcher.executor != wanted and not plan.problems:
            cause = f"{target} stands for the {launcher.executor} executor, but cluster.executor is {wanted}."
            plan = replace(plan, problems=[Problem("hydra/launcher", f"{cause} {fix}")])
        return plan, launcher.submit

    def plan(self, points: Sequence[Sequence[str]] | None = None) -> Plan:
        return plan_sweep(self._composition, look=self._machines.look, points=points)

    def evaluate(self, batch: Sequence[Sequence[str]]) -> list[RunStatus]:
        """For the sweeper's thread: wait for the runs of the points that it picked."""
        return self._study.evaluate(batch, self.plan, self._ask)

    def _ask(self, plan: Plan) -> list[RunStatus]:
        self._asked.put(plan)
        answer = self._answers.get()
        if isinstance(answer, Refused):
            raise answer
        return answer

    def _search(self) -> Iterator[Plan]:
        import tempfile

        arguments = self._search_space()
        with tempfile.TemporaryDirectory() as self._composition.cfg.hydra.sweep.dir:  # sweepers leave a summary there
            threading.Thread(target=self._conduct, args=(arguments,), daemon=True).start()
            while isinstance(asked := self._asked.get(), Plan):
                yield asked
        if asked:
            raise asked

    def _conduct(self, arguments: list[str]) -> None:
        try:
            self._study.conduct(lambda: self._sweeper().sweep(arguments))
            self._asked.put(None)
        except BaseException as error:
            self._asked.put(error)

    def _search_space(self) -> list[str]:
        """The overrides to give the sweeper. Optuna's are checked first."""
        from launcher.control.search import optuna_sweeper

        if self._composition.cfg.hydra.sweeper._target_ != optuna_sweeper.TARGET:
            return list(self._composition.overrides)
        self._study.fixed, arguments = optuna_sweeper.split_overrides(self._composition)
        plan = self.plan([(*self._study.fixed, *point) for point in optuna_sweeper.probes(arguments)])
        try:
            preflight(plan, self._machines.only)
        except Refused as refusal:  # the probes are never run, so what they would cost means nothing
            if problems := [replace(each, run=None) for each in refusal.problems if each.key != "budget"]:
                raise Refused(*problems) from None
        optuna_sweeper.configure(self._composition, plan.runs)
        return arguments

    def _sweeper(self) -> Any:
        context, cfg = self._composition.hydra_context, self._composition.cfg
        return Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=self, config=cfg)

    def __call__(self, cfg: Any) -> None:
        raise TypeError("a run is executed by its worker, not in the launching process")
