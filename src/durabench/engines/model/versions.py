"""Works out the versions of a file without going through all of its edits each time.

A database may make thousands of writes in one save, and a plan asks for hundreds of their versions.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate

from durabench.engines.model.contents import FileContents
from durabench.engines.model.trace import Chmod, Resize, Write

#: A file's contents are remembered after every so many edits, but at no more than so many points.
_LEAST_EDITS_APART, _MOST_SNAPSHOTS = 32, 128


class Operations:
    """Some of a trace's operations in order, among which those pending at a cut are found quickly."""

    def __init__(self, indexes: Iterable[int], durable_at: list[int]) -> None:
        self.indexes = list(indexes)
        self._durable_at = durable_at
        #: For each operation, the first cut at which it and all those before it are durable.
        self._settled_at = list(accumulate((durable_at[index] for index in self.indexes), max))

    def pending(self, cut: int) -> list[int]:
        unsettled = self.indexes[bisect_right(self._settled_at, cut) : self._count_before(cut)]
        return [index for index in unsettled if cut < self._durable_at[index]]

    def surviving(self, cut: int, number: int) -> tuple[int, list[int]]:
        """Return those that are durable at the cut, or had happened and come before ``number``.

        The result is a count of the first operations, which all survive, and the indexes of others.
        """
        end = self._count_before(cut)
        count = min(end, max(bisect_right(self._settled_at, cut), self._count_before(number)))
        return count, [i for i in self.indexes[count:end] if self._durable_at[i] <= cut]

    def _count_before(self, cut: int) -> int:
        return bisect_left(self.indexes, cut)


class FileHistory:
    """The edits of one node, from which any version of it is worked out."""

    def __init__(self, edits: dict[int, Write | Resize | Chmod], durable_at: list[int]) -> None:
        self._changes = {i: edit for i, edit in edits.items() if not isinstance(edit, Chmod)}
        self._modes = {i: edit.mode for i, edit in edits.items() if isinstance(edit, Chmod)}
        self._data = Operations(self._changes, durable_at)
        self._chmods = Operations(self._modes, durable_at)
        self._edits_apart = max(_LEAST_EDITS_APART, len(edits) // _MOST_SNAPSHOTS)
        self._snapshots = [FileContents()]

    def pending(self, cut: int) -> list[int]:
        return sorted(self._data.pending(cut) + self._chmods.pending(cut))

    def contents(self, cut: int, number: int) -> FileContents:
        """Return version ``number`` of the file at a cut. The caller may change the result."""
        count, others = self._data.surviving(cut, number)
        indexes, apart = self._data.indexes, self._edits_apart
        while len(self._snapshots) <= count // apart:
            done = (len(self._snapshots) - 1) * apart
            self._snapshots.append(self._after(self._snapshots[-1], indexes[done : done + apart]))
        rest = indexes[count - count % apart : count] + others
        return self._after(self._snapshots[count // apart], rest)

    def last_change(self, cut: int, number: int) -> int | None:
        """Return the index of the last write or resize in a version, which sets the file's time."""
        return _last_surviving(self._data, cut, number)

    def mode(self, cut: int, number: int) -> int | None:
        """Return the mode of a version, unless it is still the one that the node was made with."""
        index = _last_surviving(self._chmods, cut, number) if self._modes else None
        return None if index is None else self._modes[index]

    def _after(self, contents: FileContents, indexes: list[int]) -> FileContents:
        changed = contents.copy()
        changed.apply(self._changes[index] for index in indexes)
        return changed


def _last_surviving(operations: Operations, cut: int, number: int) -> int | None:
    count, others = operations.surviving(cut, number)
    if others:
        return others[-1]
    return operations.indexes[count - 1] if count else None
