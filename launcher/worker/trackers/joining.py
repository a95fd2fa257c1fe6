"""Give an attempt its tracker run, before its job starts."""

import json
import os
import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Optional

from launcher.runs import states
from launcher.runs.folder import Attempt
from launcher.runs.spec import Limits, Program
from launcher.runs.states import State
from launcher.worker.command.prepare import prepare
from launcher.worker.starting_point import StartingPoint
from launcher.worker.supervise import Supervisor, Watch
from launcher.worker.trackers import files, variables
from launcher.worker.trackers.job_python import python_of

if TYPE_CHECKING:
    from launcher.worker.running_attempt import RunningAttempt

_LIMITS = Limits(max_runtime_s=1800.0, grace_s=2.0)  # long enough for a container's image to be pulled
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


def join_tracker(attempt: "RunningAttempt", start: StartingPoint) -> Optional[Attempt]:
    """Add the tracker's variables to the attempt's spec. Returns an ending if the job must not start."""
    spec = variables.with_shell_settings(attempt.spec)
    if spec.tracker == "wandb":
        attempt.spec = variables.for_wandb(spec, attempt.folder, attempt.uid)
        return None
    attempt.spec = variables.for_mlflow(spec, attempt.folder)
    return None if variables.has_value(spec, "MLFLOW_RUN_ID") else _join_mlflow(attempt, start)


def _join_mlflow(attempt: "RunningAttempt", start: StartingPoint) -> Optional[Attempt]:
    spec, record, began = attempt.spec, attempt.record, time.monotonic()
    files.settle_mlflow_folder(attempt.folder)
    attempt.log.remark("job.tracker: looking for this run in MLflow")
    answer, warned = _ask_mlflow(attempt, start)
    if warned and (stop := attempt.why_stop()):
        return record.ended_early(*states.when_gone(stop.reason), None)
    if answer.get("is_missing"):
        fix = "Install mlflow there, or set job.python to an interpreter that has it"
        why = f"job.tracker: {python_of(spec.program)} cannot use MLflow ({answer['error']}). {fix}"
        return record.ended_early(State.FAILED, "crash", why)
    if "error" in answer:  # a job that started all the same would make a second run
        fix = "Check MLFLOW_TRACKING_URI and its server, and repeat the command"
        why = f"job.tracker: MLflow gave no run, so the job was not started. {fix}.\n{_LOGIN.sub('', answer['error'])}"
        return record.ended_early(State.INTERRUPTED, "storage", why)
    attempt.log.remark(f"job.tracker: {'made' if answer['is_new'] else 'going on with'} MLflow run {answer['run']}")
    if answer["is_new"] and not variables.has_value(spec, "MLFLOW_EXPERIMENT_NAME"):  # or MLflow's error is a riddle
        attempt.log.remark("job.tracker: if the job calls set_experiment, set MLFLOW_EXPERIMENT_NAME to the same name")
    if answer["is_new"] and start.own:
        record.warn("MLflow has no run of the earlier attempts in this experiment, so a new one was made")
    spec = variables.with_variables(
        spec, {"MLFLOW_RUN_ID": answer["run"], "MLFLOW_EXPERIMENT_ID": answer["experiment"]}
    )
    if answer["has_params"]:  # MLflow refuses a changed one, and Hugging Face's Trainer logs resume_from_checkpoint
        spec = variables.with_defaults(spec, {"MLFLOW_MAX_LOG_PARAMS": "0"})
    if spec.limits.max_runtime_s and attempt.placement.job_id:  # a scheduler's clock has run meanwhile
        left = max(1.0, spec.limits.max_runtime_s - (time.monotonic() - began))
        spec = replace(spec, limits=replace(spec.limits, max_runtime_s=left))
    attempt.spec = spec
    return None


def _ask_mlflow(attempt: "RunningAttempt", start: StartingPoint) -> tuple[dict[str, Any], Optional[str]]:
    """Run find_mlflow_run.py as the job would be run. Returns its answer, and why it was stopped, if it was."""
    import pkgutil

    spec, own = attempt.spec, f"{attempt.dir}/tracker"
    os.makedirs(own, exist_ok=True)
    script = (pkgutil.get_data(__package__, "find_mlflow_run.py") or b"").decode()
    words = (f"{own}/answer.json", attempt.uid, variables.group_of(spec), variables.name_of(spec), attempt.launch.id)
    python = python_of(spec.program)
    finder = replace(spec, program=Program("command", (python, "-c", script), spec.program.workdir, python, words))
    placement = replace(attempt.placement, spread=())
    job = prepare(finder, attempt.run_values(start, port=0), own, placement, attempt.log, attempt.snapshot)

    def beat() -> bool:
        attempt.record.beat()
        return True

    supervisor = Supervisor(_LIMITS, f"{own}/stop", attempt.log, attempt.signals, Watch(None, beat, attempt.why_stop))
    ending = supervisor.run(job.argv, job.cwd, job.env, (), box=job.box)
    try:
        with open(words[0], "rb") as file:
            return json.load(file), ending.warned
    except (FileNotFoundError, ValueError):
        error = "it did not answer" if ending.warned else f"it ended with exit code {ending.exit_code}"
        return {"error": error, "is_missing": not ending.warned}, ending.warned
