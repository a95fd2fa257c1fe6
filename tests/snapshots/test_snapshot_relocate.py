import pytest

from launcher.runs.spec import Environment, Program, RunSpec
from launcher.snapshots.relocate import relocated


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for top in ("live", "snap"):
        for name in ("src/pkg", "my conf", "runs"):
            (tmp_path / top / name).mkdir(parents=True)
    (tmp_path / "live/data").mkdir()
    (tmp_path / "snap/data").symlink_to(tmp_path / "live/data")
    return str(tmp_path / "live"), str(tmp_path / "snap")


def spec_in(live, env=None, **program):
    made = Program("script", (f"{live}/src",), live, **program)
    return RunSpec("n", f"{live}/runs", "l", "h", {}, made, environment=Environment(env or {}), project=live)


@pytest.mark.parametrize(
    "text", ["{}", "{}/src", "--a={}/my conf", "{0}/src:{0}/src/pkg", "cd {0} && ls '{0}/src' -l", "[{0}/src,{0}]"]
)
def test_held_paths_move(folders, text):
    live, snap = folders
    given, wanted = text.format(live), text.format(snap)
    moved = relocated(spec_in(live, {"A": given}, args=(given,), params={"a": [{"b": given}, 1]}), snap)
    assert (moved.program.args, moved.program.params) == ((wanted,), {"a": [{"b": wanted}, 1]})
    assert (moved.program.workdir, moved.program.target) == (snap, (f"{snap}/src",))
    assert moved.environment.values == {"A": wanted}


@pytest.mark.parametrize("text", ["{}/runs", "{}/data", "{}/new", "{}2/src", "/x{}/src", "{}/../live2", "{} copy/src"])
def test_other_paths_stay(folders, text):
    live, snap = folders
    assert relocated(spec_in(live, args=(text.format(live),)), snap).program.args == (text.format(live),)


def test_a_snapshot_that_is_yet_to_be_taken(folders):
    live, snap = folders
    moved = relocated(spec_in(live, args=(f"{live}/src", f"{live}/new")), f"{snap}2")
    assert moved.program.args == (f"{snap}2/src", f"{live}/new")


@pytest.mark.parametrize("finder", [False, True])
def test_an_editable_install_imports_from_the_snapshot(folders, tmp_path, monkeypatch, finder):
    live, snap = folders
    site = tmp_path / "live/.venv/lib/python3.11/site-packages"
    site.mkdir(parents=True)
    (site / "pkg.pth").write_text("import __editable___pkg_finder; pass" if finder else f"{live}/src\n")
    (site / "__editable___pkg_finder.py").write_text(f"MAPPING: dict[str, str] = {{'pkg': '{live}/src/pkg'}}\n")
    monkeypatch.setenv("PYTHONPATH", f"/elsewhere:{live}")
    assert relocated(spec_in(live), snap).environment.values == {"PYTHONPATH": f"/elsewhere:{snap}:{snap}/src"}
