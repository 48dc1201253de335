"""Matches the names that a user types against the known ones, and suggests a fix for a wrong one."""

import difflib
from collections.abc import Iterable

from durabench.records.errors import BadInputError

_SHOWN_CHARACTERS = 80


def quoted(text: str) -> str:
    """Quote the user's text, and shorten it, so that it can be repeated in a message."""
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def hint(text: str, choices: Iterable[str]) -> str:
    """Return a sentence or two on what to type instead of ``text``."""
    known = list(choices)
    near = difflib.get_close_matches(text.lower()[:_SHOWN_CHARACTERS], known, n=1)
    guess = f"Did you mean {near[0]}? " if near else ""
    return f"{guess}Choose from: {', '.join(known)}."


def choose(kind: str, text: str, choices: Iterable[str]) -> str:
    """Return the choice that ``text`` spells, in any letter case and with ``_`` or ``-``.

    ``kind`` is the word for what is being chosen, such as "fault", for the error message.
    """
    known = list(choices)
    for choice in known:
        if choice.lower().replace("_", "-") == text.strip().lower().replace("_", "-"):
            return choice
    raise BadInputError(f"Unknown {kind} {quoted(text)}. {hint(text, known)}")
