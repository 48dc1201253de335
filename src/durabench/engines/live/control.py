"""The control run, in which the writer saves with no fault at all."""

import errno
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, Strike, attempt
from durabench.engines.live.states import undisturbed_state
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildError
from durabench.system.syscalls.selection import CHANGES, Selection

_CALLS_ON_TWO_PATHS = ("rename", "link", "symlink")
#: These errors mean a refusal whatever the call, so they need no probe.
_NOT_SUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP}


def control_run(
    subject: Subject,
    scratch: Path,
    refused: Mapping[str, str],
    follow: Strike = Attempt.run_to_end,
    state_of: Callable[[Attempt], CrashState] = undisturbed_state,
    selection: Selection = CHANGES,
) -> Recording:
    """``refused`` holds the calls that the target does not allow, each with the system's reason.

    ``follow`` lets the writer's calls run, and ``state_of`` gives the state to be judged afterwards.
    """

    @contextmanager
    def open_state() -> Iterator[CrashState]:
        try:
            run = attempt(subject, scratch, follow, must_pause=False, selection=selection)
        except ChildError as error:
            trouble = without_path(f"with no fault, the first save {error}", scratch / "live")
            failed = CrashState(None, reason=Reason.WRITER_FAILED, trouble=trouble)
            yield _refusal(error, refused, scratch / "live") or failed
            return
        recording.events = run.timeline.events
        run.point = f"after {run.progress.saves_acked} saves, with no fault"
        yield _refusal(run.writer.failure, refused, run.directory) or state_of(run)

    recording = Recording.of([PlannedState(open_state, required=True)], [])
    return recording


def refusal_text(call: str, reason: str) -> str:
    return f"the target refuses {call} ({reason})"


def _refusal(
    error: ChildError | None, refused: Mapping[str, str], directory: Path
) -> CrashState | None:
    """Recognise a strategy that needs a refused call, because it fails as the probe of that call did.

    A call is named only if its probe could have raised this very error.
    """
    if error is None:
        return None
    calls = [call for call, reason in refused.items() if reason and reason in str(error)]
    if not calls and not error.symptoms.error_numbers & _NOT_SUPPORTED:
        return None
    # Python writes an error about two paths with an arrow between them.
    fitting = [call for call in calls if (call in _CALLS_ON_TWO_PATHS) == (" -> " in str(error))]
    refusal = "the target refuses a call that the strategy needs"
    if fitting:
        refusal = refusal_text(" or ".join(fitting), refused[fitting[0]])
    trouble = without_path(f"{refusal}: the writer {error}", directory)
    return CrashState(None, reason=Reason.CALL_REFUSED, trouble=trouble)
