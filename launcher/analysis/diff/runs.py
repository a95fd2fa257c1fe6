"""Choose two runs, and compare what they were given and what they gave."""

import math
from dataclasses import asdict
from typing import Any

from launcher.analysis.diff.code import RunCode, compare
from launcher.analysis.results import previous
from launcher.analysis.results.sources import NO_RESULTS_DIR, Found, as_shown, check_endpoint
from launcher.base.frozen import dataclass
from launcher.base.problems import Problem, Refused, some
from launcher.control import query
from launcher.host.code_changes import code_that_ran
from launcher.runs.folder import Code
from launcher.runs.status import as_json
from launcher.storage import stored_runs
from launcher.worker.command.arguments import leaves


@dataclass(frozen=True)
class _Side:
    found: Found
    code: Code | None
    hardware: dict[str, Any]

    @property
    def identity(self) -> dict[str, Any]:
        return stored_runs.shareable(self.found.spec.identity) if self.found.spec else {}

    @property
    def params(self) -> dict[str, Any]:
        """As the job got them, but for those that the identity holds in a form that is the same on every machine."""
        return {**dict(leaves(self.found.run.params)), **dict(leaves(self.identity.get("params", {})))}


def choose(names: list[str], results_dir: str | None, endpoint_url: str | None) -> tuple[Found, Found]:
    """The two runs with these names. With one name: the run that it last replaced, and itself."""
    check_endpoint(names, endpoint_url)
    if results_dir and all("://" in name for name in names):
        raise Refused(NO_RESULTS_DIR)

    def find(name: str, *, with_previous: bool = False) -> list[Found]:
        where = None if "://" in name else results_dir, endpoint_url if _has_endpoint(name) else None
        return previous.find_among([name], *where, previous=with_previous)[0]

    def one(name: str) -> Found:
        found = find(name)
        if len(found) > 1:
            listed = some([each.place if each.store else each.run.id for each in found], most=6)
            raise Refused(Problem(name, f"names {len(found)} runs, and each side takes one. Name one of: {listed}"))
        return found[0]

    last = one(names[-1])
    if len(names) == 2:
        return one(names[0]), last
    if last.run.previous:
        raise Refused(Problem(names[0], "was itself set aside. Name the run that replaced it, or name two runs."))
    earlier = [each for each in find(_as_name(last), with_previous=True) if each.run.previous]
    # Only the store may have had it.
    if not earlier and not last.store and last.spec and (uri := last.spec.storage.uri):
        place = f"{uri.rstrip('/')}/{stored_runs.run_key(last.spec)}"
        endpoint = last.spec.storage.endpoint_url if _has_endpoint(uri) else None
        is_reachable = "://" in uri or not last.run.tunnel
        stored = previous.find_among([place], None, endpoint, previous=True)[0] if is_reachable else []
        earlier = [each for each in stored if each.run.previous and each.run.uid != last.run.uid]
    if not earlier:
        cause = f"{last.run.id} has replaced no run: nothing was set aside by --rerun or --rerun-stale."
        raise Refused(Problem("--previous", f"{cause} Name a second run instead."))
    return max(earlier, key=_recency), last


def _recency(found: Found) -> tuple[float, int]:
    """When a replaced run started, and its number in `.previous` or in the store."""
    return found.run.started or 0.0, int(found.place.replace(".", "/").rpartition("/")[2])


def _has_endpoint(name: str) -> bool:
    return name.startswith(("s3://", "hf://"))


def _as_name(found: Found) -> str:
    """A name for the run with all of its generations."""
    return found.place.rpartition("/")[0] if found.store else found.run.dir


def difference(first: Found, second: Found) -> dict[str, Any]:
    """How two runs differ, as `launcher diff --json` gives it."""
    a, b = _read(first), _read(second)
    rest = [dict(leaves({key: value for key, value in side.identity.items() if key != "params"})) for side in (a, b)]
    known = a.hardware.keys() & b.hardware.keys()  # a store records less of it
    code = compare(RunCode("A", first, a.code), RunCode("B", second, b.code))
    return {
        "a": {**as_json(as_shown(first.run)), "place": first.place},
        "b": {**as_json(as_shown(second.run)), "place": second.place},
        "params": _differing(a.params, b.params),
        "identity": _differing(*rest),
        "hardware": _differing(*({key: side.hardware[key] for key in known} for side in (a, b))),
        "code": {"a": _version(a), "b": _version(b), **asdict(code)},
        "metrics": _metrics(first.run.metrics, second.run.metrics),
    }


def _read(found: Found) -> _Side:
    if found.store:
        record = stored_runs.read_generation(found.store, found.prefix)
        return _Side(found, record.code if record else None, {"host": record.worker.host} if record else {})
    history = query.history(found.run)
    attempt = history.attempts[-1] if history.attempts else None
    ran = [one for one in history.launches if one.adopted is not None or (attempt and one.number == attempt.launch)]
    if not history.launches:
        return _Side(found, None, {})
    launch = (ran or history.launches)[-1]
    if found.run.completed_elsewhere:
        return _Side(found, code_that_ran(found.run, launch), {})
    asked = launch.run["resources"]
    hardware = {key: asked.get(key) for key in ("gpus", "nodes", "cpus", "memory_bytes", "gpu_name")}
    hardware["executor"] = launch.run["cluster"]["executor"]
    if attempt:
        hardware.update(host=attempt.worker.host, gpu_name=attempt.gpu_name or hardware["gpu_name"])
    return _Side(found, launch.code, hardware)


def _version(side: _Side) -> dict[str, Any]:
    code, earlier = side.code or Code(""), side.found.run.earlier_code
    return {"id": code.shown_id or None, "commit": code.commit, "dirty": code.dirty, "earlier": earlier}


def _differing(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The keys whose values differ. A side that lacks the key is left out of its entry."""
    pairs = {key: {name: side[key] for name, side in (("a", a), ("b", b)) if key in side} for key in sorted({*a, *b})}
    return {key: pair for key, pair in pairs.items() if len(pair) == 1 or not _is_same(pair["a"], pair["b"])}


def _is_same(a: Any, b: Any) -> bool:
    return repr(a) == repr(b) or (a == b and isinstance(a, bool) == isinstance(b, bool))  # nan is nan, 1 is not true


def _metrics(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    def change(name: str) -> float | None:
        pair = a.get(name), b.get(name)
        is_known = all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in pair)
        return b[name] - a[name] if is_known else None

    return {name: {"a": a.get(name), "b": b.get(name), "change": change(name)} for name in {**a, **b}}
