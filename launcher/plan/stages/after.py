"""Plan one stage for runs that exist: `launcher after` and `launcher fork`."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, some
from launcher.config import schema
from launcher.config.hydra.compose import Composition, compose
from launcher.config.hydra.quoting import key_of
from launcher.host.stages.best import best_of
from launcher.host.stages.children import judged_by
from launcher.plan.planner import Planner
from launcher.plan.report import Report
from launcher.plan.sites import Look
from launcher.plan.stages.drafting import Awaited, Request, Staged, first_draft, plan_stage, why_apart
from launcher.plan.stages.parent_config import CONFIG_DIR, overrides_of, parent_config
from launcher.runs import states
from launcher.runs.pending import Node, ParentRun, PlannedChild, Stage
from launcher.runs.plan import Plan


@dataclass(frozen=True)
class Chosen:
    run: ParentRun
    step: int | None = None
    is_saved: bool = False  # that step's checkpoint is there, so its child need not wait


def plan_after(
    name: str, given: schema.Stage, chosen: Sequence[Chosen], *, multirun: bool, config_dirs: Sequence[str], look: Look
) -> Plan:
    """Plan the stage once for each step that was chosen."""
    runs = {each.run.status.id: each.run for each in chosen}
    composition = _composed(given.set, list(runs.values()), multirun, config_dirs)
    if given.fork and any(setting.key == "job.init_from" for setting in composition.first):
        raise Refused(Problem("job.init_from", "cannot be set: a fork starts from its parent's checkpoint. Remove it."))
    planner, staged, children = Planner(composition, look), Staged(), list[PlannedChild]()
    given = replace(given, set=[axis.text for axis in composition.axes if axis.key != "budget"])
    configs = {run_id: parent_config(planner, run, given.fork, staged.report) for run_id, run in runs.items()}
    by_step: dict[int | None, dict[str, Chosen]] = defaultdict(dict)
    for each in chosen:
        by_step[each.step][each.run.status.id] = each
    for step, group in by_step.items():
        parents = [Awaited(Node(run_id, run_id), [configs[run_id]], run_id) for run_id in group]
        stage = given if step is None else replace(given, each="checkpoint")
        title = ", ".join(dict.fromkeys(configs[run_id].spec.name for run_id in group))
        plan_stage(planner, Request(name, stage, None, step), parents, title, staged)
        children += [_with_far_parents(child, group, staged.report) for child in staged.children[len(children) :]]
    stopped = [run_id for run_id in by_step.get(None, ()) if runs[run_id].status.state == states.State.STOPPED]
    fix = "To start from a checkpoint of such a run, name it as RUN@STEP."
    if len(stopped) == len(chosen) > 0 and given.each != "checkpoint":
        staged.report.refuse(some(stopped), f"stopped early, so there is nothing to follow. {fix}")
    elif stopped and given.each == "run" and not given.best:
        staged.report.notes.append(f"Nothing follows a run that was stopped early: {some(stopped)}. {fix}")
    problems, notes = list(dict.fromkeys(staged.report.problems)), list(dict.fromkeys(staged.report.notes))
    winners = _winners(chosen, children[0].pending.stage) if given.best and children and not problems else []
    if 0 < len(winners) < len(chosen):  # every parent has a draft, but what is said of the others does not matter
        notes = plan_after(name, given, winners, multirun=multirun, config_dirs=config_dirs, look=look).notes
    return Plan([], {}, problems, notes, children=children, child_needs=staged.needs)


def _winners(chosen: Sequence[Chosen], stage: Stage) -> list[Chosen]:
    """The parents that `--best` will take, or none if their own metrics do not tell yet."""
    if any(each.run.status.state in states.LIVE for each in chosen):
        return []
    done = [judged_by(stage.objective, each.run) for each in chosen if each.run.status.state == states.State.COMPLETED]
    ids = {parent.status.id for parent in best_of(done, stage.best or 0, {})}
    return [each for each in chosen if each.run.status.id in ids]


def _composed(own: Sequence[str], parents: list[ParentRun], multirun: bool, config_dirs: Sequence[str]) -> Composition:
    """The stage's own overrides, composed with the parents' config folders and settings of Hydra."""
    typed = dict.fromkeys(word for parent in parents if parent.spec for word in parent.spec.typed or ())
    folders = [word.removeprefix(CONFIG_DIR) for word in typed if word.startswith(CONFIG_DIR)]
    moves = any(word.startswith("cluster=") for word in own)
    of_hydra = [word for word in overrides_of(parents[0]) if key_of(word).startswith("hydra") and not moves]
    return compose([*of_hydra, *own], multirun=multirun, config_dirs=[*config_dirs, *filter(os.path.isdir, folders)])


def _with_far_parents(child: PlannedChild, chosen: dict[str, Chosen], report: Report) -> PlannedChild:
    """Give the child those of its parents that it cannot read for itself. It cannot wait for them either."""
    spec, far = first_draft(child), {}
    for each in (chosen[node.id] for node in child.parents):
        parent, status = each.run, each.run.status
        assert parent.spec
        if status.state in states.LIVE and not each.is_saved and (why := why_apart(parent.spec, spec)):
            fix = "Wait until it has ended, or name a step that it has saved, as RUN@STEP."
            report.refuse(status.id, f"is {status.state}, and {why} {fix}")
        is_away = status.elsewhere or status.tunnel != spec.tunnel
        if is_away and child.pending.stage.needs_checkpoint and not parent.spec.storage.uri:
            fix = "Stay on its cluster."
            report.refuse(status.id, f"has no store, so its checkpoints cannot reach another machine. {fix}")
        if is_away or status.results_dir != spec.results_dir:
            far[status.id] = replace(parent, status=replace(status, elsewhere=is_away))
    return replace(child, pending=replace(child.pending, elsewhere=far))
