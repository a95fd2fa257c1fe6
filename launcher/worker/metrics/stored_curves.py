"""A run's thinned curves in its store, so that a report need not download every metric line."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.base import records
from launcher.runs.folder import RunFolder
from launcher.runs.spec import Reporting
from launcher.storage.stores.common import join
from launcher.storage.stores.protocol import Store
from launcher.worker.metrics import curves
from launcher.worker.metrics.collect import HISTORIES
from launcher.worker.metrics.curves import Curve

FILE = "curves.json"


@dataclass(frozen=True)
class _Curves:
    names: list[str]  # those that were looked for
    reported: list[str]
    curves: list[Curve]


def encoded(folder: RunFolder, reporting: Reporting, reported: Sequence[str]) -> bytes:
    names = curves.loss_like(reported, [reporting.objective.metric] if reporting.objective else [])
    found = curves.of_folder(folder, reporting, names, curves.MOST_POINTS) if names else []
    return records.encoded(_Curves(names, list(reported), found))


def read(store: Store, prefix: str, names: Sequence[str], points: int) -> list[Curve]:
    """The stored curves of these names. What the summary lacks is looked for in the whole metrics files."""
    key = join(prefix, FILE)
    summary = records.parse(store.read(key), _Curves, f"{store.uri}/{key}")
    found = [curves.thinned(curve, points) for curve in summary.curves if curve.metric in names] if summary else []
    lacking = [name for name in names if not summary or (name in summary.reported and name not in summary.names)]
    if not lacking:
        return found
    with tempfile.TemporaryDirectory() as scratch:
        items = [item for name in HISTORIES for item in store.items(join(prefix, name))]
        paths = [os.path.join(scratch, f"{index}.jsonl") for index in range(len(items))]
        store.download(items, paths)
        return found + curves.read(paths, lacking, points)
