"""One point's settings to its RunSpec."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from launcher.config.assemble import PARAMS, Assembled, Assembler, ScriptConfig, locate
from launcher.config.compose import Composition
from launcher.config.interpolate import Resolver
from launcher.config.overrides import Setting
from launcher.config.resolvers import Unresolved
from launcher.config.tuned import device_of
from launcher.config.values import BROKEN, Tree, Verbatim, as_text, dotted, plain, section
from launcher.plan import cloud, formats, identity, lengths, slurm, visibility
from launcher.plan.app_keys import check_keys
from launcher.plan.config_file import ConfigFiles
from launcher.plan.frames import Frame, Frames
from launcher.plan.included import Includes
from launcher.plan.mixture import Mixtures, Place, derived_keys
from launcher.plan.paths import Paths, Scan, is_below
from launcher.plan.points import safe
from launcher.plan.program import changes
from launcher.plan.report import Report, Shared
from launcher.plan.requirements import may_be_installed
from launcher.plan.secrets import LITERAL_TOKEN, refuse_secrets
from launcher.plan.sites import Look, Sites
from launcher.plan.storage import check_input_names
from launcher.plan.tuning import build_tune, tuned_params
from launcher.runs.codec import altered
from launcher.runs.secrets import secret_values
from launcher.runs.spec import Program, RunSpec
from launcher.worker.command import CONFIG

_NONE: Tree = {}
_DECIDE_GPUS = ("gpus", "nodes", "gpu_type")
_CODE_KEYS = ("job.script", "job.module", "job.command", "job.workdir")
_UNFIT = re.compile(r"\$\{run:|[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Planner:
    def __init__(self, composition: Composition, look: Look) -> None:
        self.project, self.context = composition.project, composition.context
        self.composition = composition
        self.assembler = Assembler(composition)
        self._shared = Shared()
        self._mixtures = Mixtures()
        self._includes = Includes(str(self.project))
        self._config_files = ConfigFiles()
        self._secrets = secret_values(os.environ)
        self._sites = Sites(composition, look, self._secrets)
        self._frames = Frames(self._sites, self._secrets)

    @property
    def halt_after(self) -> int | None:
        return self._frames.halt_after

    def plan(self, settings: Sequence[Setting], point: Tree, label: str, report: Report) -> RunSpec:
        """Always gives a spec, so that the run's other checks can go ahead; it is sound if nothing was reported."""
        assembled = self.assembler.assemble(settings, report.problems)
        report.notes += assembled.notes
        written = assembled.tree
        site_key = self._sites.find(written, report)
        site = self._sites[site_key]
        if site.section.rented and "results_dir" not in written:
            lasting = cloud.default_results_dir(site.machine.platform, str(self.project), site.tunnel is not None)
            written = {**written, "results_dir": Verbatim(lasting)} if lasting else written
        choices = written["hydra"]["runtime"]["choices"]
        hardware = section(written, "hardware")
        early = Resolver(written, self.context)
        asked = {key: early.resolve(hardware[key], ("hardware", key)) for key in _DECIDE_GPUS if key in hardware}
        tree = {
            **written,
            "hardware": self._shared(self._sites.facts, report, hardware, asked, site_key, choices.get("hardware")),
        }
        place = _once(functools.partial(self._frames.place, tree, site_key, assembled.source))
        mixture = None
        if written.get("mixture"):
            early_job = Resolver(tree, self.context, job=assembled.job_name)
            settled = self._mixtures.settle(report, written["mixture"], early_job, place)
            written, tree = {**written, "mixture": settled.tree}, {**tree, "mixture": settled.tree}
            mixture = settled.record
        in_texts: list[Scan] = []

        def translate(key: str, path: str) -> str:
            in_texts.append(Scan(place()[0]))
            return in_texts[-1].text(path, key, "")

        resolver = Resolver(tree, self.context, job=assembled.job_name, translate=translate)
        resolved = resolver.resolve(written)
        rest = dict(resolver.spliced(resolved))
        if mixture:  # the frame must not depend on the draw
            rest["mixture"] = {"domains": section(rest, "mixture").get("domains")}
        report.problems += resolver.problems
        job = section(rest, "job")
        raw_params = section(job, "params")
        if job:
            rest["job"] = dict(job)
            rest["job"].pop("tune", None)  # it may refer to params, which the frame must not depend on
            if isinstance(job.get("params"), dict):
                del rest["job"]["params"]
        if "price_per_hour" not in hardware and (price := tree["hardware"].get("price_per_hour")) is not None:
            price = early.resolve(price, ("hardware", "price_per_hour"))
            report.problems += [problem for problem in early.problems if problem.key == "hardware.price_per_hour"]
            if isinstance(rest.get("hardware"), dict | None):
                rest["hardware"] = {**section(rest, "hardware"), "price_per_hour": price}
        del rest["hydra"]
        name, run_name = rest.pop("name"), rest.pop("run_name", None)
        frame = self._shared(self._frames.build, report, rest, site_key, choices.get("storage"), assembled.source)
        if rest.get("mixture") and not (resolver.mixture_users or assembled.mixture_is_default or resolver.problems):
            fix = "Use ${mixture.weights} or ${mixture:blend} in job.params or job.args, or choose no mixture."
            report.refuse("mixture", f"the job {assembled.job_name} never refers to it, so it would do nothing. {fix}")

        program, scan = self._program(report, frame, assembled, raw_params)
        if program.pass_params in ("hydra", "overrides"):
            composed = self._includes.composed(frame, program, assembled.script_config)
            check_keys(report, assembled, program, composed, frame.paths)
        portable = section(resolver.spliced(resolver.portable_form(resolved)), "job") if resolver.unportable else job
        params = plain(section(portable, "params")) if scan.differs or resolver.unportable else program.params
        found = self._identity(report, frame, portable, params, scan, assembled.script_config)
        if frame.job.identity.include:
            found["include"] = identity.included(report, resolver, frame.job.identity.include)
        digest = earlier = identity.hash_of(report, found)
        included = self._includes.find(
            report, frame, program, self._named(frame, scan, assembled), assembled.script_config
        )
        if included.digests:
            found["includes"] = included.digests
        passed = found
        if "params" in found and (scan.has_versions or program.pass_params == "set"):
            passed = {**found, "params": identity.as_passed(found["params"], section(portable, "params"), program)}
        if included.digests or passed is not found:
            digest = identity.hash_of(report, passed)
        for key in (*frame.arguments.tokens, *scan.tokens):
            report.notes.append(f"{key} {LITERAL_TOKEN}")
        if self._secrets:
            own_keys = {"job.params": raw_params, "job.tune": job.get("tune"), "name": name, "run_name": run_name}
            refuse_secrets(report, self._secrets, own_keys)

        spec, tune = frame.spec, None
        if job.get("tune") is not None:
            stored_as = assembled.job_name, _device(resolver)
            named = tuned_params(job["tune"], raw_params)
            tune = self._shared(build_tune, report, job["tune"], named, program.pass_params, spec.resources, *stored_as)
        if "budget" in point:
            report.refuse("budget", "is for the whole sweep, so it cannot be swept. Give one amount.")
        run_name = None if run_name is None else _folder_name(report, "run_name", run_name)
        own = run_name and os.path.join(spec.results_dir, run_name)
        scans = (frame.arguments, scan, *in_texts)
        needs = [need for each in scans for need in each.needs]
        report.needs += [need for need in needs if not is_below(need.value, own)] if own else needs
        if spec.slurm and spec.slurm.setup:
            report.needs = list(filter(slurm.survives_setup, report.needs))
        if spec.requirements:
            report.needs = [need for need in report.needs if not may_be_installed(need)]
        if spec.source:
            visibility.settle_in_source(report, spec.source)
        elif frame.job.source:  # it could not be fetched, so all of the code would seem to be missing
            report.needs = [need for need in report.needs if need.key not in _CODE_KEYS]
        name = self._shared(_folder_name, report, "name", name) or "run"
        if spec.container:
            visibility.refuse_strays(report, [stray for each in scans for stray in each.strays], frame.paths, own)
            formats.check_bound(report, "run_name" if run_name else "name", run_name or name, spec.container.runtime)
        return altered(
            spec,
            name=name,
            label=label or safe(assembled.job_name) or "run",
            hash=digest,
            earlier_hash=None if earlier == digest else earlier,
            included_files=included.files,
            identity=found,
            program=program,
            run_name=run_name,
            point=point,
            slurm=spec.slurm and slurm.named(spec.slurm, site.section.job_name_prefix, name),
            tune=tune,
            mixture=mixture,
            mixture_keys=derived_keys(resolver, found) if mixture else (),
            typed=self.composition.typed if rest.get("mixture") else None,
        )

    def _program(self, report: Report, frame: Frame, assembled: Assembled, written: Tree) -> tuple[Program, Scan]:
        base = frame.spec.program
        scan = Scan(frame.paths, keep_versions=base.pass_params == "flags", uneventful=frame.arguments.uneventful)
        params = scan.value(written, dotted(PARAMS))
        for key, text in scan.unusual:
            formats.check_text(report, key, text)
        check_input_names(report, scan.changed.items(), frame.spec.files)
        files = assembled.script_config.files
        wants_changes = base.pass_params in ("set", "hydra")
        config = base.config
        if frame.writes_config or (scan.changed and CONFIG in repr(scan.changed)):
            config = self._config_files.form(assembled, base.pass_params, tuple(scan.config_files), frame.workdir)
        is_opened = wants_changes or bool(config.includes)
        program = altered(
            base,
            config=config,
            params=params,
            config_files=files and visibility.script_configs(report, files, frame.paths, is_opened, frame.spec.source),
            overrides=changes(report, assembled, written, params, scan, base.pass_params) if wants_changes else _NONE,
        )
        if scan.large:
            lengths.check_params(report, program)
        return program, scan

    def _identity(
        self, report: Report, frame: Frame, portable: Tree, params: Tree, scan: Scan, script_config: ScriptConfig
    ) -> Tree:
        command = {key: portable[key] for key in identity.COMMAND_KEYS if key in portable}
        found = dict(self._shared(self._command_identity, report, command, frame.exclude, frame.job.workdir))
        if params := identity.params_identity(report, params, frame.job, frame.exclude):
            found["params"] = params
        files = frame.files
        if scan.config_files or script_config.unread:
            unread = self._unread(frame, script_config)
            named = self._frames.contents.named(scan.config_files + unread, frame.workdir, frame.exclude)
            files = {**files, **named}
        if files:
            found["files"] = files
        workers = max(frame.spec.resources.gpus, 1) * frame.spec.resources.nodes  # a node without GPUs counts as one
        if workers > 1 and "hardware.gpus" not in frame.exclude:
            found["gpus"] = workers
        return found

    def _unread(self, frame: Frame, config: ScriptConfig) -> list[tuple[str, str, str]]:
        return [("", name, locate(name, self.project, frame.job.workdir, frame.spec.source)) for name in config.unread]

    def _named(self, frame: Frame, scan: Scan, assembled: Assembled) -> tuple[tuple[str, str, str], ...]:
        return (*frame.arguments.config_files, *scan.config_files, *self._unread(frame, assembled.script_config))

    def _command_identity(self, report: Report, command: Tree, exclude: list[str], workdir: str | None) -> Tree:
        return identity.command_identity(report, command, exclude, self.project, workdir)


def _once(place: Place) -> Place:
    """functools.cache takes longer to set up than most points take to plan their paths."""
    found: list[tuple[Paths, str]] = []

    def remembered() -> tuple[Paths, str]:
        if not found:
            found.append(place())
        return found[0]

    return remembered


def _device(resolver: Resolver) -> str:
    try:
        return device_of(resolver.select)
    except Unresolved:  # reported at the hardware's own key
        return "gpu"


def _folder_name(report: Report, key: str, value: Any) -> str | None:
    """`name` is one folder; `run_name` may be several."""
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
