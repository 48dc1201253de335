"""The one judge, which gives every crash state of every engine its verdict.

An engine reports only facts: the files that the fault left, what the writer had printed, and anything
odd that it saw. The subject checks the files, and the judge weighs that check with the other facts.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import JsonValue

from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Subject

#: Stores what a replay needs in a folder, under the search's name. It returns the locator by which the
#: engine finds the state again, or ``None`` if the state cannot be kept. It may be called at any time
#: while the recording lasts, even after other states have been opened.
Keep = Callable[[Path, str], dict[str, JsonValue] | None]


@dataclass(frozen=True)
class CrashState:
    """One directory as a fault left it, with what had been acknowledged by then."""

    #: ``None`` if there are no files to check, and then ``reason`` says why.
    directory: Path | None
    #: All that the writer had printed before the fault.
    output: bytes = b""
    #: Where the fault struck, in words and as a position among the recording's events.
    point: str = ""
    position: int | None = None
    #: What was odd about the run, as a code and in words.
    reason: Reason | None = None
    trouble: str = ""
    #: It is equal for two states only if their files are, times included. ``None`` is equal to none.
    digest: Hashable = None
    keep: Keep | None = None


class Judge:
    """Judges the crash states of one subject, and checks the same files only once for each promise."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._checked: dict[Hashable, list[tuple[object, Judgement]]] = {}

    def verdict_on(self, state: CrashState) -> Judgement:
        checked = self.recall(state)
        if checked is None:
            checked = self.check(state)
            self.remember(state, checked)
        return weighed(checked, state)

    def check(self, state: CrashState) -> Judgement:
        """Have the subject check the files, even if it has seen the same ones before."""
        if state.directory is None:
            refused = state.reason is Reason.CALL_REFUSED
            verdict = Verdict.UNSUPPORTED if refused else Verdict.LOST
            return Judgement(verdict, detail=state.trouble, reason=state.reason)
        return self._subject.judge(state.directory, state.output)

    def promise(self, state: CrashState) -> object:
        return self._subject.promised(state.output)

    def recall(self, state: CrashState) -> Judgement | None:
        """Return an earlier check of the same files under the same promise, if there was one."""
        if state.directory is None or state.digest not in self._checked:
            return None
        promised, earlier = self.promise(state), self._checked[state.digest]
        return next((checked for promise, checked in earlier if promise == promised), None)

    def remember(self, state: CrashState, checked: Judgement) -> None:
        if state.directory is not None and state.digest is not None:
            self._checked.setdefault(state.digest, []).append((self.promise(state), checked))

    def forget(self) -> None:
        self._checked.clear()


def weighed(checked: Judgement, state: CrashState) -> Judgement:
    """Combine the check of the files with what the engine saw of the run."""
    if state.directory is None:
        return checked
    intact = checked.verdict is Verdict.INTACT
    noted = replace(checked, detail=f"{state.trouble}; {checked.detail}", reason=state.reason)
    match state.reason:
        case Reason.WRITER_FAILED if intact:
            # A writer that cannot go on never passes, whatever it left.
            return replace(noted, verdict=Verdict.STUCK, detail=state.trouble)
        case Reason.FAULT_MISSED if intact:
            # Surviving a fault that never struck is no evidence.
            return replace(noted, verdict=Verdict.UNTESTED, detail=state.trouble)
        case Reason.LOSS_ASSUMED if checked.verdict.unsafe:
            # The engine did the damage on suspicion, so the state proves nothing either way.
            return replace(noted, verdict=Verdict.UNTESTED, detail=state.trouble)
        case Reason.INSIDE_CALL if checked.verdict.unsafe:
            return replace(checked, reason=state.reason)
        case Reason.WRITER_FAILED | Reason.HID_ERROR | Reason.CUT_AFTER_ERROR if (
            checked.verdict.unsafe
        ):
            return noted
    return checked
