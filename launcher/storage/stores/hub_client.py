"""huggingface_hub with time-outs, the user's token, and what the Hub's errors mean.

Its session is one of requests before 1.0, and one of httpx since. Only this file knows the difference.
"""

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any, Optional

from launcher.storage.stores.common import CHUNK
from launcher.storage.stores.protocol import StoreError

TIMEOUT_S = 120.0  # of silence, not for a whole transfer
LONGEST_WAIT_S = 750.0  # five of these outlast the hour over which commits are counted
LOG_IN = "set HF_TOKEN, or run `hf auth login`"
# By name, since only one of the HTTP libraries may be installed.
_PASSING_FAULTS = {
    "ConnectionError", "TimeoutError", "JSONDecodeError",
    "TransportError", "DecodingError",  # httpx
    "Timeout", "ChunkedEncodingError", "ContentDecodingError",  # requests
}  # fmt: skip
_loading = threading.Lock()


def library() -> Any:
    with _loading:
        return _load()


@functools.cache
def _load() -> Any:
    try:
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ImportError as error:
        raise StoreError("hf:// needs huggingface_hub in this Python: pip install 'huggingface_hub>=0.34'") from error

    # The client's own session waits for ever.
    hub: Any = huggingface_hub
    session = hub.get_session()
    if _uses_httpx(session):
        hub.set_client_factory(lambda: _timed_httpx(session))
    else:
        hub.configure_http_backend(lambda: _timed_requests(session))
    return hub


def _uses_httpx(session: Any) -> bool:
    return hasattr(session, "event_hooks")


def _timed_httpx(original: Any) -> Any:
    def limit(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), TIMEOUT_S)

    hooks = {**original.event_hooks, "request": [*original.event_hooks["request"], limit]}
    return type(original)(event_hooks=hooks, follow_redirects=True)


def _timed_requests(original: Any) -> Any:
    session = copy.copy(original)
    send = session.send
    session.send = lambda request, **options: send(request, **{**options, "timeout": TIMEOUT_S})
    return session


def get(url: str) -> Any:
    response = library().get_session().get(url, headers=auth_headers())
    library().utils.hf_raise_for_status(response)
    return response


def post(url: str, body: bytes, content_type: str) -> None:
    session, headers = library().get_session(), {**auth_headers(), "Content-Type": content_type}
    response = session.post(url, headers=headers, **{"content" if _uses_httpx(session) else "data": body})
    library().utils.hf_raise_for_status(response)


@contextlib.contextmanager
def streamed(url: str, start: int = 0) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yields the response to a GET, whatever its status, and its body in chunks: from `start`, if the status is 206."""
    session, headers = library().get_session(), auth_headers()
    if start:
        headers = {**headers, "Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    if _uses_httpx(session):
        with session.stream("GET", url, headers=headers) as response:
            if response.status_code >= 400:
                response.read()
            yield response, response.iter_bytes(CHUNK)
    else:
        with session.get(url, headers=headers, stream=True) as response:
            response.raw.enforce_content_length = True  # or urllib3 1.x takes a cut body for a whole one
            yield response, response.iter_content(CHUNK)


def user_token() -> Optional[str]:
    return (library().get_token() or "").strip() or None


def auth_headers() -> Any:
    return library().utils.build_hf_headers(token=user_token() or False)


def may(who: Any, repo: str, *, write: bool) -> bool:
    """Whether the token could write to the repo; or else, whether it would surely see the repo if it existed."""
    owner = repo.split("/")[0].lower()
    token = who.get("auth", {}).get("accessToken") or {}
    if token.get("role") == "fineGrained":
        return any(
            scope["entity"].get("name", "").lower() in (owner, repo.lower()) and "repo.write" in scope["permissions"]
            for scope in token.get("fineGrained", {}).get("scoped", [])
        )
    if write and token.get("role") == "read":
        return False
    roles = ("admin", "write", "contributor") if write else ("admin", "write")
    orgs = [org["name"] for org in who.get("orgs", []) if org.get("roleInOrg", "write") in roles]
    return owner in [name.lower() for name in (who["name"], *orgs)]


def _causes(error: Optional[BaseException]) -> Iterator[BaseException]:
    """An error and its causes, since the client wraps them. It stops at a StoreError, which is already judged."""
    while error is not None and not isinstance(error, StoreError):
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    return next((found for one in _causes(error) if (found := getattr(one, "response", None)) is not None), None)


def status_of(error: BaseException) -> Optional[int]:
    return getattr(_response(error), "status_code", None)


def is_transient(error: BaseException) -> bool:
    if _quota_complaint(error):
        return False
    status = status_of(error)
    if status is not None:
        return status in (408, 409, 412, 429) or status >= 500
    kinds = {kind.__name__ for one in _causes(error) for kind in type(one).__mro__}
    return bool(kinds & _PASSING_FAULTS)


def asked_wait(error: BaseException) -> float:
    if status_of(error) not in (429, 503):
        return 0.0
    headers = _response(error).headers
    match = re.fullmatch(r"([\d.]+)", headers.get("Retry-After", "")) or re.search(
        r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")
    )
    if match:
        return min(float(match[1]), LONGEST_WAIT_S)
    # The limit on commits may give its wait in words alone.
    match = re.search(r"retry this action in (?:about )?(\d+) (second|minute|hour)", str(error))
    return min(int(match[1]) * {"second": 1, "minute": 60, "hour": 3600}[match[2]], LONGEST_WAIT_S) if match else 0.0


def explained(error: BaseException) -> str:
    """An error as a message, with its fix where one is known."""
    status = status_of(error)
    if complaint := _quota_complaint(error):
        fix = "Pruned files count until they are deleted under Storage in the repo's settings"
        return f"the storage quota on the Hub is full. {fix}; do that, raise the quota, or use S3. {complaint}"
    if status in (401, 403):
        fix = f"{LOG_IN}, with a token that has access, and accept the repo's terms if it is gated"
        return f"access refused ({status}); {fix}. {error}"
    if status == 429:
        return f"the Hub's rate limit is reached. Try again within an hour, with fewer runs at once, or use S3. {error}"
    return f"{type(error).__name__}: {error}"


def _quota_complaint(error: BaseException) -> Optional[str]:
    """The Hub's words, if it refused for lack of space. Its status, 400 or 403, does not tell."""
    found = (re.search(r".*\bstorage (limit|space|quota|patterns)\b.*", str(one), re.I) for one in _causes(error))
    return next((match[0].strip() for match in found if match), None)
