import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from harness import until
from zero_samples import COMMAND, contents, put, rows, run, sample

from launcher.jobs.convert import lock
from launcher.jobs.convert.errors import Unconvertible
from launcher.storage.manifests import NAME
from launcher.storage.stores import open_store

CONVERTER = """
import json, pathlib, sys, time
here, step = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[1])
with open(here / "calls", "a") as file:
    file.write("x")
while (here / "hold").exists():
    time.sleep(0.01)
header = json.dumps({"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
data = b"a" if (here / "torn").exists() else b"ab"
shard = step / "unwrapped_model/model-00001-of-00001.safetensors"
shard.write_bytes(len(header).to_bytes(8, "little") + header + data)
(step / "unwrapped_model/model.safetensors.index.json").write_text(
    json.dumps({"weight_map": {"w": "model-00001-of-00001.safetensors"}}))
(step / "unwrapped_adapter").mkdir(exist_ok=True)
(step / "unwrapped_adapter/adapter_config.json").write_text("{}")
(step / "state.pt").unlink()
"""
MADE = {
    "unwrapped_model/model-00001-of-00001.safetensors",
    "unwrapped_model/model.safetensors.index.json",
    "unwrapped_adapter/adapter_config.json",
}


@pytest.fixture
def words(tmp_path):
    put(tmp_path / "converter.py", CONVERTER)
    put(tmp_path / "store/opt_step-1/state.pt")
    put(tmp_path / "store/opt_step-1/tokenizer/tokenizer.json")
    command = shlex.join([sys.executable, str(tmp_path / "converter.py")])
    return ["convert", str(tmp_path / "store"), "--converter", command]


def states(*words, **options):
    return [row["state"] for row in rows(*words, **options)]


def test_a_step_is_converted_again_only_when_forced_or_torn(tmp_path, words):
    step = tmp_path / "store/opt_step-1"
    assert states(*words, "--to", tmp_path / "a") == ["converted"]
    assert contents(step).keys() - MADE == {"state.pt", "tokenizer/tokenizer.json", f"unwrapped_model/{NAME}"}
    assert states(*words, "--to", tmp_path / "b") == ["skipped"]
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert contents(tmp_path / "b/opt_step-1").keys() == MADE | {"tokenizer/tokenizer.json"}
    assert states(*words, "--force") == ["converted"]
    (step / "unwrapped_model/model-00001-of-00001.safetensors").unlink()
    assert states("convert", step, *words[2:]) == ["converted"]


def test_torn_output_is_not_uploaded(tmp_path, words):
    put(tmp_path / "torn")
    before = contents(tmp_path / "store")
    assert "not whole" in run(*words, code=1).stdout
    assert contents(tmp_path / "store") == before


@pytest.mark.parametrize("killed", [False, True])
def test_the_second_waits_and_then_skips_or_takes_over(tmp_path, words, killed):
    put(tmp_path / "hold")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    options["env"] = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, *words], **options) as first:
        try:
            until((tmp_path / "calls").exists)
            second = subprocess.Popen([*COMMAND, *words, "--json"], **options)
            assert "waiting" in second.stderr.readline()
            if killed:
                os.killpg(first.pid, signal.SIGKILL)
        finally:
            (tmp_path / "hold").unlink()
        assert json.loads(second.communicate()[0])[0]["state"] == ("converted" if killed else "skipped")
    assert (tmp_path / "calls").read_text() == "x" * (1 + killed)
    assert not contents(tmp_path / "store" / lock.FOLDER)


def test_a_silent_holder_loses_the_step(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    with lock.hold(store, "step1", pytest.fail) as first:
        monkeypatch.setattr(lock, "STALE_BEATS", 0.001)
        with lock.hold(store, "step1", lambda: None) as second:
            second.confirm()
            with pytest.raises(Unconvertible, match="took it over"):
                first.confirm()


def test_the_holder_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.process, "HEARTBEAT_S", 0.01)
    with lock.hold(open_store(str(tmp_path)), "step1", pytest.fail):
        claim = tmp_path / lock.FOLDER / "step1.0"
        before = claim.read_bytes()
        until(lambda: claim.read_bytes() != before)


def test_without_torch(tmp_path):
    put(tmp_path / "path/torch.py", "raise ModuleNotFoundError(name='torch')")
    sample("stage2-fp32", tmp_path / "opt_step-1")
    done = run("convert", tmp_path, code=1, env=os.environ | {"PYTHONPATH": str(tmp_path / "path")})
    assert "Install torch and safetensors" in done.stdout


def test_a_folder_without_steps_is_refused(tmp_path):
    assert "no step folders" in run("convert", tmp_path, code=2).stderr


def test_a_pushed_step_can_be_pulled_after_its_weights_are_replaced(tmp_path, words):
    put(tmp_path / "source/opt_step-1/unwrapped_model/model.safetensors", "old")
    run("push", tmp_path / "source", tmp_path / "store")
    run(*words, "--force")
    run("pull", tmp_path / "store", tmp_path / "copy")
    assert contents(tmp_path / "copy/opt_step-1").keys() == MADE | {"state.pt", "tokenizer/tokenizer.json"}
