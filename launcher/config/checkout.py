"""job.source: pinned to a commit and fetched at planning, because the job's script configs may be in it."""

import os
import re
from pathlib import Path
from typing import Any

from launcher.base.problems import Problem
from launcher.base.secrets import masked
from launcher.config import schema
from launcher.config.check import check
from launcher.runs.spec import Source
from launcher.transport import git

_HUB_REPO = re.compile(r"hf://((datasets|spaces)/)?[\w.-]+/[\w.-]+")
_CREDENTIALS = re.compile(r"https?://[^/]*@|[^/]*://[^/@]*:[^/]*@|[^/@:]+:[^/@]*@|.*://.*\?", re.I)


def fetch_source(given: Any, project: Path) -> tuple[Source | None, list[Problem]]:
    """Pin job.source to a commit and check it out. What is wrong with the shape of `given` is left to the schema."""
    wrong: list[Problem] = []
    source = check(schema.Source, given, "job.source", wrong)
    url, revision = (source.url or "").rstrip("/"), source.revision
    if wrong:
        return None, []
    if mistake := _mistake(url):
        return None, [Problem("job.source.url", mistake)]
    if ":" not in url.partition("/")[0]:
        url = os.path.normpath(os.path.join(project, os.path.expanduser(url)))
    try:
        commit = git.find_commit(url, revision)
    except LookupError as error:
        return None, [Problem("job.source.revision", str(error))]
    except OSError as error:
        access = "export HF_TOKEN" if url.startswith("hf://") else "give git an ssh key or a credential helper"
        return None, [
            Problem("job.source.url", f"cannot read {url}. Correct it, or if it is private, {access}. {error}")
        ]
    try:
        return Source(url, commit, git.check_out(url, commit)), []
    except OSError as error:
        fix = "Check job.source.revision, and that LAUNCHER_CACHE_DIR or ~/.cache is writable."
        return None, [Problem("job.source", f"cannot fetch {commit} of {url}. {fix} {error}")]


def _mistake(url: str) -> str | None:
    forms = "Give a git URL, hf://owner/repo or a repository's folder."
    if not url:
        return f"is not set. {forms}"
    if _CREDENTIALS.match(url) or masked(url) != url:
        return "holds credentials. Remove them; export HF_TOKEN for the Hub, or use an ssh key or a credential helper."
    scheme, is_url, _ = url.partition("://")
    if url.startswith("hf://buckets/"):
        return f"{url} is a bucket, not a repository. {forms} Buckets serve as s3://, through the Hub's S3 gateway."
    if scheme == "hf" and not _HUB_REPO.fullmatch(url):
        return f"{url} is not a whole repository. Write hf://owner/repo, with any revision in job.source.revision."
    is_unknown = is_url and scheme not in ("hf", "https", "http", "ssh", "git", "file")
    if is_unknown or re.match(r"-|\w+::", url) or "${run:" in url or not url.isprintable():
        return f"{url!r} is not a repository's address. {forms}"
    return None
