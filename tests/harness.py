"""Drive the real command line from a user's project folder."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import warm_start
import yaml

needs_hydra_main = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra's @hydra.main fails on Python 3.14")
TRACKERS = Path(sys.prefix, "trackers")  # where scripts/make_venv.py puts wandb, MLflow and TensorBoard
needs_trackers = pytest.mark.skipif(not TRACKERS.is_dir(), reason="needs the trackers that scripts/test installs")

TINY_PRETRAIN = [
    "job=pretrain",
    *(
        f"job.params.{pair}"
        for pair in ("layers=1", "width=16", "heads=2", "context=8", "batch_size=4", "eval_samples=8")
    ),
]


def until(condition, timeout=90):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def contents(folder):
    """Each file's bytes. A dispatcher may outlive its command by a moment, and removes its log if that is empty."""
    found = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.read_bytes()
    return {path: content for path, content in found.items() if content or path.parent.name != "dispatchers"}


def files_holding(text, folder):
    return [path for path, content in contents(folder).items() if text.encode() in content]


class Project:
    is_warm = True  # whether `run` may skip Python's start

    def __init__(self, root, cache):
        self.dir = root / "project"
        self.dir.mkdir()
        ours_to_set = ("_VISIBLE_DEVICES", "_NUM_THREADS")
        self.env = {name: value for name, value in os.environ.items() if not name.endswith(ours_to_set)}
        self.env.update(LAUNCHER_LEASE_DIR=str(root / "leases"), LAUNCHER_CACHE_DIR=str(cache))
        # Compiling our modules at each of many starts would dominate the suite's time.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"
        self._started = []

    def write(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def job(self, source, *, name="train", suffix=".py", **keys):
        """Write a script and its job file, and return the override that chooses it."""
        self.write(name + suffix, source)
        self.write(f"conf/job/{name}.yaml", yaml.safe_dump({"script": name + suffix, **keys}, sort_keys=False))
        return f"job={name}"

    def start(self, *arguments, env=None, **popen):
        popen = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **popen}
        command = [sys.executable, "-m", "launcher", *map(str, arguments)]
        env = {**self.env, **(env or {})}
        self._started.append(subprocess.Popen(command, cwd=self.dir, env=env, text=True, **popen))
        return self._started[-1]

    def run(self, *arguments, code=0, env=None):
        words = list(map(str, arguments))
        ended = warm_start.run(words, self.dir, {**self.env, **(env or {})}) if self.is_warm else None
        if not ended:
            process = self.start(*words, env=env)
            stdout, stderr = process.communicate()
            ended = process.returncode, stdout, stderr
        returned, stdout, stderr = ended
        assert code in (None, returned), f"exit {returned}\n{stdout}\n{stderr}"
        assert "Traceback" not in stderr or code == 1, stderr
        return subprocess.CompletedProcess(words, returned, stdout, stderr)

    def json(self, *arguments, code=0, env=None):
        return json.loads(self.run(*arguments, "--json", code=code, env=env).stdout)

    def refused(self, *arguments, env=None):
        """Returns the message, having checked that nothing was written."""
        before = set(self.dir.rglob("*"))
        message = self.run(*arguments, code=2, env=env).stderr
        after = set(self.dir.rglob("*"))
        assert after <= before and all(path.parent.name == "dispatchers" for path in before - after), before ^ after
        return message

    def status(self, *runs):
        return self.json("status", *runs)

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
            process.communicate()
        if (self.dir / ".launcher").exists():
            self.run("cancel", "--now", code=None)


class Laptop(Project):
    """Its `ssh` is the real one behind a wrapper, which keeps the traffic and can pull the plug."""

    is_warm = False

    def __init__(self, scratch):
        self._root = Path(tempfile.mkdtemp(dir=os.environ["RIG_CLIENT_DIR"]))
        super().__init__(self._root, scratch / "cache")
        self.far = Path(os.environ["RIG_REMOTE_HOME"], self._root.name)
        self.wire = scratch / "wire"
        self.wire.mkdir()
        self.options = ["-F", os.environ["RIG_SSH_CONFIG"], "-o", "ControlPersist=no", "-o", "ControlMaster=no"]
        self.cluster()
        self.wrap_ssh(f'[ -e {self.wire}/down ] && exec $REAL -o ProxyCommand=false "$@"\necho $$ >>{self.wire}/pids')
        self.env["PATH"] = f"{self.wire}:{self.env['PATH']}"

    def cluster(self, executor="pool", **keys):
        tunnel = {"host": os.environ["RIG_SSH_HOST"], "options": self.options, "job_dir": self.far.name}
        slots = {"slots": 64} if executor == "pool" else {}  # the far side's leases are shared by all tests
        self.write(
            "conf/cluster/far.yaml", yaml.safe_dump({"executor": executor, "ssh_tunnel": tunnel, **slots, **keys})
        )

    def wrap_ssh(self, lines):
        start = f'#!/bin/bash\nREAL={shutil.which("ssh")}\n[ "$1" = -G ] && exec $REAL "$@"\n'
        (self.wire / "ssh").write_text(f'{start}{lines}\nexec $REAL "$@"\n')
        (self.wire / "ssh").chmod(0o755)

    def disconnect(self):
        (self.wire / "down").touch()
        for pid in (self.wire / "pids").read_text().split():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                if is_alive(pid) and self.far.name in os.readlink(f"/proc/{pid}/cwd"):
                    os.kill(int(pid), 9)

    def reconnect(self):
        (self.wire / "down").unlink(missing_ok=True)

    def there(self, command):
        ssh = ["ssh", "-F", os.environ["RIG_SSH_CONFIG"], os.environ["RIG_SSH_HOST"]]
        return subprocess.run([*ssh, command], stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout

    def close(self):
        self.reconnect()
        super().close()
        for folder in (self._root, self.far):
            shutil.rmtree(folder, ignore_errors=True)
