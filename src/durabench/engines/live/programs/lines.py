"""Divides a program's output into lines. *Like* lines have one *shape*: they differ only in numbers."""

import re

#: A progress bar ends its lines with a carriage return alone.
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_VARYING = re.compile(rb"tmp[a-z0-9_]{8}|[0-9a-f]{8,}|[0-9]+")
_MOST_QUOTED_CHARACTERS, _LONGEST_LINE_BYTES = 60, 4096


def lines_of(output: bytes | bytearray) -> list[bytes]:
    """Return the lines with their ends. The last may have none."""
    return _LINE.findall(bytes(output))


def ends_line(output: bytes | bytearray) -> bool:
    return output.endswith((b"\n", b"\r"))


def shape_of(line: bytes) -> bytes:
    return _VARYING.sub(b"#", line.strip())


def after_printing(output: bytes | bytearray) -> str:
    """Return words that place a moment by the last line of its output, or "" if there is none."""
    last = lines_of(output.rstrip()[-_LONGEST_LINE_BYTES:])[-1:]
    return f"after it had printed {quoted(last[0])}" if last else ""


def quoted(line: bytes) -> str:
    text = line.strip().decode(errors="replace")
    ellipsis = "..." if len(text) > _MOST_QUOTED_CHARACTERS else ""
    return repr(text[:_MOST_QUOTED_CHARACTERS] + ellipsis)
