"""Hand runs to a dispatcher that outlives the command."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Callable

from launcher.base import process
from launcher.base.frozen import dataclass
from launcher.executors.interface import news
from launcher.runs.folder import RECORDS, Owner
from launcher.runs.spec import RunSpec
from launcher.runs.status import Presence
from launcher.transport import bundle

_PACKAGE_ROOT = os.path.abspath(f"{__file__}/../../../..")
_DISPATCHER = "launcher.executors.pool.dispatcher"
_START = (
    f"import sys; root = {_PACKAGE_ROOT!r}; root in sys.path or sys.path.insert(0, root); "
    "from launcher.host.work import main; main()"
)
_spares: "list[subprocess.Popen[str]]" = []


@dataclass(frozen=True)
class Queue:
    owner: Owner
    add: Callable[[str, int, bool], None]  # takes the run's folder, its launch, and `needs_only_cpus`


# In a dispatcher, its own queue. It takes the children that it starts, rather than leave each to a new process.
own_queue: list[Queue] = []


def needs_only_cpus(spec: RunSpec) -> bool:
    """Whether the run joins the pool's queue for CPUs.

    Such runs wait apart from those that need a GPU. Local runs all keep their order.
    """
    return spec.cluster.executor == "pool" and not spec.resources.gpus


def _ring_at_exit(dispatcher: "subprocess.Popen[str]") -> None:
    dispatcher.wait()
    news.ring()


@contextlib.contextmanager
def open_queue(results_dir: str) -> Iterator[Queue]:
    """Start a dispatcher, and yield its queue. A run may start once the next has been added, or the block has ended."""
    if own_queue and own_queue[0].owner.process.pid == os.getpid():
        yield own_queue[0]
        return
    log = f"{results_dir}/{RECORDS}/dispatchers/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.log"
    os.makedirs(os.path.dirname(log), exist_ok=True)
    start = [bundle.install(results_dir), "launcher.host.work"] if bundle.running_from() else ["-c", _START]
    with open(log, "ab") as output:
        dispatcher = _spares.pop() if _spares and _spares[-1].poll() is None else _start(start, output.fileno())
    assert dispatcher.stdin
    owner = Owner(process.identify(dispatcher.pid), log)
    threading.Thread(target=_ring_at_exit, args=(dispatcher,), daemon=True).start()
    try:
        with dispatcher.stdin as pipe:
            print(json.dumps(log), file=pipe, flush=True)
            yield Queue(owner, lambda *entry: print(json.dumps(entry), file=pipe, flush=True))
    except BrokenPipeError:  # which would pass for a closed stdout, and end the command without a word
        raise OSError(f"the dispatcher died while it was being given runs; see {log}") from None


@contextlib.contextmanager
def spare_dispatcher() -> Iterator[None]:
    """Let a dispatcher do its imports while the command plans. If no queue has taken it by the end, it is ended."""
    with contextlib.suppress(OSError):
        _spares.append(_start(["-c", _START], subprocess.DEVNULL))
    try:
        yield
    finally:
        while _spares:
            with _spares.pop() as unused:
                unused.kill()


def _start(arguments: list[str], output: int) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, *arguments, _DISPATCHER], stdin=subprocess.PIPE, stdout=output, stderr=output, text=True,
        start_new_session=True, cwd="/",  # where no file of the user's can shadow a module
    )  # fmt: skip


def presence(owner: Owner) -> Presence:
    alive = process.is_alive(owner.process, owner.heartbeat)
    if alive is None:
        return Presence(None, f"its dispatcher on {owner.process.host} has gone quiet")
    if alive:
        return Presence(True)
    with contextlib.suppress(OSError):
        disk = os.statvfs(os.path.dirname(owner.heartbeat))
        if disk.f_blocks and not disk.f_bavail:  # so it could not say why itself
            return Presence(False, "its dispatcher is gone, and the disk is full")
    spoke = os.path.exists(owner.heartbeat) and os.path.getsize(owner.heartbeat)
    return Presence(False, "its dispatcher is gone" + (f"; see {owner.heartbeat}" if spoke else ""))
