"""A held copy stays until every child that was given it has completed, whichever stage it was made for."""

import tempfile

import yaml
from harness import until

from launcher.host.stages.checkpoints import checkpoints_of, secured
from launcher.host.stages.outlook import Graph
from launcher.runs.folder import RunFolder
from launcher.storage.checkpoints.held import HELD, HeldFolder

TRAIN = 'echo weights >"$LAUNCHER_CHECKPOINT_DIR/step_3.state"'
# It reads its checkpoint once the test has made a file with its stage's name.
READ = 'until [ -e "$GATES/$2" ]; do sleep 0.05; done; cat "$LAUNCHER_AFTER_CHECKPOINT"'


def reading(name, **keys):
    return {name: {"job": "read", "set": [f"job.params.stage={name}"], **keys}}


def start(project, stages):
    project.env["GATES"] = str(project.dir.parent)
    project.job(READ, name="read", suffix=".sh", params={"stage": "", "model": "${after:checkpoint}"})
    project.write("conf/stages/s.yaml", yaml.safe_dump(stages, sort_keys=False))
    job = project.job(TRAIN, suffix=".sh", checkpoints={"dir": "checkpoints"})
    return project.json(job, "stages=s", "cluster=pool", "cluster.slots=4", "hardware.gpus=0", "--detach")[0]


def until_launched(project, stage):
    return until(lambda: list(project.dir.glob(f"runs/train-{stage}/*/.launcher/attempt-1")))


def copies(project):
    return list(project.dir.glob(f"runs/{HELD}/*/3"))


def finish(project, stage):
    """Let a stage's run read its checkpoint. Returns its name among the users of the copy."""
    (attempt,) = until_launched(project, stage)
    (project.dir.parent / stage).touch()
    (run,) = project.json("wait", f"train-{stage}")
    assert (attempt / "log").read_text() == "weights\n"
    return RunFolder(run["dir"]).launch(1).spec().origin.user


def finish_and_release(project, stage):
    user = finish(project, stage)
    until(lambda: not list(project.dir.glob(f"runs/{HELD}/*/3.users/{user}")))


def test_a_child_of_the_whole_run_outlasts_the_scorer_of_its_last_checkpoint(project):
    start(project, {**reading("score", each="checkpoint"), **reading("export")})
    until_launched(project, "export")
    finish_and_release(project, "score")
    finish_and_release(project, "export")
    until(lambda: not copies(project))


def test_a_child_of_a_scorer_uses_the_copy_that_was_scored(project):
    start(project, {**reading("score", each="checkpoint"), **reading("ship", after="score")})
    users = {finish(project, "score"), finish(project, "ship")}
    (held,) = project.dir.glob(f"runs/{HELD}/*")
    assert {path.name for path in held.glob("3.users/*")} == users


def test_a_copy_that_goes_while_a_child_is_being_decided_is_made_again(project):
    run, results = start(project, reading("score", each="checkpoint")), f"{project.dir}/runs"
    until_launched(project, "score")
    project.run("wait", run["id"])
    parent = Graph(results, results).parent(run["id"])
    source = checkpoints_of(results, parent)[3]
    finish(project, "score")
    until(lambda: not copies(project))
    assert secured(results, parent.status.uid, 3, source, "late").place == source.place
    assert copies(project)


def test_a_user_that_comes_while_the_last_one_leaves_keeps_the_copy(tmp_path, monkeypatch):
    held, make_folder = HeldFolder(str(tmp_path), "uid"), tempfile.mkdtemp
    held.use(3, "first")
    (tmp_path / HELD / "uid/3").mkdir()
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **where: held.use(3, "late") or make_folder(**where))
    held.release(3, "first")
    assert sorted(path.name for path in (tmp_path / HELD / "uid").iterdir()) == ["3", "3.users"]
