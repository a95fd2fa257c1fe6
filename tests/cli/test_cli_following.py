"""Seeing and steering runs, from the launching shell and from a new one."""

import contextlib
import json
import os
import pty
import re
import select
import signal

from harness import until

from launcher.cli.display import text

JSON_KEYS = {"id", "dir", "state", "cause", "exit_code", "attempt_count", "params", "metrics", "command", "devices",
             "slurm_job_id"}  # fmt: skip
# Waits for as long as the file `hold` exists, then fails if `break-<x>` does.
SCRIPT = """
    import os, signal, sys, time
    os.chdir(os.environ["LIVE"])  # the files come and go in the project, not in a snapshot
    if os.path.exists("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("loss 0.25", flush=True)
    while os.path.exists("hold"):
        time.sleep(0.05)
    if os.path.exists("break-" + sys.argv[2]):
        sys.exit("out of cheese")
    print("the end")
"""
SWEEP = ("cluster=pool", "cluster.slots=1", "-m", "job.params.x=1,2")


def job(project):
    project.env["LIVE"] = str(project.dir)
    return project.job(SCRIPT, params={"x": 1}, metrics={"loss": r"loss (\S+)"}, grace="10m")


def read_until(stream, words):
    assert any(words in line for line in stream)


def test_a_sweep_in_a_pipe_its_summary_selection_and_retry(project):
    broken = project.write("break-2", "")
    shown = project.run(job(project), *SWEEP, code=1).stdout
    assert "\x1b" not in shown
    assert re.search(r"(?m)^\d\d:\d\d:\d\d train/x-1-\w+ completed after \S+ loss=0.25$", shown)
    assert "failed (crash), exit 1\n  | loss 0.25\n  | out of cheese\n" in shown
    assert "out of cheese" in (project.dir / re.search(r"log: (.*)", shown)[1]).read_text()
    assert re.search(r"2 runs: 1 completed, 1 failed\. Wall time \S+, mean run time", shown)

    good, bad = project.status("train")
    assert good.keys() >= JSON_KEYS
    assert (bad["state"], bad["cause"], bad["exit_code"], bad["params"]) == ("failed", "crash", 1, {"x": 2})
    assert project.status(bad["id"]) == project.status("x-2") == project.status("x-[2-9]*") == [bad]
    assert "is part of 2 ids" in project.refused("status", "x-")
    assert "Did you mean train" in project.refused("cancel", "trian")
    assert "takes one run" in project.refused("logs")
    project.run("wait", code=1)

    broken.unlink()
    assert [(run["state"], run["attempt_count"]) for run in project.json("retry")] == [
        ("completed", 1),
        ("completed", 2),
    ]
    assert project.run("logs", "x-2").stdout == "loss 0.25\nthe end\n"
    assert project.run("logs", "x-2", "--attempt", 1).stdout == "loss 0.25\nout of cheese\n"
    assert re.search(r"\n1 .* failed \(crash\).*\n2 .* completed", project.run("show", "x-2").stdout)
    assert "Nothing to start." in project.run("job=train", *SWEEP).stdout


def test_a_detached_run_is_steered_without_hydra(project, tmp_path):
    hold = project.write("hold", "")
    [run] = project.json(job(project), "--detach")
    assert run["state"] in ("pending", "running")
    for package in ("hydra", "omegaconf"):
        project.write(f"../without/{package}.py", "raise SystemExit('imported ' + __name__)")
    project.env["PYTHONPATH"] = str(tmp_path / "without")
    assert "imported" in project.run("job=train", code=1).stderr

    following = project.start("logs", "-f")
    read_until(following.stdout, "loss 0.25")
    assert "running" in project.run("status").stdout
    assert [run["state"] for run in project.json("cancel")] == ["cancelled"]
    assert following.wait() == 0
    project.run("retry", "--detach")
    hold.unlink()
    assert [run["state"] for run in project.json("wait")] == ["completed"]
    assert len(project.json("show")[0]["attempts"]) == 2


def test_ctrl_c_asks_and_a_second_one_kills(project):
    project.write("hold", "")
    project.write("stubborn", "")
    launch = project.start(job(project), "--json")
    read_until(launch.stderr, "loss 0.25")
    launch.send_signal(signal.SIGINT)
    read_until(launch.stderr, "Ctrl-C again")
    assert project.status()[0]["state"] == "running"
    launch.send_signal(signal.SIGINT)
    assert [run["state"] for run in json.loads(launch.communicate()[0])] == ["cancelled"]
    assert launch.returncode == 130


def test_the_live_table_fits_a_terminal(project):
    hold = project.write("hold", "")
    screen, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "60", "LINES": "24"}
    launch = project.start(job(project), *SWEEP, f"name={'long' * 10}", stdout=terminal, env=env)
    os.close(terminal)
    drawn = bytearray()

    def lines():
        with contextlib.suppress(OSError):  # the other end has closed
            while select.select([screen], [], [], 0)[0] and (data := os.read(screen, 4096)):
                drawn.extend(data)
        return [text.plain(line) for line in drawn.decode(errors="replace").splitlines()]

    until(lambda: any(re.match(r"x-1-\w+ +running +\S+ +loss=0.25", line) for line in lines()))
    until(lambda: any("0/2" in line for line in lines()))
    assert max(map(len, lines())) <= 60
    hold.unlink()
    until(lambda: any("2 runs: 2 completed." in line for line in lines()))
    assert launch.wait() == 0
    assert drawn.rfind(b"\x1b[?25h") > drawn.rfind(b"\x1b[?25l")  # the cursor is back
    os.close(screen)


def test_short_ids_keep_what_tells_runs_apart():
    ids = ["pretrain/lr-0.1-0123456789ab", "pretrain/lr-0.2-ba9876543210"]
    assert text.short_ids(ids, 40) == ids
    assert text.short_ids(ids, 20) == ["lr-0.1-0123456789ab", "lr-0.2-ba9876543210"]
    assert text.short_ids(ids, 15) == ["lr-0.1-012345", "lr-0.2-ba9876"]
    assert text.short_ids(["a/x-0123456789ab", "b/x-0123456789ab"], 10) == ["a/x-012345", "b/x-012345"]
