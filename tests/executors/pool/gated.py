"""A job that says when it has started, and ends only when the test lets it."""

import json
from pathlib import Path

from harness import until

SOURCE = """
import json, os, signal, subprocess, sys, time

name = sys.argv[sys.argv.index("--n") + 1]
attempt = os.environ["LAUNCHER_ATTEMPT"]
gate = os.environ["GATE"]  # absolute, since the working folder is a snapshot
touch = lambda path: open(path, "w").close()

def warned(*_):
    touch(f"{gate}/warned-{name}")
    if not os.environ.get("STUBBORN"):
        sys.exit(0)

signal.signal(signal.SIGTERM, warned)
pids = [os.getpid()]
if os.environ.get("GRANDCHILD"):
    pids.append(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
seen = {"name": name, "pids": pids, "dir": os.environ["LAUNCHER_RUN_DIR"], "attempt": attempt}
seen.update(gpus=os.environ.get("CUDA_VISIBLE_DEVICES"), threads=os.environ.get("OMP_NUM_THREADS"))

def log(event):
    with open(f"{gate}/events", "a") as file:
        file.write(json.dumps({"event": event, **seen}) + "\\n")

log("start")
while not (os.path.exists(f"{gate}/open-{name}") or os.path.exists(f"{gate}/open-all")):
    time.sleep(0.02)
log("end")
"""


class Gated:
    def __init__(self, project, **keys):
        self.project = project
        self.arguments = ("cluster=pool", project.job(SOURCE, params={"n": "a"}, **keys))
        self.log = project.write("gate/events", "")
        project.write("gate/CACHEDIR.TAG", "")  # it changes during launches, so have it linked, not copied
        project.env["GATE"] = str(self.log.parent)
        project.env.pop("OMP_NUM_THREADS", None)

    def sweep(self, names, *overrides):
        return (*self.arguments, *overrides, "-m", f"job.params.n={','.join(names)}")

    def detach(self, names, *overrides):
        self.project.run(*self.sweep(names, *overrides), "--detach")

    def events(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def starts(self):
        return [event for event in self.events() if event["event"] == "start"]

    def started(self, count):
        until(lambda: len(self.starts()) >= count)
        return self.starts()

    def names(self):
        return "".join(event["name"] for event in self.starts())

    def open(self, name="all"):
        self.project.write(f"gate/open-{name}", "")

    def finish(self):
        self.open()
        self.project.run("wait")

    def most_at_once(self, gpu=None):
        now = most = 0
        for event in self.events():
            if gpu is None or gpu in event["gpus"].split(","):
                now += 1 if event["event"] == "start" else -1
                most = max(most, now)
        return most

    def cards(self, *used):
        cards = [
            {"uuid": f"GPU-{index}{'a' * 7}", "name": "NVIDIA L4", "total": 24 << 30, "used": gib << 30}
            for index, gib in enumerate(used)
        ]
        path = self.project.write("cards.tmp", json.dumps(cards)).replace(self.project.dir / "cards.json")
        self.project.env.update(FAKE_NVML=str(path), PYTHONPATH=str(Path(__file__).parents[2] / "fake_nvml"))

    def someone_waits(self):
        tickets = Path(self.project.env["LAUNCHER_LEASE_DIR"], "waiting")
        until(lambda: tickets.is_dir() and any(tickets.iterdir()))


def worker_of(start):
    return _record(start, f"attempt-{start['attempt']}/attempt.json")["worker"]["pid"]


def dispatcher_of(start):
    return _record(start, "launch-1.json")["owner"]["process"]["pid"]


def _record(start, name):
    return json.loads(Path(start["dir"], ".launcher", name).read_text())
