"""A boto3 client that suits compatible servers too, and what its errors mean."""

import contextlib
import functools
import gc
import io
import math
import os
import socket
from typing import Any, Callable, NamedTuple, Optional

from launcher.storage.stores.common import CHUNK, THREADS, sha256_of
from launcher.storage.stores.protocol import StoreError

SILENCE_S = 20.0
_SIGNER = "s3v4-known-digest"
_TRANSIENT_CODES = (
    "RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch",
    "ConditionalRequestConflict", "OperationAborted",
)  # fmt: skip
CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to credentials that may use it."


class Connection(NamedTuple):
    session: Any
    client: Any


class Slice(io.RawIOBase):
    """Part of a file as the body of a request."""

    def __init__(self, path: str, start: int, size: int, reached: Callable[[int], None]) -> None:
        self._descriptor = -1
        self._start, self._size, self._reached, self._at = start, size, reached, 0
        self._descriptor = os.open(path, os.O_RDONLY)
        self._path = path
        self.sha256 = sha256_of(path, start, size)

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._at
        wanted = left if size < 0 else min(size, left)
        chunk = os.pread(self._descriptor, wanted, self._start + self._at)
        if wanted and not chunk:
            raise StoreError(f"{self._path} changed while it was being sent")
        self._at += len(chunk)
        self._reached(self._at)
        return chunk

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()


def silence_limit() -> float:
    """The seconds for which a server may send nothing, before a request is given up."""
    text = os.environ.get("LAUNCHER_S3_TIMEOUT_S")
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or SILENCE_S)) < math.inf:
            return seconds
    raise StoreError(f"LAUNCHER_S3_TIMEOUT_S must be a number of seconds above 0, not {text!r}")


def connect(endpoint_url: Optional[str], silence_s: float) -> Connection:
    """Make a client with botocore. Its service model is large and lasting, so the collector is spared it."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _connect(endpoint_url, silence_s)
    finally:
        gc.freeze()
        if collecting:
            gc.enable()


def _connect(endpoint_url: Optional[str], silence_s: float) -> Connection:
    try:
        from botocore import UNSIGNED, auth, session
        from botocore.config import Config

        config = Config(
            # The default sends a checksum after the body and no Content-Length, which many servers refuse.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"total_max_attempts": 1},
            max_pool_connections=4 * THREADS,
            connect_timeout=silence_s / 2,
            read_timeout=silence_s,
            tcp_keepalive=True,
        )
    except (ImportError, TypeError) as error:
        more = f". {error}" if str(getattr(error, "name", "")).startswith("launcher.") else ""  # why none was lent
        raise StoreError(
            f"S3 needs botocore, the core of boto3, in this Python: pip install 'botocore>=1.36'{more}"
        ) from error

    class KnownDigest(auth.S3SigV4Auth):  # type: ignore[misc]
        """Signs with the digest that the manifest needs anyway, to hash once."""

        def payload(self, request: Any) -> Any:
            return request.data.sha256 if isinstance(request.data, Slice) else super().payload(request)

    def choose_signer(signature_version: Any, **_: Any) -> Optional[str]:
        return _SIGNER if signature_version in ("v4", "s3v4") else None

    def skip_handshake(request: Any, **_: Any) -> None:
        if int(request.headers.get("Content-Length", 0)) < CHUNK:  # not worth a round trip
            del request.headers["Expect"]

    auth.AUTH_TYPE_MAPS[_SIGNER] = KnownDigest
    core = session.get_session()
    core.register_component("data_loader", _loader(core.get_config_variable("data_path")))
    if core.get_credentials() is None:  # a public bucket needs none
        config = config.merge(Config(signature_version=UNSIGNED))
    client = core.create_client("s3", endpoint_url=endpoint_url, config=config)
    for operation in ("PutObject", "UploadPart"):
        client.meta.events.register_first(f"choose-signer.s3.{operation}", choose_signer)
    client.meta.events.register("before-sign.s3.PutObject", skip_handshake)
    client.meta.events.register("before-parse.s3.ListObjectsV2", _take_entries)
    return Connection(core, client)


@functools.cache
def _loader(data_path: Optional[str]) -> Any:
    """One loader for all connections, since reading the service's model is most of what a connection costs."""
    from botocore.loaders import create_loader

    return create_loader(data_path)


def _take_entries(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Read the three fields of a listing's files that we use, which is quicker, and leave botocore the rest."""
    from xml.etree import ElementTree

    with contextlib.suppress(ElementTree.ParseError, ValueError):
        page = ElementTree.fromstring(response_dict["body"])
        space = page.tag.removesuffix("ListBucketResult")
        contents, key, size, tag = (space + name for name in ("Contents", "Key", "Size", "ETag"))
        entries = [
            {"Key": one.findtext(key, ""), "Size": int(one.findtext(size, "")), "ETag": one.findtext(tag, "")}
            for one in page.findall(contents)
        ]
        if entries:
            page[:] = [one for one in page if one.tag != contents]
            response_dict["body"], customized_response_dict["Contents"] = ElementTree.tostring(page), entries


def is_anonymous(client: Any) -> bool:
    from botocore import UNSIGNED

    return client.meta.config.signature_version is UNSIGNED


def is_silence(error: Optional[BaseException]) -> bool:
    """Whether a time limit lies behind an error. botocore and urllib3 wrap it differently at each stage."""
    while error is not None and not isinstance(error, (socket.timeout, TimeoutError)):
        error = error.__cause__ or error.__context__
    return error is not None


def answer_of(error: Optional[BaseException]) -> tuple[int, str]:
    """The HTTP status and S3's code; 0 if the server gave none."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return 0, ""
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


def is_absent(error: Optional[BaseException]) -> bool:
    """Whether the error says that the key is absent. A missing bucket, or a proxy's own 404, does not."""
    return answer_of(error) == (404, "NoSuchKey")


def is_transient(error: Exception) -> bool:
    if isinstance(error, StoreError):
        return False
    status, code = answer_of(error)
    if status:
        return status not in (401, 403, 501) and (status >= 500 or status in (408, 429) or code in _TRANSIENT_CODES)
    from botocore import exceptions, parsers
    from urllib3.exceptions import HTTPError

    if isinstance(getattr(error, "kwargs", {}).get("error"), StoreError):  # raised by our own body
        return False
    ours = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    return isinstance(error, (*ours, parsers.ResponseParserError, HTTPError, ConnectionError, TimeoutError))


def fix_for(error: Exception) -> str:
    status, code = answer_of(error)
    kind = type(error).__name__
    if status in (401, 403) or "Credentials" in kind or kind == "ProfileNotFound":
        return f"\n{CREDENTIALS}"
    if code == "NoSuchBucket":
        return "\nCreate the bucket, or correct its name or the endpoint."
    if kind in ("EndpointConnectionError", "ConnectTimeoutError"):
        return "\nCheck the network, and the endpoint (storage.endpoint_url or AWS_ENDPOINT_URL)."
    if is_silence(error):
        return (
            "\nThe server does not answer. Check it and the endpoint (storage.endpoint_url or AWS_ENDPOINT_URL), "
            "or raise LAUNCHER_S3_TIMEOUT_S if it is only slow."
        )
    return ""
