"""The control run, in which the writer saves with no fault at all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, Strike, attempt
from durabench.engines.live.refusals import refusal_behind
from durabench.engines.live.states import undisturbed_state
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildError
from durabench.system.syscalls.selection import CHANGES, Selection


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

    def unsupported(error: ChildError | None) -> CrashState | None:
        if not (error and (refusal := refusal_behind(error, subject, scratch, refused))):
            return None
        trouble = without_path(f"{refusal}: the writer {error}", scratch / "live")
        return CrashState(None, reason=Reason.CALL_REFUSED, trouble=trouble)

    @contextmanager
    def open_state() -> Iterator[CrashState]:
        try:
            run = attempt(subject, scratch, follow, must_pause=False, selection=selection)
        except ChildError as error:
            trouble = without_path(f"with no fault, the first save {error}", scratch / "live")
            failed = CrashState(None, reason=Reason.WRITER_FAILED, trouble=trouble)
            yield unsupported(error) or failed
            return
        recording.events = run.timeline.events
        run.point = f"after {run.progress.saves_acked} saves, with no fault"
        yield unsupported(run.writer.failure) or state_of(run)

    recording = Recording.of([PlannedState(open_state, required=True)], [])
    return recording
