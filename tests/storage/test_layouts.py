import io
import json
import os
import pickle
import time
import zipfile

import pytest

from launcher.storage.checkpoints.layouts import find_checkpoints


def archive(value=None):
    """The container that torch.save writes, for tests that run without torch."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps(value, protocol=2))
    return data.getvalue()


WHOLE = archive()
TENSORS = (2).to_bytes(8, "little") + b"{}"


@pytest.fixture
def write(tmp_path):
    """Writes files, each a second after the one before and all long ago."""
    times = iter(range(1_700_000_000, 1_800_000_000))

    def write(*names, data=WHOLE):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            os.utime(path, (next(times),) * 2)

    return write


def states(folder, *args, **options):
    return [(one.name, one.complete) for one in find_checkpoints(str(folder), *args, **options)]


def names(folder, *args):
    return [name for name, _ in states(folder, *args)]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("step_100.pt", 100),
        ("model-0100.pth.tar", 100),
        ("ckpt100.weights", 100),
        ("epoch=1-step=100.ckpt", 100),
        ("epoch=3-val_loss=0.25.ckpt", 3),
        ("ep0-ba300-rank0.pt", 300),
        ("ckpt.pt", None),
        ("gpt2.pt", None),
        ("last-v1.ckpt", None),
        ("step-100/weights", 100),
        ("100/weights", 100),
    ],
)
def test_steps(tmp_path, write, name, step):
    write(name)
    [found] = find_checkpoints(str(tmp_path))
    path = str(tmp_path / name.split("/")[0])
    assert (found.path, found.step, found.complete, found.modified_ns) == (path, step, True, 1_700_000_000 * 10**9)


def test_order_is_by_step_and_by_time_where_there_is_none(tmp_path, write):
    write("init.pt", "step_100.pt", "step_20.pt", "ckpt.pt", "step_1000.pt", "last.pt", "best.pt")
    assert names(tmp_path) == ["init.pt", "step_20.pt", "step_100.pt", "ckpt.pt", "step_1000.pt", "best.pt", "last.pt"]


@pytest.mark.parametrize("pattern", [None, ".*"])
def test_temporary_files_markers_and_links_are_no_checkpoints(tmp_path, write, pattern):
    write("step_1.pt", ".step_2.pt", "step_2.pt.tmp", "tmp-checkpoint-2/model.bin", "step_3-unfinished", "latest")
    write("latest_checkpointed_iteration.txt")
    (tmp_path / "last.pt").symlink_to("step_1.pt")
    (tmp_path / "step_9.pt").symlink_to("nowhere")
    assert names(tmp_path, pattern) == ["step_1.pt"]


def test_other_output_is_no_checkpoint(tmp_path, write):
    write("eval_step_5.json", "events.out.tfevents.17.host.1", "version_0/x", "wandb/x", "training_args.bin", "notes")
    assert names(tmp_path) == []


def test_a_pattern_matches_whole_names_and_gives_the_step(tmp_path, write):
    write("v2_s10.json", "v3_s9.json", "v2_s11.json.old", "step_50.pt")
    assert [one.step for one in find_checkpoints(str(tmp_path), r"v\d_s(\d+)\.json")] == [9, 10]


def test_torch_save_cut_anywhere(tmp_path):
    torch = pytest.importorskip("torch")
    path = tmp_path / "step_1.pt"
    torch.save({"weight": torch.ones(100)}, path)
    assert states(tmp_path) == [("step_1.pt", True)]
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert states(tmp_path) == [("step_1.pt", False)], size


def test_safetensors_cut_anywhere(tmp_path):
    torch = pytest.importorskip("torch")
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.torch").save_file({"a": torch.ones(4), "b": torch.ones(2)}, path, {"k": "v"})
    assert states(tmp_path) == [(path.name, True)]
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert states(tmp_path) == [(path.name, False)], size


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch.distributed.checkpoint").save({"w": torch.ones(4)}, checkpoint_id=tmp_path / "any")
    assert states(tmp_path, settled=False) == [("any", True)]
    (tmp_path / "any/.metadata").unlink()
    assert states(tmp_path) == [("any", False)]


def test_hf(tmp_path, write):
    index = json.dumps({"weight_map": {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}}).encode()
    write("checkpoint-5/model-1-of-2.safetensors", "model.safetensors", data=TENSORS)
    write("checkpoint-5/model.safetensors.index.json", data=index)
    write("checkpoint-5/trainer_state.json", data=b'{"global_')
    assert states(tmp_path) == [("checkpoint-5", False)]
    write("checkpoint-5/trainer_state.json", data=b'{"global_step": 5}')
    assert "model-2-of-2.safetensors" in find_checkpoints(str(tmp_path))[0].why
    write("checkpoint-5/model-2-of-2.safetensors", data=TENSORS)
    assert states(tmp_path) == [("checkpoint-5", True)]


@pytest.mark.parametrize("layout", ["auto", "lightning"])
def test_lightning_and_nemo(tmp_path, write, layout):
    write("step=1.ckpt", "step=2.ckpt", "step=2-unfinished", "step=3/weights/.metadata", "step=3-unfinished")
    assert states(tmp_path, layout=layout) == [("step=1.ckpt", True), ("step=2.ckpt", False), ("step=3", False)]


def test_megatron(tmp_path, write):
    write("iter_0000100/mp_rank_00/model_optim_rng.pt", "iter_0000200/common.pt", "iter_0000200/.metadata")
    assert states(tmp_path) == [("iter_0000100", False), ("iter_0000200", False)]
    write("latest_checkpointed_iteration.txt", data=b"100\n")
    assert states(tmp_path) == [("iter_0000100", True), ("iter_0000200", False)]


def test_accelerate(tmp_path, write):
    write("checkpoint_0/random_states_0.pkl", "checkpoint_0/random_states_1.pkl", "checkpoint_1/random_states_0.pkl")
    write("checkpoint_2/optimizer.bin")
    assert states(tmp_path) == [("checkpoint_0", True), ("checkpoint_1", False), ("checkpoint_2", False)]


@pytest.mark.parametrize("count", [2, [2, 2]])
def test_deepspeed(tmp_path, write, count):
    shard = archive({"optimizer_state_dict": {"partition_count": count, "zero_stage": 3}})
    write("global_step3/mp_rank_00_model_states.pt")
    for rank in range(2):
        assert states(tmp_path) == [("global_step3", False)]
        write(f"global_step3/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", data=shard)
    assert states(tmp_path) == [("global_step3", True)]


def test_deepspeed_without_zero_goes_by_its_tracker(tmp_path, write):
    write("global_step3/mp_rank_00_model_states.pt", "global_step4/mp_rank_00_model_states.pt")
    write("latest", data=b"global_step3")
    assert states(tmp_path) == [("global_step3", True), ("global_step4", False)]


def test_plain_folders(tmp_path, write):
    write("checkpoint-1/state.pt", "step_2/a.pt")
    write("step_2/deep/b.pt", data=WHOLE[:-1])
    (tmp_path / "step_3").mkdir()
    assert states(tmp_path) == [("checkpoint-1", True), ("step_2", False), ("step_3", False)]
    assert states(tmp_path, layout="dcp")[0] == ("checkpoint-1", False)
    assert states(tmp_path, layout="file") == []


def test_while_a_writer_lives_a_checkpoint_must_have_stopped_changing(tmp_path, write):
    write("step_1.pt", "step_2.pt", "step_3/a.pt", "step_3/b.pt")
    for name in ("step_2.pt", "step_3/b.pt"):
        os.utime(tmp_path / name, (time.time() + 1,) * 2)
    assert states(tmp_path, settled=False) == [("step_1.pt", True), ("step_2.pt", False), ("step_3", False)]
    assert all(complete for _, complete in states(tmp_path))


def test_could_not_look_is_not_nothing_there(tmp_path, write):
    assert states(tmp_path / "missing") == []
    write("file")
    with pytest.raises(OSError):
        states(tmp_path / "file")
    with pytest.raises(ValueError, match="auto, file"):
        states(tmp_path, layout="keras")
