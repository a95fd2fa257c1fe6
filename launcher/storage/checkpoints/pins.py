"""Marks that keep a run's forked checkpoints in its store: empty files in `forked/`, beside `checkpoints/`."""

import posixpath
from collections.abc import Collection
from typing import Optional

from launcher.storage.checkpoints.stored_checkpoints import Stored
from launcher.storage.stores.protocol import Store


def pin(store: Store, prefix: str, step: Optional[int], modified_ns: int) -> None:
    """Keep a checkpoint below `prefix` from being pruned, whether or not it has arrived yet."""
    if _mark(step, modified_ns) not in read_pins(store, prefix):
        store.write({f"{_folder(prefix)}/{_mark(step, modified_ns)}": b""})


def read_pins(store: Store, prefix: str) -> frozenset[str]:
    return frozenset(store.children(_folder(prefix)))


def is_pinned(stored: Stored, pins: Collection[str]) -> bool:
    return stored.complete and _mark(stored.step, stored.modified_ns) in pins


def _folder(prefix: str) -> str:
    return posixpath.join(posixpath.dirname(prefix), "forked")


def _mark(step: Optional[int], modified_ns: int) -> str:
    """The name of a pin. A checkpoint without a step is overwritten, so its version is known by its time."""
    return f"saved-{modified_ns}" if step is None else f"step-{step}"
