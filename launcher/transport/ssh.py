"""The transport to a machine with sshd. The system's ssh does the work, as the user has configured it."""

import hashlib
import os
import re
import shlex
import stat
import subprocess
from typing import Any, Optional

from launcher.runs.spec import Tunnel

# ssh takes the first value that it meets, so the user's own options come before these.
_DEFAULTS = {"ConnectTimeout": ("none", "20"), "ServerAliveInterval": ("0", "15")}
# A bare "Permission denied" may be a firewall's or a file's. That of a login goes on to list the methods.
_DENIALS = re.compile(
    r"Permission denied(?: \(|, please)|Too many authentication failures|Authentication failed"
    r"|No supported authentication methods|Host key verification failed|(?:account|password) has expired"
    r"|account (?:is|has been) (?:temporarily )?locked",
    re.IGNORECASE,
)


def python_command(tunnel: Tunnel, arguments: list[str], *, prompts: bool, terminal: bool) -> list[str]:
    own = [*tunnel.options]
    for flag, value in (("-l", tunnel.user), ("-p", tunnel.port), ("-i", tunnel.identity)):
        own += [flag, str(value)] if value else []
    configured = _configuration([*own, "--", tunnel.host])
    options = {name: value for name, (unset, value) in _DEFAULTS.items() if configured.get(name.lower()) == unset}
    socket = None if "controlpath" in configured else _socket_path(repr((own, tunnel.host)))
    if socket:  # later commands share the login, so two-factor sites ask once
        options.update(ControlMaster="auto", ControlPath=socket, ControlPersist="30m")
    options.update(RemoteCommand="none", ClearAllForwardings="yes", **({} if prompts else {"BatchMode": "yes"}))
    settings = [f"-o{name}={value}" for name, value in options.items()]
    python = shlex.join([tunnel.python.removeprefix("~/"), *arguments])  # the command starts in the home folder
    return ["ssh", *own, "-t" if terminal else "-T", *settings, "--", tunnel.host, f"exec {python}"]


def denial(tunnel: Tunnel, lines: list[str], *, prompts: bool) -> Optional[str]:
    fix = f". ssh could ask nothing here: run the command once from a terminal, or check `ssh {tunnel.host}`"
    return ("" if prompts else fix) if any(map(_DENIALS.search, lines)) else None


def answer(tunnel: Tunnel, question: Any) -> Any:
    return None  # a login can do all that the user can


def _configuration(arguments: list[str]) -> dict[str, str]:
    try:
        listing = subprocess.run(["ssh", "-G", *arguments], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except FileNotFoundError:
        return {}
    return dict(line.partition(" ")[::2] for line in listing.decode(errors="replace").splitlines())


def _socket_path(key: str) -> Optional[str]:
    """A path for ssh's control socket: below /tmp, since it must be short, and only in a folder of ours alone."""
    folder = f"/tmp/launcher-ssh-{os.getuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        info = os.lstat(folder)
    except OSError:
        return None
    is_private = stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077
    return f"{folder}/{hashlib.sha256(key.encode()).hexdigest()[:8]}-%C" if is_private else None


def can_prompt() -> bool:
    if os.environ.get("SSH_ASKPASS") and (
        os.environ.get("SSH_ASKPASS_REQUIRE") == "force" or os.environ.get("DISPLAY")
    ):
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return False
    return True
