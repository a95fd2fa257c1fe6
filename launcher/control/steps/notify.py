"""Leave a notice beside a launch's runs, for their workers to send."""

import os
from collections.abc import Collection
from dataclasses import replace

from launcher.base.frozen import dataclass
from launcher.control.preflight import Checked
from launcher.host.stages import record
from launcher.host.stages.notices import await_notice
from launcher.runs.folder import RECORDS, REHEARSALS, Code
from launcher.runs.pending import PENDING, Drafts, Each, Node, Pending, PlannedChild, Stage, digest
from launcher.runs.spec import Notify, RunSpec
from launcher.snapshots.relocate import relocated
from launcher.transport import calls

_NOTICES = f"{RECORDS}/notices"


@dataclass(frozen=True)
class Notice:
    spec: RunSpec  # of one of its runs
    pending: Pending

    def begin(self, *, has_news: bool) -> None:
        """Let it be sent, now that the runs are claimed."""
        spec, pending = self.spec, self.pending
        calls.call(spec.tunnel, record.open_notice, spec.results_dir, pending.command, pending.id, has_news)

    def settle(self) -> list[str]:
        """Once the runs have ended, wait until it has been sent. Returns what went wrong."""
        try:
            return calls.call(self.spec.tunnel, await_notice, self.spec.results_dir, self.pending.id)
        except OSError:
            return []  # the workers send it


def leave_for(checked: Checked, ids: list[str], events: Collection[str]) -> Notice | None:
    """The notice of a launch that has these runs, for those of these events that it asks for."""
    own = checked if checked.runs else checked.drafts
    spec = own.runs[0] if own else None
    if not (own and spec and spec.notify) or REHEARSALS in spec.results_dir:
        return None
    notify = replace(spec.notify, events=tuple(event for event in spec.notify.events if event in events))
    children = [child.pending.id for child in checked.children.planned] if checked.children else []
    return _leave(spec, notify, own.batches[0].code, [*ids, *children])


def _leave(spec: RunSpec, notify: Notify, code: Code, ids: list[str]) -> Notice:
    """Write the notice for these runs and pending children. It replaces those for the same runs, or for fewer."""
    calls.forward(spec.tunnel, filter(None, [notify.webhook_env]))
    if spec.tunnel and code.snapshot:  # the project itself is not there
        program = replace(spec.program, kind="command", target=notify.command, workdir=notify.workdir)
        moved = relocated(replace(spec, program=program), code.snapshot).program
        notify = replace(notify, command=moved.target, workdir=moved.workdir)
    name = (spec.origin and spec.origin.family) or spec.name
    pending = Pending(
        f"{_NOTICES}/{PENDING}/{digest(sorted(ids))}", _NOTICES, Stage("notify", Each.SWEEP, allow_failed=1 << 30), "",
        name, spec.cluster.executor, command=os.urandom(8).hex(), notify=notify,
    )  # fmt: skip
    calls.call(spec.tunnel, record.record, spec.results_dir, [PlannedChild(pending, Drafts({}), tuple(map(Node, ids)))])
    return Notice(spec, pending)
