"""Turns a finished attempt into a crash state."""

from durabench.engines.live.archive import captured
from durabench.engines.live.attempt import Attempt
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path


def state_of(run: Attempt, reason: Reason | None = None, trouble: str = "") -> CrashState:
    return CrashState(
        run.directory,
        bytes(run.writer.output),
        run.point,
        len(run.passed),
        reason,
        without_path(trouble, run.directory),
        keep=captured(run),
    )


def undisturbed_state(run: Attempt, missed: str = "") -> CrashState:
    """Return the state of a run that no fault cut short. ``missed`` says so if one was meant to."""
    if failure := run.writer.failure:
        return state_of(run, Reason.WRITER_FAILED, f"with no fault, the writer {failure}")
    return state_of(run, Reason.FAULT_MISSED if missed else None, missed)
