"""`${hardware.preset}`, and what a preset adds to the facts of a machine."""

from launcher.config.hydra.compose import Composition
from launcher.config.hydra.overrides import Setting
from launcher.config.values import Tree, section
from launcher.hardware.facts import Gpu
from launcher.hardware.models import preset_of, stated_memory


def with_preset(composition: Composition, filled: Tree, written: Tree, option: str | None, gpu: Gpu | None) -> Tree:
    """Add the preset to `filled`, the hardware with the machine's facts. `gpu` is the least card a run may get."""
    if option not in (None, "auto"):
        return {**filled, "preset": written.get("preset") or option}
    preset = written.get("preset") or ("cpu" if filled.get("gpus") == 0 else None)
    if not preset and gpu and not gpu.id.startswith("MIG-"):
        preset = preset_of(gpu.name, composition.context.presets())
    filled = {**filled, "preset": preset}
    if filled.get("gpus") == 0 or preset not in composition.context.presets():
        return filled
    values = section(composition.base([Setting("", "hardware", preset)]).tree, "hardware")
    filled.setdefault("price_per_hour", values.get("price_per_hour"))
    if gpu and None in (gpu.memory_bytes, gpu.bf16):
        filled["vram"] = filled["vram"] or stated_memory(gpu.name) or values.get("vram")
        if gpu.bf16 is None and written.get("precision") is None:
            filled["precision"] = values.get("precision") or filled["precision"]
    return filled
