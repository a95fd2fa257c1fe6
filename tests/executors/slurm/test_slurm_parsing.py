"""Reading Slurm's answers, and sharing max_parallel. None of this needs a cluster."""

import pytest

from launcher.executors.slurm.allocation import stop_reason
from launcher.executors.slurm.queue import Job, parse_jobs
from launcher.executors.slurm.script import share
from launcher.executors.slurm.site.facts import parse_fields

TOKEN = "0123456789abcdef"
SCRIPT = f"/a|b/runs/.launcher/slurm/{TOKEN}/job.sh"


def test_only_our_jobs_are_listed():
    text = f"a banner\n7_2|PENDING|Priority|{SCRIPT}\n8|RUNNING|None|/home/other.sh\n9|RUNNING|None|{SCRIPT}\n"
    assert parse_jobs(text) == {(TOKEN, 2): Job("7_2", "PENDING", "Priority"), (TOKEN, 0): Job("9", "RUNNING", "None")}


@pytest.mark.parametrize(("jobs", "chosen"), [(["10|FAILED", "9|PENDING"], "9"), (["10|FAILED", "9|TIMEOUT"], "10")])
def test_of_a_runs_jobs_the_active_one_counts_and_else_the_newest(jobs, chosen):
    for order in (jobs, jobs[::-1]):
        assert parse_jobs("\n".join(f"{job}|None|{SCRIPT}" for job in order))[TOKEN, 0].id == chosen


@pytest.mark.parametrize(
    ("shown", "reason"),
    [
        ("", None),
        ("JobState=RUNNING Restarts=1 PreemptTime=None Comment=x JobState=CANCELLED", None),
        ("JobState=RUNNING Restarts=1 PreemptTime=2025-01-01T00:00:00", "preempted"),
        ("JobState=SIGNALING Restarts=1 PreemptTime=2025-01-01T00:00:00", "preempted"),
        *((f"JobState={state} Restarts=1", None) for state in ("SIGNALING", "STOPPED", "RESIZING", "SUSPENDED")),
        ("JobState=COMPLETING Restarts=2", "preempted"),
        ("JobState=COMPLETING Restarts=1 Reason=TimeLimit", "timeout"),
        ("JobState=COMPLETING Restarts=1 Reason=None", "cancelled"),
        ("JobState=CANCELLED PreemptTime=2025-01-01T00:00:00", "cancelled"),
        ("JobState=NODE_FAIL", "lost"),
    ],
)
def test_why_a_job_is_being_stopped(shown, reason):
    assert stop_reason(parse_fields(shown), 1) == reason


@pytest.mark.parametrize(
    ("ended", "grace_end", "reason"),
    [("00", None, "preempted"), ("30", "30", "preempted"), ("20", "30", "cancelled"), ("05", None, "cancelled")],
)
def test_scancel_during_a_preemptions_grace_is_told_from_its_end(ended, grace_end, reason):
    minute = "2025-01-01T00:00:"
    fields = {"JobState": "COMPLETING", "PreemptTime": f"{minute}00", "EndTime": minute + ended}
    assert stop_reason(fields, 0, grace_end and minute + grace_end) == reason


@pytest.mark.parametrize(
    ("limit", "sizes", "shares"),
    [(None, [5], [None]), (7, [5, 2], [None, None]), (5, [100, 100, 50], [2, 2, 1]), (2, [3, 3, 3], [1, 1, 1])],
)
def test_max_parallel_is_shared_by_size(limit, sizes, shares):
    assert share(limit, sizes) == shares
