"""The facts about a child's failure from which to tell whose fault it was.

An exception cannot be sent to the parent, since a foreign one may not pickle. So the child reads these
facts from it first. Nothing here decides who is to blame: ``subjects/blame.py`` does that.
"""

import errno
import inspect
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

#: The errors that native code and other programs often pass on in words alone.
_ERRORS_IN_WORDS = {
    **{
        os.strerror(number): number
        for number in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.ENFILE, errno.EINTR)
    },
    "can't allocate memory": errno.ENOMEM,
    "can't start new thread": errno.EAGAIN,
}
#: What Python says of a call that does not fit its function's signature.
_WRONG_ARGUMENTS = re.compile(
    r"\(\) (got an unexpected keyword|got multiple values|missing \d+ required|takes )"
)
_PLAIN_DATA = (type(None), int, float, str, bytes, list, tuple, dict)


@dataclass(frozen=True)
class Symptoms:
    """What is known about a failure, besides its message."""

    #: The errno of the exception, and of each one that led to it.
    error_numbers: frozenset[int] = frozenset()
    #: The module whose code asked for a name or an argument that does not exist, if that was the error.
    mismatch_in: str = ""
    #: It failed in durabench's own work, and not in the code under test.
    in_harness: bool = False
    #: It died of SIGKILL, which is how the kernel ends a process when memory runs out.
    killed: bool = False
    #: It ran out of time. If it was ``held_up``, it had spent that time waiting for a core or a disk.
    hung: bool = False
    held_up: bool = False


class HarnessError(Exception):
    """durabench's own work in a child failed."""


@contextmanager
def harness_work(what: str) -> Iterator[None]:
    """Mark a block that runs no code under test. ``what`` completes "durabench could not ..."."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        raise HarnessError(f"durabench could not {what} ({error})") from error


def errors_named_in(text: str) -> frozenset[int]:
    """Return the errno of each error that a foreign message gives in the system's words."""
    return frozenset(number for words, number in _ERRORS_IN_WORDS.items() if words in text)


def symptoms_of(error: BaseException) -> Symptoms:
    """Read the facts from an exception that was raised in this process."""
    # A process that supervises ranks raises the failure of one of them.
    if isinstance(known := getattr(error, "symptoms", None), Symptoms):
        return known
    numbers: set[int] = set()
    for cause in _chain(error):
        numbers |= errors_named_in(str(cause))
        if isinstance(cause, OSError) and isinstance(cause.errno, int):
            numbers.add(cause.errno)
        elif isinstance(cause, MemoryError):
            numbers.add(errno.ENOMEM)
    return Symptoms(
        frozenset(numbers),
        mismatch_in=_caller_module(error) if _is_mismatch(error) else "",
        in_harness=isinstance(error, HarnessError),
    )


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and not any(error is earlier for earlier in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_mismatch(error: BaseException) -> bool:
    """Recognise the errors of code that was written for another version of what it calls."""
    if isinstance(error, AttributeError):
        # A damaged file can yield plain data of the wrong type, which says nothing about versions.
        return not isinstance(error.obj, _PLAIN_DATA)
    if isinstance(error, TypeError):
        return bool(_WRONG_ARGUMENTS.search(str(error)))
    return isinstance(error, ImportError | NameError)


def _caller_module(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while frames and _only_passes_on(frames[-1]):
        frames.pop()
    return str(frames[-1].f_globals.get("__name__", "")) if frames else ""


def _only_passes_on(frame: FrameType) -> bool:
    """Recognise a decorator's wrapper, and a module's lazy look-up of a name."""
    any_arguments = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    code = frame.f_code
    return code.co_flags & any_arguments == any_arguments or code.co_name == "__getattr__"
