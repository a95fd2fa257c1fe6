"""AMD's cards and GPUs that we cannot list, on a made-up /dev and /sys."""

import sys

import pytest

from launcher.executors.pool.capacity import cautions
from launcher.executors.pool.placement import Placer
from launcher.gpu_pool.settings import read_settings
from launcher.hardware import amd
from launcher.hardware.facts import Gpu
from launcher.hardware.gpus import CUDA, HIP, ROCR, device_env, find_gpus
from launcher.hardware.machine import this_machine
from launcher.runs.spec import Cluster, Container, Program, Resources, RunSpec
from launcher.worker.command.prepare import Placement
from launcher.worker.containers.enclosure import enclose

GIB = 2**30


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(amd, "ROOT", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setenv("LAUNCHER_LEASE_DIR", str(tmp_path / "leases"))
    for name in (CUDA, HIP, ROCR):
        monkeypatch.delenv(name, raising=False)

    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    return write


def card(write, node, *, serial=0, vram=64 * GIB, used=0, target=90010, is_ours=True):
    folder, render = f"sys/class/kfd/kfd/topology/nodes/{node}", f"renderD{128 + node}"
    facts = f"simd_count 416\ngfx_target_version {target}\ndrm_render_minor {128 + node}\nunique_id {serial}"
    write("dev/kfd")
    write("sys/class/kfd/kfd/topology/nodes/0/properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0")
    write(f"{folder}/properties", facts)
    write(f"{folder}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {vram}")
    write(f"sys/class/drm/{render}/device/mem_info_vram_used", used)
    write(f"sys/class/drm/{render}/device/mem_info_vram_total", vram)
    if is_ours:
        write(f"dev/dri/{render}")


@pytest.fixture
def three(write):
    card(write, 2, serial=0xA, used=9 * GIB)
    card(write, 3, serial=0xB, is_ours=False)
    card(write, 4, serial=0xC)
    card(write, 10, target=100300)


def test_cards_are_numbered_among_those_that_we_may_open(three):
    assert find_gpus({})[1] == (
        Gpu("0", "GPU-000000000000000a", "AMD gfx90a", 64 * GIB, True),
        Gpu("1", "GPU-000000000000000c", "AMD gfx90a", 64 * GIB, True),
        Gpu("2", "renderD138", "AMD gfx1030", 64 * GIB, False),
    )


@pytest.mark.parametrize(
    ("inherited", "given"),
    [
        ({CUDA: "2"}, {CUDA: "2", HIP: "2"}),
        ({HIP: "2", CUDA: "0"}, {CUDA: "2", HIP: "2"}),
        ({ROCR: "2"}, {ROCR: "2", CUDA: "0", HIP: "0"}),
        ({ROCR: "0,2", CUDA: "1"}, {CUDA: "1", HIP: "1"}),
    ],
)
def test_every_list_leads_to_the_same_card(three, inherited, given):
    (gpu,) = find_gpus(inherited)[1]
    assert device_env([gpu.id], inherited) == given
    assert [gpu.uuid] == [each.uuid for each in find_gpus({**inherited, **given})[1]] == ["renderD138"]


def test_the_pool_leases_the_cards_that_are_free(three):
    placer, demand = Placer(), read_settings({})
    placed = [placer.place(demand) for _ in range(3)]
    assert [each[0].variables for each in placed[:2]] == [{CUDA: "1", HIP: "1"}, {CUDA: "2", HIP: "2"}]
    assert placed[2] is None and "9 GiB of GPU 0" in placer.waiting_for()
    assert device_env((), {}) == {CUDA: "", HIP: ""}
    placer.leases.stop_waiting()
    for _, lease in placed[:2]:
        lease.close()


def test_an_engine_gets_the_cards_under_the_same_numbers(three):
    program, box = Program("command", ("train",), "/code"), Container("image", "podman")
    spec = RunSpec("n", "/runs", "a", "0", {}, program, container=box, resources=Resources(gpus=1))
    argv, env = enclose(spec, "launcher-1", ["train"], {HIP: "2"}, [], {}, Placement())
    devices = [word.removeprefix("--device=/dev/") for word in argv if word.startswith("--device=")]
    assert devices == ["kfd", "dri/renderD130", "dri/renderD132", "dri/renderD138"]
    assert env[f"LAUNCHER_ENV_{HIP}"] == "2"


def test_built_in_graphics_are_neither_leased_nor_hidden(write):
    card(write, 1, vram=GIB // 2)
    assert (find_gpus({}), device_env((), {})) == ((None, ()), {})
    card(write, 2)
    assert [gpu.id for gpu in find_gpus({})[1]] == ["1"]


@pytest.mark.parametrize("device", ["nvidiactl", "nvhost-gpu", "dxg", "kfd"])
def test_gpus_that_no_driver_lists_are_not_hidden(write, device):
    write(f"dev/{device}")
    assert Placer().place(read_settings({}))[0].variables == {}
    notes = list(cautions(Resources(), Cluster("pool"), this_machine()))
    assert any("cluster.devices" in note for note in notes) == (device != "kfd")
