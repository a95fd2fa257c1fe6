"""The `${name:...}` forms that need no more of a point than its keys."""

import json
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

from launcher.base.problems import did_you_mean
from launcher.base.secrets import is_secret
from launcher.config.resolve.context import After, Context
from launcher.config.values import BROKEN, MISSING, Keys, Tree, as_text, below, dotted, flattened, plain
from launcher.runs.spec import AFTER_VALUES, RUN_VALUES

BLEND = "${mixture:blend}"  # a mixture in Megatron's form, "weight path weight path"
TUNED_FIELDS = ("batch_size", "num_workers")  # what `launcher tune` stores for a job on a device
_OURS = ("run", "after", "mixture", "by_hardware", "tuned", "times")
_STOCK = ("oc.env", "oc.select", "oc.decode", "now", "hydra")


class Unresolved(Exception):
    """A `${...}` has no value. Without a message, the cause is reported at another key."""


def exposed(secret: str) -> Unresolved:
    fix = f"Add {secret} to cluster.env_vars, and read it from the environment in the job."
    return Unresolved(f"{secret} is a secret, and here it would be written to files and command lines. {fix}")


def check_run_values(text: str) -> None:
    """Raise Unresolved for a wrong `${run:...}` in text that is otherwise left to the job."""
    for name in re.findall(r"\$\{run:([^${}]*)\}", text):
        run_value(name)


def run_value(name: str) -> str:
    if variable := re.fullmatch(r"env\.([A-Za-z_]\w*)", name, re.ASCII):
        if is_secret(variable[1]):
            raise exposed(variable[1])
    elif name not in RUN_VALUES and not name.startswith("input."):  # the planner knows the inputs' names
        hint = did_you_mean(name, RUN_VALUES) or f" There are {', '.join(RUN_VALUES)}, input.NAME and env.NAME."
        hint = f" Did you mean input.{name[7:]}?" if name.startswith("inputs.") else hint
        raise Unresolved(f"${{run:{name}}} is not a run value.{hint}")
    return f"${{run:{name}}}"


def after_value(name: str, after: After | None, portable: bool) -> Any:
    """A parent's param, or else the run value that stands for `${after:NAME}` until the parent has ended."""
    text, (kind, _, key) = f"${{after:{name}}}", name.partition(".")
    if name not in AFTER_VALUES and not (kind in ("params", "metrics") and key):
        hint = did_you_mean(name, AFTER_VALUES) or f" There are {', '.join(AFTER_VALUES)}, params.KEY and metrics.NAME."
        raise Unresolved(f"{text} is not a value of a parent.{hint}")
    if after is None:
        raise Unresolved(f"{text} has a value only in a stage, or with `launcher after`. Give this key a value.")
    if after.params is None and name != "runs_file":
        raise Unresolved(f"{text} is of one parent, but `each: sweep` has many. Use ${{after:runs_file}}.")
    after.used.add(kind)
    if kind != "params" or after.params is None:
        return f"${{run:after.{name}}}"
    params = {**dict(flattened(after.params)), **after.params}
    if (value := params.get(key, below(after.params, key.split(".")))) is None and key not in params:
        raise Unresolved(f"{text} is no param of the parent.{did_you_mean(key, params)}")
    return text if portable else value  # it may hold a path of this machine


def times(args: tuple[Any, ...]) -> int | float:
    """The product of two numbers. A whole one is an int, since it may be a number of steps."""
    if len(args) != 2 or not all(isinstance(each, int | float) and not isinstance(each, bool) for each in args):
        given = ",".join(map(str, args))
        raise Unresolved(f"${{times:{given}}} needs two numbers that are known at launch, as in ${{times:2,400}}.")
    product: int | float = args[0] * args[1]
    if isinstance(product, int):
        return product
    product = float(f"{product:.15g}")  # 1.1 x 400 is 440, not 440.00000000000006
    return int(product) if product.is_integer() else product


