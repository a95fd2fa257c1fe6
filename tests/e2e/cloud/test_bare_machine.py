"""job.source and job.requirements, with local repositories and wheels."""

import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.config.hydra.compose import compose
from launcher.hardware.facts import Machine
from launcher.plan.sweep import plan_sweep
from launcher.worker.bootstrap.readiness import as_if_ready, made_ready


def git(repo, *arguments):
    command = ["git", "-C", repo, "-c", "user.name=Ada", "-c", "user.email=ada@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(repo, files):
    for name, text in files.items():
        (repo / name).write_text(text)
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Change")
    return git(repo, "rev-parse", "HEAD")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch, project):
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    with zipfile.ZipFile(wheels / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "VALUE = 42\n")
        metadata = "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\nRequires-Dist: omegaconf\n"
        wheel.writestr("tiny-1.0.dist-info/METADATA", metadata)
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    variables = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "LAUNCHER_CACHE_DIR": str(tmp_path / "cache")}
    project.env.update(variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def repo(tmp_path):
    repo = tmp_path / "hub/ada/code"
    repo.mkdir(parents=True)
    git(repo, "init", "-qb", "main")
    script = "import sys, tiny\nprint('trained', tiny.VALUE, *sys.argv[1:])\n"
    commit(repo, {"train.py": script, "base.yaml": "lr: 1\n", "requirements.txt": "-r more.txt\n", "more.txt": "tiny"})
    return repo


@pytest.fixture
def plan(project):
    def plan(*overrides):
        composition = compose(["job=script", "job.script=train.py", *overrides], multirun=False, project=project.dir)
        return plan_sweep(composition, look=lambda cluster: Machine("box", "/root", 4, runtimes=("podman",)))

    return plan


def test_from_nothing_to_a_finished_run(project, repo, tmp_path):
    job = ["cluster=cloud", "job=script", "job.script=train.py", f"job.source.url={repo}"]
    job += ["job.script_config=base.yaml", "job.requirements=requirements.txt"]
    assert "environments" in project.run(*job, "--dry-run").stdout
    assert not list(project.dir.iterdir()) and not (tmp_path / "cache/environments").exists()
    assert "trained 42 --lr 1" in project.run(*job).stdout


def test_attempts_get_the_planned_commit_on_any_machine(plan, repo, tmp_path, monkeypatch):
    spec = plan(f"job.source.url={repo}", "job.source.revision=main").runs[0]
    commit(repo, {"train.py": "later"})
    monkeypatch.setenv("LAUNCHER_CACHE_DIR", str(tmp_path / "other"))
    expected = as_if_ready(spec)
    assert not (tmp_path / "other").exists()
    assert made_ready(spec, print) == expected
    assert expected.program.workdir.startswith(f"{tmp_path}/other")
    assert "trained" in Path(expected.program.target[0]).read_text()
    assert plan(f"job.source.url={repo}").runs[0].hash == spec.hash


def test_tags_short_commits_and_the_hub(plan, repo, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"file://{tmp_path}/hub")
    monkeypatch.setenv("HF_TOKEN", "hf_madeup123")
    first = git(repo, "rev-parse", "HEAD")
    git(repo, "tag", "-am", "One", "1.10")
    commit(repo, {"train.py": "later"})
    for revision in ("1.10", f"'{first[:9]}'"):
        spec = plan("job.source.url=hf://ada/code", f"job.source.revision={revision}").runs[0]
        assert git(spec.source.folder, "rev-parse", "HEAD") == first
        assert "hf_madeup123" not in repr(spec) + Path(spec.source.folder, ".git/config").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["job.source.revision=mian"], "Did you mean main?"),
        (["job.source.revision=" + "a" * 40], "cannot fetch"),
        (["job.source.url=missing", "job.script_config=base.yaml"], "cannot read"),
        (["job.source.url=http://ada:hunter2@127.0.0.1:1/code"], "holds credentials"),
        (["job.source.url=hf://ada"], "hf://owner/repo"),
        (["job.script=trian.py"], "Did you mean train.py?"),
        (["job.script_config=base.yaml", "job.params.lrr=2"], "no such param"),
        (["job.requirements=nope.txt"], "nope.txt not found"),
        (["job.requirements=['x @ http://ada:hunter2@127.0.0.1:1/x.whl']"], "holds credentials"),
        (["job.requirements=[tiny]", "job.container=ubuntu:24.04"], "cannot be installed"),
    ],
)
def test_mistakes_are_caught_at_planning(plan, repo, overrides, message):
    (problem,) = plan(f"job.source.url={repo}", *overrides).problems
    assert message in problem.message and "hunter2" not in problem.message


def test_requirements_may_bring_the_module(plan):
    assert not plan("job.script=null", "job.module=tiny", "job.requirements=[tiny]").needs


def test_installed_once_over_the_packages_of_the_jobs_python(plan):
    spec = plan("job.requirements=[tiny]").runs[0]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: made_ready(spec, print), range(2))
    assert first == second == as_if_ready(spec) == made_ready(spec, pytest.fail)
    code = "import json, omegaconf, tiny; print(json.dumps([omegaconf.__file__, tiny.__file__]))"
    reused, new = json.loads(subprocess.check_output([first.program.python, "-c", code]))
    folder = first.environment.values["VIRTUAL_ENV"]
    assert reused == sys.modules["omegaconf"].__file__ and new.startswith(folder)
    assert "tiny" in subprocess.check_output([f"{folder}/bin/pip", "show", "tiny"], text=True)

    os.remove(f"{folder}.done")  # as a killed install leaves it
    os.remove(new)
    made_ready(spec, print)
    assert os.path.exists(new)


def test_a_failed_install_shows_pips_words(plan):
    with pytest.raises(OSError, match="No matching distribution found for absent"):
        made_ready(plan("job.requirements=[absent]").runs[0], print)
