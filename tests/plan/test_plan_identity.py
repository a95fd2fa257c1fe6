"""Runs are one exactly when the job gets the same, and only real secrets are treated as such."""

import pytest
from planning import Project

from launcher.base.secrets import masked

APP = "import hydra\n@hydra.main(version_base='1.3', config_path='cfg', config_name='main')\ndef main(c): ...\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("style", "one", "other", "alike"),
    [
        ("flags", "1.1", "1.10", False),
        ("flags", "[1.1]", "[1.10]", False),
        ("flags", "1.10", "'1.10'", True),
        ("flags", "1e3", "1000.0", True),
        ("flags", "1000", "1_000", True),
        ("config", "1.1", "1.10", True),
        ("set", "1000", "1_000", False),
        ("set", "1000.0", "1e3", False),
        ("set", "True", "true", True),
    ],
)
def test_numbers_count_as_the_job_gets_them(project, style, one, other, alike):
    job = project.job(f"pass_params: {style}")
    first, second = (project.run(job, f"job.params.a.v={text}") for text in (one, other))
    assert (first.hash == second.hash) == alike
    assert alike or (first.earlier_hash, second.earlier_hash) == (None, first.hash)


@pytest.mark.parametrize(
    ("keys", "choice"),
    [
        ("pass_params: hydra\nscript_config: cfg/main.yaml", "job.args=['model=big']"),
        ("pass_params: overrides", "job.params.model=big"),
    ],
)
def test_a_hydra_app_counts_the_groups_that_it_chooses(project, keys, choice):
    project.write("train.py", APP)
    project.write("cfg/main.yaml", "defaults: [registered_in_code, _self_, {model: small}]")
    job = project.job(keys)

    def hashes(small, big):
        project.write("cfg/model/small.yaml", small)
        project.write("cfg/model/big.yaml", big)
        return [project.run(job, *more).hash for more in ([], [choice], ["+job.params.model.lr=5"])]

    before = hashes("lr: 1", "lr: 2")
    assert hashes("lr: 1  # a comment", "lr: 2") == before
    assert [new == old for new, old in zip(hashes("lr: 3", "lr: 2"), before, strict=True)] == [False, True, True]
    assert [new == old for new, old in zip(hashes("lr: 1", "lr: 3"), before, strict=True)] == [True, False, True]
    project.write("cfg/model/small.yaml", "lr: [")
    assert "could not be composed" in project.plan(job).notes[0]


@pytest.mark.parametrize("keys", ["script_config: cfg/a.yaml", "args: [--config, cfg/a.yaml]"])
def test_included_files_count(project, keys):
    project.write("cfg/a.yaml", "_base_: b.yaml")
    project.write("cfg/b.yaml", "include:\n  - a.yaml\n  - deep/c.py\nstate: state.json")
    project.write("cfg/deep/c.py", "lr = 1")
    job = project.job(keys)
    before = project.run(job)
    project.write("cfg/state.json", "{}")
    assert project.run(job).hash == before.hash
    project.write("cfg/deep/c.py", "lr = 2")
    after = project.run(job)
    assert after.hash != before.hash and after.earlier_hash == before.earlier_hash


def test_keys_of_data_are_no_secrets(project, monkeypatch):
    job, plain = project.job(""), {"INPUT_KEY": "prompt", "MY_KEY": "user_id", "EOS_TOKEN": "<|endoftext|>"}
    for name, value in plain.items():
        monkeypatch.setenv(name, value)
    run = project.run(job, "job.env.INPUT_KEY=prompt", "job.params.key=${oc.env:MY_KEY}")
    assert (run.environment.values, run.program.params) == ({"INPUT_KEY": "prompt"}, {"key": "user_id"})
    assert run.identity["env"] == {"INPUT_KEY": "prompt"}
    assert masked(str(plain), plain) == str(plain)
    for pair in ("API_KEY=letmein", "DB_PASSWORD=letmein", "MY_TOKEN=letmein", f"INPUT_KEY={'a1b2' * 8}"):
        assert "is a secret" in project.refusal(job, f"job.env.{pair}")


def test_a_literal_token_gets_a_warning_that_does_not_show_it(project):
    job, token = project.job(""), "a1b2" * 9
    for override in (f"job.params.hub.auth=hf_{token}", f"job.params.token={token}", f"job.args=[--api-key,{token}]"):
        (note,) = project.plan(job, override).notes
        assert note.startswith(override.partition("=")[0]) and token not in note
    assert not project.plan(job, f"job.params.revision={token}", "job.params.sort_key=validation_accuracy").notes


def test_an_excluded_item_of_a_list_leaves_the_others_their_spelling(project):
    job = project.job("identity: {exclude: [x.0]}")
    first, *others = (
        project.run(job, f"job.params.x={x}").hash
        for x in ("[1.10,2,3.10]", "[1.20,2,3.10]", "[1.10,5,3.10]", "[1.10,2,3.1]")
    )
    assert [other == first for other in others] == [True, False, False]
