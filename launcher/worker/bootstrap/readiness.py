"""Get a bare machine ready for a job: its source, and its requirements."""

import os
from dataclasses import replace
from typing import Callable

from launcher.base.paths import is_below
from launcher.base.tool_cache import is_built, note_use
from launcher.runs.spec import Mount, RunSpec


def made_ready(spec: RunSpec, say: Callable[[str], None]) -> RunSpec:
    """Fetch the source, install the requirements, and return the spec that uses them. Raises OSError."""
    if spec.source:
        from launcher.transport import git

        url, commit = spec.source.url, spec.source.commit
        say(f"{'using' if is_built(git.checkout_path(url, commit)) else 'fetching'} {url} at {commit[:12]}")
        spec = in_checkout(spec, git.check_out(url, commit))
    if spec.requirements:
        from launcher.worker.bootstrap import venvs

        env, workdir = _variables(spec), spec.program.workdir
        venv = venvs.find_venv(spec.program.python, spec.requirements, workdir, env)
        note_use(venv.folder)
        if not is_built(venv.folder):
            say(f"installing job.requirements into {venv.folder}")
            venvs.install(venv, spec.requirements, workdir, env)
        spec = _in_venv(spec, venv.folder)
    return spec


def as_if_ready(spec: RunSpec) -> RunSpec:
    """What `made_ready` would give. Writes nothing."""
    if spec.source:
        from launcher.transport import git

        spec = in_checkout(spec, git.checkout_path(spec.source.url, spec.source.commit))
    if spec.requirements:
        from launcher.worker.bootstrap import venvs

        try:
            venv = venvs.find_venv(spec.program.python, spec.requirements, spec.program.workdir, _variables(spec))
        except OSError:
            return spec  # the interpreter has a check of its own
        spec = _in_venv(spec, venv.folder)
    return spec


def in_checkout(spec: RunSpec, folder: str) -> RunSpec:
    """The spec with its paths moved from the launching machine's checkout to `folder`."""
    assert spec.source
    planned, program, given = spec.source.folder, spec.program, spec.environment

    def moved(path: str) -> str:
        return folder + path[len(planned) :] if is_below(path, planned) else path

    program = replace(
        program,
        workdir=moved(program.workdir),
        target=tuple(map(moved, program.target)),
        config_files=tuple(map(moved, program.config_files)),
    )
    if spec.container:
        given = replace(given, mounts=(*given.mounts, Mount(folder, folder)))
    return replace(spec, program=program, environment=given, source=replace(spec.source, folder=folder))


def _in_venv(spec: RunSpec, folder: str) -> RunSpec:
    """The spec with the environment activated, for shell scripts and commands too."""
    active = {"PATH": f"{folder}/bin:{_variables(spec).get('PATH', os.defpath)}", "VIRTUAL_ENV": folder}
    program = replace(spec.program, python=f"{folder}/bin/python")
    return replace(spec, program=program, environment=spec.environment.with_values(active))


def _variables(spec: RunSpec) -> dict[str, str]:
    """The inherited variables with the job's own over them, so that pip can be set up in job.env."""
    given = spec.environment
    fixed = {name: value for name, value in given.values.items() if "${run:" not in value}
    forwarded = {name: os.environ[source] for name, source in given.forwarded.items() if os.environ.get(source)}
    return {**os.environ, **fixed, **forwarded}
