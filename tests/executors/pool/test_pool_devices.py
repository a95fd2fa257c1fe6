"""Who gets which device, and when."""

import pytest
from gated import Gated
from harness import until

from launcher.executors.pool.leases import Leases
from launcher.hardware.limits import usable_cpus


def test_two_launchers_never_hold_one_card_whatever_they_call_it(project):
    job = Gated(project)
    job.cards(0, 0)
    job.detach("abc")
    assert {start["gpus"] for start in job.started(2)} == {"0", "1"}
    job.detach("de", "cluster.devices=[GPU-0aaaaaaa]")
    until(lambda: len(list((project.dir.parent / "leases/waiting").iterdir())) == 2)
    assert len(job.starts()) == 2
    job.finish()
    holders = {}
    for event in job.events():
        card = event["gpus"].removeprefix("GPU-")[0]
        if event["event"] == "start":
            assert holders.setdefault(card, event["name"]) == event["name"]
        else:
            del holders[card]
    assert sorted(job.names()) == list("abcde")


def test_a_large_run_is_not_starved_by_later_small_ones(project):
    job = Gated(project)
    job.cards(0, 0)
    job.detach("a")
    job.started(1)
    job.detach("b", "hardware.gpus=2")
    job.someone_waits()
    job.detach("cd")
    job.open("a")
    assert [(start["name"], start["gpus"]) for start in job.started(2)] == [("a", "0"), ("b", "0,1")]
    job.finish()
    assert job.most_at_once("0") == job.most_at_once("1") == 1


def test_jobs_per_gpu(project):
    job = Gated(project)
    job.cards(0, 0)
    job.detach("abcde", "cluster.jobs_per_gpu=2")
    assert sorted(start["gpus"] for start in job.started(4)) == ["0", "0", "1", "1"]
    job.someone_waits()
    job.finish()
    assert job.most_at_once("0") == job.most_at_once("1") == 2


@pytest.mark.parametrize("slots", [1, 3])
def test_slots_bound_the_runs_and_share_out_the_threads(project, slots):
    job = Gated(project)
    job.detach("abcd", f"cluster.slots={slots}")
    job.started(slots)
    job.someone_waits()
    job.finish()
    assert job.most_at_once() == slots
    assert {(start["gpus"], start["threads"]) for start in job.starts()} == {("", str(max(1, usable_cpus() // slots)))}


def test_the_pool_stays_inside_the_inherited_devices(project):
    job = Gated(project)
    job.cards(0, 0, 0, 0)
    project.env["CUDA_VISIBLE_DEVICES"] = "3,1"
    assert "GPU 0 is not in CUDA_VISIBLE_DEVICES=3,1" in project.refused(*job.sweep("a", "cluster.devices=[0]"))
    job.detach("abc")
    job.started(2)
    job.finish()
    assert {start["gpus"] for start in job.starts()} == {"1", "3"}


def test_a_card_that_a_stranger_holds_is_waited_for(project):
    job = Gated(project)
    job.cards(20)
    job.detach("a")
    until(lambda: "another program holds 20 GiB of GPU 0" in project.run("status").stdout)
    assert not job.starts()
    job.cards(0)
    job.finish()
    assert job.names() == "a"


@pytest.fixture
def leases(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCHER_LEASE_DIR", str(tmp_path))
    three = Leases(), Leases(), Leases()
    yield three
    for each in three:
        each.stop_waiting()


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_a_card_is_shared_only_among_runs_that_all_agree(leases, first, second):
    held = leases[0].acquire(["0"], 1, first)
    assert leases[1].acquire(["0"], 1, second) is None
    held.close()
    leases[1].acquire(["0"], 1, second).close()


def test_a_run_that_waits_for_a_stranger_holds_nobody_up(leases):
    assert leases[0].acquire(["0", "1"], 2, busy=lambda key: key == "1") is None
    leases[1].acquire(["0"], 1).close()


def test_a_dead_waiter_loses_its_turn(leases, tmp_path):
    (tmp_path / "waiting").mkdir()
    (tmp_path / "waiting/0-1").write_text("0")
    leases[0].acquire(["0"], 1).close()


def test_a_run_without_gpus_passes_those_that_wait_for_one(project):
    job = Gated(project)
    job.cards(0)
    project.run(*job.sweep("abcd"), "hardware.gpus=1,1,1,0", "zip=[job.params.n,hardware.gpus]", "--detach")
    job.started(2)
    assert sorted(job.names()) == ["a", "d"]
    job.finish()
    assert job.names()[2:] == "bc"


@pytest.mark.parametrize("key", ["cluster.slots", "cluster.jobs_per_gpu", "hardware.gpus", "hardware.cpus"])
def test_absurd_counts_are_refused(project, key):
    assert f"{key}: is over" in project.refused("cluster=pool", f"{key}=99999999999")
