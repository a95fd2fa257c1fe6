import json
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import TRACKERS, files_holding, needs_trackers

TRAIN = """
    import argparse, json, os, pathlib, yaml
    parser = argparse.ArgumentParser()
    parser.add_argument("--config-path")
    parser.add_argument("--config-name")
    given = parser.parse_args()
    config = yaml.safe_load(pathlib.Path(given.config_path, given.config_name).with_suffix(".yaml").read_text())
    seen = pathlib.Path(config["exp_manager"]["exp_dir"], "seen.json")
    resumed = seen.exists()
    seen.write_text(json.dumps({**config, "key": os.environ.get("WANDB_API_KEY", "")[-3:], "mode": os.getenv("MODE")}))
    if resumed:
        print("`Trainer.fit` stopped: `max_steps=10` reached.")
"""
CONFIG = """
    name: conformer
    trainer: {devices: -1, max_steps: 10}
    exp_manager: {name: "${name}", exp_dir: /results, create_wandb_logger: %s}
"""
RUN = "script: train.py\nscript_config: model.yaml\n"
NO_KEYS = dict.fromkeys(("WANDB_API_KEY", "WANDB_KEY", "WANDB"), "")


def bring(project, run, *flags, wandb=False):
    project.write("train.py", TRAIN)
    project.write("model.yaml", CONFIG % wandb)
    project.write("old.yaml", RUN + run)
    return project.run("import", "old.yaml", *flags).stdout


def written(project, group):
    return yaml.safe_load((project.dir / f"conf/{group}/old.yaml").read_text())


def test_a_slice_that_exits_0_half_done_is_continued(project):
    run = "executor: local\nnum_gpus: 0\nnum_runs: 3\nmax_runtime: 4:00:00\nresults_dir: out/${executor}\n"
    assert "job.complete_when" in bring(project, run + "env_vars: [MODE=1.10]\naccount: x")
    [run] = project.json("cluster=old", "job=old")
    assert (run["state"], run["attempt_count"]) == ("completed", 2)
    assert Path(run["dir"]).parent == project.dir / "out/local/conformer"
    seen = json.loads(Path(run["dir"], "seen.json").read_text())
    assert (seen["exp_manager"]["max_time_per_run"], seen["mode"]) == ("00:03:58:00", "1.10")


@pytest.mark.parametrize("name", NO_KEYS)
@needs_trackers
def test_wandb_needs_one_of_its_keys(project, name):
    bring(project, "num_gpus: 0", wandb=True)
    assert written(project, "job")["job"]["tracker"] == "wandb"
    project.env["PYTHONPATH"] = str(TRACKERS)
    assert "WANDB_API_KEY" in project.refused("cluster=old", "job=old", env=NO_KEYS)
    [run] = project.json("cluster=old", "job=old", env={**NO_KEYS, name: "dummy-key-123"})
    assert json.loads(Path(run["dir"], "seen.json").read_text())["key"] == "123"
    assert not files_holding("dummy-key", project.dir)


def test_a_cluster_file(project):
    run = """
executor: slurm
exp_name: "1e3"
log_dir: /logs
colour: blue
num_gpus: [0, 1]
num_nodes: 2
num_tasks_per_node: ${num_nodes}
max_runtime: 00:03:45:00
account: 0123
partition: a,b
timeouts: {a: 4:00:00, "b,c": 2:00:00}
ssh_tunnel: {host: login, user: me, port: 22, identity: "", job_dir: "/home/${.user}", shell: bash}
containers: {asr: /images/nemo.sqsh}
mounts: ["/lustre/${ssh_tunnel.user}:/data"]
mount_x: /a:/b
"""
    said = bring(project, run)
    assert all(f"  {key}: " in said for key in ("log_dir", "colour", "ssh_tunnel.shell"))
    assert written(project, "cluster") == {
        "mount_x": "/a:/b",
        "cluster": {
            "executor": "slurm",
            "account": "0123",
            "partition": ["a", "b"],
            "timeouts": {"a": "4:00:00", "b": "2:00:00", "c": "2:00:00"},
            "ssh_tunnel": {"host": "login", "user": "me", "port": 22, "job_dir": "/home/me"},
            "containers": {"asr": "/images/nemo.sqsh"},
            "mounts": ["/lustre/me:/data"],
        },
    }
    file = written(project, "job")
    assert (file["name"], file["hardware"]) == ("1e3", {"gpus": 2, "nodes": 2})
    assert [file["job"][key] for key in ("distributed", "container", "max_runtime")] == ["ranks", "asr", "00:03:45:00"]


