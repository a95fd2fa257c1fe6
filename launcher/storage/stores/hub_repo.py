"""Requests to one repo on the Hub, tried again where that helps, and paced to its limit on commits."""

import contextlib
import hashlib
import os
import posixpath
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, Optional, TypeVar
from urllib.parse import quote, unquote, urlsplit

from launcher.base.locks import wait_for_lock
from launcher.storage.stores import hub_client
from launcher.storage.stores.common import folder_key, join
from launcher.storage.stores.hub_client import LOG_IN, library, user_token
from launcher.storage.stores.hub_commit import CONTENT_TYPE, Addition, addition_of, commit_body
from launcher.storage.stores.hub_limits import BURST, COMMITS_PER_HOUR, PACE_S, bucket_advice
from launcher.storage.stores.protocol import StoreError
from launcher.storage.stores.retry import retrying, say_waiting

T = TypeVar("T")
_URI = r"hf://(?:(datasets)/|models/)?([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"


class HubRepo:
    def __init__(self, uri: str, endpoint_url: Optional[str] = None) -> None:
        self.uri = uri.rstrip("/")
        if advice := bucket_advice(self.uri):
            raise StoreError(advice)
        match = re.fullmatch(_URI, self.uri)
        if match is None or (match[2].startswith("datasets/") and not match[1]):
            raise StoreError(f"{uri} names no repo; write hf://owner/repo/path or hf://datasets/owner/repo/path")
        self._kind = "dataset" if match[1] else "model"
        self._repo = match[2]
        self._revision = unquote(match[3] or "main")
        self._root = folder_key(match[4] or "")
        self._endpoint = (endpoint_url or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        loopback = urlsplit(self._endpoint).hostname in ("127.0.0.1", "localhost", "::1")
        self.pace_s = 0.0 if loopback else PACE_S
        self._per_hour = _commits_per_hour(0.0 if loopback else COMMITS_PER_HOUR)
        self._hurried = threading.Event()

    def hurry(self) -> None:
        self._hurried.set()

    def _path(self, key: str) -> str:
        return join(self._root, folder_key(key))

    def _try(self, action: Callable[[], T]) -> T:
        wait_s = 0.0

        def attempt() -> T:
            nonlocal wait_s
            if wait_s:
                say_waiting(f"{self.uri}: the Hub is busy or its rate limit is reached; trying again in {wait_s:.0f} s")
                time.sleep(wait_s)
            try:
                return action()
            except Exception as error:
                wait_s = hub_client.asked_wait(error)
                raise

        try:
            return retrying(attempt, hub_client.is_transient)
        except StoreError:
            raise
        except Exception as error:
            raise StoreError(f"{self.uri}: {hub_client.explained(error)}") from error

    def _api(self, verb: str) -> str:
        return f"{self._endpoint}/api/{self._kind}s/{self._repo}/{verb}/{quote(self._revision, safe='')}"

    def _whoami(self) -> Any:
        return hub_client.get(f"{self._endpoint}/api/whoami-v2").json()

    def _means_absent(self, error: Exception) -> bool:
        """Whether the error says that nothing is there. Raises where a private repo would have got the same answer."""
        errors = library().errors
        if isinstance(error, errors.EntryNotFoundError):
            return True
        if isinstance(error, errors.GatedRepoError) or not isinstance(error, errors.RepositoryNotFoundError):
            return False
        if user_token() and hub_client.may(self._whoami(), self._repo, write=False):
            return True
        raise StoreError(
            f"{self.uri}: the repo {self._repo} does not exist, or is private; check its name, and {LOG_IN}, "
            "with a token that has access"
        ) from error

    def _get_unless_absent(self, url: str) -> Any:
        try:
            return hub_client.get(url)
        except Exception as error:
            if self._means_absent(error):
                return None
            raise

    def _head(self) -> Optional[str]:
        answer = self._get_unless_absent(self._api("revision"))
        return None if answer is None else str(answer.json()["sha"])

    def _tree(self, folder: str, *, recursive: bool) -> list[Any]:
        url = f"{self._api('tree')}/{quote(folder, safe='')}".rstrip("/") + f"?recursive={str(recursive).lower()}"
        if (page := self._get_unless_absent(url)) is None:
            return []
        rows = page.json()
        while "next" in page.links:
            page = hub_client.get(page.links["next"]["url"])
            rows += page.json()
        # The Hub puts a .gitattributes in every repo.
        inside = f"{folder}/" if folder else ""
        return [row for row in rows if row["path"].startswith(inside) and row["path"] != ".gitattributes"]

    def _files_among(self, paths: Sequence[str]) -> list[Any]:
        wanted = set(paths) - {""}
        folders = sorted({posixpath.dirname(path) for path in wanted})
        rows = (row for folder in folders for row in self._tree(folder, recursive=False))
        return [row for row in rows if row["type"] == "file" and row["path"] in wanted]

    @contextlib.contextmanager
    def _stream(self, path: str, revision: str, start: int = 0) -> Iterator[Optional[tuple[int, Iterator[bytes]]]]:
        """Yields where in the file the chunks begin, which is 0 if the server takes no range. None if it is absent."""
        repo = f"datasets/{self._repo}" if self._kind == "dataset" else self._repo
        url = f"{self._endpoint}/{repo}/resolve/{quote(revision, safe='')}/{quote(path)}"
        with hub_client.streamed(url, start) as (response, chunks):
            absent = False
            try:
                library().utils.hf_raise_for_status(response)
            except Exception as error:
                # A mirror's bare 404 counts only if its listing agrees.
                bare = response.status_code == 404 and "X-Error-Code" not in response.headers
                if not (self._means_absent(error) or (bare and not self._files_among([path]))):
                    raise
                absent = True
            yield None if absent else (start if response.status_code == 206 else 0, chunks)

    def _read(self, path: str, revision: str) -> Optional[bytes]:
        with self._stream(path, revision) as body:
            return None if body is None else b"".join(body[1])

    def _client(self) -> Any:
        return library().HfApi(endpoint=self._endpoint, token=user_token() or False)

    def _require_main(self) -> None:
        if self._revision != "main":
            raise StoreError(f"{self.uri} names a revision, which is for reading only; leave out @{self._revision}")

    def _writable_head(self) -> str:
        self._require_main()
        head = self._head()
        if head is None:
            self._client().create_repo(self._repo, repo_type=self._kind, private=True, exist_ok=True)
            head = hub_client.get(self._api("revision")).json()["sha"]
        return str(head)

    def _staged(self, sources: Mapping[str, Any]) -> list[Addition]:
        """These paths or bytes, ready to commit: the large ones are sent, and the rest are read."""
        operations = [library().CommitOperationAdd(path, source) for path, source in sources.items()]
        if operations:
            # The repo's own .gitignore would keep files from being sent.
            self._client().preupload_lfs_files(
                self._repo, operations, repo_type=self._kind, free_memory=True, gitignore_content="# nothing\n"
            )
        return [addition_of(one) for one in operations]

    def _commit(
        self, title: str, added: Sequence[Addition], deleted: Sequence[str] = (), parent: Optional[str] = None
    ) -> None:
        hub_client.post(self._api("commit"), commit_body(title, added, deleted, parent), CONTENT_TYPE)

    def _wait_turn(self) -> None:
        if self._per_hour > 0:
            self._hurried.wait(book_commit(self._endpoint, self._per_hour, time.time()))


def book_commit(endpoint: str, per_hour: float, now: float) -> float:
    """Take a place among this user's commits from this machine. Returns the seconds to wait for it."""
    name = f"launcher-hub-{os.getuid()}-{hashlib.sha256(endpoint.encode()).hexdigest()[:16]}"
    gap_s = 3600 / per_hour
    descriptor = os.open(os.path.join(tempfile.gettempdir(), name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+") as file:
        wait_for_lock(descriptor, required=True)
        try:
            booked_until = max(now, float(file.read()))
        except ValueError:
            booked_until = now
        file.seek(0)
        file.write(repr(booked_until + gap_s))
        file.truncate()
    return max(0.0, booked_until - now - (BURST - 1) * gap_s)


def _commits_per_hour(default: float) -> float:
    text = os.environ.get("LAUNCHER_HUB_COMMITS_PER_HOUR")
    try:
        return float(text or default)
    except ValueError:
        raise StoreError(f"LAUNCHER_HUB_COMMITS_PER_HOUR must be a number, or 0 for no limit, not {text!r}") from None
