"""storage.*, job.inputs, job.init_from and job.outputs."""

import pytest
from planning import Project

from launcher.runs.spec import Files, Storage


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_stores(project, tmp_path):
    assert project.run("storage=s3", "storage.uri=s3://b/x/", "storage.keep=2").storage == Storage("s3://b/x", keep=2)
    assert project.run("storage.uri=store").storage.uri == f"{tmp_path}/store"
    assert project.run("storage.uri=/data/s", "++mount_x=/lustre:/data").storage.uri == "/lustre/s"
    assert project.run("storage=hub", "storage.uri=hf://a/b").hash == project.run().hash


def test_files_count_as_written(project, tmp_path):
    given = ["job.inputs.my-vocab=v.json", "job.init_from=s3://b/c", "job.args=['${run:input.my-vocab}']"]
    plan = project.plan(*given, "job.outputs=['${run:dir}/*.pt']")
    (run,) = plan.runs
    assert run.files == Files({"my-vocab": f"{tmp_path}/v.json"}, "s3://b/c", ("*.pt",))
    assert run.program.args == ("${run:input.my-vocab}",)
    assert (run.identity["inputs"], run.identity["init_from"]) == ({"my-vocab": "v.json"}, "s3://b/c")
    assert [need.key for need in plan.needs] == ["job.inputs.my-vocab"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("storage=s3", "storage.uri=s3://bucket/prefix"),
        ("storage=hub storage.uri=ada/repo", "Write hf://owner/repo"),
        ("storage.uri=gs://b", "not supported"),
        ("storage.uri=hf://ada", "not of the form"),
        ("storage.uri=s3://b/../c", "not of the form"),
        ("storage.uri=hf://buckets/ada/runs", "s3://runs, with the endpoint https://s3.hf.co/ada "),
        ("job.init_from=hf://buckets/ada/runs/c", "S3 gateway"),
        ("job.inputs.data=hf://buckets/ada", "S3 gateway"),
        ("storage.keep=1", "no store"),
        ("storage.take_over=true", "no store"),
        ("storage.uri=s storage.keep=0", "too low"),
        ("storage.endpoint_url=http://a:b@localhost", "holds credentials"),
        ("storage.endpoint_url=localhost:9000", "not a server's address"),
        ("job.outputs=[../x]", "inside the run's folder"),
        ("job.inputs.vocab=v +job.params.x=${run:input.vocba}", "Did you mean vocab?"),
    ],
)
def test_refusals(project, overrides, message):
    assert message in project.refusal(*overrides.split())


@pytest.mark.parametrize(
    ("count", "overrides", "advice"),
    [
        (10, "cluster.executor=pool", None),
        (11, "cluster.executor=pool", "at most 10 at once"),
        (6, "cluster.executor=pool job.checkpoints.dir=saved", "at most 5 at once"),
        (11, "cluster.executor=pool cluster.slots=4", None),
        (11, "cluster.executor=pool storage.uri=s3://b/x", None),
        (11, "cluster.executor=local", None),
        (65, "cluster.executor=local", "at most 64 runs an hour"),
    ],
)
def test_a_sweep_that_can_pass_the_hubs_limit_is_warned(project, count, overrides, advice):
    plan = project.plan("storage.uri=hf://a/b", f"+job.params.n=range({count})", *overrides.split())
    warnings = [note for note in plan.notes if "commits an hour" in note]
    assert not plan.problems and [advice in note for note in warnings] == ([True] if advice else [])
