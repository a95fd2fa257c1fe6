"""One point's settings to its RunSpec."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from launcher.base.codec import altered
from launcher.base.frozen import dataclass
from launcher.base.paths import is_below
from launcher.base.secrets import declare_secret, secret_values
from launcher.config.assemble import PARAMS, Assembled, Assembler, locate
from launcher.config.hydra.compose import Composition
from launcher.config.hydra.overrides import Setting
from launcher.config.resolve.interpolate import Resolver
from launcher.config.resolve.resolvers import Unresolved, device_of
from launcher.config.values import BROKEN, Tree, as_text, dotted, plain, section
from launcher.plan import identity
from launcher.plan.checks import formats, lengths, visibility
from launcher.plan.checks.app_keys import check_keys
from launcher.plan.checks.secrets import LITERAL_TOKEN, refuse_secrets
from launcher.plan.included import Includes
from launcher.plan.paths import Scan
from launcher.plan.points import safe_label
from launcher.plan.report import Report, Shared
from launcher.plan.resolution import Located, Resolution, Resolved, chosen
from launcher.plan.sections.config_file import build_config_file, unquoted_keys
from launcher.plan.sections.mixture import derived_keys
from launcher.plan.sections.program import changes
from launcher.plan.sections.storage import check_input_names
from launcher.plan.sections.supervision import check_idle_timeout
from launcher.plan.sections.tuning import build_tune, tuned_params
from launcher.plan.sites import Look, Sites
from launcher.plan.templates import Template, Templates
from launcher.runs.spec import Program, RunSpec, Tune
from launcher.worker.command.arguments import CONFIG

_NONE: Tree = {}
_CODE_KEYS = ("job.script", "job.module", "job.command", "job.workdir")
_UNFIT = re.compile(r"\$\{run:|[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class Identified:
    """What tells a run from others."""

    identity: Tree
    hash: str
    earlier_hash: str | None
    included_files: dict[str, str]


class Planner:
    def __init__(self, composition: Composition, look: Look) -> None:
        self.project, self.context = composition.project, composition.context
        self.composition = composition
        self.assembler = Assembler(composition)
        self._shared = Shared()
        self._includes = Includes(str(self.project))
        self._config_file = functools.cache(build_config_file)  # it asks the disk
        declare_secret(composition.webhook_env)
        self._secrets = secret_values(os.environ)
        self._sites = Sites(composition, look, self._secrets)
        self._templates = Templates(self._sites, self._secrets)
        self._resolution = Resolution(self._sites, self._templates)

    @property
    def halt_after(self) -> int | None:
        return self._templates.halt_after

    def plan(self, settings: Sequence[Setting], point: Tree, label: str, report: Report) -> RunSpec:
        """Plan one point. Even a broken one gets a spec, so that the run's other checks can go ahead."""
        assembled = self.assembler.assemble(settings, report.problems)
        report.notes += assembled.notes
        located = self._resolution.locate(report, assembled.tree)
        resolved = self._resolution.resolve(report, assembled, located)
        template = self._template(report, assembled, located, resolved)
        program, scan = self._program(report, template, assembled, section(resolved.job, "params"))
        identified = self._identify(report, assembled, resolved, template, program, scan)
        self._check_secrets(report, resolved, (*template.arguments.tokens, *scan.tokens))
        tune = self._tune(report, assembled, resolved, template.spec)
        if "budget" in point:
            report.refuse("budget", "is for the whole sweep, so it cannot be swept. Give one amount.")
        name, run_name = self._place(report, resolved, template, scan)
        spec = altered(
            template.spec,
            name=name,
            label=label or safe_label(assembled.job_name) or "run",
            hash=identified.hash,
            earlier_hash=identified.earlier_hash,
            included_files=identified.included_files,
            identity=identified.identity,
            program=program,
            run_name=run_name,
            point=point,
            tune=tune,
            mixture=resolved.mixture,
            mixture_keys=derived_keys(resolved.resolver, identified.identity) if resolved.mixture else (),
            typed=self.composition.typed,
        )
        check_idle_timeout(report, spec, is_child=self._templates.context.after is not None)
        return self._sites[located.site_key].target.named(spec)

    def _template(self, report: Report, assembled: Assembled, located: Located, resolved: Resolved) -> Template:
        common, resolver, storage = resolved.common, resolved.resolver, chosen(located.written, "storage")
        template = self._shared(self._templates.build, report, common, located.site_key, storage, assembled.source)
        if common.get("mixture") and not (resolver.mixture_users or assembled.mixture_is_default or resolver.problems):
            fix = "Use ${mixture.weights} or ${mixture:blend} in job.params or job.args, or choose no mixture."
            report.refuse("mixture", f"the job {assembled.job_name} never refers to it, so it would do nothing. {fix}")
        return template

    def _program(self, report: Report, template: Template, assembled: Assembled, written: Tree) -> tuple[Program, Scan]:
        base = template.spec.program
        scan = Scan(template.paths, keep_versions=base.pass_params == "flags", clean_maps=template.arguments.clean_maps)
        params = scan.value(written, dotted(PARAMS))
        for key, text in scan.unprintable:
            formats.check_text(report, key, text)
        check_input_names(report, scan.changed.items(), template.spec.files)
        files = assembled.script_config.files
        wants_changes = base.pass_params in ("set", "hydra")
        config = base.config
        if template.writes_config or (scan.changed and CONFIG in repr(scan.changed)):
            named = tuple(scan.config_files)
            config = self._config_file(files, unquoted_keys(assembled), base.pass_params, named, template.workdir)
        is_opened = wants_changes or bool(config.includes)
        program = altered(
            base,
            config=config,
            params=params,
            config_files=files
            and visibility.script_configs(report, files, template.paths, is_opened, template.spec.source),
            overrides=changes(report, assembled, written, params, scan, base.pass_params) if wants_changes else _NONE,
        )
        if scan.large:
            lengths.check_params(report, program)
        if program.pass_params in ("hydra", "overrides"):
            composed = self._includes.composed(template, program, assembled.script_config)
            check_keys(report, assembled, program, composed, template.paths)
        return program, scan

    def _identify(
        self, report: Report, assembled: Assembled, resolved: Resolved, template: Template, program: Program, scan: Scan
    ) -> Identified:
        """Hash the job as it would be written on any machine, with the files that it reads."""
        resolver, job, config = resolved.resolver, resolved.job, assembled.script_config
        if resolver.unportable:
            job = section(resolver.spliced(resolver.portable_form(resolved.tree)), "job")
        params = plain(section(job, "params")) if scan.differs or resolver.unportable else program.params
        named = [*scan.config_files]
        for name in config.unread:
            named.append(("", name, locate(name, self.project, template.job.workdir, template.spec.source)))
        found = self._identity(report, template, job, params, named)
        if template.job.identity.include:
            found["include"] = identity.included(report, resolver, template.job.identity.include)
        digest = earlier = identity.hash_of(report, found)
        included = self._includes.find(report, template, program, (*template.arguments.config_files, *named), config)
        if included.digests:
            found["includes"] = included.digests
        passed = found
        if "params" in found and (scan.has_versions or program.pass_params == "set"):
            typed = identity.as_passed(found["params"], section(job, "params"), program, template.exclude)
            passed = {**found, "params": typed}
        if included.digests or passed is not found:
            digest = identity.hash_of(report, passed)
        return Identified(found, digest, None if earlier == digest else earlier, included.files)

    def _identity(
        self, report: Report, template: Template, portable: Tree, params: Tree, named: list[tuple[str, str, str]]
    ) -> Tree:
        command = {key: portable[key] for key in identity.COMMAND_KEYS if key in portable}
        found = dict(self._shared(self._command_identity, report, command, template.exclude, template.job.workdir))
        if params := identity.params_identity(report, params, template.job, template.exclude):
            found["params"] = params
        files = template.files
        if named:
            files = {**files, **self._templates.contents.named(named, template.workdir, template.exclude)}
        if files:
            found["files"] = files
        resources = template.spec.resources
        workers = max(resources.gpus, 1) * resources.nodes  # a node without GPUs counts as one
        if workers > 1 and "hardware.gpus" not in template.exclude:
            found["gpus"] = workers
        return found

    def _command_identity(self, report: Report, command: Tree, exclude: list[str], workdir: str | None) -> Tree:
        return identity.command_identity(command, exclude, self.project, workdir)

    def _check_secrets(self, report: Report, resolved: Resolved, token_keys: Sequence[str]) -> None:
        """Look for secrets in the keys that differ by run. The template has checked the others."""
        for key in token_keys:
            report.notes.append(f"{key} {LITERAL_TOKEN}")
        if self._secrets:
            own = {"job.params": section(resolved.job, "params"), "job.tune": resolved.job.get("tune")}
            refuse_secrets(report, self._secrets, {**own, "name": resolved.name, "run_name": resolved.run_name})

    def _tune(self, report: Report, assembled: Assembled, resolved: Resolved, spec: RunSpec) -> Tune | None:
        if (given := resolved.job.get("tune")) is None:
            return None
        stored_as = assembled.job_name, _device(resolved.resolver)
        named = tuned_params(given, section(resolved.job, "params"))
        return self._shared(build_tune, report, given, named, spec.program.pass_params, spec.resources, *stored_as)

    def _place(self, report: Report, resolved: Resolved, template: Template, scan: Scan) -> tuple[str, str | None]:
        """Give `name` and `run_name`, and settle what must exist outside the run's own folder."""
        spec, scans = template.spec, (template.arguments, scan, *resolved.scans)
        run_name = None if resolved.run_name is None else _folder_name(report, "run_name", resolved.run_name)
        own = run_name and os.path.join(spec.results_dir, run_name)
        needs = [need for each in scans for need in each.needs]
        report.needs += [need for need in needs if not is_below(need.value, own)] if own else needs
        _drop_uncheckable_needs(report, template)
        name = self._shared(_folder_name, report, "name", resolved.name) or "run"
        if spec.container:
            unmounted = [path for each in scans for path in each.unmounted]
            visibility.refuse_unmounted(report, unmounted, template.paths, own)
            formats.check_bound(report, "run_name" if run_name else "name", run_name or name, spec.container.runtime)
        return name, run_name


