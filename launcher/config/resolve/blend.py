"""`${mixture:blend}`: a mixture in Megatron's form, "weight path weight path"."""

from typing import Any

from launcher.config.values import BROKEN, as_text, plain

BLEND = "${mixture:blend}"


def pairs(domains: Any, weights: Any) -> list[tuple[str, Any, str]]:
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
