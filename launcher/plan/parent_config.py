"""The name of `stages.parent_config` that the command line imports from here."""

from launcher.plan.stages.parent_config import overrides_of

__all__ = ["overrides_of"]
