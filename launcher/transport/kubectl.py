"""The transport to a cluster's volumes: `kubectl exec` into one small pod, which is made on demand and ends by itself.

That pod has no rights. What it wants of the API server, it asks of us, and the user's own kubectl does it.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from typing import Any, Optional

from launcher.runs.spec import Tunnel
from launcher.transport.connection import Unreachable

CONTAINER = "job"
ACCESS_LABEL = "launcher-access"
_VERBS = {"GET": "get", "POST": "create", "PUT": "replace", "DELETE": "delete"}
_FOR_THE_POD = "jobs|pods|services|events|resourcequotas"  # and it may write a Secret, but read none
_TIMEOUT_S = 20
_QUIET_S, _UNSCHEDULED_S, _STARTING_S = 15, 180, 1800  # an image of many gigabytes is slow to pull


class ApiError(OSError):
    """`reason` is the API server's word for it, such as NotFound. It is empty if the server gave no answer."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def run(options: tuple[str, ...], arguments: list[str], body: Any = None) -> str:
    if not shutil.which("kubectl"):
        raise ApiError("kubectl is not on PATH. Install it")
    try:
        done = subprocess.run(
            ["kubectl", *options, *arguments], input="" if body is None else json.dumps(body), capture_output=True,
            encoding="utf-8", errors="replace", timeout=_TIMEOUT_S, start_new_session=True,  # Ctrl-C spares it
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise ApiError(f"the API server did not answer within {_TIMEOUT_S} s") from None
    if done.returncode:
        lines = [
            line for line in done.stderr.splitlines() if line.strip() and not re.match(r"Warning:|[EW]\d{4} ", line)
        ]
        said = " ".join(lines).removeprefix("error: ").rstrip(".") or f"kubectl exited with {done.returncode}"
        found = re.match(r"Error from server \((\w+)\): (.*)", said)
        raise ApiError(found[2], found[1]) if found else ApiError(said, "Invalid" * (" is invalid" in said))
    return done.stdout


def request(options: tuple[str, ...], method: str, path: str, body: Any = None) -> Any:
    """One request to the API server, as the user."""
    return json.loads(run(options, [_VERBS[method], "--raw", path, *([] if body is None else ["-f", "-"])], body))


def can_prompt() -> bool:
    return False


def python_command(tunnel: Tunnel, arguments: list[str], *, prompts: bool, terminal: bool) -> list[str]:
    attached = ["--stdin", "--tty"] if terminal else ["--stdin"]
    entering = ["exec", _running_pod(tunnel), f"--container={CONTAINER}", *attached]
    return ["kubectl", *tunnel.options, *entering, "--", tunnel.python, *arguments]


def denial(tunnel: Tunnel, lines: list[str], *, prompts: bool) -> Optional[str]:
    return ". Ask for the right to exec into pods" if any("(Forbidden)" in line for line in lines) else None


def answer(tunnel: Tunnel, question: Any) -> Any:
    """Make a request for the pod. Others may be able to enter that, so it gets no more than the launcher needs."""
    method, path, body = question
    namespace = json.loads(tunnel.pod)["metadata"]["namespace"]
    kinds = _FOR_THE_POD if method == "GET" else f"{_FOR_THE_POD}|secrets"
    if not re.fullmatch(rf"/(api|apis/batch)/v1/namespaces/{namespace}/({kinds})(/[a-z0-9][\w.-]*)?(\?[^/]*)?", path):
        return {"error": [f"{path.partition('?')[0]} lies outside {tunnel.host}", ""]}
    try:
        return {"result": request(tunnel.options, method, path, body)}
    except ApiError as error:
        return {"error": [str(error), error.reason]}


def unschedulable(pod: Any) -> str:
    """What the scheduler says if it has found no node for the pod."""
    conditions = pod["status"].get("conditions", ())
    return next((str(each.get("message", "")) for each in conditions if each.get("reason") == "Unschedulable"), "")


def briefly(unmet: str) -> str:
    return unmet.partition(" preemption:")[0].partition(" no new claims")[0].rstrip(".")


def _running_pod(tunnel: Tunnel) -> str:
    manifest = json.loads(tunnel.pod)
    name, pods = manifest["metadata"]["name"], f"/api/v1/namespaces/{manifest['metadata']['namespace']}/pods"
    began, has_made, has_said = time.monotonic(), False, False
    while True:
        try:
            pod = request(tunnel.options, "GET", f"{pods}/{name}")
            is_leaving, phase = "deletionTimestamp" in pod["metadata"], pod["status"]["phase"]
            if phase == "Running" and not is_leaving:
                return str(name)
            waited_s = time.monotonic() - began
            why = _why_not(pod, waited_s) or (_missing_volume(tunnel, pod) if waited_s > _QUIET_S else None)
            if waited_s > _QUIET_S and not (why or has_said):
                wanted = f"a node: {briefly(unmet)}" if (unmet := unschedulable(pod)) else "a node and its image"
                print(f"launcher: waiting for the pod {name} to get {wanted}", file=sys.stderr)
                has_said = True
            if why or (phase in ("Succeeded", "Failed") and not is_leaving):
                request(tunnel.options, "DELETE", f"{pods}/{name}?gracePeriodSeconds=1")
            if why and (has_made or phase == "Pending"):
                raise Unreachable(f"the pod that reaches the volumes of {tunnel.host} cannot start: {why}")
        except ApiError as error:
            if error.reason != "NotFound" or "spec" not in manifest:  # a shell's pod is not ours to make
                raise Unreachable(f"cannot reach {tunnel.host}: {error}") from None
            has_made = _make(tunnel, pods, manifest)
            _remove_ended(tunnel, pods)
        time.sleep(min(2.0, 0.2 + (time.monotonic() - began) / 10))


def _make(tunnel: Tunnel, pods: str, manifest: Any) -> bool:
    try:
        request(tunnel.options, "POST", pods, manifest)
    except ApiError as error:
        (own,) = manifest["spec"]["containers"]
        refused = re.findall(r"(cpu|memory) [a-z ]*per Container", str(error))  # by a LimitRange, which has defaults
        left = {
            side: {name: amount for name, amount in amounts.items() if name not in refused}
            for side, amounts in own["resources"].items()
        }
        if left != own["resources"]:
            spec = {**manifest["spec"], "containers": [{**own, "resources": left}]}
            return _make(tunnel, pods, {**manifest, "spec": spec})
        if error.reason != "AlreadyExists":  # another command was first
            fix = ". Try again when a pod has ended; `kubectl get jobs` still works" * ("exceeded quota" in str(error))
            raise Unreachable(f"cannot make the pod that reaches the volumes of {tunnel.host}: {error}{fix}") from None
    return True


def _remove_ended(tunnel: Tunnel, pods: str) -> None:
    """Delete the access pods that have ended. Unlike a Job, a pod has no time to live."""
    with contextlib.suppress(ApiError):
        for pod in request(tunnel.options, "GET", f"{pods}?labelSelector={ACCESS_LABEL}")["items"]:
            if pod["status"]["phase"] == "Succeeded":
                request(tunnel.options, "DELETE", f"{pods}/{pod['metadata']['name']}")


def _missing_volume(tunnel: Tunnel, pod: Any) -> Optional[str]:
    """A Secret or ConfigMap that is to be mounted, and is not there. Only an event says so."""
    about = pod["metadata"]
    chosen = f"fieldSelector=reason%3DFailedMount,involvedObject.uid%3D{about['uid']}"
    try:
        events = request(tunnel.options, "GET", f"/api/v1/namespaces/{about['namespace']}/events?{chosen}")["items"]
    except ApiError:
        return None
    return next(
        (f"{each['message']}. Check cluster.pod" for each in events if each["message"].endswith("not found")), None
    )


def _why_not(pod: Any, waited_s: float) -> Optional[str]:
    """Why to give up on a pod that is not running."""
    status, image = pod["status"], pod["spec"]["containers"][0]["image"]
    for container in status.get("containerStatuses", ()):
        waiting, ended = (container["state"].get(name, {}) for name in ("waiting", "terminated"))
        if "Image" in waiting.get("reason", ""):
            return f"{image} cannot be pulled ({waiting.get('message') or waiting['reason']}). Check job.container"
        if waiting.get("reason", "").startswith("CreateContainer"):
            return f"{waiting.get('message')}. Check cluster.pod"
        if ended.get("exitCode") and "deletionTimestamp" not in pod["metadata"]:
            said = ended.get("message", "").strip() or ended.get("reason")
            return f"{said}. job.container ({image}) needs Python 3.9 or newer; cluster.python names it"
    if (unmet := unschedulable(pod)) and waited_s > _UNSCHEDULED_S:
        return f"{briefly(unmet)}. Check cluster.pod, or try again when a node is free"
    return f"it is still {status['phase']} after {_STARTING_S // 60} min" if waited_s > _STARTING_S else None
