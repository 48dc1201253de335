"""Bars a process, and all that it starts, from changing files outside some folders.

It uses the kernel's Landlock, which needs no privileges and binds root too. A barred call fails with
"Permission denied". Reading stays free, and so does changing a file's mode, owner or times.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from durabench.system.linux.libc import LIBC, checked, set_process_option

#: These calls have the same numbers on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _RULE_FOR_A_PATH = 1, 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _MOVE, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
#: Bits 4 to 12 are the rights to remove and to make each kind of file.
_CHANGE_NAMES = sum(1 << bit for bit in range(4, 13))
#: The first version forbids every rename from one folder to another. The second cannot bar ``truncate``.
_LEAST_VERSION, _VERSION_WITH_TRUNCATE = 2, 3


def _call(number: int, *arguments: int | bytes | None) -> int:
    wide = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return int(LIBC.syscall(ctypes.c_long(number), *wide))


def _version() -> int:
    return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def can_confine() -> bool:
    return _version() >= _LEAST_VERSION


def confine_writes(writable: Iterable[Path]) -> None:
    """Allow changes only under these paths, for good. Call it before any thread is started."""
    of_files = _WRITE_FILE | (_TRUNCATE if _version() >= _VERSION_WITH_TRUNCATE else 0)
    of_folders = of_files | _CHANGE_NAMES | _MOVE
    handled = struct.pack("=Q", of_folders)
    ruleset = checked(_call(_CREATE_RULESET, handled, len(handled), 0))
    try:
        for path in filter(os.path.exists, writable):
            place = os.open(path, os.O_PATH)
            try:
                rule = struct.pack("=Qi", of_folders if path.is_dir() else of_files, place)
                checked(_call(_ADD_RULE, ruleset, _RULE_FOR_A_PATH, rule, 0))
            finally:
                os.close(place)
        set_process_option(_PR_SET_NO_NEW_PRIVS, 1)
        checked(_call(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)
