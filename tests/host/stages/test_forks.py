import json
import shutil
from pathlib import Path

import pytest
from harness import Project, contents, until

# Saves every 10 steps as its style says, and notes what it was started with.
TRAINER = """
    import argparse, json, os, shutil, sys, time
    from pathlib import Path
    parser = argparse.ArgumentParser()
    for name in ("steps", "lr", "style", "load", "gate", "crash"):
        parser.add_argument("--" + name)
    given = parser.parse_known_args()[0]
    folder = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
    tracker, attempt = folder / "latest_checkpointed_iteration.txt", int(os.environ["LAUNCHER_ATTEMPT"])

    def file(step):
        names = {"one": "ckpt.json", "megatron": f"iter_{step:07}/mp_rank_00/model.json"}
        return folder / names.get(given.style, f"checkpoint-{step}/state.json")

    saved = sorted(folder.glob("checkpoint-*/state.json")) or list(folder.glob("ckpt.json"))
    saved = [file(int(tracker.read_text()))] if tracker.exists() else saved
    saved = [Path(given.load, "state.json")] if given.load else saved
    rates = json.loads(saved[-1].read_text()) if saved else []
    with open(folder.parent / "starts", "a") as starts:
        print(json.dumps({"from": rates, "argv": sys.argv[1:]}), file=starts)
    if given.crash and attempt == 1:
        sys.exit(1)
    while 10 * len(rates) < int(given.steps):
        rates.append(float(given.lr))
        step = 10 * len(rates)
        file(step).parent.mkdir(parents=True, exist_ok=True)
        file(step).write_text(json.dumps(rates))
        if given.style == "megatron":
            tracker.write_text(str(step))
        with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as metrics:
            print(json.dumps({"step": step, "loss": rates[-1] / step}), file=metrics)
        if given.crash and attempt == 2:
            sys.exit(1)
        if given.gate and len(rates) == 1:
            os.utime(file(step), (1e9, 1e9))
            os.utime(file(step).parent, (1e9, 1e9))
            while not os.path.exists(given.gate):
                time.sleep(0.02)
"""
LOADS = ["--load", "${run:resume_from}"]


def trainer(project, params=None, **keys):
    checkpoints = {"pattern": r"ckpt\.json"} if (params or {}).get("style") == "one" else {"dir": "checkpoints"}
    params = {"steps": 20, "lr": 1, **(params or {})}
    return project.job(TRAINER, params=params, checkpoints=checkpoints, objective={"metric": "loss"}, **keys)


def starts(run):
    return [json.loads(line) for line in Path(run["dir"], "starts").read_text().splitlines()]


def stored(store):
    return sorted(path.name for path in store.glob("train/*/1/checkpoints/*") if "manifest" not in path.name)


@pytest.mark.parametrize(
    ("style", "keys", "first", "later"),
    [
        ("one", {"resume_args": "--resume", "init_args": "--anew --now"}, "--now", "--resume"),
        ("megatron", {"init_args": []}, "yes", "yes"),
        ("hf", {"resume_args": [*LOADS, "--resume"], "init_args": [*LOADS, "--anew"]}, "--anew", "--resume"),
    ],
)
def test_a_fork_starts_from_a_copy_until_it_has_saved_its_own(project, style, keys, first, later):
    (parent,) = project.json(trainer(project, {"style": style}, **keys))
    before = contents(parent["dir"])
    words = ("fork", "train", "job.params.steps=40", "job.params.lr=2", "+job.params.crash=yes", "job.retries.crash=2")
    (planned,) = project.json(*words, "--dry-run")
    (fork,) = project.json(*words)
    seen = starts(fork)
    assert [(each["from"], each["argv"][-1]) for each in seen] == [([1, 1], first), ([1, 1], first), ([1, 1, 2], later)]
    assert planned["command"][2:] == seen[0]["argv"]
    assert contents(parent["dir"]) == before
    held = project.dir.glob("runs/.launcher/held/*/20/**/*.json")
    assert [path.read_text() for path in held] == ["[1.0, 1.0]"]
    assert "init_args" in json.loads(Path(fork["dir"], ".launcher/launch-1.json").read_text())["uses"]


def test_init_args_go_with_init_from_only(project):
    job = trainer(project, resume_args=LOADS, init_args=[*LOADS, "--home=${run:env.HOME}"])
    (first,) = project.json(job)
    (second,) = project.json(job, f"job.init_from={first['dir']}/checkpoints")
    assert starts(first)[0]["argv"][-1] == "1"
    assert starts(second)[0]["argv"][-1] == f"--home={project.env['HOME']}"
    assert "job.init_args" in project.refused(job, "job.init_args='--x ${run:input.absent}'")


def test_a_fork_is_the_same_from_disk_and_from_the_store_and_is_never_pruned(project, tmp_path):
    store, job = tmp_path / "store", trainer(project, {"steps": 40}, resume_args=LOADS)
    best, _ = project.json(job, "-m", "job.params.lr=1,2", f"storage.uri={store}")
    (tmp_path / "other").mkdir()
    other = Project(tmp_path / "other", tmp_path / "cache")
    trainer(other, {"steps": 40}, resume_args=LOADS)
    longer = "job.params.steps=50"
    (far,) = other.json("fork", store / "train", "--best", 1, longer)
    assert starts(far)[0]["from"] == [1] * 4
    place = f"{store}/train/{best['id'][-12:]}"
    assert other.json("fork", f"{place}@40", longer)[0]["id"] == far["id"]
    assert len(starts(far)) == 1
    assert project.json("fork", best["id"], longer, "--dry-run")[0]["id"] == far["id"]

    shutil.rmtree(f"{best['dir']}/checkpoints/checkpoint-20")
    forks = project.json("fork", f"{best['id']}@10,20", "name=cool")
    assert [(each["name"], starts(each)[0]["from"]) for each in forks] == [("cool", [1]), ("cool", [1, 1])]
    assert [one["step"] for one in project.json("checkpoints", "prune", place, "--keep", 1, "--yes")] == [30]

    (adopted,) = other.json(job, f"storage.uri={store}", "job.params.lr=2")
    assert starts(other.json("fork", f"{adopted['id']}@30")[0])[0]["from"] == [2] * 3


