"""The C library, for the system calls that Python does not wrap."""

import ctypes
import os

#: Holds the symbols of every library that is loaded globally, not only those of libc.
LIBC = ctypes.CDLL(None, use_errno=True)

#: In place of a directory's descriptor, this means the working directory.
AT_FDCWD = -100


def checked(result: int) -> int:
    """Return the result of a C call, or raise ``OSError`` from ``errno`` if it is negative."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def set_process_option(option: int, value: int) -> None:
    """Set one of ``prctl``'s ``PR_SET_*`` options. A refusal is ignored."""
    LIBC.prctl(option, value, 0, 0, 0)
