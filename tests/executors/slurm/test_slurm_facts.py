import os

import pytest
from on_slurm import call

from launcher.executors.slurm.site.facts import (
    Partition,
    Shape,
    parse_array_size,
    parse_gres,
    parse_nodes,
    parse_partitions,
)
from launcher.executors.slurm.site.reading import read_slurm
from launcher.host.inspect import inspect

PARTITIONS = """\
PartitionName=long AllowGroups=ALL Default=YES QoS=N/A DefaultTime=NONE MaxNodes=UNLIMITED MaxTime=3-00:00:00 State=UP
PartitionName=short Default=NO DefaultTime=00:01:00 MaxNodes=1 MaxTime=UNLIMITED State=DRAIN TRES=cpu=16,mem=62.50G
"""
NODES = "long|node1|8|32000|gpu:fake:4\nlong|node2|8|32000|gpu:fake:4\nlong|node3|2|1|(null)\n"


def test_partitions_with_their_nodes():
    shapes = (Shape(2, 8, 32000 << 20, {"fake": 4}), Shape(1, 2))
    assert parse_partitions(PARTITIONS, parse_nodes(NODES)) == (
        Partition("long", shapes, max_time_s=3 * 86400, is_default=True),
        Partition("short", default_time_s=60, max_nodes=1, state="DRAIN"),
    )


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("gpu:8(S:0,1)", {"": 8}),
        ("gpu:a100:2(S:0),gpu:a100:2(S:1),gpu:1g.5gb:7,shard:a100:32", {"a100": 4, "1g.5gb": 7}),
        ("gpu:v100", {"v100": 1}),
        ("gpumem:no_consume:32G", {}),
    ],
)
def test_gres(text, gpus):
    assert parse_gres(text) == gpus


def test_the_lower_array_limit_counts():
    assert parse_array_size("MaxArraySize   = 1001\nSchedulerParameters = bf_interval=2,max_array_tasks=50\n") == 50
    assert parse_array_size("MaxArraySize   = 0\n") == 0


def test_slurm_that_is_missing_or_silent(tmp_path):
    assert read_slurm({"PATH": str(tmp_path)}).missing == "sbatch"
    for name in ("sbatch", "scontrol", "sinfo"):
        (tmp_path / name).write_text("#!/bin/sh\necho Unable to contact slurm controller >&2\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    assert read_slurm({"PATH": str(tmp_path)}).error == "Unable to contact slurm controller"


def test_the_rig(slurm):
    facts = read_slurm({**os.environ, "SINFO_PARTITION": "short", "SBATCH_PARTITION": "low"})
    found = {partition.name: partition for partition in facts.partitions}
    assert found["long"].is_default and found["long"].shapes == (Shape(2, 8, 32000 << 20, {"fake": 4}),)
    assert (found["short"].max_time_s, facts.max_array_size, facts.shell_partition) == (120, 101, "low")
    assert inspect("slurm", {}).gpus == ()


@pytest.mark.parametrize("site", ["SLURM_CONF", "RIG_STRICT_SLURM_CONF"])
def test_on_the_rig_only_high_can_preempt_low(slurm, monkeypatch, site):
    monkeypatch.setenv("SLURM_CONF", os.environ[site])
    places = [line.split() for line in call("sinfo", "--noheader", "--Node", "--format=%R %N").splitlines()]
    nodes = {node for partition, node in places if partition == "low"}
    assert {partition for partition, node in places if node in nodes} == {"low", "high"}
