"""The names of `stages.after` that the command line imports from here."""

from launcher.plan.stages.after import Chosen, plan_after

__all__ = ["Chosen", "plan_after"]
