"""Recognises a writer that fails because its target refuses a call, and names that call.

The writer is run once more, with the result of each call in view. A refused call is the cause if the
writer failed with that call's error. Native code often reports no errno, so it is also the cause if the
same writer succeeds in a local directory.
"""

import errno
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from durabench.engines.live.attempt import fails_undisturbed
from durabench.records.errors import UntestableError
from durabench.storage.abilities import is_refused
from durabench.subjects.subject import Subject
from durabench.system.linux.fuse_limits import NOT_SUPPORTED
from durabench.system.processes.children import ChildError
from durabench.system.processes.patience import MOST_TIMEOUTS
from durabench.system.scratch.folders import remove_tree, scratch_folder
from durabench.system.syscalls.failures import TELL, FailedCall, failed_calls

#: A call that the target allows can fail in these ways too, so they are never a refusal.
_ORDINARY_ERRORS = {
    *(errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR),
    *(errno.EAGAIN, errno.EINTR, errno.ENOSPC, errno.EDQUOT),
}
_UNNAMED = "the target refuses a call that the strategy needs"


def refusal_text(call: str, reason: str) -> str:
    return f"the target refuses {call} ({reason})"


def refusal_behind(
    error: ChildError, subject: Subject, scratch: Path, refused: Mapping[str, str]
) -> str | None:
    """Say what the target refused, or return ``None`` if the writer failed for another reason."""
    not_supported = bool(error.symptoms.error_numbers & NOT_SUPPORTED)
    if error.symptoms.hung or not (refused or not_supported):
        return None
    try:
        failed = _failed_calls_of(subject, scratch / "traced")
    except (UntestableError, ChildError):
        quoted = any(reason in str(error) for reason in refused.values())
        return _UNNAMED if quoted or not_supported else None
    refusals = [call for call in failed if _is_refusal(call, refused)]
    causes = [call for call in refusals if _reports(error, call.error_number)]
    if not causes and refusals and _works_locally(subject):
        # Most writers carry on when they cannot ask for their position.
        causes = [call for call in refusals if call.name != TELL]
        causes = causes or [call for call in refusals if _is_about_seeking(error)]
    if not causes:
        return _UNNAMED if not_supported else None
    return refusal_text(_name_of(causes[-1]), os.strerror(causes[-1].error_number))


def _name_of(call: FailedCall) -> str:
    return "seek" if call.name == TELL else call.name


def _is_refusal(call: FailedCall, refused: Mapping[str, str]) -> bool:
    if call.error_number in NOT_SUPPORTED:
        return True
    return call.error_number not in _ORDINARY_ERRORS and is_refused(_name_of(call), refused)


def _reports(error: ChildError, number: int) -> bool:
    return number in error.symptoms.error_numbers or os.strerror(number) in str(error)


def _is_about_seeking(error: ChildError) -> bool:
    """Python and NumPy say this in their own words, with no errno."""
    return any(words in str(error) for words in ("seek", "file position"))


def _failed_calls_of(subject: Subject, directory: Path) -> list[FailedCall]:
    def write() -> None:
        subject.prepare(directory)
        subject.run(directory, os.open(os.devnull, os.O_WRONLY))

    directory.mkdir()
    try:
        return failed_calls(write, directory, MOST_TIMEOUTS * subject.timeout_s)
    finally:
        with suppress(OSError):
            remove_tree(directory)


def _works_locally(subject: Subject) -> bool:
    with scratch_folder(Path(tempfile.gettempdir())) as local:
        return not fails_undisturbed(subject, local / "live")
