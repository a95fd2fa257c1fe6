"""Durations and sizes. Both raise ValueError with a message for the user."""

import re

_SECONDS = {
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    "ms": 0.001,
}
_NUMBER = r"\d{1,15}(?:\.\d+)?"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def seconds(text: str) -> float:
    word = text.strip().lower()
    if word == "0":
        return 0.0
    if re.fullmatch(_NUMBER, word):
        raise ValueError(f"{text} has no unit, and could be seconds or minutes. Write {word}s or {word}m.")
    if match := re.fullmatch(r"(\d{1,9}):(\d\d?)", word):
        first, second = int(match[1]), int(match[2])
        raise ValueError(f"{text} could be hours or minutes. Write {first}h{second}m or {first}m{second}s.")
    with_days = re.fullmatch(r"(\d{1,9})-(\d\d?)(?::([0-5]?\d))?(?::([0-5]?\d))?", word)
    if match := with_days or re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9}):([0-5]?\d):([0-5]?\d)", word):
        return sum(int(part or 0) * _SECONDS[unit] for part, unit in zip(match.groups(), "dhms", strict=True))
    terms = _TERM.findall(word)
    if terms and not _TERM.sub("", word) and all(unit in _SECONDS for _, unit in terms):
        return sum(float(number) * _SECONDS[unit] for number, unit in terms)
    raise ValueError(f"{text!r} is not a duration. Write it as 90m, 1h30m, H:MM:SS, D-HH:MM:SS or DD:HH:MM:SS.")


def duration_text(count: float) -> str:
    minutes, rest = divmod(count, 60)
    parts = (minutes // 1440, minutes // 60 % 24, minutes % 60, rest)
    numbers = (f"{part:.4f}".rstrip("0").rstrip(".") for part in parts)  # no exponent, which seconds() cannot read
    return "".join(number + unit for number, unit in zip(numbers, "dhms", strict=True) if number != "0") or "0s"


def size_bytes(text: str) -> int:
    """Read a size. Units are powers of 1024 however they are spelled, as in Slurm and on a GPU's box."""
    word = text.strip().upper()
    if re.fullmatch(_NUMBER, word):
        raise ValueError(f"{text} has no unit. Write {word}G or {word}M.")
    match = re.fullmatch(rf"({_NUMBER})\s*([KMGT])I?B?", word)
    count = int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1)) if match else 0
    if not count:
        raise ValueError(f"{text!r} is not a size above zero. Write it as 512M, 16G or 1.5T.")
    return count


def size_text(count: int) -> str:
    return f"{count >> 30}G" if count % 2**30 == 0 else f"{count >> 20}M"
