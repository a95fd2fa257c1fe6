"""What Hydra composes, and what its flags show."""

import subprocess
import sys

import pytest
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from launcher.base.problems import Refused
from launcher.config.hydra import flags
from launcher.config.hydra.compose import compose


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def shown(*overrides, config_dirs=(), **options):
    return yaml.safe_load(flags.show_cfg(compose(overrides, multirun=False, config_dirs=config_dirs), **options))


@pytest.mark.parametrize(
    ("overrides", "name"), [([], "Local"), (["cluster=pool"], "Pool"), (["cluster.executor=pool"], "Pool")]
)
def test_the_cluster_picks_the_launcher_even_without_multirun(overrides, name):
    hydra = compose(overrides, multirun=False).cfg.hydra
    assert hydra.launcher._target_ == f"hydra_plugins.launcher_plugin.launchers.{name}"
    assert hydra.sweeper._target_ == "hydra_plugins.launcher_plugin.sweeper.Sweeper"
    assert hydra.mode.name == "MULTIRUN"


def test_other_sweepers_and_launchers_compose_and_read_overrides_as_we_do():
    overrides = ["hydra/sweeper=basic", "hydra/launcher=basic", "hydra.sweeper.max_batch_size=2", "job.params.a=1,2"]
    composition = compose(overrides, multirun=True)
    assert composition.cfg.hydra.sweeper.max_batch_size == 2
    assert composition.cfg.hydra.overrides.task == ["job.params.a=1,2"]
    point = composition.hydra_context.config_loader.load_sweep_config(composition.cfg, ["job.params.a=2"])
    assert point.job.params.a == 2


def test_a_run_takes_one_composition_and_writes_nothing(monkeypatch, tmp_path):
    calls = []
    load = ConfigLoaderImpl._load_configuration_impl
    monkeypatch.setattr(ConfigLoaderImpl, "_load_configuration_impl", lambda *a, **k: calls.append(1) or load(*a, **k))
    assert shown("job=pretrain", "job.params.lr=1")["mixture"]["weights"]
    assert len(calls) == 1
    assert list(tmp_path.iterdir()) == []


def test_user_options_win_and_their_other_files_are_left_alone(tmp_path):
    write(tmp_path / "conf/config.yaml", "theirs: ???")
    write(tmp_path / "conf/model/big.yaml", "width: 9")
    write(tmp_path / "conf/cluster/pool.yaml", "executor: pool\nslots: 2")
    write(tmp_path / "extra/cluster/pool.yml", "executor: pool\nslots: 3")
    assert shown("cluster=pool")["cluster"]["slots"] == 2
    assert shown("cluster=pool", config_dirs=["extra"])["cluster"]["slots"] == 3
    with pytest.raises(Refused, match="model: unknown key"):
        shown("+model=big")


def test_a_group_file_can_build_on_another(tmp_path):
    write(tmp_path / "conf/job/long.yaml", "defaults: [pretrain]\nmax_runtime: 4:00:00\nparams: {steps: 9}")
    job = shown("job=long")["job"]
    assert (job["module"], job["max_runtime"], job["params"]["steps"]) == ("launcher.jobs.pretrain", "4:00:00", 9)


@pytest.mark.parametrize("choice", ["cluster: pool", "defaults: [{override /cluster: pool}, _self_]"])
def test_project_defaults(tmp_path, choice):
    write(
        tmp_path / "conf/launcher.yaml", f"{choice}\nresults_dir: out\nhardware: {{gpus: 2}}\nhydra: {{verbose: true}}"
    )
    config = shown(what="all")
    assert (config["cluster"]["executor"], config["results_dir"], config["hardware"]["gpus"]) == ("pool", "out", 2)
    assert config["hydra"]["verbose"] is True
    config = shown("cluster=local", "hardware=cpu", "hydra.verbose=false", what="all")
    assert (config["cluster"]["executor"], config["hardware"]["gpus"], config["hydra"]["verbose"]) == (
        "local",
        0,
        False,
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("job=pretrian", "Did you mean pretrain"),
        ("job.params.x=0,1", "Add -m"),
        ("hydra.nope=1", "hydra.nope"),
        ("hydra/launcher=nope", "no option 'nope'"),
        ("job=glob(z*)", "matches none"),
    ],
)
def test_refusals(override, message):
    with pytest.raises(Refused, match=message):
        compose([override], multirun=False)


def test_cfg_resolves_and_selects():
    overrides = ("job.params.a=${job.params.b}/${run:id}", "job.params.b=x", "job.params.c=${hardware.cpus}")
    assert shown(*overrides, package="job.params", resolve=True) == {
        "a": "x/${run:id}",
        "b": "x",
        "c": "${hardware.cpus}",
    }
    assert shown(what="hydra", resolve=True)["hydra"]["launcher"]["_target_"].endswith(".Local")
    with pytest.raises(Refused, match="Did you mean params"):
        shown(package="job.parms")


@pytest.mark.parametrize("resolve", [False, True])
def test_cfg_and_info_never_show_a_secret(monkeypatch, resolve):
    monkeypatch.setenv("HF_TOKEN", "hf_exported")
    overrides = ["job.env.A=${oc.env:HF_TOKEN}", "job.env.MY_KEY=hf_typed1", "cluster.env_vars=[B_TOKEN=hf_typed2]"]
    composition = compose([*overrides, "job.params.p=hf_exported"], multirun=False)
    assert "hf_" not in flags.show_cfg(composition, "all", None, resolve) + flags.show_info(composition)
    assert "hf_" not in flags.show_cfg(composition, "job", "job.env.MY_KEY", resolve)


def test_info_and_help():
    assert "job/pretrain" in flags.show_info(compose(["job=pretrain"], multirun=False), "defaults")
    assert {"local", "pool"} <= set(flags.group_options()["cluster"])


def test_other_hydra_programs_load_none_of_our_configuration():
    code = "import sys, hydra.core.plugins as p; p.Plugins.instance(); print('launcher.config' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
