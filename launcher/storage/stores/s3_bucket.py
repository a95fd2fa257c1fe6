"""Requests to one bucket, tried again where that helps, and given up when the server stays silent."""

import math
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable, Optional, TypeVar

from launcher.storage.stores.common import checked, folder_key, join
from launcher.storage.stores.protocol import StoreError
from launcher.storage.stores.retry import retrying, say_waiting
from launcher.storage.stores.s3_client import (
    CREDENTIALS,
    Connection,
    connect,
    fix_for,
    is_anonymous,
    is_silence,
    is_transient,
    silence_limit,
)

T = TypeVar("T")
_SILENT_TRIES = 3
_PATIENCE = {"complete_multipart_upload": 6}  # some servers join the parts before they answer
_PUBLIC = ("list_objects_v2", "get_object", "head_object")


class S3Bucket:
    def __init__(self, uri: str, endpoint_url: Optional[str] = None) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, root = uri.removeprefix("s3://").rstrip("/").partition("/")
        if not self._bucket:
            raise StoreError(f"{uri} names no bucket; write s3://bucket/prefix")
        self._root = folder_key(root)
        self._endpoint_url = endpoint_url
        self._lock = threading.Lock()
        self._connections: dict[int, Connection] = {}
        self._said_at = -math.inf

    @property
    def client(self) -> Any:
        return self._connection(1).client

    def _connection(self, patience: int) -> Connection:
        with self._lock:
            if patience not in self._connections:
                self._connections[patience] = connect(self._endpoint_url, patience * silence_limit())
            return self._connections[patience]

    def _key(self, key: str) -> str:
        return join(self._root, checked(key))

    def _folder(self, prefix: str) -> str:
        folder = join(self._root, folder_key(prefix))
        return folder and folder + "/"

    def _send(self, operation: str, **arguments: Any) -> Any:
        client = self._connection(_PATIENCE.get(operation, 1)).client
        if operation not in _PUBLIC and is_anonymous(client):
            raise StoreError(f"{self.uri}: writing needs credentials, and none were found.\n{CREDENTIALS}")
        return getattr(client, operation)(Bucket=self._bucket, **arguments)

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._ask(lambda: self._send(operation, **arguments))

    def _pages(self, operation: str, *markers: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """The pages of a listing, each retried on its own. `markers` are the arguments that continue it."""
        while True:
            page = self._call(operation, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments.update({name: page.get(f"Next{name}", "") for name in markers})
            if not any(arguments[name] for name in markers):
                raise StoreError(f"{self.uri}: the server cut a listing short, and did not say where it goes on")

    def _ask(self, action: Callable[[], T], **bounds: int) -> T:
        silences = 0

        def is_worth_retrying(error: Exception) -> bool:
            nonlocal silences
            if not is_transient(error):
                return False
            if is_silence(error):
                silences += 1
                if silences < _SILENT_TRIES:
                    self._say_silent()
            return silences < _SILENT_TRIES

        try:
            return retrying(action, is_worth_retrying, **bounds)
        except StoreError:
            raise
        except Exception as error:
            raise StoreError(f"{self.uri}: {error}{fix_for(error)}") from error

    def _say_silent(self) -> None:
        """Say that the server is silent, in one line for all the threads that wait."""
        with self._lock:
            if time.monotonic() - self._said_at >= silence_limit():
                self._said_at = time.monotonic()
                say_waiting(f"{self.uri}: no answer from the server, and the request timed out; trying again")
