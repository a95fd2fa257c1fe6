import dataclasses

import pytest
from planning import BOX, Project

from launcher.base.problems import Refused
from launcher.config.hydra.compose import compose
from launcher.executors.slurm.site.facts import Partition, SlurmFacts
from launcher.plan.sections.tunnel import tunnel_of
from launcher.plan.sweep import plan_sweep
from launcher.runs.spec import Snapshot, Tunnel

SSH = "cluster.ssh_tunnel.host=box"
LOGIN = dataclasses.replace(BOX, scheduler=dataclasses.asdict(SlurmFacts((Partition("cpu", is_default=True),))))


@pytest.fixture
def site(tmp_path):
    return Project(tmp_path / "proj")


def needs(plan):
    assert plan.problems == []
    return {(need.kind, need.key, need.value) for need in plan.needs}


def test_look_gets_the_tunnel_of_the_run(site, monkeypatch):
    key = site.write("key", "")
    monkeypatch.setenv("HOME", str(site.root))
    text = "python: py\nssh_tunnel: {host: box, user: ada, port: 22, identity: ~/key, options: -o 'A=b c'}"
    site.write("conf/cluster/far.yaml", text)
    seen = []
    composition = compose(["cluster=far"], multirun=False, project=site.root)
    plan = plan_sweep(composition, look=lambda cluster: seen.append(tunnel_of(cluster)) or BOX)
    assert plan.problems == []
    assert seen == [plan.runs[0].tunnel] == [Tunnel("box", "ada", 22, str(key), ("-o", "A=b c"), "py")]
    assert site.run().tunnel is None


@pytest.mark.parametrize(
    ("given", "key"),
    [
        ("{user:ada}", ".host"),
        ("{host:-v}", ".host"),
        ("{host:'${nowhere}'}", ".host"),
        ("{host:box,user:-v}", ".user"),
        ("{host:box,port:70000}", ".port"),
        ("{host:box,port:ssh}", ".port"),
        ("{host:box,identity:~/no-such-key}", ".identity"),
        ("{host:box,options:'-o \"a'}", ".options"),
        ("box", ""),
    ],
)
def test_a_wrong_tunnel_is_refused_before_any_contact(site, given, key):
    composition = compose([f"cluster.ssh_tunnel={given}"], multirun=False, project=site.root)
    with pytest.raises(Refused) as refused:
        plan_sweep(composition, look=lambda cluster: pytest.fail("looked"))
    assert [problem.key for problem in refused.value.problems] == [f"cluster.ssh_tunnel{key}"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "/home/ada/launcher/proj/runs"),
        ("cluster.ssh_tunnel.job_dir=jobs", "/home/ada/jobs/runs"),
        ("cluster.ssh_tunnel.job_dir=~/jobs results_dir=out", "/home/ada/jobs/out"),
        ("cluster.ssh_tunnel.job_dir=/scratch", "/scratch/runs"),
        ("results_dir=/out", "/out"),
    ],
)
def test_results_lie_on_the_far_side(site, overrides, expected):
    assert site.run(SSH, *overrides.split()).results_dir == expected


def test_pythons_and_mounts_start_at_the_far_home(site):
    plan = site.plan(SSH, "cluster=slurm", machine=LOGIN)
    assert needs(plan) == {("program", "job.python", "python3"), ("program", "cluster.python", "python3")}
    overrides = "cluster=slurm", "cluster.python=~/a/python", "job.python=b/python", "++mount_x=data:/data"
    run = site.run(SSH, *overrides, machine=LOGIN)
    assert (run.slurm.python, run.program.python) == ("/home/ada/a/python", "/home/ada/b/python")
    assert run.environment.mounts[0].source == "/home/ada/data"


def test_the_snapshot_is_always_on(site):
    assert site.run(SSH).snapshot == Snapshot()
    assert "use a mount" in site.refusal(SSH, "job.snapshot.enabled=false")
    assert "use a mount" in site.refusal(SSH, "job.snapshot.link=[data]")


def test_code_keeps_its_path_and_what_is_outside_must_be_there(site):
    script, config = site.write("train.py", ""), site.write("../c.yaml", "a: 1")
    job = site.job("script_config: ../c.yaml")
    found = needs(site.plan(SSH, job))
    assert {("file", "job.script", str(script)), ("file", "job.script_config", str(config.resolve()))} <= found
    assert site.run(SSH, job).hash == site.run(job).hash
    assert site.run(SSH, job, "job.script=far.py", "job.workdir=~/code").program.target == ("/home/ada/code/far.py",)
