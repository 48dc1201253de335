"""The persistence rules: when each step of a trace is sure to survive a power cut.

docs/model-engine.md states them in words.
"""

from collections import defaultdict
from collections.abc import Iterable

from durabench.engines.model.trace import CallTrace, Chmod, DirectoryChange, Flush, Resize, Write


class History:
    """A *cut* is a number of steps that had happened."""

    def __init__(self, trace: CallTrace) -> None:
        self.trace = trace
        #: The steps that change names, and by node those that change anything else.
        self.namings: dict[int, DirectoryChange] = {}
        self.edits: dict[int, dict[int, Write | Resize | Chmod]] = defaultdict(dict)
        #: For each naming, the earlier ones that it cannot survive without.
        self.needs: dict[int, set[int]] = {}
        #: For each step, the first cut that cannot undo it.
        never = len(trace.steps) + 1
        self.durable_at = [0] * trace.start + [never] * (len(trace.steps) - trace.start)
        #: For each write, the size of its file beforehand.
        self.sizes_before: dict[int, int] = {}
        for index, step in enumerate(trace.steps):
            if isinstance(step.change, DirectoryChange):
                self.namings[index] = step.change
            elif isinstance(step.change, Write | Resize | Chmod):
                self.edits[step.change.node][index] = step.change
        self._follow_sizes()
        self._order_namings()
        self._apply_flushes()

    def pending(self, steps: Iterable[int], cut: int) -> list[int]:
        """Those of the steps that have happened by the cut, and may yet be undone."""
        return [index for index in steps if index < cut < self.durable_at[index]]

    def pending_edits(self, cut: int) -> dict[int, list[int]]:
        return {
            node: pending
            for node, edits in self.edits.items()
            if (pending := self.pending(edits, cut))
        }

    def undoing(self, pending: list[int], undone: Iterable[int]) -> tuple[int, ...]:
        """The namings to undo, with all the pending ones that need them."""
        closed = set(undone)
        for index in pending:
            if self.needs[index] & closed:
                closed.add(index)
        return tuple(sorted(closed))

    def keeping(self, pending: list[int], kept: Iterable[int]) -> tuple[int, ...]:
        """The namings to undo so as to keep only these, and what they need."""
        closed = set(kept)
        for index in reversed(pending):
            if index in closed:
                closed |= self.needs[index]
        return tuple(index for index in pending if index not in closed)

    def _follow_sizes(self) -> None:
        for edits in self.edits.values():
            size_bytes = 0
            for index, edit in edits.items():
                if isinstance(edit, Resize):
                    size_bytes = edit.size_bytes
                elif isinstance(edit, Write) and edit.source_bytes is not None:
                    self.sizes_before[index] = size_bytes
                    size_bytes = max(size_bytes, edit.offset_bytes + edit.size_bytes)

    def _order_namings(self) -> None:
        last: dict[int, dict[bytes, int]] = defaultdict(dict)
        bound: dict[tuple[int, bytes], int | None] = {}
        last_directory_move: set[int] = set()
        for index, naming in self.namings.items():
            needs = self.needs[index] = set()
            placed = {entry.node for entry in naming.entries}
            for entry in naming.entries:
                if entry.name in last[entry.directory]:
                    needs.add(last[entry.directory][entry.name])
                # A directory cannot go before it is empty, or what was moved out would go with it.
                removed = bound.get((entry.directory, entry.name))
                if removed is not None and removed not in placed:
                    needs.update(last.get(removed, {}).values())
            # Out of order, two such moves could put each directory inside the other.
            if len({entry.directory for entry in naming.entries}) > 1 and any(
                node is not None and self.trace.nodes[node].kind == "directory" for node in placed
            ):
                needs |= last_directory_move
                last_directory_move = {index}
            for entry in naming.entries:
                last[entry.directory][entry.name] = index
                bound[entry.directory, entry.name] = entry.node

    def _apply_flushes(self) -> None:
        # By node, the steps that wait for its flush. A naming may wait for two directories.
        waiting: dict[int, set[int]] = defaultdict(set)
        homes: dict[int, set[int]] = {}
        for index, step in enumerate(self.trace.steps):
            change = step.change
            if isinstance(change, Flush):
                for node in list(waiting) if change.node is None else [change.node]:
                    for covered in [i for i in waiting[node] if self._covers(change, i)]:
                        waiting[node].remove(covered)
                        homes[covered].remove(node)
                        if not homes[covered]:
                            self.durable_at[covered] = index + 1
            elif index >= self.trace.start and isinstance(
                change, DirectoryChange | Write | Resize | Chmod
            ):
                homes[index] = (
                    _homes(change) if isinstance(change, DirectoryChange) else {change.node}
                )
                for node in homes[index]:
                    waiting[node].add(index)
        for index in reversed(self.namings):
            for needed in self.needs[index]:
                self.durable_at[needed] = min(self.durable_at[needed], self.durable_at[index])

    def _covers(self, flush: Flush, index: int) -> bool:
        change = self.trace.steps[index].change
        if index >= flush.began_at:
            return False
        if flush.scope == "write":
            return index == flush.began_at - 1 or isinstance(change, Resize)
        return flush.scope == "all" or not isinstance(change, Chmod)


def _homes(naming: DirectoryChange) -> set[int]:
    """The directories whose flushes keep it: those that gain a name, or else that lose one."""
    gaining = {entry.directory for entry in naming.entries if entry.node is not None}
    return gaining or {entry.directory for entry in naming.entries}
