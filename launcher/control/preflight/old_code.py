"""Tell whether runs of the first release, which recorded no id, ran today's code."""

import contextlib
import os
from collections.abc import Iterator

from launcher.host.code_changes import Freshness
from launcher.host.decision import Decision
from launcher.runs.folder import Code
from launcher.runs.spec import RunSpec
from launcher.snapshots import kept_code
from launcher.snapshots.fingerprint import git
from launcher.snapshots.versions import Version, entry_of, text_digest
from launcher.transport.calls import call


def old_verdicts(
    specs: list[RunSpec], decisions: list[Decision], today: Code, versions: dict[str, Version]
) -> Iterator[tuple[str, str, Freshness]]:
    """What can be proved about the code of such runs, as Code.old_verdicts holds it."""
    asked = {
        (one.code.shown_id, entry_of(spec)): (spec, one.code)
        for spec, one in zip(specs, decisions, strict=False)
        if one.code and not one.code.id and not spec.source
    }
    for (old_id, entry), (spec, old) in asked.items():
        now = versions[entry].digests
        then = _digests_then(old, today, spec, versions[entry])
        if any(digest != now[name] for name, digest in then.items()):
            yield old_id, versions[entry].id, Freshness.STALE
        elif then and then == now:
            yield old_id, versions[entry].id, Freshness.FRESH


def _digests_then(old: Code, today: Code, spec: RunSpec, version: Version) -> dict[str, str]:
    """The digests that today's files had at that launch, as far as its snapshot, its digest or its commit tell."""
    names, root, found = list(version.digests), version.root, {}
    if old.snapshot:
        with contextlib.suppress(OSError):
            copies = call(spec.tunnel, kept_code.copies_in, old.snapshot, names)
            found = {name: text_digest(text) for name, text in copies.items()}
    if old.digest == today.digest:  # it covers the commit, the edits of tracked files, and the scripts
        covered = os.fsdecode(git(root, "ls-files", "-z") or b"").split("\0") if old.commit else []
        covered += [os.path.relpath(spec.program.target[0], root)] if spec.program.kind == "script" else []
        return {**{name: version.digests[name] for name in covered if name in version.digests}, **found}
    if old.commit and old.dirty is False:
        edited = git(root, "diff", "--no-ext-diff", "--no-renames", "--name-only", "--relative", "-z", old.commit, "--")
        changed = set(os.fsdecode(edited or b"").split("\0"))
        for name in kept_code.committed_files(root, old.commit).keys() & set(names) - found.keys():
            if edited is not None and name not in changed:
                found[name] = version.digests[name]
            elif (text := kept_code.committed_text(root, old.commit, name)) is not None:
                found[name] = text_digest(text)
    return found
