"""The job gets the config and the numbers that the user wrote, also from a stored record."""

import json

import pytest
import yaml
from planning import Project

from launcher.base import codec
from launcher.host.needs import check_needs
from launcher.runs.spec import RunSpec
from launcher.worker.command.arguments import build_command

TOML = 'day = 2020-01-02\n"a b" = "é\\n"\n[[runs]]\nx = inf\n[opt]\nlr = 1.0\n[opt.empty]\n'
YAML = "base: &b {0: a, '1': b, true: c, null: d, 0.5: e}\nmore: [{<<: *b, -3: f}]\nopt: {lr: 1.0}"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def command(project, keys, *overrides):
    stored = codec.decode(RunSpec, json.loads(codec.dumps(project.run(project.job(keys), *overrides))))
    return build_command(stored.program, {"resume_from": None, "world_size": 1}, "/a")


@pytest.mark.parametrize(
    ("suffix", "text", "parser"),
    [("yml", YAML, "yaml"), ("json", '{"7": [null], "opt": {"lr": 1.0}}', "json"), ("toml", TOML, "tomllib")],
)
def test_the_file_reads_as_the_original_does(project, suffix, text, parser):
    load = yaml.safe_load if parser == "yaml" else pytest.importorskip(parser).loads
    project.write(f"c.{suffix}", text)
    keys = f"pass_params: config\nscript_config: c.{suffix}\nargs: ['${{run:config}}']"
    got, expected = command(project, keys, "job.params.opt.lr=1e-5"), load(text)
    expected["opt"]["lr"] = 1e-5
    assert got.argv[2:] == (f"/a/config.{suffix}",)
    assert load(got.config) == expected


def test_keys_of_the_job_file_and_of_overrides_are_numbers_too(project):
    got = command(project, "pass_params: config\nparams: {remap: {0: a}, text: {'0': a}}", "+job.params.remap.9=b")
    assert yaml.safe_load(got.config) == {"remap": {0: "a", 9: "b"}, "text": {"0": "a"}}


def test_includes_are_found_from_the_new_place(project):
    base = project.write("cfg/base.yaml", "a: 1")
    project.write("cfg/det/c.yaml", "_BASE_: [../base.yaml]\nname: c.yaml")
    got = command(project, "pass_params: config\nscript_config: cfg/det/c.yaml")
    assert yaml.safe_load(got.config) == {"_BASE_": [str(base)], "name": "c.yaml"}


def test_flags_are_numbers_to_argparse(project):
    got = command(project, "params: {steps: 1e5, a: 1.0, b: 1.0e5, c: -1e-5}")
    assert got.argv[3::2] == ("100000", "1.0", "100000.0", "-0.00001")


def test_an_output_need_only_be_creatable(project):
    new = project.root / "new/deep"
    params = f"{{output_dir: {new}, data_dir: {new}, load_checkpoint_dir: {new}, log_dir: /no-such-disk/a}}"
    needs = list(project.plan(project.job(f"args: [--save, {new}]\nparams: {params}")).needs)
    refused = {need.key for need, wrong in zip(needs, check_needs(needs, {}), strict=True) if wrong}
    assert refused - {"job.script"} == {f"job.params.{key}" for key in ("data_dir", "load_checkpoint_dir", "log_dir")}


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ("params: {a: 1, prompt: BIG}", "job.params.prompt"),
        ("env: {A: BIG}", "job.env.A"),
        ("args: [BIG]", "job.args"),
        ("pass_params: overrides\nparams: {ids: [MANY]}", "job.params.ids"),
    ],
)
def test_what_exec_cannot_carry_is_refused(project, keys, key):
    said = project.refusal(project.job(keys.replace("BIG", "é" * 70_000).replace("MANY", "1234567890123," * 10_000)))
    assert said.startswith(f"{key}: is 14") and "in a file" in said


def test_a_hidden_name_is_refused(project):
    assert "hidden folder" in project.refusal("run_name=drop/.1")
