"""Writes numbers, lists and the user's own text in the same way for every kind of report."""

import os
import re
import shlex
from collections.abc import Iterable

from durabench.records.digits import ROUNDS_UP, three_digits
from durabench.records.sizes import format_size

#: What a table shows where it has no value.
MISSING = "-"

_ELLIPSIS = "..."
_MINUTE_S, _HOUR_S = 60, 3600


def printable(text: str) -> str:
    """Spell out control characters, line breaks included, so that no terminal or parser obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, characters: int) -> str:
    """Shorten text by cutting out its middle, because paths and names may differ at either end."""
    if len(text) <= characters:
        return text
    half = (characters - len(_ELLIPSIS)) // 2
    return text[:half] + _ELLIPSIS + text[-half:]


def shell_word(text: str) -> str:
    """Quote text as one argument of a shell command, using only printable characters."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def duration(time_s: float | None) -> str:
    if time_s is None:
        return MISSING
    if time_s == 0:
        return "0 s"
    if time_s < ROUNDS_UP:
        return f"{three_digits(time_s * 1000)} ms"
    if time_s < 2 * _MINUTE_S:
        return f"{three_digits(time_s)} s"
    if time_s < 2 * _HOUR_S:
        return f"{three_digits(time_s / _MINUTE_S)} min"
    return f"{three_digits(time_s / _HOUR_S)} h"


def round_duration(time_s: float) -> str:
    """Write a duration that the user chose, as "5 min" and not as "5.00 min"."""
    return re.sub(r"\.0+ ", " ", duration(time_s))


def size(size_bytes: float | None) -> str:
    return MISSING if size_bytes is None else format_size(size_bytes)


def rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"


def counted(number: int, noun: str) -> str:
    """Write "1 state" or "2,000 states"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], most: int = 4) -> str:
    """Write the distinct items as "a, b and c". Two or more past ``most`` are only counted."""
    names = list(dict.fromkeys(items))
    if len(names) > most + 1:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
