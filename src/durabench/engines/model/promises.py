"""Follows what a run had promised at each cut, and which cuts belong to the saves under test."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import groupby

from durabench.engines.model.trace import CallTrace, Print
from durabench.subjects.subject import Subject
from durabench.system.processes import waits

#: Of a *burst*, which is lines with no other operation between them, so many are read at each end.
_LINES_AT_EACH_END = 4


@dataclass(frozen=True)
class Promise:
    """A part of the run throughout which the output promises the same."""

    first_cut: int
    in_focus: bool
    #: Whether the line that began it acknowledged a save.
    acknowledges: bool = False


class Promises:
    """The promises of one run, in order."""

    def __init__(self, trace: CallTrace, subject: Subject) -> None:
        lines = {
            index + 1: operation.change.text
            for index, operation in enumerate(trace.steps)
            if isinstance(operation.change, Print)
        }
        self._output = b"".join(lines.values())
        #: The cut after each line, and how much had been printed by then.
        self._line_cuts, self._printed_bytes = [0, *lines], [0]
        for text in lines.values():
            self._printed_bytes.append(self._printed_bytes[-1] + len(text))
        promised, progress = subject.promised(b""), subject.progress(b"")
        self.all = [Promise(trace.start, progress.in_focus)]
        for cut in _ends_of_bursts(list(lines)):
            waits.tick()
            output, before, acked = self.output(cut), promised, progress.saves_acked
            promised, progress = subject.promised(output), subject.progress(output)
            acknowledges = progress.saves_acked > acked
            if promised != before or acknowledges or progress.in_focus != self.all[-1].in_focus:
                self.all.append(Promise(cut, progress.in_focus, acknowledges))
        self._first_cuts = [promise.first_cut for promise in self.all]

    def at(self, cut: int) -> Promise:
        return self.all[bisect_right(self._first_cuts, cut) - 1]

    def output(self, cut: int) -> bytes:
        """Return all that was printed before the cut."""
        return self._output[: self._printed_bytes[bisect_right(self._line_cuts, cut) - 1]]


def _ends_of_bursts(line_cuts: list[int]) -> list[int]:
    chosen: set[int] = set()
    for _, group in groupby(enumerate(line_cuts), lambda pair: pair[1] - pair[0]):
        burst = [cut for _, cut in group]
        chosen.update(burst[:_LINES_AT_EACH_END], burst[-_LINES_AT_EACH_END:])
    return sorted(chosen)
