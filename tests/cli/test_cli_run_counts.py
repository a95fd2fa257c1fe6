from dataclasses import replace

from launcher.cli.display.run_counts import RunCounts
from launcher.runs.status import RunStatus


def test_the_census_follows_changes(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 100.0)
    runs = [RunStatus(str(index), "/runs", "pending") for index in range(6)]
    counts = RunCounts(runs)
    assert [run.id for run in counts.most_relevant(3)] == ["0", "1", "2"]
    runs[0] = replace(runs[0], state="completed", started=0.0, ended=10.0)
    runs[4] = replace(runs[4], state="failed")
    runs[5] = replace(runs[5], state="running", started=96.0)
    counts.note([0, 4, 5, 0])
    assert [run.id for run in counts.most_relevant(3)] == ["1", "4", "5"]
    assert counts.progress().startswith("1 completed, 1 running, 3 pending, 1 failed; ")
    assert counts.time_left() == 36.0
