"""Decides whether a failure was the subject's own doing, or came from the machine or from durabench.

A subject is blamed unless there is evidence for another cause. Such evidence never makes a pass: it
ends the search as ``untested``, with the reason.
"""

import errno
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB, format_size
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.judgement import Judgement, without_path
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import ChildError

_ADAPTERS = "durabench.strategies.libraries."
#: The room for a user's class is a guess, so it fills a disk itself only if it takes several times that.
_ROOMS_ALLOWED = 4
#: A save that fails may delete what it wrote, so a disk is full if it cannot take this many saves.
_SAVES_THAT_MUST_FIT, _SLACK_BYTES = 2, MIB
#: The errors that other work on the machine can cause for a moment, besides a full disk.
_SHORTAGES = {errno.ENOMEM, errno.ENFILE, errno.EAGAIN}
_FREE_SPACE = "Free some space there, or test a smaller size."
_QUIET_MACHINE = "Run again when the machine is quieter"


class NotToBlameError(UntestableError):
    """The subject failed, but through no fault of its own."""

    def __init__(self, reason: str, remedy: str, code: Reason = Reason.MACHINE_TROUBLE) -> None:
        super().__init__(reason, remedy)
        self.code = code

    @property
    def judgement(self) -> Judgement:
        return Judgement(Verdict.UNTESTED, detail=str(self), reason=self.code)


@dataclass(frozen=True)
class Workplace:
    """Where a subject writes, and how much it was expected to write there."""

    directory: Path
    size_bytes: int
    room_bytes: int

    def check(
        self,
        what: str,
        error: ChildError,
        fails_again: Callable[[], bool] = lambda: False,
        writing: bool = True,
    ) -> None:
        """Raise ``NotToBlameError`` unless the subject is to blame for an error that was not injected.

        ``what`` names the work that failed, such as "the next save". A shortage that has since passed
        is the subject's own if the same work ``fails_again``.
        """
        symptoms = error.symptoms
        failure = without_path(f"{what} {error}", self.directory)
        if symptoms.in_harness or symptoms.mismatch_in.startswith(_ADAPTERS):
            part = "own work" if symptoms.in_harness else "adapter for this library"
            raise NotToBlameError(
                f"durabench's {part} failed: {failure}.",
                "Run with DURABENCH_DEBUG=1 to see where, and check the library's version.",
                Reason.HARNESS_FAILED,
            )
        check_not_held_up(what, error)
        numbers = symptoms.error_numbers
        no_space = bool(numbers & {errno.ENOSPC, errno.EDQUOT})
        # torch's own writer reports a full disk with no errno, so any failed save is checked.
        if no_space or writing:
            if self._took_too_much():
                return
            self._check_space(failure, numbers)
        if (no_space or symptoms.killed or numbers & _SHORTAGES) and not fails_again():
            raise NotToBlameError(
                f"The machine may have run short of {'space' if no_space else 'memory'}: {failure}.",
                f"{_QUIET_MACHINE}, or test a smaller size.",
                Reason.TARGET_FULL if no_space else Reason.MACHINE_TROUBLE,
            )

    def _took_too_much(self) -> bool:
        allowed_bytes = _ROOMS_ALLOWED * (self.room_bytes + _SLACK_BYTES)
        return disk_usage_bytes(self.directory) > allowed_bytes or _has_most_inodes(self.directory)

    def _check_space(self, failure: str, numbers: frozenset[int]) -> None:
        needed_bytes = _SAVES_THAT_MUST_FIT * self.size_bytes + _SLACK_BYTES
        if errno.EDQUOT in numbers:
            cause = "The target's quota is used up"
        elif left := _little_left(self.directory, needed_bytes):
            cause = f"The target is full, with {left}"
        elif errno.ENOSPC in numbers and (
            left := _little_left(Path(tempfile.gettempdir()), needed_bytes)
        ):
            cause = f"The temporary directory is full, with {left}"
        else:
            return
        raise NotToBlameError(f"{cause}: {failure}.", _FREE_SPACE, Reason.TARGET_FULL)


def check_not_held_up(what: str, error: ChildError) -> None:
    """Raise ``NotToBlameError`` if the subject ran out of time while the machine kept it waiting."""
    if error.symptoms.held_up:
        raise NotToBlameError(
            f"The machine is too busy or too slow: {what} {error}.",
            f"{_QUIET_MACHINE}, or with a longer --timeout.",
        )


def _has_most_inodes(directory: Path) -> bool:
    try:
        inodes = os.statvfs(directory).f_files
    except OSError:
        return False
    names = sum(len(folders) + len(files) for _, folders, files in os.walk(directory))
    return 0 < inodes < 2 * names


def _little_left(directory: Path, needed_bytes: int) -> str:
    """Say what is left on a filesystem that is full, or return "" if it is not."""
    try:
        status = os.statvfs(directory)
    except OSError:
        return ""
    # A filesystem that reports no total has no limit that it knows of.
    if status.f_files and not status.f_favail:
        return "no inode free"
    blocks = status.f_bfree if os.geteuid() == 0 else status.f_bavail
    if status.f_blocks and blocks * status.f_frsize < needed_bytes:
        return f"{format_size(blocks * status.f_frsize)} free"
    return ""
