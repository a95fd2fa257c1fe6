"""An attempt's processes: finding them and ending them."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Optional

from launcher.base.frozen import dataclass
from launcher.base.process import HAS_PROC, Process, all_pids, identify, is_here, read_proc, read_stat

MARKER = "LAUNCHER_WORKER"
CONTAINER = "LAUNCHER_CONTAINER"  # RUNTIME:NAME, on the runtime's client and in the container
INSIDE = "LAUNCHER_INSIDE"  # the name, on the job's processes but not on the runtime's
SERVES = "LAUNCHER_SERVES"  # the worker's pid, on a child of its own that is no part of the job
ENGINES = ("podman", "docker")  # the runtimes that keep a container, under a name, until it is removed
_REMOVE_S = 30
_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)

Children = dict[int, list[int]]


@dataclass(frozen=True)
class Box:
    """A job's container, whose processes need not be our descendants."""

    runtime: str
    name: str

    @property
    def is_stored(self) -> bool:
        return self.runtime in ENGINES


def adopt_orphans() -> None:
    """Become a subreaper, so that a process that daemonises stays our descendant."""
    if HAS_PROC:
        _LIBC.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    """Have Linux kill this process when its parent dies."""
    _LIBC.prctl(_SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def marker(worker: Process) -> str:
    return f"{worker.pid}:{worker.started}"


def of_job(box: Optional[Box] = None, among: Optional[list[int]] = None) -> tuple[list[int], Children]:
    """The topmost of the job's processes, and the children of every process. None of either without /proc."""
    children, me = _children(among), os.getpid()
    if box:
        return _topmost(_marked(INSIDE, box.name, children), children), children
    return [pid for pid in children.get(me, []) if variable(pid, SERVES) != str(me)], children


def signal_all(job: int, number: int) -> None:
    roots, children = of_job() if HAS_PROC else ([-job], {})
    send(with_descendants(roots, children), number)


def kill_survivors(worker: Process) -> None:
    """End what a dead worker left behind. Its processes carry its marker, or descend from one that does."""
    if not is_here(worker):
        return
    containers: set[str] = set()
    while True:
        children = _children()
        marked = _marked(MARKER, marker(worker), children)
        if not marked:
            break
        containers.update(filter(None, (variable(pid, CONTAINER) for pid in marked)))
        # Parents first: a script that saw its trainer die might go on to exit 0.
        send(with_descendants(_topmost(marked, children), children), signal.SIGKILL)
        time.sleep(0.02)
    for runtime, _, name in (container.partition(":") for container in containers):
        if name.startswith("launcher-"):
            remove(Box(runtime, name))


def kill_orphans(run_dir: str) -> None:
    """End what dead workers left of a run, where no record says who they were."""
    for mark in {variable(pid, MARKER) for pid in all_pids() if variable(pid, "LAUNCHER_RUN_DIR") == run_dir}:
        pid, _, started = (mark or "").partition(":")
        if pid.isdecimal() and (now := identify(int(pid))).started != started:
            kill_survivors(replace(now, started=started))


def kill_inside(box: Box) -> None:
    send(with_descendants(*of_job(box)), signal.SIGKILL)


def remove(box: Box) -> None:
    """Remove an engine's container, which would keep its variables, secrets included."""
    if box.is_stored:
        at_once = ["--time=0"] if box.runtime == "podman" else []
        command = [box.runtime, "rm", "--force", *at_once, box.name]
        quiet = subprocess.DEVNULL
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_REMOVE_S, start_new_session=True)


def _marked(name: str, value: str, children: Children) -> list[int]:
    """The processes in which a variable has this value."""
    return [pid for pids in children.values() for pid in pids if variable(pid, name) == value]


def _topmost(pids: list[int], children: Children) -> list[int]:
    return sorted({*pids} - {other for pid in pids for other in below(pid, children)})


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _children(among: Optional[list[int]] = None) -> Children:
    children: Children = {}
    for pid in all_pids() if among is None else among:
        fields = read_stat(pid)
        if fields:
            children.setdefault(int(fields[1]), []).append(pid)
    return children


def below(pid: int, children: Children) -> Iterator[int]:
    for child in children.get(pid, []):
        yield child
        yield from below(child, children)


def with_descendants(roots: Iterable[int], children: Children) -> list[int]:
    return [pid for root in roots for pid in (root, *below(root, children))]


def variable(pid: int, name: str) -> Optional[str]:
    _, found, rest = (b"\0" + read_proc(pid, "environ")).partition(f"\0{name}=".encode())
    return rest.partition(b"\0")[0].decode(errors="replace") if found else None