def blend_parts(domains: Any, weights: Any) -> list[tuple[str, Any, str]]:
    """Name, weight and path of each domain that has a weight. Raises ValueError, with no text if others report it."""
    if not (isinstance(domains, dict) and isinstance(weights, dict)):
        raise ValueError
    found = []
    for name, domain in domains.items():
        path = domain.get("path") if isinstance(domain, dict) else None
        listed = path if isinstance(path, list) else [path]
        if not (weight := plain(weights.get(name))):
            continue
        if not path or path is BROKEN:
            raise ValueError
        if len(listed) > 1:
            raise ValueError(f"{BLEND} takes one path a domain, and {name} has {len(listed)}. Make each a domain.")
        found.append((name, weight, as_text(listed[0])))
    return found


def device_of(select: Callable[[str], Any]) -> str:
    """What a tuned result is stored under. `select` gives a resolved key, with the machine's facts filled in."""
    for key in ("preset", "gpu_name", "gpu_type"):
        if name := select(f"hardware.{key}"):
            return as_text(name)
    return "cpu" if as_text(select("hardware.gpus")) == "0" else "gpu"


def tune_command(choices: Tree, at: Keys, field: str) -> str:
    """The command that tunes the job. It gives the key at `at` a value, or it would be refused for the same reason."""
    words = [f"job={choices.get('job') or 'script'}"]
    for group, usual in (("cluster", "local"), ("hardware", "auto")):
        if choices.get(group) not in (None, usual):
            words.append(f"{group}={choices[group]}")
    return f"launcher tune {' '.join(words)} {dotted(at)}={1 if field == 'batch_size' else 0}"


def hydra_value(key: str, context: Context) -> Any:
    value = OmegaConf.select(context.hydra, key, default=MISSING)
    if value == MISSING or key.startswith(("job.override_dirname", "overrides", "run.", "sweep.")):
        raise Unresolved(f"${{hydra:{key}}} has no value here. Use ${{run:dir}} or ${{run:id}}.")
    return _container(value)


def by_hardware(args: tuple[Any, ...], context: Context, select: Callable[[str], Any], portable: bool) -> Any:
    if len(args) != 1 or not isinstance(args[0], dict):
        raise Unresolved("by_hardware takes one map. Write ${by_hardware:{a100:64,t4:8,default:16}}.")
    values = {str(name): value for name, value in args[0].items()}
    known = [*context.presets(), "default"]
    for name in values:
        if name not in known:
            hint = did_you_mean(name, known) or f" There are {', '.join(known)}."
            raise Unresolved(f"by_hardware names {name}, which is no preset in conf/hardware.{hint}")
    preset = select("hardware.preset")
    if portable or preset == "${hardware.preset}":  # the latter when a config is only shown
        return f"${{by_hardware:{json.dumps(values, sort_keys=True, separators=(',', ':'), default=str)}}}"
    if str(preset) not in values and "default" not in values:
        raise Unresolved(f"by_hardware has no value for {preset or 'this machine'}. Add default:VALUE.")
    return values.get(str(preset), values.get("default"))


def by_omegaconf(name: str, args: tuple[Any, ...], context: Context, tree: Tree) -> Any:
    if not OmegaConf.has_resolver(name):
        hint = did_you_mean(name, _OURS + _STOCK) or " If the job resolves it, write \\${ to pass it on."
        raise Unresolved(f"${{{name}:...}} is not a known resolver.{hint}")
    call = f"${{{name}:{','.join(f'${{_args.{index}}}' for index in range(len(args)))}}}"
    memo = repr((name, args))
    if memo in context.results:
        return context.results[memo]
    pure = name in ("oc.decode", "oc.create", "python_version") and "${" not in memo
    config = OmegaConf.create({**({} if pure else plain(tree)), "_args": list(args), "_call": call})
    value = _container(config["_call"])
    if pure:
        context.results[memo] = value
    return value


def _container(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
