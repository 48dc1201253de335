"""Makes one planned error happen in one run of a program, with the damage that it does to any writer.

A program may hide the error, acknowledge the save, and cover the loss up with a later one. It does not
say where a save ends, so the run has a *stop* after its lines of output, where its state is noted for
the judge. A line is *familiar* if the rehearsal printed a like one. Any other may report the error.
A program that prints nothing gets stops too, after its first renames.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, CallId, PausedCall
from durabench.engines.live.error_plan import PlannedError
from durabench.engines.live.injection import Injection, Rehearsed, Stop
from durabench.engines.live.points import kind_of
from durabench.engines.live.programs.lines import ends_line, lines_of, quoted, shape_of
from durabench.engines.live.programs.names import ProgramNames
from durabench.engines.live.programs.runner import directory_in
from durabench.records.sizes import GIB
from durabench.records.verdicts import Reason
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.system.processes.children import ChildRaisedError, hung

_POLL_S = 0.2
#: Unless the whole run is to be judged, so many like lines after the error get a stop.
_LIKE_LINES_JUDGED = 2
_RENAMES_JUDGED = 2
#: Once the snapshots of a run hold this much, further stops get none.
_MOST_HELD_BYTES = GIB
_CLEARING_UP = ("delete", "close", "rename", "resize")


@dataclass(frozen=True)
class RehearsedProgram:
    """A rehearsal, with all that it printed."""

    run: Rehearsed
    output: bytes
    #: How many lines of each shape it has.
    shapes: Counter[bytes]
    #: The kinds of its renames.
    renames: frozenset[Hashable]


class ProgramInjection(Injection):
    """Follows one run of a program."""

    _names_class = ProgramNames

    def __init__(
        self,
        error: PlannedError,
        wanted: CallId,
        rehearsed: RehearsedProgram,
        copies: Path,
        takes_snapshots: bool,
        last_stop: int | None = None,
    ) -> None:
        """If ``last_stop`` is given, the program is killed at the stop with that index."""
        super().__init__(error, wanted, rehearsed.run, copies, takes_snapshots)
        self._program, self._last_stop = rehearsed, last_stop

    def strike(self, run: Attempt) -> None:
        self._start(run)
        run.writer.before_output = partial(self._before_output, run)
        while not run.writer.finished:
            paused = run.poll(_POLL_S)
            if self._struck is None:
                self._retrying.renew()
            elif paused:
                self._before_call(run, paused)
            if run.writer.finished:
                return
            if self._retrying.spent():
                run.writer.failure = hung(self._rehearsed.limit_s, self._retrying.held_up)
                return
            if paused:
                self._answer(run, paused)

    def stops(self, run: Attempt) -> list[Stop]:
        """Return the stops of a run that has ended. The last is the state of its directory."""
        if self._cut_short:
            return self._stops
        self._read_lines(run)
        failure, stop = run.writer.failure, self._noted(run, "")
        if failure and not isinstance(failure, ChildRaisedError):
            trouble = f"the program never ended after the error: it {failure}"
            stop = replace(stop, reason=Reason.WRITER_FAILED, trouble=trouble)
        elif not failure:
            trouble = "it exited with status 0 in spite of the error"
            stop = replace(stop, reason=Reason.HID_ERROR, trouble=trouble)
        return [*self._stops, stop]

    def got_past(self, run: Attempt) -> bool:
        """Whether the program's next step was to make the call again."""
        return self._retried

    def _start(self, run: Attempt) -> None:
        super()._start(run)
        self._root, self._read_bytes = run.directory, 0
        #: The lines since the error, by their shapes, and the last of them.
        self._printed: Counter[bytes] = Counter()
        self._last_line = b""
        self._stop_due = self._familiar_stop_due = self._cut_short = self._went_on = False
        #: How many renames there have been since the error, and whether one was an ordinary one.
        self._renames, self._renamed_as_usual = 0, False
        self._last_snapshot: DirectoryCopy | None = None
        self._held_bytes: dict[int, int] = {}

    def _answer(self, run: Attempt, paused: PausedCall) -> None:
        if self._struck is None and paused.id == self._wanted and self._fits(paused.call):
            self._read_bytes = paused.progress.printed_bytes
            self._inject(run, paused)
        elif self._error.lasting and self._is_repeat(paused):
            self._damage(paused)
            run.release(paused, self._error.error_number)
        else:
            self._allow(run, paused)

    def _before_output(self, run: Attempt) -> None:
        if self._struck and ends_line(run.writer.output):
            self._read_lines(run)
            if self._familiar_stop_due:
                self._make_stop(run)

    def _before_call(self, run: Attempt, paused: PausedCall) -> None:
        self._read_lines(run)
        action = paused.call.action
        # A program that has just reported the error may still clear up after it.
        if self._familiar_stop_due or (self._stop_due and action not in _CLEARING_UP):
            self._make_stop(run)
        if action == "rename":
            self._renames += 1
            self._stop_due |= self._renames <= _RENAMES_JUDGED
            self._renamed_as_usual |= kind_of(paused.call) in self._program.renames
        if not self._went_on:
            self._retried |= self._is_repeat(paused)
        if not self._went_on and action in ("flush", "rename", "mkdir"):
            self._went_on = True
            if self._names and self._gave_up(paused):
                self._names.end_save(raised=True)

    def _gave_up(self, paused: PausedCall) -> bool:
        """Whether the program reported the error and gave its save up, as a class does by raising.

        It has not if this call repeats the failed one, or if it printed all that it does after a success.
        """
        if self._is_repeat(paused) or self._printed.keys() <= self._program.shapes.keys():
            return False
        before_bytes = self._error.case.at.progress.printed_bytes
        next_lines = lines_of(self._program.output[before_bytes:])[:1]
        return not any(shape_of(line) in self._printed for line in next_lines)

    def _read_lines(self, run: Attempt) -> None:
        end_bytes = run.progress.printed_bytes
        for line in lines_of(run.writer.output[self._read_bytes : end_bytes]):
            shape = shape_of(line)
            self._printed[shape] += 1
            self._last_line = line
            # A program that prints while it retries for ever must not count as making progress.
            progresses = self._printed[shape] <= self._program.shapes[shape]
            if progresses:
                self._retrying.renew()
            judges_all = progresses and self._error.saves_judged is None
            if judges_all or self._printed[shape] <= _LIKE_LINES_JUDGED:
                self._stop_due = True
                self._familiar_stop_due |= shape in self._program.shapes
        self._read_bytes = end_bytes

    def _make_stop(self, run: Attempt) -> None:
        if self._cut_short:
            return
        if len(self._stops) == self._last_stop:
            run.writer.kill()
            self._cut_short = True
        line = quoted(self._last_line.replace(bytes(directory_in(self._root)), b"{dir}"))
        then = f"printed {line}" if self._printed else "renamed a file"
        stop = self._noted(run, f"; the program then {then}")
        if self._familiar_stop_due or self._renamed_as_usual:
            stop = replace(stop, reason=Reason.HID_ERROR, trouble="it went on after the error")
        self._stops.append(stop)
        self._stop_due = self._familiar_stop_due = False

    def _noted(self, run: Attempt, then: str) -> Stop:
        snapshot = None
        if self._takes_snapshots and sum(self._held_bytes.values()) < _MOST_HELD_BYTES:
            snapshot = self._last_snapshot = run.copy(self._last_snapshot)
            self._held_bytes |= {id(f.data): len(f.data) for f in snapshot.files.values()}
        lost = self._names.lost() if self._names else []
        return Stop(snapshot, lost, bytes(run.writer.output), run.point + then, len(run.passed))