def test_secrets_are_never_copied(project):
    run = "my_token: dummy-one\nenv_vars: [HF_TOKEN=dummy-two, 'A=x ${my_token}', 'B=https://me:dummy-four@host/']\n"
    said = bring(project, run + "required_env_vars: [WANDB=dummy-three]")
    cluster = written(project, "cluster")["cluster"]
    assert (cluster["env_vars"], cluster["required_env_vars"]) == (["A", "B"], ["HF_TOKEN", "WANDB"])
    assert "dummy" not in said + str(written(project, "job"))


def test_missing_values_stay_missing(project):
    said = bring(project, "num_gpus: ???\nnum_runs: ???\nroot: ???\nresults_dir: ${root}/x")
    assert "\n  results_dir\n" in said and "num_gpus: is ???" in said
    message = project.refused("cluster=old", "job=old")
    assert "results_dir" in message and "job.retries.timeout" in message
    project.run("cluster=old", "job=old", "results_dir=out", "hardware.gpus=0", "job.retries.timeout=1")


def test_nothing_is_overwritten(project):
    project.write("old.yaml", RUN)
    project.write("conf/job/old.yml", "script: mine.py")
    assert "--name" in project.refused("import", "old.yaml")
    assert "conf/job/new.yaml" in project.run("import", "old.yaml", "--name", "new").stdout
    assert "--name" in project.refused("import", "old.yaml", "--name", "../up")
    project.write("kubernetes.yaml", RUN)  # which must not hide the built-in cluster
    assert "conf/cluster/imported_kubernetes.yaml" in project.run("import", "kubernetes.yaml").stdout


@pytest.mark.parametrize("line", ["num_runs: 0", "executor: lepton", "max_runtime: 4:00", "exp_name: ${exp_name}"])
def test_bad_values_are_refused_by_name(project, line):
    project.write("old.yaml", RUN + line)
    assert project.refused("import", "old.yaml").startswith(line.partition(" ")[0])


def test_variables_mean_what_the_shell_made_of_them(project):
    values = [
        '"http://a:1/b c"',
        "'$NODE ${NODE}'",
        '"$NODE/x":${NODE}y',
        r'a\ b"\$\n"',
        "$NODE",
        "~/x",
        '""',
        "$V0/$V4",
    ]
    lines = [f"V{index}={value}" for index, value in enumerate(values)]
    said = bring(project, "num_gpus: 0\nenv_vars: " + json.dumps([*lines, "W=$(date)", 'MY_TOKEN="$MY_TOKEN"']))
    assert f"env_vars[{len(lines)}]" in said and written(project, "cluster")["cluster"]["env_vars"][-1] == "MY_TOKEN"
    project.write("train.py", "import os; os.system('env >$LAUNCHER_RUN_DIR/seen')")
    project.env["NODE"] = "n1"
    [run] = project.json("cluster=old", "job=old")
    script = f"export {'; export '.join(lines)}; env | grep '^V[0-9]='"
    exported = subprocess.check_output(["bash", "-c", script], env=project.env, text=True).splitlines()
    assert len(exported) == len(lines) and set(exported) <= set(Path(run["dir"], "seen").read_text().splitlines())


def test_variables_in_paths_and_logins(project):
    run = "ssh_tunnel: {host: h, user: $USER, job_dir: '/a/${USER}'}\nmounts: ['{DATA}:/d']\nenv_vars: [proxy=p]"
    bring(project, run)
    cluster = written(project, "cluster")["cluster"]
    assert cluster["ssh_tunnel"] == {"host": "h", "user": "${oc.env:USER}", "job_dir": "/a/${oc.env:USER}"}
    assert (cluster["mounts"], cluster["env_vars"]) == (["${oc.env:DATA}:/d"], ["proxy=p", "PROXY=p"])
