"""Figures, names and users' text, as every kind of report writes them."""

import os
import re
import shlex
from collections.abc import Iterable

from durabench.records.schema import Target
from durabench.records.sizes import format_size
from durabench.records.verdicts import Fault
from durabench.snippets.recipes import PLACEMENTS

MISSING = "-"
FAULT_NAMES = {
    Fault.NONE: "No fault",
    Fault.KILL: "Kill",
    Fault.IO_ERROR: "I/O error",
    Fault.POWER_CUT: "Power cut",
}


def printable(text: str) -> str:
    """One line, with control characters spelt out, so that a terminal or XML parser obeys none."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, characters: int) -> str:
    """Loses the middle, since paths and names differ at both ends."""
    if len(text) <= characters:
        return text
    half = (characters - 3) // 2
    return f"{text[:half]}...{text[-half:]}"


def shell_word(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def figure(value: float) -> str:
    """Three digits, never in scientific notation."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.{1 if value >= 9.995 else 2}f}"


def duration(time_s: float | None) -> str:
    if time_s is None:
        return MISSING
    if time_s == 0:
        return "0 s"
    if time_s < 0.9995:
        return f"{figure(time_s * 1000)} ms"
    if time_s < 120:
        return f"{figure(time_s)} s"
    return f"{figure(time_s / 60)} min" if time_s < 7200 else f"{figure(time_s / 3600)} h"


def round_duration(time_s: float) -> str:
    """For a figure that was chosen, not measured."""
    return re.sub(r"\.0+ ", " ", duration(time_s))


def size(size_bytes: float | None) -> str:
    return MISSING if size_bytes is None else format_size(size_bytes)


def rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], most: int = 4) -> str:
    """The distinct items, as in a sentence."""
    names = list(dict.fromkeys(items))
    if len(names) > most + 1:
        names[most:] = [f"{len(names) - most} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def strategy_name(strategy: str, format: str) -> str:
    """Only a recipe has a choice of format, and torch goes without saying."""
    chosen = strategy.partition("+")[0] in PLACEMENTS and format != "torch"
    return f"{strategy} ({format})" if chosen else strategy


def target_title(name: str, target: Target) -> str:
    facts = [] if target.filesystem in name else [target.filesystem]
    facts += ["loop image"] * (target.image and "image" not in name)
    facts += ["in memory"] * (target.volatile and target.filesystem != "tmpfs")
    return f"{name} ({', '.join(facts)})" if facts else name
