"""A Hydra app laid out like lightning-hydra-template, started for real with the command that was planned."""

import json
import os
import subprocess

import pytest
from planning import Project

from launcher.worker.command.arguments import build_command

FILES = {
    "train.py": """import hydra, json
from omegaconf import OmegaConf
OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
@hydra.main(version_base="1.3", config_path="cfg", config_name="train")
def main(c): print(json.dumps(OmegaConf.to_container(c, resolve=True)))
main()
""",
    "cfg/train.yaml": """# @package _global_
defaults: [_self_, {model: small}, {paths: default}, {hydra: default}, {experiment: null}, {optional local: default}]
ckpt_path: null
""",
    "cfg/model/small.yaml": "optimizer: {lr: 0.1}\nwidth: 1\nhidden: ${twice:${.width}}",
    "cfg/model/big.yaml": "optimizer: {lr: 0.2}\nwidth: 8\nhidden: ${twice:${.width}}\nheads: 2",
    "cfg/paths/default.yaml": "root: ${oc.env:PROJECT_ROOT}\noutput_dir: ${hydra:runtime.output_dir}",
    "cfg/hydra/default.yaml": "run:\n  dir: ${paths.root}/logs",
    "cfg/experiment/wide.yaml": "# @package _global_\ndefaults: [{override /model: big}]\nseed: 1",
    "cfg/extras/quiet.yaml": "level: 0",
}
HYDRA = "pass_params: hydra\nscript_config: cfg/train.yaml\n"
RESUME = "resume_args: ['ckpt_path=${run:resume_from}']\n"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    for name, text in FILES.items():
        project.write(name, text)
    return project


@pytest.mark.parametrize(
    ("keys", "more"),
    [
        (HYDRA + "args: [seed=3, --run]", ["job.params.extras=quiet", "job.params.model=big"]),
        ("pass_params: overrides\nargs: [seed=3, +extras=quiet, -cn, train]", []),
    ],
)
def test_a_resumed_app_gets_its_choices_params_and_checkpoint(project, keys, more):
    job = project.job(RESUME + "params: {model.optimizer.lr: 1e-4, paths.output_dir: '${run:dir}'}\n" + keys)
    run = project.run(job, "job.params.experiment=wide", "job.params.model.heads=4", *more)
    values = {"dir": "/r", "resume_from": "/r/epoch=1-step=90.ckpt", "world_size": 1}
    command = build_command(run.program, values, str(project.root))
    project.write("config.yaml", command.config or "")
    env = {**os.environ, "PROJECT_ROOT": str(project.root)}
    got = json.loads(subprocess.check_output(command.argv, cwd=project.root, env=env))
    assert got == {
        "ckpt_path": values["resume_from"],
        "model": {"optimizer": {"lr": 1e-4}, "width": 8, "hidden": 16, "heads": 4},
        "paths": {"root": str(project.root), "output_dir": "/r"},
        "extras": {"level": 0},
        "seed": 3,
    }


@pytest.mark.parametrize(
    ("keys", "override", "said"),
    [
        (HYDRA, "job.params.model.heads=4", "To add it, write ++job.params.model.heads="),
        (HYDRA, "+job.params.model.widht=4", "Did you mean job.params.model.width?"),
        (HYDRA, "+job.params.experimnt=wide", "Did you mean job.params.experiment?"),
        (HYDRA, "job.params.experiment=wid", "has no option wid. Did you mean wide?"),
        (HYDRA + "params: {model: {optimiser: {lr: 1}}}", "name=a", "in job.unchecked"),
        (HYDRA + RESUME.replace("ckpt_path", "ckpt_pth"), "name=a", "job.resume_args: the app's config has no key"),
        ("pass_params: overrides", "+job.params.model.widht=4", "Did you mean model.width?"),
    ],
)
def test_typos_are_refused(project, keys, override, said):
    assert said in project.refusal(project.job(keys), override)


def test_a_key_can_be_added_on_purpose(project):
    run = project.run(project.job(HYDRA), "++job.params.model.widths=4", "+job.params.model.dropout=0.5")
    assert run.program.overrides == {"model.widths": 4, "model.dropout": 0.5}
