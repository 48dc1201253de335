"""The control run, in which the writer saves with no fault at all."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.states import undisturbed_state
from durabench.records.verdicts import Reason
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import without_path
from durabench.subjects.subject import Subject
from durabench.system.processes.children import ChildError

_CALLS_ON_TWO_PATHS = ("rename", "link", "symlink")


def control_run(subject: Subject, scratch: Path, refused: Mapping[str, str]) -> Recording:
    """``refused`` holds the calls that the target does not allow, each with the system's reason."""

    @contextmanager
    def open_state() -> Iterator[CrashState]:
        try:
            run = attempt(subject, scratch, Attempt.run_to_end, must_pause=False)
        except ChildError as error:
            trouble = without_path(f"with no fault, the first save {error}", scratch / "live")
            failed = CrashState(None, reason=Reason.WRITER_FAILED, trouble=trouble)
            yield _refusal(error, refused) or failed
            return
        recording.events = run.timeline.events
        run.point = f"after {run.progress.acked_step} saves, with no fault"
        yield _refusal(run.writer.failure, refused) or undisturbed_state(run)

    recording = Recording.of([PlannedState(open_state, required=True)], [])
    return recording


def refusal_text(call: str, reason: str) -> str:
    return f"the target refuses {call} ({reason})"


def _refusal(error: ChildError | None, refused: Mapping[str, str]) -> CrashState | None:
    """Recognise a strategy that needs a refused call, because it fails as the probe of that call did."""
    calls = [call for call, reason in refused.items() if error and reason and reason in str(error)]
    # Python writes an error about two paths with an arrow between them.
    fitting = [call for call in calls if (call in _CALLS_ON_TWO_PATHS) == (" -> " in str(error))]
    if not (calls := fitting or calls):
        return None
    trouble = refusal_text(" or ".join(calls), refused[calls[0]])
    return CrashState(None, reason=Reason.CALL_REFUSED, trouble=trouble)
