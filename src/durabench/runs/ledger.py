"""Stores a run's records, and keeps them at hand for a run that chooses its next step by them."""

from durabench.records.result_writer import ResultWriter
from durabench.records.results import ResultFile
from durabench.records.safety import Safety, assess
from durabench.records.schema import End, Record, Timing
from durabench.runs.watcher import Watcher


class Ledger:
    """All that a run has recorded so far, and its estimate of its own length."""

    def __init__(self, writer: ResultWriter, watcher: Watcher) -> None:
        self._writer, self._watcher = writer, watcher
        self._records: list[Record] = [writer.run]

    @property
    def elapsed_s(self) -> float:
        return self._writer.elapsed_s

    @property
    def timings(self) -> list[Timing]:
        return [record for record in self._records if isinstance(record, Timing)]

    def store(self, record: Record) -> None:
        self._records.append(self._writer.append(record))

    def safety(self) -> Safety:
        """Return the safety that the result would show if the run ended now."""
        return assess([ResultFile.of([*self._records, End(status="complete", elapsed_s=0)])])

    def estimate(self, left_s: float, source: str) -> None:
        """Tell the user how long the rest should take, and note that in the result."""
        self._writer.estimated_s = self.elapsed_s + left_s
        self._watcher.estimated(left_s, source)
        self._watcher.expect(left_s)
