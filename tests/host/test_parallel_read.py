"""Reading on several cores gives what reading in turn does."""

import json
import os
import subprocess
import sys

# In a process of its own, because one with threads, as pytest's may be, never forks.
PROGRAM = """
import json, os, sys
from launcher.host import parallel_read

parallel_read.LEAST_SHARE, os.sched_getaffinity = 2, lambda pid: {0, 1, 2}
me, dirs = os.getpid(), sys.argv[1:]

def dying(index):
    return index if os.getpid() == me else os.kill(os.getpid(), 9)

def failing(index):
    if index == 4:
        raise LookupError("the fifth")

try:
    parallel_read.read_each(dirs, failing)
except LookupError as error:
    raised = str(error)
answers = [parallel_read.read_each(dirs, read) for read in (lambda index: [index, os.getpid() == me], dying)]
try:
    os.wait()
except ChildProcessError:
    print(json.dumps([*answers, raised]))
"""


def test_forks_take_only_completed_runs_and_lose_nothing(tmp_path):
    dirs = [tmp_path / str(index) for index in range(7)]
    for folder in dirs[:5]:
        os.makedirs(folder / ".launcher")
        (folder / ".launcher/completed").touch()
    readers, after_deaths, raised = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *dirs]))
    assert readers == [[index, index not in (1, 2, 4)] for index in range(7)]
    assert after_deaths == list(range(7))
    assert raised == "the fifth"
