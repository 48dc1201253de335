"""The persistence rules, which say when each operation of a trace is sure to survive a power cut.

A *cut* is a moment in the run, given as the number of operations that had happened. An *edit* changes a
file's data, size or mode, and is durable once that file is flushed. A *directory change* makes, moves or
removes names, and is durable once the directory is flushed. Until then an operation is *pending*, and a
power cut may undo it. The manual's page on the model engine has the rules in full.
"""

from collections import defaultdict
from collections.abc import Iterable

from durabench.engines.model.trace import (
    CallTrace,
    Chmod,
    DirectoryChange,
    Flush,
    Print,
    Resize,
    Write,
)
from durabench.engines.model.versions import FileHistory, Operations


class History:
    """A trace, with the point at which each of its operations becomes durable.

    Operations are referred to by their index in the trace.
    """

    def __init__(self, trace: CallTrace) -> None:
        self.trace = trace
        #: The directory changes, by index.
        self.directory_changes: dict[int, DirectoryChange] = {}
        #: For each node, its edits by index.
        self.edits: dict[int, dict[int, Write | Resize | Chmod]] = defaultdict(dict)
        #: For each directory change, the earlier ones that it cannot survive without.
        self.needs: dict[int, set[int]] = {}
        never = len(trace.steps) + 1
        #: For each operation, the first cut that cannot undo it.
        self.durable_at = [0] * trace.start + [never] * (len(trace.steps) - trace.start)
        #: For each write, the size of its file beforehand.
        self.sizes_before: dict[int, int] = {}
        for index, operation in enumerate(trace.steps):
            if isinstance(operation.change, DirectoryChange):
                self.directory_changes[index] = operation.change
            elif isinstance(operation.change, Write | Resize | Chmod):
                self.edits[operation.change.node][index] = operation.change
        self._find_sizes_before()
        self._find_needs()
        self._apply_flushes()
        self._names = Operations(self.directory_changes, self.durable_at)
        #: The history of each node's edits, by the node's number.
        self.files = [
            FileHistory(self.edits.get(node, {}), self.durable_at)
            for node in range(len(trace.nodes))
        ]
        #: For each edited node, the cuts between which it may have pending edits.
        self._spans = {
            node: (min(edits), max(self.durable_at[index] for index in edits))
            for node, edits in self.edits.items()
        }

    def pending(self, indexes: Iterable[int], cut: int) -> list[int]:
        """Return those of the operations that have happened by the cut, but are not yet durable."""
        return [index for index in indexes if index < cut < self.durable_at[index]]

    def pending_names(self, cut: int) -> list[int]:
        """Return the directory changes that are pending at a cut."""
        return self._names.pending(cut)

    def pending_edits(self, cut: int) -> dict[int, list[int]]:
        """Return the edits that are pending at a cut, for each node that has any."""
        return {
            node: pending
            for node, (first, last) in self._spans.items()
            if first < cut < last and (pending := self.files[node].pending(cut))
        }

    def undoing(self, pending: list[int], undone: Iterable[int]) -> tuple[int, ...]:
        """Return the directory changes in ``undone``, and all pending ones that depend on them."""
        closed = set(undone)
        for index in pending:
            if self.needs[index] & closed:
                closed.add(index)
        return tuple(sorted(closed))

    def keeping(self, pending: list[int], kept: Iterable[int]) -> tuple[int, ...]:
        """Return the directory changes to undo so that only ``kept`` and what it needs survive."""
        closed = set(kept)
        for index in reversed(pending):
            if index in closed:
                closed |= self.needs[index]
        return tuple(index for index in pending if index not in closed)

    def _find_sizes_before(self) -> None:
        for edits in self.edits.values():
            size_bytes = 0
            for index, edit in edits.items():
                if isinstance(edit, Resize):
                    size_bytes = edit.size_bytes
                elif isinstance(edit, Write) and edit.source_bytes is not None:
                    self.sizes_before[index] = size_bytes
                    size_bytes = max(size_bytes, edit.end_bytes)

    def _find_needs(self) -> None:
        """Fill in ``needs``. Directory changes survive in any order, with three exceptions."""
        # The latest change to each name of each directory, and the node that the name leads to.
        latest: dict[int, dict[bytes, int]] = defaultdict(dict)
        leads_to: dict[tuple[int, bytes], int | None] = {}
        last_directory_move: set[int] = set()
        for index, change in self.directory_changes.items():
            needs = self.needs[index] = set()
            placed = {entry.node for entry in change.entries}
            for entry in change.entries:
                # Changes to one name keep their order.
                if entry.name in latest[entry.directory]:
                    needs.add(latest[entry.directory][entry.name])
                # A directory's removal needs the changes that emptied it. Otherwise a file that was
                # moved out of the directory would vanish along with it.
                removed = leads_to.get((entry.directory, entry.name))
                if removed is not None and removed not in placed:
                    needs.update(latest.get(removed, {}).values())
            # Moves of a directory to another parent keep their order. Otherwise two such moves
            # could put each directory inside the other.
            if len({entry.directory for entry in change.entries}) > 1 and any(
                node is not None and self.trace.nodes[node].kind == "directory" for node in placed
            ):
                needs |= last_directory_move
                last_directory_move = {index}
            for entry in change.entries:
                latest[entry.directory][entry.name] = index
                leads_to[entry.directory, entry.name] = entry.node

    def _apply_flushes(self) -> None:
        """Fill in ``durable_at``."""
        # For each node, the operations that wait for it to be flushed.
        waiting: dict[int, set[int]] = defaultdict(set)
        # For each operation, the nodes that it still waits for. An exchange of names can have two.
        unflushed_nodes: dict[int, set[int]] = {}
        for index, operation in enumerate(self.trace.steps):
            change = operation.change
            if isinstance(change, Flush):
                for node in list(waiting) if change.node is None else [change.node]:
                    for covered in [i for i in waiting[node] if self._covers(change, i)]:
                        waiting[node].remove(covered)
                        unflushed_nodes[covered].remove(node)
                        if not unflushed_nodes[covered]:
                            self.durable_at[covered] = index + 1
            elif index >= self.trace.start and not isinstance(change, Print):
                unflushed_nodes[index] = _nodes_to_flush(change)
                for node in unflushed_nodes[index]:
                    waiting[node].add(index)
        # Once a directory change is durable, so are the changes that it needs.
        for index in reversed(self.directory_changes):
            for needed in self.needs[index]:
                self.durable_at[needed] = min(self.durable_at[needed], self.durable_at[index])

    def _covers(self, flush: Flush, index: int) -> bool:
        """Return whether a flush of an operation's node applies to that operation."""
        change = self.trace.steps[index].change
        if index >= flush.began_at:
            return False
        if flush.scope == "write":
            return index == flush.began_at - 1 or isinstance(change, Resize)
        if flush.range_bytes and isinstance(change, Write):
            start_bytes, end_bytes = flush.range_bytes
            return start_bytes <= change.offset_bytes and change.end_bytes <= end_bytes
        return flush.scope == "all" or not isinstance(change, Chmod)


def _nodes_to_flush(change: DirectoryChange | Write | Resize | Chmod) -> set[int]:
    """Return the nodes that must all be flushed before a change is durable.

    For a directory change these are the directories that gain a name, or else the one that loses one.
    """
    if not isinstance(change, DirectoryChange):
        return {change.node}
    gaining = {entry.directory for entry in change.entries if entry.node is not None}
    return gaining or {entry.directory for entry in change.entries}
