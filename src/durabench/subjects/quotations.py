"""Chooses what an error message quotes from all that a program has printed."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from durabench.records.sizes import MIB

#: A frame of a Python traceback, with the indented lines of source under it.
_FRAME = re.compile(r'^  File ".*", line [0-9]+.*\n(?:    .*\n|  \[Previous .*\n)*', re.MULTILINE)
#: torch puts this before each line of a rank's traceback.
_RANK_PREFIX = re.compile(r"^\[rank[0-9]+\]: ", re.MULTILINE)
#: An error message quotes this much of a command's output.
_QUOTED_CHARACTERS = 300
#: Far more is read than is quoted, to reach the name of an exception whose message is long.
_READ_TAIL_BYTES = MIB // 8


def tail_of(file: IO[bytes]) -> bytes:
    """Return as much of a file's end as a quotation can come from."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _READ_TAIL_BYTES))
    return file.read()


def quotation_of(printed: bytes, placeholders: Mapping[Path, str]) -> str:
    """Return a colon and the end of the output on one line, with placeholders for local paths.

    A Python exception is quoted from its name on, because its message may be long.
    """
    text = printed[-_READ_TAIL_BYTES:].decode(errors="replace")
    for path, name in placeholders.items():
        text = text.replace(str(path), name)
    exception = _exception_in(text)
    text = " ".join((exception or text).split())
    text = "".join(character if character.isprintable() else "?" for character in text)
    if not text:
        return ""
    ellipsis = "..." if len(text) > _QUOTED_CHARACTERS else ""
    if exception:
        return f": {text[:_QUOTED_CHARACTERS].rstrip('.')}{ellipsis}"
    return f": {ellipsis}{text[-_QUOTED_CHARACTERS:].rstrip('.')}"


def _exception_in(text: str) -> str:
    """Return what follows the frames of the last Python traceback, or "" if there is no traceback."""
    text = _RANK_PREFIX.sub("", text)
    frames = list(_FRAME.finditer(text))
    return text[frames[-1].end() :] if frames else ""
