"""Reads sizes and durations from text, and writes sizes as text. Values are in bytes and seconds."""

import re
from decimal import Decimal

from durabench.records.errors import BadInputError
from durabench.records.names import quoted

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        1: ("", "s", "sec", "second", "seconds"),
        60: ("m", "min", "minute", "minutes"),
        3600: ("h", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for name in names
}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})\s*([a-z]*)")
#: A bank that is a few bytes short of 1 GiB is written as "1 GiB", and not as "1024 MiB".
_NEARLY_ONE = 0.9995


def _quantity(kind: str, text: str, units: dict[str, int], examples: str) -> Decimal:
    if "," in text:
        raise BadInputError(
            f"The {kind} {quoted(text)} has a comma, which could mark decimals or thousands. "
            f"Use a point for decimals and nothing for thousands: {examples}."
        )
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in units:
        raise BadInputError(f"{quoted(text)} is not a {kind}. Write it like {examples}.")
    return Decimal(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    """Return bytes. KB, MB and GB are powers of 1000. KiB, MiB, GiB, K, M and G are powers of 1024."""
    size_bytes = int(_quantity("size", text, _BYTES_PER_UNIT, "2GiB, 512M or 1.5GB"))
    if size_bytes < 1:
        raise BadInputError(f"The size {quoted(text)} is less than one byte. Try 2GiB or 512M.")
    return size_bytes


def parse_duration(text: str) -> float:
    """Return seconds, which may be zero. A number with no unit is taken as seconds."""
    return float(_quantity("duration", text, _SECONDS_PER_UNIT, "90s, 30m or 1.5h"))


def format_size(size_bytes: float) -> str:
    """Write a size with at most four digits, in a unit that is a power of 1024."""
    for unit, unit_bytes in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size_bytes) >= unit_bytes * _NEARLY_ONE:
            value = size_bytes / unit_bytes
            return f"{value:.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"
    return f"{size_bytes:.0f} B"


def size_argument(size_bytes: int) -> str:
    """Write a size as a user would type it after ``--size``."""
    return format_size(size_bytes).replace(" ", "")