def _drop_uncheckable_needs(report: Report, template: Template) -> None:
    if template.has_setup:  # lines such as `module load` change what is on PATH and what can be imported
        report.needs = list(filter(visibility.is_path, report.needs))
    if template.spec.requirements:  # they may bring any module or program, but not the Python that installs them
        report.needs = [need for need in report.needs if visibility.is_path(need) or need.key == "job.python"]
    if template.spec.source:
        visibility.settle_in_source(report, template.spec.source)
    elif template.job.source:  # it could not be fetched, so all of the code would seem to be missing
        report.needs = [need for need in report.needs if need.key not in _CODE_KEYS]


def _device(resolver: Resolver) -> str:
    try:
        return device_of(resolver.select)
    except Unresolved:  # reported at the hardware's own key
        return "gpu"


def _folder_name(report: Report, key: str, value: Any) -> str | None:
    """Check and return `name`, which is one folder, or `run_name`, which may be several."""
    if value is BROKEN:
        return None
    text = as_text(value).rstrip("/")
    parts = text.split("/")
    if isinstance(value, dict | list):
        report.refuse(key, "must be text, not a list or a map.")
    elif key == "name" and len(parts) > 1:
        report.refuse(key, f"{text!r} holds a /. For a folder of your choice, use run_name or results_dir.")
    elif any(part in ("", ".", "..") or part.startswith(".launcher") for part in parts):
        report.refuse(key, f"{text!r} must name a folder below results_dir, with no .., no .launcher and no leading /.")
    elif any(part.startswith(".") for part in parts):
        report.refuse(key, f"{text!r} would be a hidden folder, which is never listed. Put a letter before the dot.")
    elif _UNFIT.search(text) or any(len(part.encode()) > 255 for part in parts):
        report.refuse(key, f"{text[:80]!r} cannot name a folder. Use up to 255 bytes of fixed, printable text.")
    else:
        return text
    return None
