"""Platforms, presets and the allocator's default."""

from dataclasses import replace

import pytest

from launcher.config.hydra.compose import compose
from launcher.hardware.facts import Gpu, Machine
from launcher.hardware.models import preset_of
from launcher.hardware.platform import Platform, find_platform
from launcher.plan.sweep import plan_sweep
from launcher.worker.command.environment import job_variables

BARE = Machine("box", "/root", 4)
BY_GPU = "+job.params.batch=${by_hardware:{a100:64,t4:8,default:16}}"


@pytest.fixture
def plan(tmp_path):
    def plan(*overrides, machine=BARE):
        composition = compose(["job=script", "job.script=a.py", *overrides], multirun=False, project=tmp_path)
        return plan_sweep(composition, look=lambda cluster: machine)

    return plan


def having(name, memory=16 << 30, bf16=True):
    return replace(BARE, gpus=(Gpu("0", None, name, memory, bf16),))


def test_platforms_and_their_disks(tmp_path):
    (tmp_path / "kaggle/working").mkdir(parents=True)
    kaggle = find_platform({"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "x"}, str(tmp_path))
    assert (kaggle.name, kaggle.disk) == ("Kaggle", f"{tmp_path}/kaggle/working")
    names = {"COLAB_RELEASE_TAG": "Colab", "RUNPOD_POD_ID": "RunPod", "VAST_CONTAINERLABEL": "Vast.ai"}
    for variable, name in {**names, "PAPERSPACE_FQDN": "Paperspace"}.items():
        assert find_platform({variable: "x"}, str(tmp_path)) == Platform(name)
    assert find_platform({"PAPERSPACE_API_KEY": "x"}) is None


def test_results_go_to_the_disk_that_lasts(plan, tmp_path):
    machine = replace(BARE, platform=Platform("Paperspace", "/storage"))
    found = plan("cluster=cloud", machine=machine)
    assert (found.runs[0].results_dir, found.notes) == (f"/storage/launcher/{tmp_path.name}/runs", [])
    assert plan(machine=machine).runs[0].results_dir == f"{tmp_path}/runs"
    assert "may not survive" in plan("cluster=cloud", "results_dir=runs", machine=machine).notes[0]


@pytest.mark.parametrize("platform", [None, Platform("Colab"), Platform("Vast.ai", "/workspace", "is deleted")])
def test_only_a_store_ends_the_warning(plan, platform):
    machine = replace(BARE, platform=platform)
    assert "may not survive" in plan("cluster=cloud", machine=machine).notes[0]
    assert plan("cluster=cloud", "storage.uri=hf://a/b", machine=machine).notes == []


def test_doctor_names_the_platform(project):
    assert "platform  Colab" in project.run("doctor", env={"COLAB_RELEASE_TAG": "x"}).stdout


def test_models_are_matched_whole():
    expected = {
        "Tesla T4": "t4", "NVIDIA A100-SXM4-40GB": "a100", "NVIDIA A100 80GB PCIe": "a100", "NVIDIA L40S": "l40s",
        "NVIDIA H100 80GB HBM3": "h100", "NVIDIA H100 NVL": "h100", "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA L40": None, "NVIDIA RTX A1000": None, "NVIDIA T400": None, "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
    }  # fmt: skip
    assert {name: preset_of(name, ["t4", "l4", "l40s", "a100", "h100", "rtx4090"]) for name in expected} == expected


def test_values_by_hardware_keep_one_identity(plan):
    machines = (having("NVIDIA A100-SXM4-40GB"), having("Tesla T4"), having("NVIDIA A10G"), BARE)
    runs = [plan(BY_GPU, machine=machine).runs[0] for machine in machines] + plan(BY_GPU, "hardware=t4").runs
    assert [run.program.params["batch"] for run in runs] == [64, 8, 16, 16, 8]
    assert len({run.hash for run in runs}) == 1
    assert plan(BY_GPU.replace("64", "32")).runs[0].hash != runs[0].hash


def test_mistakes_in_values_by_hardware(plan):
    assert "Did you mean a100?" in plan(BY_GPU.replace("a100", "a1000")).problems[0].message
    assert "no value for cpu" in plan("+job.params.b=${by_hardware:{t4:8}}").problems[0].message


def test_the_preset_fills_what_the_driver_does_not_tell(plan):
    shown = "+job.params.x=${hardware.preset}/${hardware.vram}/${hardware.precision}"
    for name, text in (("Tesla T4", "t4/16G/fp16"), ("NVIDIA A100-SXM4-40GB", "a100/40G/bf16")):
        assert plan(shown, machine=having(name, None, None)).runs[0].program.params["x"] == text


def test_no_allocator_option_is_set_unasked(plan):
    def setting(*overrides, **inherited):
        spec = plan("hardware=t4", *overrides).runs[0]
        return job_variables(spec, {}, None, inherited).get("PYTORCH_CUDA_ALLOC_CONF")

    assert setting() is None
    assert setting("job.env.PYTORCH_CUDA_ALLOC_CONF=mine") == "mine"
    assert setting("hardware.gpus=0") is setting(PYTORCH_ALLOC_CONF="x") is setting(PYTORCH_CUDA_ALLOC_CONF="") is None
