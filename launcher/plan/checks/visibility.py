"""Files and paths that a job in a container, or on the far side, would not see."""

import os
from collections.abc import Iterable

from launcher.base.paths import is_below
from launcher.base.problems import did_you_mean
from launcher.plan.paths import Paths
from launcher.plan.report import Report
from launcher.runs.needs import Need
from launcher.runs.spec import Source

ONLY_PROJECT = "Only the project is sent along. Move it into the project, or copy it to that path on the far side."


def refuse_unmounted(report: Report, unmounted: Iterable[tuple[str, str]], paths: Paths, own: str | None) -> None:
    """Refuse the paths, each given with its key, that are under no mount. `own` is the run's folder, if known."""
    for key, path in unmounted:
        if own and is_below(path, own):
            continue
        if inside := paths.mounted_at(path):
            report.refuse(key, f"{path} is the host's path, which the container does not see. Did you mean {inside}?")
        else:
            fix = "Add ++mount_x=SOURCE:TARGET, or, if it is the image's own, list it in job.unchecked."
            report.refuse(key, f"{path} is under no mount, so the container would not see the host's. {fix}")


def script_configs(
    report: Report, files: tuple[str, ...], paths: Paths, is_opened: bool, source: Source | None
) -> tuple[str, ...]:
    """The script configs as the job sees them. With `is_opened`, it reads them or files beside them."""
    seen = []
    for file in files:
        is_outside = not (is_below(file, paths.project) or (source and is_below(file, source.folder)))
        if paths.is_far and (is_outside or is_opened):
            report.needs.append(Need("file", "job.script_config", file, fix=ONLY_PROJECT if is_outside else ""))
        if paths.is_contained and is_outside and is_opened:
            if not (inside := paths.mounted_at(file)):
                fix = "Move it into the project, or mount its folder."
                report.refuse("job.script_config", f"{file} is under no mount, so the job could not open it. {fix}")
            file = inside or file
        seen.append(file)
    return tuple(seen)


def is_path(need: Need) -> bool:
    """Whether the need names a path, and not a module or a program that is searched for."""
    return need.kind != "module" and (need.kind != "program" or "/" in need.value)


def settle_in_source(report: Report, source: Source) -> None:
    """Check the needs that lie in the source against our checkout. The executing machine may have none yet."""
    left = []
    for need in report.needs:
        path = os.path.normpath(os.path.join(need.workdir or "", need.value))
        if need.kind == "module" and is_below(need.workdir or "", source.folder):
            stem = os.path.join(need.workdir or "", need.value.replace(".", "/"))
            left += [] if os.path.isdir(stem) or os.path.isfile(f"{stem}.py") else [need]
        elif not (is_path(need) and is_below(path, source.folder)):
            left.append(need)
        elif need.kind == "output":
            continue
        elif not os.path.exists(path):
            folder, name = os.path.split(path)
            hint = did_you_mean(name, os.listdir(folder) if os.path.isdir(folder) else ()) or " Correct the path."
            report.refuse(need.key, f"{need.written or name} is not in {source.url} at {source.commit[:12]}.{hint}")
        elif need.kind == "program" and not os.access(path, os.X_OK):
            fix = "Commit it as executable, or name its interpreter in job.command."
            report.refuse(need.key, f"{need.written or need.value} is not executable in {source.url}. {fix}")
        elif need.kind != "path" and os.path.isdir(path) != (need.kind == "dir"):
            kind = "folder" if need.kind == "dir" else "file"
            report.refuse(need.key, f"{need.written or need.value} is not a {kind} in {source.url}. Correct the path.")
    report.needs = left
