"""What runs cost. An unknown price stays unknown."""

from typing import Optional

from launcher.runs.folder import Attempt
from launcher.runs.spec import Resources


def hourly(need: Resources) -> Optional[float]:
    return None if need.price_per_hour is None else need.price_per_hour * max(1, need.gpus) * need.nodes


def used(attempt: Attempt, until: float) -> tuple[float, Optional[float]]:
    """GPU-hours and money, for this attempt and all before it."""
    hours = max(0.0, (attempt.ended or until) - attempt.started) / 3600
    known = attempt.earlier_cost is not None and attempt.hourly is not None
    cost = (attempt.earlier_cost or 0.0) + hours * (attempt.hourly or 0.0)
    return attempt.earlier_gpu_hours + hours * attempt.gpus, cost if known else None


def money(amount: float) -> str:
    """An amount as text: in cents, unless that would show a cost as none."""
    return f"{amount:.2g}" if 0 < amount < 0.01 else f"{amount:.2f}"
