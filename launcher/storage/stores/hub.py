"""A folder in a repo on the Hugging Face Hub. Every write is one commit."""

import os
import posixpath
import random
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Optional

from launcher.storage.stores.common import checked, folder_key, high_water, workers
from launcher.storage.stores.hub_client import LOG_IN, get, may, status_of, user_token
from launcher.storage.stores.hub_commit import Addition
from launcher.storage.stores.hub_repo import HubRepo
from launcher.storage.stores.partial import kept_bytes, write_from
from launcher.storage.stores.protocol import Item, Progress, Seal, Store, StoreError

RACES = 30


class HubStore(HubRepo, Store):
    def check(self, *, write: bool) -> None:
        if write:
            self._require_main()
            if not user_token():
                raise StoreError(f"writing to {self.uri} needs a token with write access: {LOG_IN}")
            who = self._try(self._whoami)
            if not may(who, self._repo, write=True):
                raise StoreError(
                    f"the token of {who['name']} is read-only for {self._repo}; make one with write access to it at "
                    f"{self._endpoint}/settings/tokens, and {LOG_IN}"
                )
        self._try(self._head)

    def children(self, prefix: str) -> list[str]:
        rows = self._try(lambda: self._tree(self._path(prefix), recursive=False))
        return sorted(posixpath.basename(row["path"]) for row in rows)

    def items(self, prefix: str) -> list[Item]:
        path = self._path(prefix)
        rows = self._try(lambda: self._tree(path, recursive=True) or self._files_among([path]))
        found = [
            Item(self._key_of(row["path"]), row["size"], row["oid"], (row.get("lfs") or {}).get("oid"))
            for row in rows
            if row["type"] == "file"
        ]
        return sorted(found, key=lambda item: item.key)

    def read(self, key: str) -> Optional[bytes]:
        return self._try(lambda: self._read(self._path(checked(key)), self._revision))

    def create(self, key: str, data: bytes) -> bool:
        path, sent = self._path(checked(key)), False

        def attempt() -> bool:
            nonlocal sent
            for race in range(RACES):
                head = self._writable_head()
                existing = self._read(path, head)
                if existing is not None:
                    return existing == data  # ours, if an answer was lost
                if not sent:
                    self._wait_turn()
                    sent = True
                try:
                    self._commit(f"Create {path}", self._staged({path: data}), parent=head)
                    return True
                except Exception as error:
                    if status_of(error) not in (409, 412):
                        raise
                time.sleep(random.uniform(0, min(2.0, 0.05 * (race + 1))))
            raise StoreError(f"could not create {key} in {self.uri}: other commits got in first {RACES} times")

        return self._try(attempt)

    def write(self, small: Mapping[str, bytes]) -> None:
        if small:
            self.upload({}, lambda _: small)

    def upload(
        self, files: Mapping[str, str], seal: Seal, progress: Optional[Progress] = None, *, delete: Sequence[str] = ()
    ) -> None:
        sources = {self._path(checked(key)): path for key, path in files.items()}
        unwanted = [self._path(checked(key)) for key in delete]
        self._try(self._writable_head)
        additions = self._try(lambda: self._staged(sources))
        if progress:
            progress(sum(one.size for one in additions))
        hashes = {one.path: one.sha256 for one in additions}
        small = seal({key: hashes[self._path(checked(key))] for key in files})
        last = {self._path(checked(key)): data for key, data in small.items()}
        unwanted = [path for path in unwanted if path not in sources and path not in last]
        if not (sources or last or self._try(lambda: self._files_among(unwanted))):
            return
        self._wait_turn()
        additions += self._try(lambda: self._staged(last))
        self._commit_once(additions, unwanted)

    def download(
        self, items: Sequence[Item], paths: Sequence[str], progress: Optional[Progress] = None, *, resume: bool = False
    ) -> list[Optional[str]]:
        def one(item: Item, path: str) -> Optional[str]:
            source, reached, is_ours = self._path(item.key), high_water(report), resume

            def fetch(start: int) -> Optional[str]:
                nonlocal is_ours
                if 0 < start == item.size:
                    return write_from(path, start, (), reached)
                with self._stream(source, self._revision, start) as body:
                    if body is None:
                        return None
                    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
                    is_ours = True
                    return write_from(path, *body, reached)

            def attempt() -> Optional[str]:
                # Only a digest shows that two answers were of one version, and the Hub has one for every large file.
                start = kept_bytes(path) if is_ours and item.sha256 else 0
                if 0 < start <= item.size:
                    try:
                        if fetch(start) == item.sha256:
                            return item.sha256
                    except Exception as error:
                        if status_of(error) != 416:
                            raise
                return fetch(0)

            return self._try(attempt)

        with workers(progress) as (pool, report):
            return list(pool.map(one, items, paths))

    def delete(self, keys: Sequence[str]) -> None:
        paths = [self._path(checked(key)) for key in keys]
        self._require_main()
        if self._try(lambda: self._files_among(paths)):
            self._wait_turn()
            self._commit_once([], paths)

    def _key_of(self, path: str) -> str:
        return folder_key(path[len(self._root) :].lstrip("/"))

    def _commit_once(self, added: Sequence[Addition], unwanted: Sequence[str]) -> None:
        """Add and delete files in one commit. A mark in its title tells, after a lost answer, whether it landed."""
        mark, sent = uuid.uuid4().hex[:12], False

        def attempt() -> None:
            nonlocal sent
            if sent and any(mark in row["title"] for row in get(self._api("commits")).json()):
                return
            for left in reversed(range(RACES)):
                # The Hub refuses a whole commit that deletes an absent file.
                present = [row["path"] for row in self._files_among(unwanted)]
                if not (added or present):
                    return
                verb, paths = ("Write", [one.path for one in added]) if added else ("Delete", present)
                sent = True
                try:
                    return self._commit(f"{verb} {posixpath.commonpath(paths) or 'files'} ({mark})", added, present)
                except Exception as error:
                    if status_of(error) != 404 or not (present and left):
                        raise

        self._try(attempt)
