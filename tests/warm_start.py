"""Run the command line in a fork of a process that has already imported it, which halves the cost of a short command.

Everything after the imports is as in a new process. `Project.start` always makes a new one.
"""

import atexit
import functools
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import threading

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")
_in_use = threading.Lock()


def run(arguments, cwd, env):
    """The exit code, stdout and stderr; or None where only a new process will do."""
    base = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    server, started_with = _server(json.dumps(_at_start(base)))
    if _at_start(env) != started_with or not _in_use.acquire(blocking=False):
        return None
    try:
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
            print(json.dumps([arguments, str(cwd), env, out.name, err.name]), file=server.stdin, flush=True)
            return int(server.stdout.readline()), out.read(), err.read()
    except BaseException:  # such as a test's time limit, after which the answer would reach the next test
        server.kill()
        _server.cache_clear()
        raise
    finally:
        _in_use.release()


def _at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


@functools.cache
def _server(settings):
    env, pipe = json.loads(settings), subprocess.PIPE
    server = subprocess.Popen([sys.executable, __file__], env=env, stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.kill)
    return server, env


def _serve():
    """Returns in each fork, with its request."""
    for name in ("launch", "status", "cancel", "results", "checkpoints"):
        importlib.import_module(f"launcher.cli.commands.{name}")
    with open(os.dup(0)) as requests:
        for line in requests:
            if not (pid := os.fork()):
                return json.loads(line)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _become(arguments, cwd, env, out, err):
    for number, path in enumerate([os.devnull, out, err]):
        with open(path, "a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = arguments
    runpy.run_module("launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    del sys.path[0]
    _become(*_serve())