def test_a_running_parent_spares_what_was_forked_from_its_store(project, tmp_path):
    store, gate = tmp_path / "store", "job.params.gate"
    job = trainer(project, {"steps": 40, "gate": "open"}, resume_args=LOADS)
    project.run(job, f"storage.uri={store}", "storage.keep=1", "--detach")
    until(lambda: list(store.glob("train/*/1/checkpoints/checkpoint-10/*manifest*")))
    assert "RUN@STEP" in project.run("fork", store / "train", code=2).stderr  # the parent writes meanwhile
    (early,) = project.json("fork", f"{store}/train@10", f"{gate}=null")
    project.run("fork", "train", "name=late", "job.params.steps=50", "--detach")
    project.write("open", "")
    project.run("wait")
    assert starts(early)[0]["from"] == [1]
    assert starts(project.status("late")[0])[0]["from"] == [1] * 4
    assert stored(store) == ["checkpoint-10", "checkpoint-40"]


def test_a_forked_file_stays_in_the_store_when_its_parent_overwrites_it(project, tmp_path):
    store, job = tmp_path / "store", trainer(project, {"style": "one", "crash": "yes"})
    project.run(job, f"storage.uri={store}", "job.retries.crash=1", code=1)
    (fork,) = project.json("fork", store / "train", "job.params.crash=null")
    project.run("retry", "train")
    assert starts(fork)[0]["from"] == [1]
    assert stored(store) == ["ckpt.json", "ckpt.json@2"]


def test_a_fork_takes_the_params_of_then_and_needs_no_pin(project):
    project.run(trainer(project, {"decay": "${.steps}"}, resume_args=LOADS), "run_name=lr=1@5", "storage.uri=store")
    (next(project.dir.glob("store/train/*/1")) / "forked").touch()  # so that no pin can be written
    trainer(project, {"steps": 90, "lr": 7, "decay": "${.steps}", "new": 1}, resume_args=LOADS)
    (fork,) = project.json("fork", "lr=1@5", "job.params.steps=30")
    assert fork["params"] == {"steps": 30, "lr": 1, "decay": 30}
    (second,) = project.json("fork", fork["id"], "job.params.steps=40", "job.params.new=2")
    assert second["params"] == {"steps": 40, "lr": 1, "decay": 40, "new": 2}
    assert starts(second)[0]["from"] == [1] * 3


def test_bad_input_is_refused(project):
    project.run(trainer(project), "job.objective=null")
    project.run("job=train", "name=empty", "job.params.steps=0")
    for words, message in {
        "train@15": "no complete checkpoint of step 15. It has 20, 10",
        "train@last": "Steps are whole numbers",
        "empty": "has no complete checkpoint",
        "train --best 1": "has no job.objective",
        "train@10 --best 1": "Leave out @STEP",
        "job.params.lr=2": "RUNS",
        "train job.params.lr 2": "job.params.lr=VALUE",
        "train job.params.lrr=2": "job.params.lr",
        "train job.params.lr=2,3": "-m",
        "train job.init_from=runs": "job.init_from",
    }.items():
        assert message in project.refused("fork", *words.split())


def test_a_fork_keeps_its_parents_draw_and_follows_a_mixture_of_its_own(project):
    mixture = "{domains: {a: {path: a, tokens: %d}, b: {path: b, tokens: 50}}, weights: {a: 1, b: 3}}"
    project.write("conf/mixture/two.yaml", mixture % 50)
    (parent,) = project.json(trainer(project, {"lr": "${mixture.weights.a}"}), "mixture=two", "mixture.draw=1")
    project.write("conf/mixture/two.yaml", mixture % 900)
    assert project.json("fork", "train", "--dry-run")[0]["params"] == parent["params"]
    assert project.json("fork", "train", "mixture.weights={a:5,b:1}", "--dry-run")[0]["params"]["lr"] == 5
    for words in (["mixture.draw=2"], ["mixture=two"]):
        (fresh,) = project.json("job=train", "mixture=two", *words, "--dry-run")
        assert project.json("fork", "train", *words, "--dry-run")[0]["params"] == fresh["params"]


def test_a_run_of_a_queue_is_forked_with_its_record(project):
    project.write("base.yaml", "{lr: 1, steps: 10}")
    project.write("queue.json", json.dumps([{"name": "q/a", "configs": ["base.yaml"], "sets": ["lr=1.10"]}]))
    project.write("q.py", "import os; print(1, file=open(os.environ['LAUNCHER_CHECKPOINT_DIR'] + '/step_5.pt', 'w'))")
    (parent,) = project.json("queue", "queue.json", "job.script=q.py")
    (fork,) = project.json("fork", "q/a", "job.params.steps=20", "--dry-run")
    assert fork["command"] == [*parent["command"], "--set", "steps=20"]
