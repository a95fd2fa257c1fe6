"""The process between an app and one of its jobs. It holds the lease until the job's whole tree has ended."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from launcher.base.process import identify
from launcher.executors.pool.leases import Lease
from launcher.worker.processes import tree
from launcher.worker.processes.signals import Signals

_GRACE_S = 5.0
_LONGEST_WAIT_S = 3600  # nothing is polled: the job's exit and every signal end the wait


def main() -> None:
    seats, gates, line, files, command = json.loads(sys.argv[1])
    lease, me = Lease((), tuple(seats), tuple(gates)), identify(os.getpid())
    lease.sign(me)
    tree.adopt_orphans()
    signals = Signals(signal.SIGTERM, signal.SIGINT)  # unlike SIG_IGN, a handler is not inherited
    env = {**os.environ, tree.MARKER: tree.marker(me)}
    job = subprocess.Popen(command, env=env, pass_fds=(*lease.fds, *files), start_new_session=True)
    while job.poll() is None:
        # The app's end of the line closes when it is interrupted or dies.
        if signals.wait(_LONGEST_WAIT_S, [line]) or signals.caught - {signal.SIGCHLD}:
            job.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_GRACE_S)
            break
    _end_tree(job)
    lease.release()
    with contextlib.suppress(OSError):
        os.write(line, str(job.returncode).encode())


def _end_tree(job: "subprocess.Popen[bytes]") -> None:
    tree.signal_all(job.pid, signal.SIGKILL)
    job.wait()
    with contextlib.suppress(ChildProcessError):  # raised once no descendant is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                tree.signal_all(job.pid, signal.SIGKILL)
                time.sleep(0.01)
