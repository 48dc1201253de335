"""Lines up the cells that two results have on a pair of targets, and says which way each one moved."""

from dataclasses import dataclass, replace
from enum import StrEnum

from durabench.records.cells import CellResult, Level
from durabench.records.safety import Safety
from durabench.records.verdicts import EngineName, Fault, worst


class Direction(StrEnum):
    """Which way a cell moved from the old result to the new. A report shows the values."""

    WORSE = "worse"
    NEW_AND_UNSAFE = "new, and unsafe"
    NEW_AND_UNKNOWN = "new, and unknown"
    NO_LONGER_TESTED = "no longer tested"
    NOT_COMPARABLE = "not comparable: one search stopped at its first failure"
    SAME = "same"
    BETTER = "better"
    NEWLY_TESTED = "newly tested"


@dataclass(frozen=True)
class VerdictChange:
    """One strategy under one fault, in the old result and in the new."""

    old: CellResult
    new: CellResult

    @property
    def direction(self) -> Direction:
        old, new = self.old.verdict, self.new.verdict
        if _is_worse(self.old, self.new) or self._worse_under_one_engine:
            return Direction.WORSE if self.old.searches else Direction.NEW_AND_UNSAFE
        unknown = self.new.level is Level.UNKNOWN
        if unknown and _is_absent(self.old):
            return Direction.NEW_AND_UNKNOWN
        if (unknown and self.old.level is Level.SAFE) or (old.tested and not new.tested):
            return Direction.NO_LONGER_TESTED
        if old is new or not new.tested:
            return Direction.SAME
        milder = self.new if worst((old, new)) is old else self.old
        if old.tested and milder.may_be_worse:
            return Direction.NOT_COMPARABLE
        return Direction.BETTER if old.tested else Direction.NEWLY_TESTED

    @property
    def _worse_under_one_engine(self) -> bool:
        """A cell's verdict is the worst of its engines', so one engine can hide another's change."""
        shared = {s.engine for s in self.old.searches} & {s.engine for s in self.new.searches}
        return any(_is_worse(_part_of(self.old, e), _part_of(self.new, e)) for e in shared)


def _is_absent(cell: CellResult) -> bool:
    """Whether no run set out to test the cell. One that was wanted and never ran has a gap."""
    return not (cell.searches or cell.gaps)


def _is_worse(old: CellResult, new: CellResult) -> bool:
    harms_more = new.verdict.unsafe and worst((old.verdict, new.verdict)) is not old.verdict
    return harms_more and not old.may_be_worse


def _part_of(cell: CellResult, engine: EngineName) -> CellResult:
    return replace(cell, searches=[search for search in cell.searches if search.engine is engine])


def verdict_changes(
    old: Safety, old_target: str, new: Safety, new_target: str
) -> list[VerdictChange]:
    """Return a change for each strategy and fault that either target has a cell for."""
    rows = [row for row in old.rows if row.target == old_target]
    rows += [row._replace(target=old_target) for row in new.rows if row.target == new_target]
    changes = (
        VerdictChange(old.cell(row, fault), new.cell(row._replace(target=new_target), fault))
        for row in dict.fromkeys(rows)
        for fault in Fault
    )
    return [c for c in changes if not (_is_absent(c.old) and _is_absent(c.new))]
