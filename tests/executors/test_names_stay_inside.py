"""No package but executors/ asks which executor is in use, or knows a scheduler's commands and variables."""

import ast
import re
from pathlib import Path

from launcher.executors.registry import PACKAGES

SOURCE = Path(__file__).parents[2] / "launcher"
SCHEDULERS = "|".join(name for name, package in PACKAGES.items() if not package.endswith(".pool"))
ALLOWED = {
    "runs/spec.py": "the stored form of each executor's request",
    "runs/folder.py": "the stored form of each executor's owner",
    "config/schema.py": "the keys",
    "config/hydra/submitit_keys.py": "translates another launcher's keys",
    "config/hydra/loader.py": "translates another launcher's keys",
    "config/importing/": "translates another launcher's files",
    "worker/containers/": "Pyxis is a runtime that is reached through srun",
    "gpu_pool/": "is the pool, for other Hydra apps",
    "jobs/": "are programs of their own",
}
RELEASED_NAMES = {"slurm_job_id"}  # in records, JSON and the Python API


def mentions(node):
    if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(tuple(PACKAGES.values())):
        yield node.module
    if isinstance(node, ast.Compare | ast.MatchValue):
        constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
        yield from (value for value in constants if value in PACKAGES)
    if isinstance(node, ast.Constant) and re.fullmatch(r"SLURMD?_\w*|SBATCH_\w*|sbatch|srun|squeue", str(node.value)):
        yield node.value
    name = next((getattr(node, field) for field in ("id", "attr", "name", "arg") if hasattr(node, field)), None)
    if isinstance(name, str) and re.search(SCHEDULERS, name, re.IGNORECASE) and name not in RELEASED_NAMES:
        yield name


def found_in(text):
    return [mention for node in ast.walk(ast.parse(text)) for mention in mentions(node)]


def test_executors_are_named_only_in_their_package():
    paths = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    outside = {name: path for name, path in paths.items() if not name.startswith(("executors/", *ALLOWED))}
    assert {name: found for name, path in outside.items() if (found := found_in(path.read_text()))} == {}


def test_each_way_of_asking_is_seen():
    ways = ["spec.slurm", "x == 'pool'", "x in ('local', 'y')", "env['SLURM_JOB_ID']", "is_slurm = 1"]
    assert all(map(found_in, [*ways, "from launcher.executors.pool import queue"]))
