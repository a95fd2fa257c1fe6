"""One attempt on several nodes."""

import re

import pytest
from harness import is_alive, until
from on_slurm import SLURM, endings, final_state, log_of

pytestmark = pytest.mark.usefixtures("slurm")
TWO = (*SLURM, "hardware.nodes=2", "--wait")


def test_ranks_know_their_places_and_label_their_lines(project):
    script = 'echo "is $RANK $LOCAL_RANK $NODE_RANK $WORLD_SIZE at $MASTER_ADDR:$MASTER_PORT"'
    job = project.job(script, suffix=".sh", distributed="ranks")
    (run,) = project.json(job, "cluster=slurm", "hardware.gpus=2", "hardware.nodes=2", "--wait")
    lines = sorted(re.findall(r"(node\d) rank (\d)\W+is ([\d ]+) at (\S+)", log_of(run)))
    assert [line[:3] for line in lines] == [(f"node{r // 2 + 1}", str(r), f"{r} {r % 2} {r // 2} 4") for r in range(4)]
    assert len({line[3] for line in lines}) == 1


def test_the_time_limit_reaches_every_node_and_waits_for_the_slowest(project):
    script = """
        import os, signal, sys, time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        signal.sigwait({signal.SIGTERM})
        time.sleep(2 * int(os.environ["NODE_RANK"]))
        print("saved")
        sys.exit(75)
    """
    job = project.job(script, distributed="nodes", max_runtime="50s", grace="35s")
    (run,) = project.json(job, *TWO, code=1)
    assert endings(project, run) == [("interrupted", "timeout")]
    assert sorted(re.findall(r"(node\d)\W+saved", log_of(run))) == ["node1", "node2"]


def test_one_node_failing_ends_the_attempt_everywhere(project):
    script = """
        cd "$LAUNCHER_RUN_DIR"
        if [ "$NODE_RANK" = 0 ]; then echo $$ > pid; exec sleep 1000; fi
        while [ ! -s pid ]; do sleep 0.1; done
        exit 7
    """
    (run,) = project.json(project.job(script, suffix=".sh", distributed="nodes"), *TWO, code=None)
    assert (run["state"], run["cause"], run["exit_code"]) == ("failed", "crash", 7), log_of(run)
    assert final_state(run["slurm_job_id"]) == "FAILED"
    until(lambda: not is_alive(int((project.dir / run["dir"] / "pid").read_text())))
