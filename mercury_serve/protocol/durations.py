"""Durations as people write them."""

import re

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([dhms]) ?"


def seconds_in(text: str) -> float | None:
    """For a text such as `24h` or `1h30m`; None for any other."""
    if not re.fullmatch(f"(?:{_PART})+", text):
        return None
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
