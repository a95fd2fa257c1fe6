"""Advancing a contest that its command did not finish entering."""

import pytest
from control.test_early_stopping import POOL, RULE, SAVING, outcomes, trainer
from harness import until


@pytest.mark.parametrize("last", ["level-2", "level-3"])
def test_wait_mends_a_command_that_died_while_entering_its_runs(project, last):
    job = (trainer(project, **SAVING), *POOL, *RULE, "-m")
    assert outcomes(project.json(*job, "job.params.level=1,2")) == {1: ("completed", 9), 2: ("stopped", 1)}
    dies = f"""
        import os
        from launcher.runs.contest import Contest

        enter = Contest.enter
        Contest.enter = lambda contest, key, one: os._exit(9) if {last!r} in one.id else enter(contest, key, one)
    """
    site = project.write("../site/sitecustomize.py", dies).parent
    project.run(*job, "job.params.level=1,2,3,4", env={"PYTHONPATH": str(site)}, code=9)
    assert [run["cause"] for run in project.status()] == [None, "paused"]

    waiting = project.start("wait")
    until(lambda: waiting.poll() is not None)
    assert outcomes(project.status()) == {1: ("completed", 9), 2: ("stopped", 3)}

    runs = project.json(*job, "job.params.level=1,2,3,4")
    assert outcomes(runs) == {1: ("completed", 9), 2: ("stopped", 3), 3: ("stopped", 1), 4: ("stopped", 1)}
